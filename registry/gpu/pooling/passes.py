"""How a pooling's windows are shared among threads, and among launches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.pooling import Window
from ...ops.common.layout import split_shape
from ...ops.common.windows import Axis, window_axes
from ..common.launching import SECTOR, WARP
from ..common.windows import Geometry, describe_windows

_WORTH_TWO_PASSES = 3  # How many times fewer loads they must need.


class Pass(NamedTuple):
    """Windows over `(planes, *spatial, channels)`, between arrays of at most `largest` elements."""

    axes: list[Axis]
    counts: list[int]
    channels: int
    largest: int

    @classmethod
    def between(cls, x: Array, y: Array, window: Window, last: bool) -> "Pass":
        """Describe a pooling. Last axes that one window covers exactly are joined into one."""
        _, channels, sizes = split_shape(x.shape, last)
        axes, counts = window_axes(sizes, *window), [*split_shape(y.shape, last)[2]]
        while len(axes) > 1 and all(map(_is_whole, axes[-2:], counts[-2:])):
            size = axes[-2].size * axes[-1].size
            axes[-2:], counts[-2:] = [Axis(size, size, size, 0, 0, 1)], [1]
        return cls(axes, counts, channels if last else 1, max(x.size, y.size))

    def geometry(self) -> Geometry:
        """Return it as kernels take it."""
        return describe_windows(self.axes, self.counts, self.channels, self.largest)

    def lanes(self, results: int) -> int:
        """Return how many threads share a window.

        One alone could read far from its neighbours, or leave most of a card idle.
        """
        axis, taps = self.axes[-1], math.prod(axis.kernel for axis in self.axes)
        is_shared = taps > results or (self.channels == 1 and axis.stride >= SECTOR)
        if not is_shared or axis.kernel < SECTOR:
            return 1
        return WARP if axis.kernel >= SECTOR * WARP else SECTOR

    def separated(self, x: Array, y: Array) -> Iterator[tuple["Pass", Array, Array]]:
        """Yield passes with their source and target: the last axis first, if that saves much."""
        *others, axis = self.axes
        size = x.size // axis.size * self.counts[-1]
        taps = math.prod(other.kernel for other in others)
        saving = y.size * taps * axis.kernel / (size * axis.kernel + y.size * taps)
        if saving < _WORTH_TWO_PASSES or size > x.size + y.size:
            yield self, x, y
            return
        rows, largest = scratch(x, size, x.dtype), max(self.largest, size)
        yield Pass([axis], self.counts[-1:], self.channels, largest), x, rows
        yield Pass(others, self.counts[:-1], self.channels * self.counts[-1], largest), rows, y


def _is_whole(axis: Axis, count: int) -> bool:
    return (count, axis.kernel, axis.before, axis.dilation) == (1, axis.size, 0, 1)
