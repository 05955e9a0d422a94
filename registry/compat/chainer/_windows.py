"""Chainer's pooling and convolution. `cover_all` is `stride - 1` more padding after the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array, array_module, as_array, device_of
from ...core.definition import Arguments
from ...core.dtypes import promote
from ...ops.common.checks import Sizes, check_indices, sizes
from ...ops.common.windows import Axis


def _axes(x: Array, ksize: Any, stride: Any, pad: Any, cover_all: bool = False) -> list[Axis]:
    rank = x.ndim - 2
    if rank < 1:
        raise ValueError(f"x has shape {x.shape}, but must be (N, C, *spatial)")
    kernel, before = sizes("ksize", ksize, rank), sizes("pad", pad, rank, least=0)
    steps = kernel if stride is None else sizes("stride", stride, rank)
    after = [p + (step - 1 if cover_all else 0) for p, step in zip(before, steps, strict=True)]
    return list(map(Axis, x.shape[2:], kernel, steps, before, after, [1] * rank))


def _sliding(axes: Sequence[Axis]) -> Arguments:
    return {"stride": [a.stride for a in axes], "padding": [(a.before, a.after) for a in axes]}


def _pooling(axes: Sequence[Axis]) -> Arguments:
    return _sliding(axes) | {"kernel_size": [axis.kernel for axis in axes]}


def _any_empty_window(axes: Sequence[Axis]) -> bool:
    """Tell whether some window holds only padding, which opdeck's poolings refuse."""
    return any(axis.has_empty_window(axis.window_count()) for axis in axes)


def _with_real_windows(x: Array, axes: list[Axis], fill: float) -> tuple[Array, list[Axis]]:
    """Pad `x` itself, if that is needed."""
    if not _any_empty_window(axes):
        return x, axes
    widths = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)]
    padded = np.pad(x.astype(promote(x.dtype), copy=False), widths, constant_values=fill)
    return padded, [axis._replace(before=0, after=0) for axis in axes]


def _window_starts(beside: Array, axes: Sequence[Axis]) -> list[Array]:
    """Return where the windows of an `(N, C, *windows)` array start, as a grid for each axis."""
    module = array_module(device_of(beside))
    grids = module.ix_(*map(module.arange, beside.shape[2:]))
    return [grid * axis.stride - axis.before for grid, axis in zip(grids, axes, strict=True)]


def _spread_sizes(axes: Sequence[Axis], outsize: Any) -> tuple[int, ...]:
    if outsize is not None:
        return sizes("outsize", outsize, len(axes))
    return tuple(axis.spread_size(axis.size) for axis in axes)


