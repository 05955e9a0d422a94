"""Parity of box overlaps with Shapely and torchvision."""

import numpy as np
import pytest
import shapely
import torch
import torchvision
from numpy.testing import assert_allclose, assert_array_equal
from shapely import affinity


def by_shapely(a, b):
    """Polygons are placed from the first box's centre, so that their corners keep their digits."""

    def polygon(x, y, width, height, degrees):
        upright = shapely.box(-width / 2, -height / 2, width / 2, height / 2)
        turned = affinity.rotate(upright, -degrees, origin=(0, 0))  # Its y points up.
        return affinity.translate(turned, x - a[0, 0], y - a[0, 1])

    rows, columns = (np.array([polygon(*box) for box in boxes]) for boxes in (a, b))
    # On a grid, its overlay is robust where edges coincide.
    shared = shapely.area(shapely.intersection(rows[:, None], columns, grid_size=2.0**-40))
    return shared / (shapely.area(rows)[:, None] + shapely.area(columns) - shared)


def rotated(rng, count=23):
    return rng.uniform([0, 0, 3, 3, -360], [30, 20, 31, 17, 360], (count, 5))


def moved_along(boxes, share):
    radians, step = np.radians(boxes[:, 4]), share * boxes[:, 2]
    return boxes + np.c_[step * np.cos(radians), -step * np.sin(radians), np.zeros((len(boxes), 3))]


PARTNERS = {
    "equal": lambda boxes: boxes,
    "equal after a quarter turn": lambda boxes: boxes[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, 90],
    "nearly parallel": lambda boxes: boxes + np.array([0, 0, 0, 0, 1e-6]),
    "sharing an edge": lambda boxes: moved_along(boxes, 1),
    "sharing two edges' lines": lambda boxes: moved_along(boxes, 0.5),
    "within, on three edges": lambda boxes: moved_along(boxes, 0.25) * [1, 1, 0.5, 1, 1],
}


@pytest.mark.parametrize("origin", [0, 1e6])
@pytest.mark.parametrize("thickness", [1, 1e-5])
@pytest.mark.parametrize("partner", PARTNERS.values(), ids=PARTNERS)
def test_rotated_overlaps_are_shapelys(ops, rng, partner, thickness, origin):
    a = rotated(rng, 11) * [1, 1, 1, thickness, 1] + [origin, -origin, 0, 0, 0]
    overlaps = ops.box_iou(a, partner(a), box_format="cxcywhr")
    assert_allclose(overlaps, by_shapely(a, partner(a)), rtol=0, atol=2e-12 / thickness)


def test_float32_boxes_far_from_the_origin_are_shapelys(ops, rng):
    boxes = np.float32(rotated(rng) + np.array([1e6, 1e6, 0, 0, 0]))
    wanted = by_shapely(np.float64(boxes), np.float64(boxes))
    assert_allclose(ops.box_iou(boxes, boxes, box_format="cxcywhr"), wanted, rtol=1e-7, atol=1e-11)


def test_rotated_nms_is_the_greedy_choice_by_shapelys_overlaps(ops, rng):
    boxes, scores, kept = rotated(rng, 61), rng.random(61), []
    overlaps = by_shapely(boxes, boxes)
    for box in np.argsort(-scores):
        kept += [box] * bool((overlaps[box, kept] <= 0.3).all())
    assert_array_equal(ops.nms(boxes, scores, iou_threshold=0.3, box_format="cxcywhr"), kept)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh", "cxcywhr"])
def test_overlaps_are_torchvisions(ops, rng, box_format):
    a, b = (rotated(rng, count)[:, : 4 + (box_format == "cxcywhr")] for count in (13, 7))
    if box_format == "xyxy":
        a[:, 2:], b[:, 2:] = a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:]
    wanted = torchvision.ops.box_iou(torch.tensor(a), torch.tensor(b), fmt=box_format)
    assert_allclose(ops.box_iou(a, b, box_format=box_format), wanted, rtol=0, atol=1e-6)
