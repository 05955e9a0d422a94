"""A stable radix sort of bounded integer keys, which never makes the host wait."""

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ..module import CudaModule
from .division import denominator
from .launching import blocks_for, index_dtype

_module = CudaModule(SOURCES / "common/sort.cu")
_SORTING = Struct("common/sort.cuh", "Sorting")
_DIGIT_BITS, _TILE = 8, 1024  # As in sort.cuh.
_MOST_BLOCKS = 256  # Each of them adds up the counts of all.


class KeySort:
    """A sort of `count` keys, which is at least 1, from 0 to `largest`.

    Keys and positions have `dtype`, which can also hold any of `sizes`. A kernel of `blocks` blocks
    must first pass `keys`, `counts` and `sorting` to `list_keys`.
    """

    def __init__(self, beside: Array, count: int, largest: int, *sizes: int) -> None:
        self.dtype = index_dtype(count, largest, *sizes)
        span = _TILE * blocks_for(count, _TILE * _MOST_BLOCKS)
        passes = max(blocks_for(largest.bit_length(), _DIGIT_BITS), 1)
        self.blocks = blocks_for(count, span)
        self.keys = scratch(beside, count, self.dtype)
        self.counts = scratch(beside, (passes, self.blocks, 1 << _DIGIT_BITS), self.dtype)
        self.sorting = _SORTING(count=count, passes=passes, span=denominator(span))

    def run(self) -> tuple[Array, Array]:
        """Return the sorted keys, and the position that each had."""
        keys, order, passes = self.keys, None, len(self.counts)
        spare_keys, *orders = (scratch(keys, keys.size, self.dtype) for _ in range(3))
        for number in range(passes):
            next_counts = self.counts[number + 1] if number + 1 < passes else None
            _module.launch(
                "sort_by_digit",
                *(keys, order, self.counts[number], spare_keys, orders[number % 2], next_counts),
                *(number, self.sorting),
                template=(self.dtype,),
                blocks=self.blocks,
            )
            keys, spare_keys, order = spare_keys, keys, orders[number % 2]
        return keys, order
