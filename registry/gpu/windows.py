"""Window geometry in the form that cuda/windows.cuh takes."""

import math
from typing import Any, NamedTuple

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.layout import split_shape
from ..ops.windows import Axis, window_axes
from .common import index_dtype


class Windows(NamedTuple):
    """The struct `Windows`, with the template arguments that go with it."""

    fields: tuple[Any, ...]
    index: Any
    rank: int


def describe_windows(elements: Array, windows: Array, options: Arguments) -> Windows:
    """Describe the windows over `elements`, of which `windows` has an entry for each."""
    channels_last = options["channels_last"]
    batch, channels, sizes = split_shape(elements.shape, channels_last)
    counts = split_shape(windows.shape, channels_last)[2]
    axes = window_axes(
        sizes,
        options["kernel_size"],
        options["stride"],
        options["padding"],
        options.get("dilation"),
    )
    if len(axes) == 1:  # Saves compiling kernels for one axis.
        axes, counts = [Axis(1, 1, 1, 0, 0, 1), *axes], (1, *counts)
    described = tuple(
        (a.size, n, a.kernel, a.stride, a.before, a.after, a.dilation, _holder_spacing(a))
        for a, n in zip(axes, counts, strict=True)
    )
    spans = (a.before + a.size + a.after + a.stride + a.dilation for a in axes)
    return Windows(
        (batch, channels, described) if channels_last else (batch * channels, 1, described),
        index_dtype(elements.size, windows.size, *spans),
        len(axes),
    )


def _holder_spacing(axis: Axis) -> int:
    return axis.dilation // math.gcd(axis.dilation, axis.stride)
