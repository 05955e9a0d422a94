"""The tree of chunks in cuda/common/sum_tree.cuh, which shares out a crowded key's sum."""

from collections.abc import Iterator
from typing import Any

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import Struct
from .division import denominator
from .launching import blocks_for

_TREE = Struct("common/sum_tree.cuh", "Tree")
_LEAST_FAN = 32  # Terms to a chunk. Fewer would take more launches, and more make threads wait.


class SumTree:
    """The chunks over sorted entries, each of which has a row of `width` sums.

    Attributes:
        levels: Those rows, the lowest level's first. They take at most `room` elements, and have
            the dtype of the entries' `weights`.
    """

    def __init__(self, weights: Array, count: int, width: int, room: int) -> None:
        least_fan = max(_LEAST_FAN, blocks_for(count * width, room) + 1)
        self._count, self._width, self._fan_bits = count, width, (least_fan - 1).bit_length()
        self.levels = scratch(weights, (count // (2**self._fan_bits - 1), width), weights.dtype)

    def struct(self, threads: int) -> Any:
        """Return it as a kernel takes it, with `threads` threads to a row."""
        sizes = {"count": self._count, "width": self._width, "fan_bits": self._fan_bits}
        return _TREE(**sizes, threads=denominator(threads))

    def from_below(self) -> Iterator[tuple[Array, Array, int]]:
        """Yield the level below or None, each level, and log2 of the entries in its chunks."""
        below, free = None, self.levels
        for span_bits in range(self._fan_bits, self._count.bit_length(), self._fan_bits):
            chunks = self._count >> span_bits
            yield below, free[:chunks], span_bits
            below, free = free[:chunks], free[chunks:]
