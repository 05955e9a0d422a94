"""Window geometry, as the struct `Windows`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...lowering.common.declarations import Struct
from ...ops.common.layout import split_shape
from ...ops.common.windows import Axis
from .launching import index_dtype

_AXIS = Struct("common/windows.cuh", "Axis")
_WINDOWS = Struct("common/windows.cuh", "Windows")
_UNIT_AXIS = Axis(size=1, kernel=1, stride=1, before=0, after=0, dilation=1)


class Geometry(NamedTuple):
    """The struct `Windows`, with the template arguments that go with it."""

    windows: Any
    index: Any
    rank: int


def describe_windows(
    shape: tuple[int, ...],
    axes: Sequence[Axis],
    counts: Sequence[int],
    channels_last: bool,
    sizes: Sequence[int],
    rank: int,
) -> Geometry:
    """Describe `counts` windows over elements of `shape`, for a kernel with arrays of `sizes`.

    Axes of size 1 are put in front until there are `rank`, which saves compiling for fewer.
    """
    batch, channels, _ = split_shape(shape, channels_last)
    padded = [(_UNIT_AXIS, 1)] * (rank - len(axes)) + [*zip(axes, counts, strict=True)]
    windows = _WINDOWS(
        planes=batch if channels_last else batch * channels,
        channels=channels if channels_last else 1,
        axes=tuple(_describe_axis(axis, count) for axis, count in padded),
    )
    spans = (abs(a.before) + a.size + a.after + a.stride + a.extent + a.dilation for a in axes)
    return Geometry(windows, index_dtype(*sizes, *spans), len(padded))


@functools.lru_cache(maxsize=1024)
def _describe_axis(axis: Axis, count: int) -> Any:
    spacing = axis.dilation // math.gcd(axis.dilation, axis.stride)
    return _AXIS(**axis._asdict(), count=count, holder_spacing=spacing)
