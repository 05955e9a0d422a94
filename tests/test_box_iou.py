"""Overlaps of upright boxes, volumes and rotated boxes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck

from .conftest import assert_refused

pytestmark = pytest.mark.kernels


def rotated_iou(ops, a, *others):
    return ops.box_iou([a], others, box_format="cxcywhr")[0]


@pytest.mark.parametrize(
    ("box_format", "a", "b"),
    [
        ("xyxy", [1, 1, 5, 3], [2, 2, 4, 5]),
        ("xywh", [1, 1, 4, 2], [2, 2, 2, 3]),
        ("cxcywh", [3, 2, 4, 2], [3, 3.5, 2, 3]),
        ("cxcywhr", [3, 2, 4, 2, 0], [3, 3.5, 3, 2, -270]),
        ("xyxy", [1, 0, 1, 5, 7, 3], [2, 0, 2, 4, 7, 5]),
    ],
)
def test_every_format_of_the_same_boxes_gives_the_same_overlap(ops, box_format, a, b):
    assert ops.box_iou([a], [b, a], box_format=box_format).tolist() == [[2 / 12, 1]]


def test_boxes_that_touch_or_have_no_area_overlap_nothing(ops):
    boxes = [[0, 0, 2, 2], [2, 0, 4, 2], [1, 1, 1, 1], [2, 2, 0, 0]]
    assert_array_equal(ops.box_iou(boxes, boxes), np.diag([1, 1, 0, 0]))
    boxes = [[0, 0, 4, 2, 0], [3, 0, 6, 2, 90], [0, 0, 0, 2, 30], [0, 0, -2, -2, 30]]
    assert_array_equal(ops.box_iou(boxes, boxes, box_format="cxcywhr"), np.diag([1, 1, 0, 0]))


def test_a_square_and_its_eighth_turn_share_an_octagon(ops):
    assert_allclose(rotated_iou(ops, [7, 9, 2, 2, 10], [7, 9, 2, 2, 55]), 0.5**0.5, rtol=1e-14)


def test_a_positive_angle_lifts_the_right_end_as_the_image_is_seen(ops):
    overlaps = rotated_iou(ops, [0, 0, 20, 2, 45], [5, -5, 1, 1, 0], [5, 5, 1, 1, 0])
    assert_allclose(overlaps, [1 / 40, 0], rtol=1e-14)


def test_a_huge_angle_is_reduced_exactly(ops):
    overlaps = rotated_iou(ops, [0, 0, 9, 1, 1e300], [0, 0, 9, 1, int(1e300) % 360])
    assert_allclose(overlaps, 1, rtol=1e-14)


@pytest.mark.parametrize("unit", [1e-30, 1e-10, 1e10, 1e30])
def test_areas_beyond_float32_are_no_obstacle(ops, unit):
    boxes = np.float32(unit) * np.float32([[0, 0, 4, 4], [0, 0, 4, 2]])
    assert_array_equal(ops.box_iou(boxes, boxes), np.float32([[1, 0.5], [0.5, 1]]), strict=True)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywhr"])
def test_any_finite_boxes_give_an_overlap_from_0_to_1(ops, rng, box_format):
    values = [-1e308, -1, 0, 1e-320, 1e-160, 1, 1, 3, 1e154, 1e308]
    boxes = rng.choice(values, (100, 4 + (box_format == "cxcywhr")))
    overlaps = ops.box_iou(boxes, boxes, box_format=box_format)
    assert ((overlaps >= 0) & (overlaps <= 1)).all()


def test_rotated_overlaps_are_exactly_symmetric_and_1_for_equal_boxes(kernels, rng):
    boxes = rng.uniform([1e6, 1e6, 1e-6, 5, -360], [1e6 + 9, 1e6 + 9, 9, 50, 360], (20, 5))
    overlaps = kernels.box_iou(boxes, boxes, box_format="cxcywhr")
    assert_array_equal(overlaps, overlaps.T)
    assert_array_equal(overlaps.diagonal(), 1)


def test_a_large_half_precision_result_is_whole(build, rng):
    boxes = rng.uniform([0, 0, 9, 9], [9, 9, 20, 20], (1100, 4)).astype(np.float16)
    wanted = opdeck.ops.box_iou(*[np.float32(boxes)] * 2).astype(np.float16)
    assert_array_equal(opdeck.ops.box_iou(boxes, boxes), wanted, strict=True)


def test_no_boxes_give_an_empty_table(ops):
    assert ops.box_iou([], np.ones((3, 6))).shape == (0, 3)
    assert ops.box_iou(np.ones((3, 6)), []).shape == (3, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.ones(4)}, r"a has shape \(4,\), but must be \(K, 4\) or \(K, 6\) for 'xyxy'"),
        ({"b": np.ones((1, 6))}, r"b has shape \(1, 6\), but must be \(K, 4\) like a"),
        ({"b": [[0, 0, 1, np.inf]]}, r"b\[0, 3\] is inf, but must be finite"),
        ({"box_format": "xyxyr"}, "box_format is 'xyxyr'"),
    ],
)
def test_bad_boxes_are_refused(ops, changes, message):
    arguments = {"a": np.ones((2, 4)), "b": np.ones((1, 4))} | changes
    assert_refused(ops.box_iou, arguments, ValueError, message)
