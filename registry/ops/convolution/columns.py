"""Windows laid out as columns: `im2col`, and its adjoint `col2im`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import Sizes, flag, sizes
from ..common.layout import from_layout, join_shape, split_columns, split_shape, to_layout
from ..common.windows import (
    NAMED_PADDING,
    Axis,
    Padding,
    PaddingName,
    check_fit,
    padding_in_numbers,
    window_axes,
    window_options,
)
from ..samples import convolution as samples

# Checks and shapes


def convolution_rank(name: str, x: Spec, channels_last: bool) -> int:
    """Return the number of spatial axes, refusing any but one to three."""
    if not 3 <= x.ndim <= 5:
        form = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(f"{name} has shape {x.shape}, but must be {form} with 1 to 3 spatial axes")
    return x.ndim - 2


def sliding_options(rank: int, stride: Any, padding: Any, dilation: Any) -> Arguments:
    """Normalise the options that every op of the family has."""
    options = window_options(rank, 1, sizes("stride", stride, rank), padding)
    del options["kernel_size"]
    return options | {"dilation": sizes("dilation", dilation, rank)}


def _check_im2col(
    x: Spec, kernel_size: Any, stride: Any, padding: Any, dilation: Any, channels_last: Any
) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    rank = convolution_rank("x", x, channels_last)
    spatial = split_shape(x.shape, channels_last)[2]
    padding = padding_in_numbers(padding, spatial, kernel_size, stride, dilation)
    options = sliding_options(rank, stride, padding, dilation)
    options["kernel_size"] = sizes("kernel_size", kernel_size, rank)
    check_fit("x", window_axes(spatial, **options))
    return options | {"channels_last": channels_last}


def _columns(x: Spec, channels_last: bool, **window: Any) -> Spec:
    batch, channels, spatial = split_shape(x.shape, channels_last)
    counts = tuple(axis.window_count() for axis in window_axes(spatial, **window))
    kernel = window["kernel_size"]
    inner = counts + kernel if channels_last else kernel + counts
    return Spec(join_shape(batch, channels, inner, channels_last), x.dtype)


def _check_col2im(col: Spec, output_size: Any, channels_last: Any, **given: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    _, _, kernel, counts = split_columns((*col.shape, 0, 0)[: max(col.ndim, 2)], channels_last)
    if col.ndim not in (4, 6, 8) or 0 in kernel:
        form = "(N, *windows, *kernel, C)" if channels_last else "(N, C, *kernel, *windows)"
        raise ValueError(f"col has shape {col.shape}, but must be {form} with 1 to 3 spatial axes")
    options = sliding_options(len(kernel), **given)
    spatial = sizes("output_size", output_size, len(kernel), least=0)
    expected = tuple(axis.window_count() for axis in window_axes(spatial, kernel, **options))
    if expected != counts:
        raise ValueError(
            f"output_size {spatial} has {expected} windows of {kernel}, but col, of shape "
            f"{col.shape}, holds {counts}"
        )
    return options | {"output_size": spatial, "channels_last": channels_last}


def _folded(col: Spec, output_size: tuple[int, ...], channels_last: bool) -> Spec:
    batch, channels, _, _ = split_columns(col.shape, channels_last)
    return Spec(join_shape(batch, channels, output_size, channels_last), col.dtype)


# What the references share, convolution's too. It works on (N, C, *spatial).


def _taps_along(axis: Axis, count: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each tap that is on the data in any window, with those windows and its places."""
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.before
        first = max(-(shift // axis.stride), 0)
        stop = min(-((shift - axis.size) // axis.stride), count)
        if first < stop:
            places = slice(first * axis.stride + shift, stop * axis.stride + shift, axis.stride)
            yield tap, slice(first, stop), places


def _each_tap(axes: Sequence[Axis], counts: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """Yield, for each tap of the kernel, where its values are in the columns and in the data."""
    for along in itertools.product(*map(_taps_along, axes, counts)):
        tap, windows, places = zip(*along, strict=True)
        yield np.s_[:, :, *tap, *windows], np.s_[:, :, *places]


def unfold(x: Array, axes: Sequence[Axis], counts: Sequence[int]) -> Array:
    """Return `(N, C, *kernel, *counts)`."""
    col = np.zeros((*x.shape[:2], *(axis.kernel for axis in axes), *counts), x.dtype)
    for windows, places in _each_tap(axes, counts) if col.size else ():
        col[windows] = x[places]
    return col


def fold(col: Array, axes: Sequence[Axis]) -> Array:
    """Return the adjoint of `unfold`."""
    x = np.zeros((*col.shape[:2], *(axis.size for axis in axes)), col.dtype)
    for windows, places in _each_tap(axes, col.shape[-len(axes) :]) if col.size else ():
        x[places] += col[windows]
    return x


def _exchange_halves(col: Array) -> Array:
    """Exchange the kernel's axes with the windows', whose order depends on the layout."""
    rank = col.ndim // 2 - 1
    return col.transpose(0, 1, *range(2 + rank, col.ndim), *range(2, 2 + rank))


def _im2col(x: Array, kernel: Any, channels_last: bool, **window: Any) -> Array:
    x = from_layout(x, channels_last)
    axes = window_axes(x.shape[2:], kernel, **window)
    col = unfold(x, axes, [axis.window_count() for axis in axes])
    return to_layout(_exchange_halves(col), True) if channels_last else col


def _col2im(col: Array, spatial: Any, channels_last: bool, **window: Any) -> Array:
    axes = window_axes(spatial, split_columns(col.shape, channels_last)[2], **window)
    col = _exchange_halves(from_layout(col, True)) if channels_last else col
    return to_layout(fold(col, axes), channels_last)


# The ops


@op(
    check=_check_im2col,
    outputs=_columns,
    tolerance=0,
    per_sample="x",
    samples=samples.im2col,
    workload=samples.feature_map,
)
@added(api=2, cases=NAMED_PADDING, samples=samples.im2col_padded_by_name)
def im2col(
    x: Array,
    *,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    channels_last: bool = False,
) -> Array:
    """Copy out every window, with zeros for the padding.

    Args:
        x: `(N, C, *spatial)`, with one to three spatial axes.
        kernel_size: The window's size.
        stride: The distance between windows.
        padding: Added on both sides, or `(before, after)` for each axis. "valid" is none,
            and "same" gives `ceil(n / stride)` windows, with the odd pad after.
        dilation: The distance between a window's elements.
        channels_last: Whether the channel axis is the last one. Only this gets the channels-last
            kernel: a transposed view is copied.

    Returns:
        `(N, C, *kernel, *windows)`, or channels-last `(N, *windows, *kernel, C)`.

    Example:
        >>> im2col([[[1.0, 2.0, 3.0]]], kernel_size=2)
        array([[[[1., 2.],
                 [2., 3.]]]])
    """
    return _im2col(x, kernel_size, channels_last, stride=stride, padding=padding, dilation=dilation)


@im2col.backward(wrt="x", roles={"x": "shape"}, tolerance=16, error_scale="absolute")
def im2col_backward(dy: Array, x: Array, *, kernel_size: Sizes, **options: Any) -> Array:
    """Add each window of `dy` back where it came from."""
    return _col2im(dy, split_shape(x.shape, options["channels_last"])[2], **options)


@op(
    check=_check_col2im,
    outputs=_folded,
    per_sample="col",
    error_scale="absolute",
    samples=samples.col2im,
    workload=samples.feature_columns,
)
def col2im(
    col: Array,
    *,
    output_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    channels_last: bool = False,
) -> Array:
    """Add every window back into its place: the adjoint of `im2col`.

    Args:
        col: `(N, C, *kernel, *windows)`, or channels-last `(N, *windows, *kernel, C)`.
        output_size: Spatial sizes that have as many windows as `col` holds.
        stride: The distance between windows.
        padding: Cut from both sides, or `(before, after)` for each axis.
        dilation: The distance between a window's elements.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *output_size)`.

    Example:
        >>> col2im([[[[1.0, 2.0], [2.0, 3.0]]]], output_size=3)
        array([[[1., 4., 3.]]])
    """
    return _col2im(
        col, output_size, channels_last, stride=stride, padding=padding, dilation=dilation
    )


@col2im.backward(wrt="col", roles={"col": "shape"}, tolerance=0)
def col2im_backward(dy: Array, col: Array, *, output_size: Sizes, **options: Any) -> Array:
    """Copy out every window of `dy`."""
    return _im2col(dy, split_columns(col.shape, options["channels_last"])[2], **options)
