"""Binds the pyramid pooler to the region kernels, and `nms` to pyx/detection.pxi."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.detection import align_options, area_limits, by_falling_score
from .builds import backend
from .roi import compiled, run_regions
from .threads import threads_for


def _each_level(boxes: Array, options: Arguments) -> Iterator[Arguments]:
    """Yield each level's options, with the boxes that are `chosen` for it."""
    corners = boxes.astype(np.float64).reshape(-1, 4).T
    with np.errstate(all="ignore"):
        areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
    numbers = np.searchsorted(area_limits(options), areas, side="right")
    for number, settings in enumerate(align_options(options)):
        yield settings | {"chosen": np.flatnonzero(numbers == number)}


@backend.kernel("multiscale_roi_align")
def _forward(
    levels: list[Array], boxes: Array, images: Array, *, out: Array, **options: Any
) -> None:
    for number, settings in enumerate(_each_level(boxes, options) if out.size else ()):
        run_regions(levels[number], out, None, boxes, images, fresh=number == 0, **settings)


@backend.kernel("multiscale_roi_align_backward")
def _backward(
    dy: Array, levels: list[Array], boxes: Array, images: Array, *, out: list[Array], **options: Any
) -> None:
    for x, dx, settings in zip(levels, out, _each_level(boxes, options), strict=True):
        run_regions(x, dy, dx, boxes, images, **settings)


@backend.kernel("nms")
def _nms(boxes: Array, scores: Array, groups: Array, *, out: None, iou_threshold: float) -> Array:
    ranking = by_falling_score(scores)
    groups = np.zeros(len(boxes), np.int8) if groups is None else groups[ranking]
    by_group = np.argsort(groups, kind="stable")
    bounds = np.append(np.unique(groups[by_group], return_index=True)[1], len(boxes))
    sizes, kept = np.diff(bounds), np.zeros(len(boxes), bool)
    ordered = boxes[ranking[by_group]].astype(np.float64, copy=False)
    compiled[ordered.dtype].suppress(
        ordered, bounds, kept, iou_threshold, sizes.max(initial=0), threads_for(int(sizes @ sizes))
    )
    return ranking[np.sort(by_group[kept])]
