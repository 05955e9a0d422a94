"""Align and pool of upright boxes, on images and on pyramids of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.roi import Regions
from ..common.launching import WARP, blocks_for, float_number, index_dtype, is_wide
from ..module import CudaModule
from .work import Work, launch, padded, template_of

_forward = CudaModule(SOURCES / "roi/forward.cu")
_backward = CudaModule(SOURCES / "roi/backward.cu")
_LEVEL = Struct("roi/boxes.cuh", "Level")
_REGIONS = Struct("roi/boxes.cuh", "Regions")

_LARGEST_SHORT_SIDE = 16000  # Up to here, a bin's samples on the map can be told apart by 15 bits.


class _Pyramid(Work):
    """The levels that one launch serves, as the kernels take them. A single map is one level."""

    def __init__(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        regions = levels[0]
        super().__init__(maps, y, regions)
        described = list(map(self._level, self.sizes, levels))
        self.struct = _REGIONS(
            images=self.images,
            channels=self.channels,
            channels_last=regions.channels_last,
            boxes=self.count,
            x_first=regions.x_first,
            wide_indices=is_wide(regions.batch_indices),
            box_type=float_number(regions.boxes.dtype),
            interpolates=regions.ratios is not None,
            adjusted=regions.adjusted,
            bins=tuple(self.bins),
            ratios=regions.ratios or (0, 0),
            level_count=len(maps),
            levels=padded(described, described[0]),
        )

    @staticmethod
    def _level(sizes: Sequence[int], regions: Regions) -> Any:
        (height, width), (least, limit) = sizes, regions.level or (-math.inf, math.inf)
        return _LEVEL(
            height=height, width=width, scales=regions.scales, least_area=least, area_limit=limit
        )


def pool(maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
    """Fill the rows of `y` that these levels serve."""
    pyramid, regions = _Pyramid(maps, y, levels), levels[0]
    chunks, index = pyramid.chunks(), index_dtype(pyramid.largest_bytes)
    launch(
        _forward,
        "roi_forward",
        *(*padded(maps), regions.boxes, regions.batch_indices, y),
        *(pyramid.fill(y), pyramid.struct, chunks),
        template=template_of(y.dtype, index, pyramid.maximum, pyramid.keeps_taps),
        blocks=pyramid.count * chunks.count,
    )


def pool_backward(
    dy: Array, maps: Sequence[Array], gradients: Sequence[Array], levels: Sequence[Regions]
) -> None:
    """Fill these levels' gradients."""
    pyramid, regions = _Pyramid(gradients, dy, levels), levels[0]
    maximum, sides = pyramid.maximum, pyramid.sides
    chunks, tiling = pyramid.chunks(), pyramid.tiling()
    tiles, budget = tiling.levels[0].stop, pyramid.table_bytes
    index = index_dtype(pyramid.largest_bytes, tiles, sides + budget // 4)
    if maximum and pyramid.longest_side > _LARGEST_SHORT_SIDE:
        index = np.int64
    winners = scratch(dy, dy.size, index) if maximum else None
    bounds = pyramid.bounds(dy, index)
    (*tables, room), keeps_terms = pyramid.term_tables(dy, index)
    read = dy.dtype if maximum else arithmetic_dtype(dy.dtype)  # A mean reads no map.
    launch(
        _backward,
        "roi_prepare",
        *(*padded(maps if maximum else ()), regions.boxes, regions.batch_indices),
        *(winners, bounds, *tables, room, pyramid.struct, chunks),
        template=template_of(read, index, maximum, pyramid.keeps_taps or not maximum),
        blocks=blocks_for(sides * WARP) + maximum * pyramid.count * chunks.count,
    )
    launch(
        _backward,
        "roi_backward",
        *(dy, winners, bounds, *tables, *padded(gradients), room, pyramid.struct, tiling),
        template=template_of(dy.dtype, index, maximum, keeps_terms),
        blocks=tiles,
    )
