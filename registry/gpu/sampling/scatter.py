"""The scatter of an interpolation's gradient, for every op that samples a map at given points."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ..common.conversion import filling
from ..common.division import denominator
from ..common.launching import blocks_for, even_runs, index_dtype
from ..common.sort import KeySort
from ..common.sum_tree import SumTree
from ..common.vectors import VECTOR, vector_width
from ..module import CudaModule, table_of

_module = CudaModule(SOURCES / "sampling/scatter.cu")
_LEVEL = Struct("sampling/scatter.cuh", "MapLevel")
_LISTING = Struct("sampling/scatter.cuh", "Listing")
_MAPS = Struct("sampling/scatter.cu", "ScatterMaps")
_INDICES_PER_POINT = 5  # Two keys, two positions and a pick.
_QUADS_EACH = 4  # They share the walk through a pixel's cells.
_LEAST_RANKS = 4  # Their quads fill two sectors.
_TREE_SHARE = 8  # The tree's sums take at most an eighth of the scratch memory.


def level_table(shapes: Sequence[Sequence[int]], beside: Array) -> Array:
    """Return a `MapLevel` for each `(height, width)` of a pyramid, on the device of `beside`."""
    fields, pixels, cells = [], 0, 0
    for height, width in shapes:
        fields.append(_LEVEL(height=height, width=width, first_pixel=pixels, first_cell=cells))
        pixels, cells = pixels + height * width, cells + (height + 1) * (width + 1)
    return table_of([*itertools.chain(*fields)], beside)


class Scatter:
    """The maps that points send their gradients to. None of their sizes may be 0.

    Args:
        shapes: The two or three sizes of a map, or the `(height, width)` of each of its levels.
        channels: Those of one map.
        groups: The maps in an image, each of which has its own points.
        channels_last: Whether the maps are `(images, pixels, groups, channels)`, and not
            `(images, groups, channels, pixels)`.
        taps: The pixels that a point reaches along an axis: 2, or 1 if there are no levels.
        levels: Their `level_table`, if there are several.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        channels: int,
        *,
        groups: int = 1,
        channels_last: bool,
        taps: int = 2,
        levels: Array = None,
    ) -> None:
        self._shapes, self._channels, self._groups = shapes, channels, groups
        self._last, self._levels = channels_last, levels
        self._corners: int = taps ** len(shapes[0])
        # A thread takes several quads if they are whole, and leave neighbours to load with it.
        least = _QUADS_EACH * VECTOR
        has_many = channels % least == 0 and (channels >= _LEAST_RANKS * least or not channels_last)
        self._quads = _QUADS_EACH if has_many else 1
        self._ranks = blocks_for(channels, self._quads * VECTOR)
        self._row = self._corners * self._ranks * self._quads * VECTOR  # of the tree
        self._pixels = sum(map(math.prod, shapes))
        self._cells = sum(math.prod(size + taps - 1 for size in shape) for shape in shapes)

    def run(
        self,
        line_up: Callable[..., None],
        points: int,
        source: Array,
        source_step: int,
        target: Array,
        *,
        limit: int,
        largest: int = 0,
        adds: bool = False,
    ) -> None:
        """Fill the maps with the sums of what the points send them.

        Args:
            line_up: Launches the op's kernel, as `line_up(*arguments, template=, blocks=)`. The
                arguments are those of `line_up_points`, and the template is its `R` and `I`.
            points: How many there are, which is at least 1.
            source: The gradients of their samples.
            source_step: The step between one point's channels there. If it is 1, each pick must be
                a multiple of `channels`.
            target: The maps, in the dtype of `source` or in its arithmetic dtype.
            limit: The bytes of scratch memory. More points than fit are taken in rounds.
            largest: The largest other number that the op's kernel needs `I` to hold.
            adds: Whether to add to what `target` holds, which must have the arithmetic dtype.
        """
        real = arithmetic_dtype(source.dtype)
        cells = target.size // (self._pixels * self._channels) * self._cells
        room = max(limit // (_TREE_SHARE * real.itemsize), self._row)
        sizes = (points * self._corners, source.size, target.size, largest, room)
        index_size = index_dtype(cells, *sizes)().itemsize
        free = max(limit - room * real.itemsize - cells * index_size, limit // 4)
        point_bytes = _INDICES_PER_POINT * index_size + self._corners * real.itemsize
        is_one_round = points * point_bytes <= free
        if not is_one_round and target.dtype != real:
            free = max(free - target.size * real.itemsize, limit // 4)
        with filling(target, target.dtype if is_one_round else real) as sums:
            for first, stop in even_runs(points, free // point_bytes):
                sort = KeySort(source, stop - first, cells, *sizes)
                lined_up = self._line_up(line_up, sort, first, cells, real)
                self._sum(source, source_step, *lined_up, sums, adds or first > 0, room)
                del sort, lined_up

    def _line_up(
        self, line_up: Callable[..., None], sort: KeySort, first: int, cells: int, real: Any
    ) -> tuple[Array, Array, Array, Array]:
        """Sort some points. Return their keys, each cell's start, and their picks and weights."""
        count, template = sort.keys.size, (real, sort.dtype)
        listing = _LISTING(first=first, cells=self._cells, all=cells, sorting=sort.sorting)
        unsorted = sort.keys, sort.counts, None, None, None, None
        line_up(*unsorted, listing, template=template, blocks=sort.blocks)
        keys, order = sort.run()
        starts, picks = scratch(keys, cells + 1, sort.dtype), scratch(keys, count, sort.dtype)
        weights = scratch(keys, (self._corners, count), real)
        arrays = keys, None, order, starts, picks, weights
        line_up(*arrays, listing, template=template, blocks=blocks_for(count + cells + 1))
        return keys, starts, picks, weights

    def _sum(
        self,
        source: Array,
        source_step: int,
        keys: Array,
        starts: Array,
        picks: Array,
        weights: Array,
        target: Array,
        adds: bool,
        room: int,
    ) -> None:
        height, width = self._shapes[0][-2:]
        maps = _MAPS(
            channels=self._channels,
            channels_last=self._last,
            source_step=source_step,
            corners=self._corners,
            cells=self._cells,
            level_count=len(self._shapes),
            groups=denominator(self._groups),
            ranks=denominator(self._ranks),
            pixels=denominator(self._pixels),
            height=denominator(height),
            width=denominator(width),
        )
        are_vectors = vector_width(self._channels, source, target) == VECTOR
        packed = self._last and source_step == 1 and are_vectors
        row_threads = self._corners * self._ranks
        chunks = SumTree(weights, keys.size, self._row, room)
        tree = chunks.struct(row_threads)
        for below, level, span_bits in chunks.from_below():
            _module.launch(
                "sum_point_chunks",
                *(source, keys, picks, weights, below, level, span_bits, tree, maps),
                template=(source.dtype, keys.dtype, packed, self._quads),
                blocks=blocks_for(len(level) * row_threads),
            )
        threads = target.size // self._channels * self._ranks
        _module.launch(
            "sum_pixels",
            *(source, starts, picks, weights, chunks.levels, self._levels, target, adds),
            *(threads, tree, maps),
            template=(source.dtype, target.dtype, keys.dtype, packed, self._quads),
            blocks=blocks_for(threads),
        )
