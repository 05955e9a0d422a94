"""Window geometry in the form that cuda/windows.cuh takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.common.layout import split_shape
from ..ops.common.windows import Axis, window_axes
from .common import index_dtype


class Windows(NamedTuple):
    """The struct `Windows`, with the template arguments that go with it."""

    fields: tuple[Any, ...]
    index: Any
    rank: int


def describe_windows(elements: Array, windows: Array, options: Arguments) -> Windows:
    """Describe a pooling's windows over `elements`, of which `windows` has an entry for each."""
    last = options["channels_last"]
    sizes, counts = (split_shape(array.shape, last)[2] for array in (elements, windows))
    axes = window_axes(
        sizes,
        options["kernel_size"],
        options["stride"],
        options["padding"],
        options.get("dilation"),
    )
    return describe_axes(elements.shape, axes, counts, last, (elements.size, windows.size), rank=2)


def describe_axes(
    shape: tuple[int, ...],
    axes: Sequence[Axis],
    counts: Sequence[int],
    channels_last: bool,
    sizes: Sequence[int],
    rank: int,
) -> Windows:
    """Describe `counts` windows over elements of `shape`, for a kernel with arrays of `sizes`.

    Axes of size 1 are put in front until there are `rank`, which saves compiling for fewer.
    """
    batch, channels, _ = split_shape(shape, channels_last)
    padded = [(Axis(1, 1, 1, 0, 0, 1), 1)] * (rank - len(axes)) + [*zip(axes, counts, strict=True)]
    described = tuple(
        (a.size, n, a.kernel, a.stride, a.before, a.after, a.dilation, _holder_spacing(a))
        for a, n in padded
    )
    spans = (abs(a.before) + a.size + a.after + a.stride + a.extent + a.dilation for a in axes)
    return Windows(
        (batch, channels, described) if channels_last else (batch * channels, 1, described),
        index_dtype(*sizes, *spans),
        len(padded),
    )


def _holder_spacing(axis: Axis) -> int:
    return axis.dilation // math.gcd(axis.dilation, axis.stride)
