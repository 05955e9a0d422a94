"""How the region kernels divide their work among blocks, and the tables that they share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import DType, arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import Struct
from ...lowering.roi import Regions
from ...ops.common.layout import split_shape
from ..common.division import denominator
from ..common.launching import BLOCK, ENOUGH_BLOCKS, WARP, blocks_for, power_of_two_from
from ..module import MOST_BLOCKS, CudaModule

_LANES = Struct("roi/lanes.cuh", "Lanes")
_CHUNKS = Struct("roi/bins.cuh", "Chunks")
_ROOM = Struct("roi/terms.cuh", "Room")
_TILES = Struct("roi/tiles.cuh", "Tiles")
_TILING = Struct("roi/tiles.cuh", "Tiling")

# As in cuda/roi/.
MOST_LEVELS, _BIN_CHANNELS, _PIXEL_CHANNELS, _TILE_COLUMNS, _ROUND = 4, 4, 16, 8, 1024
_MOST_BINS, _MOST_TAPS = 128, 384
_REACH_WORDS, _SIDE_WORDS = 2, 8  # Of 8 bytes.
_TERM_INDICES = 4  # A term takes as many bytes as this many indices.

_CHUNK_ROUNDS = 2, 4  # The least and most items for a thread: enough to outweigh a box's geometry.
_MOST_LANES = BLOCK // WARP  # Threads to a pixel. A tile is then a warp's worth of pixels.
_TABLE_BYTES = 2**25  # For the backward pass's terms, however small the arrays are.


def padded(items: Sequence[Any], filler: Any = None) -> tuple[Any, ...]:
    """Return an item for each level that a launch can have."""
    return (*items, *[filler] * (MOST_LEVELS - len(items)))


def launch(module: CudaModule, kernel: str, *arguments: Any, template: Any, blocks: int) -> None:
    """Launch a kernel that spares the registers of a loop over the grid, however large that is."""
    for first in range(0, blocks, MOST_BLOCKS):
        count = min(blocks - first, MOST_BLOCKS)
        module.launch(kernel, first, *arguments, template=template, blocks=count)


def template_of(dtype: DType, index: Any, maximum: bool, all_kept: bool) -> tuple[Any, ...]:
    """Return a kernel's template arguments. Huge arrays get only the general kernel."""
    return dtype, index, maximum, all_kept and index == np.int32


class Work:
    """The sizes of a call on some maps, each of which has two axes or three."""

    def __init__(self, maps: Sequence[Array], y: Array, regions: Regions) -> None:
        self.regions = regions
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
        self.table_bytes = max(_TABLE_BYTES, y.nbytes // 2)
        self.sides = len(self.bins) * self.count

    def fill(self, y: Array) -> Any:
        """Return an empty bin's result, as a kernel takes it."""
        with np.errstate(over="ignore"):
            return arithmetic_dtype(y.dtype).type(self.regions.fill if self.maximum else 0)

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
            across=denominator(self.bins[-1]),
        )

    def bounds(self, beside: Array, index: Any) -> Array:
        """Return the array in which `note_box` marks each image's boxes, if that is worth it."""
        if self.images == 1 or self.count <= _ROUND:
            return None
        bounds = scratch(beside, (self.images, 2), index)
        bounds.fill(0)
        return bounds

    def term_tables(self, beside: Array, index: Any) -> tuple[tuple[Any, ...], bool]:
        """Return the arguments of `TermTables`, and whether every box will fit."""
        lines, budget = self.longest_side, self.table_bytes // np.dtype(index).itemsize
        by_sample = self.maximum and self.most_samples
        terms = 2 * self.most_samples if by_sample else lines + 2 * max(self.bins)
        share = min(1, budget / (self.sides * (lines + _TERM_INDICES * terms)))
        room = _ROOM(lines=int(lines * share), terms=int(terms * share))
        tables = (
            scratch(beside, (self.sides, _REACH_WORDS), np.int64),
            scratch(beside, (self.sides, _SIDE_WORDS), np.int64),
            scratch(beside, (self.sides, room.lines + 1), index),
            scratch(beside, (self.sides, room.terms, _TERM_INDICES), index),
        )
        return (*tables, room), share == 1

    def tiling(self) -> Any:
        """Divide the maps among blocks."""
        lanes = self._lanes(_PIXEL_CHANNELS)
        group_lanes = min(power_of_two_from(lanes.count.value), _MOST_LANES)
        groups, pixels = blocks_for(lanes.count.value, group_lanes), BLOCK // group_lanes
        levels: list[Any] = []
        stop = 0
        for *depth, height, width in reversed(self.sizes):
            down = blocks_for(height, pixels // _TILE_COLUMNS)
            across = blocks_for(width, _TILE_COLUMNS)
            stop += self.images * math.prod(depth) * groups * down * across
            levels.insert(0, _TILES(stop=stop, down=denominator(down), across=denominator(across)))
        return _TILING(
            group_lanes=denominator(group_lanes),
            tile_pixels=denominator(pixels),
            groups=denominator(groups),
            lanes=lanes,
            levels=padded(levels, levels[0]._replace(stop=0)),
        )
