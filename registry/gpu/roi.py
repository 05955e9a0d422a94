"""The GPU's primitives for the region ops."""

import itertools
import math
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.common.arrays import module_of, scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.roi import Regions, Roi
from ..ops.common.layout import split_shape
from .common.launching import BLOCK, backend, blocks_for, float_number, is_wide
from .module import CudaModule

_forward = CudaModule(SOURCES / "roi/forward.cu")
_backward = CudaModule(SOURCES / "roi/backward.cu")
_GRID = Struct("roi/boxes.cuh", "Grid")
_REGIONS = Struct("roi/boxes.cuh", "Regions")
_TILE = (64, 4, 8)  # The channels, rows and columns that a block of the backward pass owns.
_ENOUGH_BLOCKS = 2048  # To fill the largest cards.
_LARGEST_CHUNK = 8 * BLOCK  # Enough results to outweigh the work on a box's geometry.
_LARGEST_SHORT_SIDE = 16000  # Up to here, a bin's samples on the map can be numbered in a short.


def _describe(x: Array, y: Array, regions: Regions) -> Any:
    images, channels, sizes = split_shape(x.shape, regions.channels_last)
    _, _, counts = split_shape(y.shape, regions.channels_last)
    axes = zip(sizes, counts, regions.ratios or (0, 0), strict=True)
    least_area, area_limit = regions.level or (-math.inf, math.inf)
    return _REGIONS(
        images=images,
        channels=channels,
        channels_last=regions.channels_last,
        boxes=len(regions.boxes),
        box_type=float_number(regions.boxes.dtype),
        x_first=regions.x_first,
        wide_indices=is_wide(regions.batch_indices),
        least_area=least_area,
        area_limit=area_limit,
        scale=regions.scale,
        interpolates=regions.ratios is not None,
        adjusted=regions.adjusted,
        grids=tuple(_GRID(size=size, bins=bins, ratio=ratio) for size, bins, ratio in axes),
    )


def _launch_forward(x: Array, y: Array, winners: Array, regions: Regions, described: Any) -> None:
    """Fill `y` or `winners`, whichever is not None."""
    size = y.size if winners is None else winners.size // 2
    chunk = min(blocks_for(size, _ENOUGH_BLOCKS * BLOCK) * BLOCK, _LARGEST_CHUNK)
    maximum, count = regions.fill is not None, len(regions.boxes)
    _forward.launch(
        "roi_forward",
        *(x, regions.boxes, regions.batch_indices, y, winners),
        *(regions.fill if maximum else 0.0, chunk, described),
        template=(x.dtype, np.int16 if winners is None else winners.dtype, maximum),
        blocks=count * blocks_for(size // count, chunk),
    )


class _Roi(Roi):
    def pool(self, x: Array, y: Array, regions: Regions) -> None:
        _launch_forward(x, y, None, regions, _describe(x, y, regions))

    def pool_backward(self, dy: Array, x: Array, dx: Array, regions: Regions) -> None:
        images, channels, sizes = split_shape(dx.shape, regions.channels_last)
        boxes, batch_indices = regions.boxes, regions.batch_indices
        described, maximum = _describe(dx, dy, regions), regions.fill is not None
        numbers = np.int32 if maximum and max(sizes) > _LARGEST_SHORT_SIDE else np.int16
        winners = None
        if maximum:
            winners = scratch(dy, (dy.size, 2), numbers)
            _launch_forward(x, None, winners, regions, described)

        order = module_of(dy).argsort(batch_indices, kind="stable") if images > 1 else None
        reaches, blocks = scratch(dy, (len(boxes), 4), np.int32), blocks_for(len(boxes))
        _backward.launch("prepare", boxes, batch_indices, order, reaches, described, blocks=blocks)
        _backward.launch(
            "roi_backward",
            *(dy, winners, boxes, batch_indices, order, reaches, dx, described),
            template=(dy.dtype, numbers, maximum),
            blocks=images * math.prod(map(blocks_for, (channels, *sizes), _TILE)),
        )

    def assign_levels(self, boxes: Array, area_limits: list[float]) -> list[tuple[float, float]]:
        # Kernels skip the boxes whose areas are out of a level's range, so the host never waits.
        return list(itertools.pairwise([-math.inf, *area_limits, math.inf]))


_Roi().bind(backend)
