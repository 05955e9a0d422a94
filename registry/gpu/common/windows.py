"""Window geometry, as the structs `Windows` and `Strips`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...lowering.common.declarations import Struct
from ...ops.common.windows import Axis
from .division import denominator
from .launching import BLOCK, WARP, blocks_for, index_dtype, power_of_two_from

_AXIS = Struct("common/windows.cuh", "Axis")
_WINDOWS = Struct("common/windows.cuh", "Windows")
_STRIPS = Struct("common/strips.cuh", "Strips")
_STRIP_HEIGHT = 8  # As in the header.
_UNIT_AXIS = Axis(size=1, kernel=1, stride=1, before=0, after=0, dilation=1)


class Geometry(NamedTuple):
    """The struct `Windows`, with the template arguments that go with it."""

    windows: Any
    index: Any
    rank: int

    def square_among(self, common: Collection[tuple[int, int]]) -> tuple[int, int] | None:
        """Return the windows' `(size, stride)`, if that is `common` and strips can take them."""
        forms = {(axis.kernel, axis.stride, axis.dilation) for axis in self.windows.axes}
        size, stride, dilation = forms.pop()
        suits = not forms and (self.rank, self.index, dilation) == (2, np.int32, 1)
        return (size, stride) if suits and (size, stride) in common else None

    def window_strips(self, total: int) -> Any:
        """Return the `Strips` that cover an array of `total` windows."""
        axis = self.windows.axes[0]
        return self._strips(total // axis.count, blocks_for(axis.count, _STRIP_HEIGHT))

    def element_strips(self, total: int) -> Any:
        """Return the `Strips` that cover an array of `total` elements."""
        axis = self.windows.axes[0]
        height = axis.before % axis.stride + axis.size
        return self._strips(total // axis.size, blocks_for(height, _STRIP_HEIGHT * axis.stride))

    def _strips(self, columns: int, in_column: int) -> Any:
        axis, channels = self.windows.axes[1], self.windows.channels
        across = min(power_of_two_from(channels), WARP)
        return _STRIPS(
            count=columns // channels * in_column,
            in_column=denominator(in_column),
            along=BLOCK // across,
            across=denominator(across),
            groups=denominator(blocks_for(channels, across)),
            element_row=axis.size * channels,
            window_row=axis.count * channels,
        )


def blocks_for_strips(strips: Any) -> int:
    """Return how many blocks give a thread to each of the `Strips`."""
    groups: int = strips.groups.value
    return groups * blocks_for(strips.count, strips.along)


def describe_windows(
    axes: Sequence[Axis], counts: Sequence[int], channels: int, *sizes: int
) -> Geometry:
    """Describe `counts` windows, for a kernel with arrays of `sizes`.

    `channels` lie side by side, so it is 1 for channels-first. A single axis gets one of size 1 in
    front, which saves compiling for it.
    """
    padded = [(_UNIT_AXIS, 1)] * (2 - len(axes)) + [*zip(axes, counts, strict=True)]
    windows = _WINDOWS(
        channels=channels,
        by_channels=denominator(channels),
        size=math.prod(axis.size for axis in axes),
        count=math.prod(counts),
        taps=math.prod(axis.kernel for axis in axes),
        axes=tuple(_describe_axis(axis, count) for axis, count in padded),
    )
    spans = (a.before + a.size + a.after + a.stride + a.extent + a.dilation for a in axes)
    return Geometry(windows, index_dtype(*sizes, *spans), len(padded))


def _describe_axis(axis: Axis, count: int) -> Any:
    common = math.gcd(axis.dilation, axis.stride)
    return _AXIS(
        **axis._asdict(),
        count=count,
        holder_spacing=axis.dilation // common,
        tap_spacing=axis.stride // common,
        by_size=denominator(axis.size),
        by_count=denominator(count),
        by_kernel=denominator(axis.kernel),
        by_stride=denominator(axis.stride),
        by_dilation=denominator(axis.dilation),
        by_holder_spacing=denominator(axis.dilation // common),
    )
