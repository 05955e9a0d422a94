"""Shifts: a depthwise layer whose filters each have a single 1."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import Sizes, flag, sizes
from ..common.layout import from_layout, to_layout
from ..samples import convolution as samples


def _check_shift(x: Spec, kernel_size: Any, dilation: Any, channels_last: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    if x.ndim != 4:
        form = "(N, H, W, C)" if channels_last else "(N, C, H, W)"
        raise ValueError(f"x has shape {x.shape}, but must be {form}")
    kernel = sizes("kernel_size", kernel_size, 2)
    if not all(size % 2 for size in kernel):
        raise ValueError(f"kernel_size is {kernel}, but must be odd")
    dilation = sizes("dilation", dilation, 2)
    return {"kernel_size": kernel, "dilation": dilation, "channels_last": channels_last}


def _shifted(x: Array, sign: int, kernel_size: Any, dilation: Any, channels_last: bool) -> Array:
    x = from_layout(x, channels_last)
    groups = math.prod(kernel_size)
    each = x.shape[1] // groups
    y = x.copy()
    for group in range(groups if each else 0):
        place = {groups // 2: groups - 1, groups - 1: groups // 2}.get(group, group)
        moved = x[:, group * each : (group + 1) * each]
        for axis, tap, size, step in zip(
            (2, 3), divmod(place, kernel_size[1]), kernel_size, dilation, strict=True
        ):
            length = x.shape[axis]
            sources = np.arange(length) + max(min(sign * (size // 2 - tap) * step, length), -length)
            inside = np.expand_dims((sources >= 0) & (sources < length), tuple(range(1, 4 - axis)))
            moved = np.where(inside, moved.take(sources % max(length, 1), axis=axis), 0)
        y[:, group * each : (group + 1) * each] = moved
    return to_layout(y, channels_last)


@op(
    check=_check_shift,
    outputs=lambda x: x,
    layout="x",
    tolerance=0,
    per_sample="x",
    samples=samples.shift,
    workload=samples.activations,
)
def shift(
    x: Array, *, kernel_size: Sizes = 3, dilation: Sizes = 1, channels_last: bool = False
) -> Array:
    """Move each group of channels its own way, filling with zeros: a depthwise layer with no sums.

    Each group has `C // (kh * kw)` channels. Group `g` moves down and right by
    `(g // kw - kh // 2, g % kw - kw // 2) * dilation`, except that the centre group and the last
    are exchanged. Channels that are left over do not move.

    Args:
        x: `(N, C, H, W)`.
        kernel_size: `(kh, kw)`, both odd.
        dilation: Multiplies the moves.
        channels_last: Whether the channel axis is the last one.

    Returns:
        An array shaped like `x`.

    Example:
        >>> shift([[[[1.0, 2.0, 3.0]]] * 3], kernel_size=(1, 3))[0, :, 0]
        array([[2., 3., 0.],
               [0., 1., 2.],
               [1., 2., 3.]])
    """
    return _shifted(x, 1, kernel_size, dilation, channels_last)


@shift.backward(wrt="x", roles={"x": "shape"})
def shift_backward(dy: Array, x: Array, **options: Any) -> Array:
    """Move each group of `dy` back."""
    return _shifted(dy, -1, **options)
