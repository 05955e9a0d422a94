"""Inputs for overlaps of boxes, and for non-maximum suppression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments, Generator
from .common import with_extremes
from .roi import random_boxes


def _boxes_of(rng: Generator, count: int, kind: str) -> Array:
    """Return crowded boxes in one of the formats, or as the corners of a "volume"."""
    axes = 3 if kind == "volume" else 2
    points, sides = rng.uniform(0, 12, (count, axes)), rng.uniform(5, 16, (count, axes))
    angles = rng.uniform(-400, 400, (count, int(kind == "cxcywhr")))
    return np.hstack([points, points + sides if kind in ("xyxy", "volume") else sides, angles])


def _format(kind: str) -> Arguments:
    return {"box_format": "xyxy" if kind == "volume" else kind}


def pairs(rng: Generator) -> Iterator[Arguments]:
    """Each format; more than a tile on either axis; boxes that touch or have no area; and none."""
    for kind in ("xyxy", "volume", "xywh", "cxcywh", "cxcywhr"):
        yield {"a": _boxes_of(rng, 5, kind), "b": _boxes_of(rng, 11, kind), **_format(kind)}
    yield {"a": _boxes_of(rng, 67, "xyxy"), "b": _boxes_of(rng, 3, "xyxy")}
    yield {"a": _boxes_of(rng, 2, "xyxy"), "b": _boxes_of(rng, 515, "xyxy")}
    whole = rng.integers((0, 0, 1, 1, -4), (4, 4, 6, 6, 4), (12, 5)) * [1.0, 1, 1, 1, 45]
    whole[:2, 2:4] = [[0, 3], [-2, -2]]
    yield {name: whole[:, :4].copy() for name in "ab"}
    yield {"a": whole, "b": whole, "box_format": "cxcywhr"}
    yield {"a": np.zeros((0, 4)), "b": _boxes_of(rng, 2, "xyxy")}


def anchors_and_targets(rng: Generator) -> Arguments:
    """Two sets of boxes in one image."""
    return {name: random_boxes(rng, 500, (32, 400), (800, 1088)) for name in "ab"}


def _scored(rng: Generator, count: int, **options: Any) -> Arguments:
    boxes = random_boxes(rng, count, (4, 20), (30, 40))
    return {"boxes": boxes, "scores": rng.random(count), "iou_threshold": 0.3, **options}


def detections(rng: Generator) -> Iterator[Arguments]:
    """Crowded boxes; in groups; on whole numbers, so that scores and overlaps tie; and none."""
    yield _scored(rng, 75)
    yield _scored(rng, 75, groups=rng.choice([-3, 0, 2**40], 75), iou_threshold=0)
    ties = with_extremes(rng.integers(0, 4, 99).astype(np.float16), rng)
    yield _scored(
        rng,
        99,
        boxes=rng.integers((0, 0, 2, 2), (5, 5, 7, 7), (99, 4)),
        scores=ties,
        iou_threshold=0.5,
    )
    yield _scored(rng, 0)


def limited_and_in_every_format(rng: Generator) -> Iterator[Arguments]:
    """The other shapes; a limit that the best few do not reach; and enough for the GPU's sort."""
    for kind in ("volume", "cxcywh", "cxcywhr"):
        yield _scored(rng, 40, boxes=_boxes_of(rng, 40, kind), **_format(kind))
    yield _scored(rng, 130, iou_threshold=0.02, max_output=7)
    yield _scored(rng, 4100, scores=rng.random(4100, np.float32), max_output=3)
    yield _scored(rng, 3, max_output=0)


def soft_detections(rng: Generator) -> Iterator[Arguments]:
    """Both methods; each shape; groups; negative scores, which rise; ties and NaN; and none."""
    yield _scored(rng, 40, score_threshold=0.05)
    yield _scored(rng, 35, groups=rng.choice([-3, 2**40], 35), method="linear", max_output=20)
    for kind in ("volume", "cxcywhr"):
        yield _scored(rng, 35, boxes=_boxes_of(rng, 35, kind), sigma=0.3, **_format(kind))
    yield _scored(rng, 20, scores=rng.standard_normal(20), score_threshold=-1.5)
    yield _scored(rng, 18, scores=np.resize([1, 0.5, 0.5, 0, 1, np.nan], 18), score_threshold=0)
    yield _scored(rng, 0)


def soft_proposals(rng: Generator) -> Arguments:
    """A detector's boxes for one class."""
    boxes = random_boxes(rng, 500, (32, 400), (800, 1088))
    return {"boxes": boxes, "scores": rng.random(500, np.float32)}


def proposals(rng: Generator) -> Arguments:
    """A region proposal network's boxes."""
    boxes = random_boxes(rng, 2000, (32, 400), (800, 1088))
    return {"boxes": boxes, "scores": rng.random(2000, np.float32), "iou_threshold": 0.7}
