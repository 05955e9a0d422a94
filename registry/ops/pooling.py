"""Pooling and unpooling, over any number of spatial axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import Op, op
from .common.checks import Sizes, check_indices, counted, flag, sizes
from .common.layout import from_layout, resized, spatial_rank, split_shape, to_layout
from .common.windows import (
    NAMED_PADDING,
    Axis,
    Padding,
    PaddingName,
    check_fit,
    check_no_empty_window,
    each_tap,
    flatten_planes,
    padding_in_numbers,
    window_axes,
    window_options,
)
from .samples import pooling as samples

# Checks and shapes


def _windows(
    x: Spec | Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    channels_last: bool,
    **_flags: bool,
) -> tuple[list[Axis], list[int]]:
    """Return the axes of a pooling over `x`, and the number of windows on each."""
    _, _, spatial = split_shape(x.shape, channels_last)
    axes = window_axes(spatial, kernel_size, stride, padding, dilation)
    return axes, [axis.window_count(ceil_mode) for axis in axes]


def _check_pool(
    x: Spec, kernel_size: Any, stride: Any, padding: Any, dilation: Any, **flags: Any
) -> Arguments:
    options: Arguments = {name: flag(name, value) for name, value in flags.items()}
    rank = spatial_rank("x", x, options["channels_last"])
    spatial = split_shape(x.shape, options["channels_last"])[2]
    padding = padding_in_numbers(padding, spatial, kernel_size, stride, dilation)
    options |= window_options(rank, kernel_size, stride, padding)
    options["dilation"] = sizes("dilation", dilation, rank)
    axes, counts = _windows(x, **options)
    check_fit("x", axes, options["ceil_mode"])
    check_no_empty_window(axes, counts)
    return options


def _window(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Arguments:
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}


def _pooled(x: Spec, **options: Any) -> Spec:
    _, counts = _windows(x, **options)
    return resized(x, counts, options["channels_last"])


def _max_pooled(x: Spec, return_indices: bool, **options: Any) -> Spec | tuple[Spec, Spec]:
    y = _pooled(x, **options)
    if not return_indices:
        return y
    needs_int64 = math.prod(split_shape(x.shape, options["channels_last"])[2]) > 2**31
    return y, Spec(y.shape, np.int64 if needs_int64 else np.int32)


def _check_same_shape(name: str, values: Spec, indices: Spec) -> None:
    if indices.shape != values.shape:
        raise ValueError(f"indices has shape {indices.shape}, but {name} has shape {values.shape}")


def _check_in_plane(indices: Array, spatial: Sequence[int]) -> None:
    plane = math.prod(spatial)
    check_indices("indices", indices, plane, f"the plane has {counted(plane, 'position')}")


def _check_max_unpool(x: Spec, indices: Spec, output_size: Any, channels_last: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    rank = spatial_rank("x", x, channels_last)
    _check_same_shape("x", x, indices)
    return {
        "output_size": sizes("output_size", output_size, rank, 0),
        "channels_last": channels_last,
    }


def _check_unpool(x: Spec, output_size: Any, channels_last: Any, **given: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    rank = spatial_rank("x", x, channels_last)
    options = window_options(rank, **given)
    _, _, counts = split_shape(x.shape, channels_last)
    if output_size is None:
        unsized = zip(window_axes((0,) * rank, **options), counts, strict=True)
        spatial = tuple(max(axis.spread_size(count), 0) for axis, count in unsized)
    else:
        spatial = sizes("output_size", output_size, rank, least=0)
    axes = window_axes(spatial, **options)
    if output_size is not None:
        for number, (axis, count) in enumerate(zip(axes, counts, strict=True)):
            if count not in (axis.window_count(), axis.window_count(ceil_mode=True)):
                raise ValueError(
                    f"output_size is {axis.size} on spatial axis {number}, which pools back to "
                    f"{axis.window_count()}, but x has {count} there; {axis.spread_size(count)} "
                    "would fit"
                )
    check_no_empty_window(axes, counts)
    return options | {"output_size": spatial, "channels_last": channels_last}


def _unpooled(x: Spec, output_size: tuple[int, ...], channels_last: bool) -> Spec:
    return resized(x, output_size, channels_last)


# What the references share. All of it works on (N, C, *spatial).


def _sum_windows(x: Array, axes: Sequence[Axis], counts: Sequence[int]) -> Array:
    planes = flatten_planes(x)
    total = np.zeros((*x.shape[:2], math.prod(counts)), x.dtype)
    for present, position in each_tap(axes, counts):
        total += np.where(present, planes[..., position], 0)
    return total.reshape(*x.shape[:2], *counts)


def _spread_windows(y: Array, axes: Sequence[Axis]) -> Array:
    spatial = [axis.size for axis in axes]
    total = np.zeros((*y.shape[:2], math.prod(spatial)), y.dtype)
    for present, position in each_tap(axes, y.shape[2:]):
        elements: Any = np.s_[..., position[present]]
        np.add.at(total, elements, flatten_planes(y)[..., present])
    return total.reshape(*y.shape[:2], *spatial)


def _scatter(values: Array, indices: Array, spatial: Any) -> Array:
    batch, channels = values.shape[:2]
    total = np.zeros((batch, channels, math.prod(spatial)), values.dtype)
    image, channel, _ = np.ogrid[:batch, :channels, :1]
    np.add.at(total, (image, channel, flatten_planes(indices)), flatten_planes(values))
    return total.reshape(batch, channels, *spatial)


def _divisors(axes: Sequence[Axis], counts: Sequence[int], count_include_pad: bool) -> Array:
    def along(axis: Axis, count: int) -> Array:
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        return axis.taps(np.arange(count), low, high)[1].astype(np.float64)

    return functools.reduce(np.multiply.outer, map(along, axes, counts))


# The ops


@op(
    check=_check_pool,
    outputs=_max_pooled,
    layout="x",
    tolerance=0,
    per_sample="x",
    window=_window,
    samples=functools.partial(samples.pool, return_indices=True),
    workload=samples.stem,
)
@added(api=2, cases=NAMED_PADDING, samples=samples.pool_padded_by_name)
@added(api=2, samples=samples.large_pool)
def max_pool(
    x: Array,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channels_last: bool = False,
) -> Array:
    """Take the largest value of each window.

    The first of equal values wins, and so does the first NaN. Padding never wins.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes.
        kernel_size: The window's size.
        stride: The distance between windows; by default `kernel_size`.
        padding: Added on both sides, or `(before, after)` for each axis. "valid" is none,
            and "same" gives `ceil(n / stride)` windows, with the odd pad after. Every
            window must still hold a real element.
        dilation: The distance between a window's elements.
        ceil_mode: Round the number of windows up, but drop one that would start past the data.
        return_indices: Also return where each maximum is.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *windows)`; with `return_indices`, a pair of that and the flat positions within a
        channel's plane, which are int32 unless the plane needs int64.

    Example:
        >>> max_pool([[[1.0, 9.0, 2.0, 3.0]]], kernel_size=2, return_indices=True)
        (array([[[9., 3.]]]), array([[[1, 3]]], dtype=int32))
    """
    axes, counts = _windows(x, kernel_size, stride, padding, dilation, ceil_mode, channels_last)
    planes = flatten_planes(from_layout(x, channels_last))
    best = np.full((*planes.shape[:2], math.prod(counts)), -np.inf, x.dtype)
    winners = np.full(best.shape, -1)
    for present, position in each_tap(axes, counts):
        value = planes[..., position]
        better = (winners < 0) | (value > best) | (np.isnan(value) & ~np.isnan(best))
        best = np.where(present & better, value, best)
        winners = np.where(present & better, position, winners)
    y, indices = (
        to_layout(a.reshape(*a.shape[:2], *counts), channels_last) for a in (best, winners)
    )
    return (y, indices) if return_indices else y


def _keep_indices(
    pool: Op[..., Any], return_indices: bool, **arguments: Any
) -> tuple[Any, Arguments]:
    y, indices = pool(**arguments, return_indices=True)
    return (y, indices) if flag("return_indices", return_indices) else y, {"indices": indices}


@max_pool.backward(
    wrt="x",
    forward=_keep_indices,
    roles={"x": "shape", "indices": "index"},
    check=lambda dy, indices: _check_same_shape("dy", dy, indices),
    check_values=lambda x, indices, channels_last: _check_in_plane(
        indices, split_shape(x.shape, channels_last)[2]
    ),
    tolerance=16,
    error_scale="absolute",
)
def max_pool_backward(dy: Array, x: Array, indices: Array, *, channels_last: bool) -> Array:
    """Add each element of `dy` at its window's maximum. `indices` must be `max_pool`'s own."""
    dy, x, indices = (from_layout(array, channels_last) for array in (dy, x, indices))
    return to_layout(_scatter(dy, indices, x.shape[2:]), channels_last)


@op(
    check=_check_pool,
    outputs=_pooled,
    layout="x",
    per_sample="x",
    window=_window,
    error_scale="absolute",
    samples=functools.partial(samples.pool, count_include_pad=False),
    workload=samples.stem,
)
@added(api=2, cases=NAMED_PADDING, samples=samples.pool_padded_by_name)
@added(api=2, samples=samples.large_pool)
def average_pool(
    x: Array,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> Array:
    """Take the mean of each window.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes.
        kernel_size: The window's size.
        stride: The distance between windows; by default `kernel_size`.
        padding: Added on both sides, or `(before, after)` for each axis. "valid" is none,
            and "same" gives `ceil(n / stride)` windows, with the odd pad after. Every
            window must still hold a real element.
        dilation: The distance between a window's elements.
        ceil_mode: Round the number of windows up, but drop one that would start past the data.
            What hangs over the padding is never counted.
        count_include_pad: Whether padding counts as zeros, or is left out of the mean.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *windows)`.

    Example:
        >>> average_pool([[[1.0, 2.0, 3.0, 4.0, 5.0]]], kernel_size=2, ceil_mode=True)
        array([[[1.5, 3.5, 5. ]]])
    """
    axes, counts = _windows(x, kernel_size, stride, padding, dilation, ceil_mode, channels_last)
    total = _sum_windows(from_layout(x, channels_last), axes, counts)
    return to_layout(total / _divisors(axes, counts, count_include_pad), channels_last)


@average_pool.backward(wrt="x", roles={"x": "shape"}, error_scale="absolute")
def average_pool_backward(dy: Array, x: Array, *, count_include_pad: bool, **options: Any) -> Array:
    """Share each element of `dy` out over its window."""
    axes, counts = _windows(x, **options)
    shares = from_layout(dy, options["channels_last"]) / _divisors(axes, counts, count_include_pad)
    return to_layout(_spread_windows(shares, axes), options["channels_last"])


@op(
    check=_check_max_unpool,
    check_values=lambda indices, output_size: _check_in_plane(indices, output_size),
    outputs=_unpooled,
    roles={"indices": "index"},
    layout="x",
    per_sample=("x", "indices"),
    error_scale="absolute",
    samples=samples.max_unpool,
    workload=samples.indexed_decoder,
)
def max_unpool(
    x: Array, indices: Array, *, output_size: Sizes, channels_last: bool = False
) -> Array:
    """Put each value at its index, in a plane of zeros. Values with the same index add up.

    This is the gradient of `max_pool`, and its own gradient is `max_pool`'s second derivative.

    Args:
        x: `(N, C, *spatial)`.
        indices: Shaped like `x`: flat positions within a channel's plane, as `max_pool` gives.
        output_size: The plane's spatial sizes.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *output_size)`.

    Example:
        >>> max_unpool([[[9.0, 9.0]]], [[[1, 1]]], output_size=3)
        array([[[ 0., 18.,  0.]]])
    """
    x, indices = from_layout(x, channels_last), from_layout(indices, channels_last)
    return to_layout(_scatter(x, indices, output_size), channels_last)


@max_unpool.backward(wrt="x", roles={"x": "shape"}, tolerance=0)
def max_unpool_backward(dy: Array, x: Array, indices: Array, *, channels_last: bool) -> Array:
    """Gather `dy` at the indices."""
    dy, indices = from_layout(dy, channels_last), from_layout(indices, channels_last)
    gathered = np.take_along_axis(flatten_planes(dy), flatten_planes(indices), axis=2)
    return to_layout(gathered.reshape(indices.shape), channels_last)


@op(
    check=_check_unpool,
    outputs=_unpooled,
    layout="x",
    per_sample="x",
    error_scale="absolute",
    samples=samples.unpool,
    workload=samples.decoder,
)
@added(api=2, samples=samples.large_pool)
def unpool(
    x: Array,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    output_size: Sizes | None = None,
    channels_last: bool = False,
) -> Array:
    """Spread each value over its window. Where windows overlap, the values add up.

    With the default stride, this is nearest-neighbour upsampling.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes.
        kernel_size: The window's size.
        stride: The distance between windows; by default `kernel_size`.
        padding: Cut from both sides, or `(before, after)` for each axis.
        output_size: Any size that pools back to that of `x`, rounding either way. By default
            `stride * (n - 1) + kernel_size - before - after`.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *output_size)`.

    Example:
        >>> unpool([[[1.0, 2.0]]], kernel_size=2, stride=1)
        array([[[1., 3., 2.]]])
    """
    axes = window_axes(output_size, kernel_size, stride, padding)
    return to_layout(_spread_windows(from_layout(x, channels_last), axes), channels_last)


@unpool.backward(wrt="x", roles={"x": "shape"}, error_scale="absolute")
def unpool_backward(
    dy: Array, x: Array, *, output_size: Sequence[int], channels_last: bool, **window: Any
) -> Array:
    """Sum `dy` over each window."""
    _, _, counts = split_shape(x.shape, channels_last)
    total = _sum_windows(from_layout(dy, channels_last), window_axes(output_size, **window), counts)
    return to_layout(total, channels_last)
