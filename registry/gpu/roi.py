"""The GPU's primitives for the region ops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import DType, arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.roi import Regions, Roi
from ..ops.common.layout import split_shape
from .common.division import denominator
from .common.launching import (
    BLOCK,
    ENOUGH_BLOCKS,
    WARP,
    backend,
    blocks_for,
    float_number,
    index_dtype,
    is_wide,
    power_of_two_from,
)
from .module import MOST_BLOCKS, CudaModule

_forward = CudaModule(SOURCES / "roi/forward.cu")
_backward = CudaModule(SOURCES / "roi/backward.cu")
_LEVEL = Struct("roi/boxes.cuh", "Level")
_REGIONS = Struct("roi/boxes.cuh", "Regions")
_LANES = Struct("roi/lanes.cuh", "Lanes")
_CHUNKS = Struct("roi/bins.cuh", "Chunks")
_ROOM = Struct("roi/terms.cuh", "Room")
_TILES = Struct("roi/backward.cu", "Tiles")
_TILING = Struct("roi/backward.cu", "Tiling")

# As in cuda/roi/.
_MOST_LEVELS, _BIN_CHANNELS, _PIXEL_CHANNELS, _TILE_COLUMNS, _ROUND = 4, 4, 16, 8, 1024
_MOST_BINS, _MOST_TAPS = 128, 384
_REACH_WORDS, _SIDE_WORDS = 2, 8  # Of 8 bytes.
_TERM_INDICES = 4  # A term takes as many bytes as this many indices.

_CHUNK_ROUNDS = 2, 4  # The least and most items for a thread: enough to outweigh a box's geometry.
_MOST_LANES = BLOCK // WARP  # Threads to a pixel. A tile is then a warp's worth of pixels.
_TABLE_BYTES = 2**25  # For the backward pass's terms, however small the arrays are.
_LARGEST_SHORT_SIDE = 16000  # Up to here, a bin's samples on the map can be told apart by 15 bits.


def _padded(items: Sequence[Any], filler: Any = None) -> tuple[Any, ...]:
    return (*items, *[filler] * (_MOST_LEVELS - len(items)))


class _Pyramid:
    """The levels that one launch serves, as the kernels take them. A single map is one level."""

    def __init__(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        self.regions = regions = levels[0]
        self.images, self.channels, _ = split_shape(maps[0].shape, regions.channels_last)
        self.sizes = [split_shape(x.shape, regions.channels_last)[2] for x in maps]
        self.count, _, self.bins = split_shape(y.shape, regions.channels_last)
        self.maximum = regions.fill is not None
        self.longest_side = max(map(max, self.sizes))
        self.largest_bytes = y.itemsize * max(math.prod(a.shape[1:]) for a in (*maps, y))
        # A side's most samples on the map. Adaptive ones are one to a pixel, and one more to a bin.
        axes = zip(self.bins, regions.ratios or (), strict=False)
        samples = [bins * ratio or bins + self.longest_side + 2 for bins, ratio in axes]
        self.most_samples = max(samples, default=0)
        self.keeps_taps = max(self.bins) <= _MOST_BINS and self.most_samples <= _MOST_TAPS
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
            levels=_padded(described, described[0]),
        )

    @staticmethod
    def _level(sizes: Sequence[int], regions: Regions) -> Any:
        (height, width), (least, limit) = sizes, regions.level or (-math.inf, math.inf)
        return _LEVEL(
            height=height, width=width, scale=regions.scale, least_area=least, area_limit=limit
        )

    def _lanes(self, each: int) -> Any:
        count = blocks_for(self.channels, each)
        firsts = tuple(min(n * count, self.channels - count) for n in range(each))
        step = 1 if self.regions.channels_last else math.prod(self.bins)
        offsets = tuple(first * step for first in firsts)
        return _LANES(count=denominator(count), firsts=firsts, offsets=offsets)

    def chunks(self) -> Any:
        """Divide each box's result evenly among blocks."""
        lanes, bins = self._lanes(_BIN_CHANNELS), math.prod(self.bins)
        items = lanes.count.value * bins
        least, largest = _CHUNK_ROUNDS
        rounds = blocks_for(self.count * items, ENOUGH_BLOCKS * BLOCK)
        most = min(max(least, rounds), largest) * BLOCK
        size = blocks_for(items, blocks_for(items, most) * WARP) * WARP
        return _CHUNKS(
            count=blocks_for(items, size),
            size=size,
            lanes=lanes,
            bins=denominator(bins),
            across=denominator(self.bins[1]),
        )

    def room(self, budget: int) -> tuple[Any, bool]:
        """Size the tables of terms within `budget` indices, and tell whether every box will fit."""
        lines = self.longest_side
        by_sample = self.maximum and self.most_samples
        terms = 2 * self.most_samples if by_sample else lines + 2 * max(self.bins)
        share = min(1, budget / (2 * self.count * (lines + _TERM_INDICES * terms)))
        return _ROOM(lines=int(lines * share), terms=int(terms * share)), share == 1

    def tiling(self) -> Any:
        """Divide the maps among blocks."""
        lanes = self._lanes(_PIXEL_CHANNELS)
        group_lanes = min(power_of_two_from(lanes.count.value), _MOST_LANES)
        groups, pixels = blocks_for(lanes.count.value, group_lanes), BLOCK // group_lanes
        levels: list[Any] = []
        stop = 0
        for height, width in reversed(self.sizes):
            down = blocks_for(height, pixels // _TILE_COLUMNS)
            across = blocks_for(width, _TILE_COLUMNS)
            stop += self.images * groups * down * across
            levels.insert(0, _TILES(stop=stop, down=denominator(down), across=denominator(across)))
        return _TILING(
            group_lanes=denominator(group_lanes),
            tile_pixels=denominator(pixels),
            groups=denominator(groups),
            lanes=lanes,
            levels=_padded(levels, levels[0]._replace(stop=0)),
        )


def _launch(module: CudaModule, kernel: str, *arguments: Any, template: Any, blocks: int) -> None:
    """Launch a kernel that spares the registers of a loop over the grid, however large that is."""
    for first in range(0, blocks, MOST_BLOCKS):
        count = min(blocks - first, MOST_BLOCKS)
        module.launch(kernel, first, *arguments, template=template, blocks=count)


def _template(dtype: DType, index: Any, maximum: bool, all_kept: bool) -> tuple[Any, ...]:
    """Return a kernel's template arguments. Huge arrays get only the general kernel."""
    return dtype, index, maximum, all_kept and index == np.int32


def _pool(maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
    pyramid, regions = _Pyramid(maps, y, levels), levels[0]
    chunks, index = pyramid.chunks(), index_dtype(pyramid.largest_bytes)
    with np.errstate(over="ignore"):
        fill = arithmetic_dtype(y.dtype).type(regions.fill if pyramid.maximum else 0)
    _launch(
        _forward,
        "roi_forward",
        *(*_padded(maps), regions.boxes, regions.batch_indices, y),
        *(fill, pyramid.struct, chunks),
        template=_template(y.dtype, index, pyramid.maximum, pyramid.keeps_taps),
        blocks=pyramid.count * chunks.count,
    )


def _pool_backward(
    dy: Array, maps: Sequence[Array], gradients: Sequence[Array], levels: Sequence[Regions]
) -> None:
    pyramid, regions = _Pyramid(gradients, dy, levels), levels[0]
    maximum, sides = pyramid.maximum, 2 * pyramid.count
    chunks, tiling = pyramid.chunks(), pyramid.tiling()
    tiles, budget = tiling.levels[0].stop, max(_TABLE_BYTES, dy.nbytes // 2)
    index = index_dtype(pyramid.largest_bytes, tiles, sides + budget // 4)
    if maximum and pyramid.longest_side > _LARGEST_SHORT_SIDE:
        index = np.int64
    winners = scratch(dy, dy.size, index) if maximum else None
    bounds = None
    if pyramid.images > 1 and pyramid.count > _ROUND:
        bounds = scratch(dy, (pyramid.images, 2), index)
        bounds.fill(0)
    room, keeps_terms = pyramid.room(budget // np.dtype(index).itemsize)
    tables = (
        scratch(dy, (sides, _REACH_WORDS), np.int64),
        scratch(dy, (sides, _SIDE_WORDS), np.int64),
        scratch(dy, (sides, room.lines + 1), index),
        scratch(dy, (sides, room.terms, _TERM_INDICES), index),
    )
    read = dy.dtype if maximum else arithmetic_dtype(dy.dtype)  # A mean reads no map.
    _launch(
        _backward,
        "roi_prepare",
        *(*_padded(maps if maximum else ()), regions.boxes, regions.batch_indices),
        *(winners, bounds, *tables, room, pyramid.struct, chunks),
        template=_template(read, index, maximum, pyramid.keeps_taps or not maximum),
        blocks=blocks_for(sides * WARP) + maximum * pyramid.count * chunks.count,
    )
    _launch(
        _backward,
        "roi_backward",
        *(dy, winners, bounds, *tables, *_padded(gradients), room, pyramid.struct, tiling),
        template=_template(dy.dtype, index, maximum, keeps_terms),
        blocks=tiles,
    )


def _launches(levels: Sequence[Regions]) -> list[slice]:
    return [slice(first, first + _MOST_LEVELS) for first in range(0, len(levels), _MOST_LEVELS)]


class _Roi(Roi):
    def pool(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        for some in _launches(levels):
            _pool(maps[some], y, levels[some])

    def pool_backward(
        self,
        dy: Array,
        maps: Sequence[Array],
        gradients: Sequence[Array],
        levels: Sequence[Regions],
    ) -> None:
        for some in _launches(levels):
            _pool_backward(dy, maps[some], gradients[some], levels[some])

    def assign_levels(self, boxes: Array, area_limits: list[float]) -> list[tuple[float, float]]:
        # Kernels find each box's level from these ranges of area, so the host never waits.
        return list(itertools.pairwise([-math.inf, *area_limits, math.inf]))


_Roi().bind(backend)
