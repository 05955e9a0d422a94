"""Inputs for non-maximum suppression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.definition import Arguments, Generator
from .common import with_extremes
from .roi import random_boxes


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


def proposals(rng: Generator) -> Arguments:
    """A region proposal network's boxes."""
    boxes = random_boxes(rng, 2000, (32, 400), (800, 1088))
    return {"boxes": boxes, "scores": rng.random(2000, np.float32), "iou_threshold": 0.7}