def max_pooling_nd(
    x: Array,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """By `max_pool`. Indices count within each window, and a window of padding gives -inf."""
    x = as_array("x", x)
    x, axes = _with_real_windows(x, _axes(x, ksize, stride, pad, cover_all), -math.inf)
    if not return_indices:
        return ops.max_pool(x, **_pooling(axes))
    y, indices = ops.max_pool(x, **_pooling(axes), return_indices=True)
    places = np.unravel_index(indices, x.shape[2:]) if y.size else [indices] * len(axes)
    within: Any = 0
    for axis, place, start in zip(axes, places, _window_starts(y, axes), strict=True):
        within = within * axis.kernel + place - start
    return y, within


def average_pooling_nd(
    x: Array, ksize: Sizes, stride: Sizes | None = None, pad: Sizes = 0, pad_value: int | None = 0
) -> Array:
    """By `average_pool`. With a `pad_value` of None, padding is not counted."""
    if pad_value not in (0, None):
        raise ValueError(f"pad_value is {pad_value!r}, but must be 0 or None")
    x = as_array("x", x)
    axes = _axes(x, ksize, stride, pad)
    if pad_value == 0:
        x, axes = _with_real_windows(x, axes, 0)
    return ops.average_pool(x, **_pooling(axes), count_include_pad=pad_value == 0)


def average_pooling_2d(
    x: Array, ksize: Sizes, stride: Sizes | None = None, pad: Sizes = 0
) -> Array:
    """By `average_pool`."""
    return average_pooling_nd(x, ksize, stride, pad)


def unpooling_nd(
    x: Array,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    cover_all: bool = True,
) -> Array:
    """By `unpool`."""
    x = as_array("x", x)
    axes = _axes(x, ksize, stride, pad, cover_all)
    spatial = _spread_sizes(axes, outsize)
    axes = [axis._replace(size=size) for axis, size in zip(axes, spatial, strict=True)]
    if not _any_empty_window(axes):
        return ops.unpool(x, **_pooling(axes), output_size=spatial)
    padded = [axis.before + axis.size + axis.after for axis in axes]
    y = ops.unpool(x, **_pooling(axes) | {"padding": 0}, output_size=padded)
    return y[..., *(slice(axis.before, axis.before + axis.size) for axis in axes)].copy()


def upsampling_2d(
    x: Array,
    indexes: Array,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    cover_all: bool = True,
) -> Array:
    """By `max_unpool`. `indexes` count within each window; those in the padding are dropped."""
    x, indexes = as_array("x", x), as_array("indexes", indexes)
    if x.ndim != 4 or indexes.shape != x.shape or indexes.dtype.kind not in "iu":
        raise ValueError(
            f"upsampling_2d: x has shape {x.shape} and indexes is {indexes.dtype} {indexes.shape}, "
            "but they must both be (N, C, H, W), and indexes must hold integers"
        )
    axes = _axes(x, ksize, stride, pad, cover_all)
    height, width = _spread_sizes(axes, outsize)
    taps = axes[0].kernel * axes[1].kernel
    check_indices("upsampling_2d: indexes", indexes, taps, f"a window has {taps} elements")
    (tops, lefts), indexes = _window_starts(x, axes), indexes.astype(np.int64)
    rows, columns = tops + indexes // axes[1].kernel, lefts + indexes % axes[1].kernel
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    x = x if inside.all() else np.where(inside, x, x.dtype.type(0))
    return ops.max_unpool(x, inside * (rows * width + columns), output_size=(height, width))


def im2col(
    x: Array,
    ksize: Sizes,
    stride: Sizes = 1,
    pad: Sizes = 0,
    cover_all: bool = False,
    dilate: Sizes = 1,
) -> Array:
    """By `im2col`, as `(N, C * kh * kw, *windows)`."""
    x = as_array("x", x)
    col = ops.im2col(x, **_pooling(_axes(x, ksize, stride, pad, cover_all)), dilation=dilate)
    return col.reshape(len(col), math.prod(col.shape[1 : x.ndim]), *col.shape[x.ndim :])


def convolution_nd(
    x: Array,
    W: Array,
    b: Array = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    cover_all: bool = False,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Array:
    """By `conv`."""
    axes = _axes(as_array("x", x), 1, stride, pad, cover_all)
    return ops.conv(x, W, b, **_sliding(axes), dilation=dilate, groups=groups)


def convolution_2d(
    x: Array,
    W: Array,
    b: Array = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    cover_all: bool = False,
    *,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Array:
    """By `conv`."""
    return convolution_nd(x, W, b, stride, pad, cover_all, dilate, groups)


def dilated_convolution_2d(
    x: Array,
    W: Array,
    b: Array = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilate: Sizes = 1,
    cover_all: bool = False,
) -> Array:
    """By `conv`."""
    return convolution_nd(x, W, b, stride, pad, cover_all, dilate)


def depthwise_convolution_2d(
    x: Array, W: Array, b: Array = None, stride: Sizes = 1, pad: Sizes = 0
) -> Array:
    """By `conv`. `W` is `(multiplier, in, kh, kw)`."""
    W = as_array("W", W)
    if W.ndim != 4:
        raise ValueError(f"W has shape {W.shape}, but must be (multiplier, in, kh, kw)")
    weight = W.swapaxes(0, 1).reshape(W.shape[0] * W.shape[1], 1, *W.shape[2:])
    return convolution_nd(x, weight, b, stride, pad, groups=W.shape[1])


def deconvolution_nd(
    x: Array,
    W: Array,
    b: Array = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Array:
    """By `conv_transpose`."""
    return ops.conv_transpose(
        x, W, b, stride=stride, padding=pad, dilation=dilate, groups=groups, output_size=outsize
    )


def deconvolution_2d(
    x: Array,
    W: Array,
    b: Array = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    *,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Array:
    """By `conv_transpose`."""
    return deconvolution_nd(x, W, b, stride, pad, outsize, dilate, groups)


def shift(x: Array, ksize: Sizes = 3, dilate: Sizes = 1) -> Array:
    """By `shift`."""
    return ops.shift(x, kernel_size=ksize, dilation=dilate)
