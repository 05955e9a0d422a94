"""Inputs for the pyramid pooler and for non-maximum suppression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.arrays import channels_to_last
from ...core.definition import Arguments, Generator
from .common import with_extremes
from .roi import random_boxes


def _pyramid(
    rng: Generator, lead: tuple[int, int], image: tuple[int, int], strides: Any, **options: Any
) -> Arguments:
    levels = [rng.standard_normal((*lead, image[0] // s, image[1] // s)) for s in strides]
    return {"levels": levels, "spatial_scales": tuple(1 / s for s in strides), **options}


def pyramids(rng: Generator) -> Iterator[Arguments]:
    """Boxes on every level, a level with none, a level left out, and empty arrays."""
    variants: list[tuple[tuple[int, int], tuple[int, ...], int, Arguments]] = [
        ((2, 5), (2, 4, 8), 7, {"sampling_ratio": 2}),
        ((1, 19), (4, 16, 64), 4, {"mode": "max", "aligned": True, "box_format": "yxyx"}),
        ((2, 3), (8, 16), 0, {}),
        ((2, 0), (8, 16), 3, {}),
    ]
    for lead, strides, count, options in variants:
        sample: Arguments = _pyramid(rng, lead, (24, 40), strides, **options) | {
            "boxes": random_boxes(rng, count, (3, 40), (24, 40)),
            "batch_indices": rng.integers(0, 2, count) if lead[0] > 1 else None,
            "output_size": (2, 3),
            "canonical_size": 20,
        }
        yield sample
        moved = [np.ascontiguousarray(channels_to_last(x)) for x in sample["levels"]]
        yield sample | {"levels": moved, "channels_last": True}


def pyramid_head(rng: Generator) -> Arguments:
    """A small detector's pooling from four levels."""
    boxes = random_boxes(rng, 100, (16, 500), (400, 544))
    options = {"boxes": boxes, "output_size": 7, "sampling_ratio": 2}
    return _pyramid(rng, (1, 64), (400, 544), (4, 8, 16, 32), **options)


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
