"""Binds the pyramid pooler to the region kernels, and `nms` to cuda/detection.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.detection import align_options, area_limits, by_falling_score
from . import roi
from .common import WARP, backend, blocks_for, scratch
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "detection.cu")
_SLAB = 64 * WARP  # Boxes that are settled together: a bit each, in a word for each lane of a warp.


def _each_level(options: Arguments) -> Iterator[Arguments]:
    """Yield each level's options. Kernels skip other levels' boxes, so the host never waits."""
    areas = itertools.pairwise([-math.inf, *area_limits(options), math.inf])
    for settings, served in zip(align_options(options), areas, strict=True):
        yield settings | {"areas": served}


@backend.kernel("multiscale_roi_align")
def _forward(
    levels: list[Array], boxes: Array, images: Array, *, out: Array, **options: Any
) -> None:
    for x, settings in zip(levels, _each_level(options), strict=True):
        roi.forward(x, boxes, images, out=out, **settings)


@backend.kernel("multiscale_roi_align_backward")
def _backward(
    dy: Array, levels: list[Array], boxes: Array, images: Array, *, out: list[Array], **options: Any
) -> None:
    for x, dx, settings in zip(levels, out, _each_level(options), strict=True):
        roi.backward(dy, x, boxes, images, out=dx, **settings)


@backend.kernel("nms")
def _nms(boxes: Array, scores: Array, groups: Array, *, out: None, iou_threshold: float) -> Array:
    ranking = by_falling_score(scores)
    ranked = boxes[ranking].astype(np.float64, copy=False)
    groups = None if groups is None else groups[ranking].astype(np.int64, copy=False)
    kept, rows = scratch(boxes, len(boxes), bool), scratch(boxes, (_SLAB, WARP), np.uint64)
    for first in range(0, len(boxes), _SLAB):
        count = min(_SLAB, len(boxes) - first)
        slab, blocks = (first, count, iou_threshold), blocks_for(count * WARP)
        _module.launch("compare", ranked, groups, kept, rows, slab, blocks=blocks)
        _module.launch("settle", rows, kept, slab, blocks=1, threads=WARP)
    return ranking[kept]
