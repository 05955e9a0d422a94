"""Binds the convolution family to pyx/convolution.pyx."""

import math
from typing import Any

import numpy as np

from ..core.arrays import Array, channels_to_last
from ..core.definition import Arguments
from ..ops.columns import split_columns
from ..ops.common.layout import split_shape
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("convolution")
_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.


def _window(options: Arguments) -> tuple[Any, ...]:
    return options["stride"], options["padding"], options["dilation"]


def _threads(windows: Array, weight: Array) -> int:
    products = windows.size * (weight.size // len(weight))
    return threads_for(windows.size + weight.size + products // _PRODUCTS_PER_ELEMENT)


def _convolve(
    source: Array, weight: Array, bias: Array, result: Array, adjoint: bool, options: Arguments
) -> None:
    if source.size and result.size:
        _compiled[result.dtype].convolve(
            *(source, weight, bias, result, _window(options), options["groups"], adjoint),
            *(options["channels_last"], _threads(source if adjoint else result, weight)),
        )
    else:
        pixels = result if options["channels_last"] else channels_to_last(result)
        pixels[...] = 0 if bias is None else bias


def _backward(dy: Array, x: Array, weight: Array, out: Any, transposed: bool, options: Any) -> None:
    dx, dweight, dbias = out
    compiled, channels_last = _compiled[dy.dtype], options["channels_last"]
    elements, windows = (dy, x) if transposed else (x, dy)
    if dx is not None:
        _convolve(dy, weight, None, dx, not transposed, options)
    if dweight is not None and x.size and dy.size:
        compiled.weight_gradient(
            *(elements, windows, dweight, _window(options), options["groups"]),
            *(channels_last, _threads(windows, weight)),
        )
    elif dweight is not None:
        dweight.fill(0)
    if dbias is not None and dy.size:
        compiled.channel_sums(dy, dbias, channels_last, threads_for(dy.size))
    elif dbias is not None:
        dbias.fill(0)


@backend.kernel("conv")
def _conv(x: Array, weight: Array, bias: Array, *, out: Array, **options: Any) -> None:
    _convolve(x, weight, bias, out, False, options)


@backend.kernel("conv_transpose")
def _conv_transpose(x: Array, weight: Array, bias: Array, *, out: Array, **options: Any) -> None:
    _convolve(x, weight, bias, out, True, options)


@backend.kernel("conv_backward")
def _conv_backward(
    dy: Array, x: Array, weight: Array, _: Array, *, out: Any, **options: Any
) -> None:
    _backward(dy, x, weight, out, False, options)


@backend.kernel("conv_transpose_backward")
def _conv_transpose_backward(
    dy: Array, x: Array, weight: Array, _: Array, *, out: Any, **options: Any
) -> None:
    _backward(dy, x, weight, out, True, options)


def _columns(x: Array, col: Array, folds: bool, options: Arguments) -> None:
    if col.size:
        _, _, kernel, counts = split_columns(col.shape, options["channels_last"])
        _compiled[x.dtype].columns(
            *(x, col, kernel, counts, _window(options), folds),
            *(options["channels_last"], threads_for(x.size + col.size)),
        )


@backend.kernel("im2col")
@backend.kernel("col2im_backward")
def _im2col(x: Array, *_: Array, out: Array, **options: Any) -> None:
    _columns(x, out, False, options)


@backend.kernel("col2im")
@backend.kernel("im2col_backward")
def _col2im(col: Array, *_: Array, out: Array, **options: Any) -> None:
    if not col.size:
        out.fill(0)
    _columns(out, col, True, options)


def _shift(
    x: Array, y: Array, sign: int, kernel_size: Any, dilation: Any, channels_last: bool
) -> None:
    if not y.size:
        return
    _, channels, spatial = split_shape(x.shape, channels_last)
    groups = math.prod(kernel_size)
    each = channels // groups
    # The last group stays where it is, like the channels after it.
    still = (groups - 1) * each
    moves = [(still, channels - still, 0, 0)]
    for group in range(groups - 1 if each else 0):
        taps = divmod(groups - 1 if group == groups // 2 else group, kernel_size[1])
        down, right = (
            sign * (size // 2 - tap) * min(step, length)
            for tap, size, step, length in zip(taps, kernel_size, dilation, spatial, strict=True)
        )
        moves.append((group * each, each, down, right))
    _compiled[x.dtype].shift(x, y, np.array(moves, np.intp), channels_last, threads_for(2 * y.size))


@backend.kernel("shift")
def _shift_forward(x: Array, *, out: Array, **options: Any) -> None:
    _shift(x, out, 1, **options)


@backend.kernel("shift_backward")
def _shift_backward(dy: Array, x: Array, *, out: Array, **options: Any) -> None:
    _shift(dy, out, -1, **options)


@backend.kernel("binarize")
@backend.kernel("quantize")
def _levels(x: Array, *, out: Array, bits: int = 0) -> None:
    if out.size:
        _compiled[x.dtype].levels(x, out, 2**bits - 1, threads_for(2 * out.size))


@backend.kernel("binarize_backward")
@backend.kernel("quantize_backward")
def _pass_through(dy: Array, x: Array, *, out: Array, **_: Any) -> None:
    out[...] = dy
