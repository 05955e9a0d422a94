"""Binds the convolution family to cuda/convolution.cu."""

import math
from typing import Any

import numpy as np

from ..core.arrays import Array, densify
from ..core.definition import Arguments
from ..ops.columns import split_columns
from ..ops.common.layout import split_shape
from ..ops.common.windows import window_axes
from .columns import Layer, along_channels, launch_columns, module
from .common import WARP, backend, blocks_for, scratch
from .windows import describe_axes

_SLICE = 32  # Windows that one thread sums for a depthwise layer's weights, at the least.
_MOST_SLICES = 512


class _Depthwise:
    """Like `Layer`, for one channel of the elements to each group."""

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        self._elements, self._windows, self._weight = elements, windows, weight
        self._last = options["channels_last"]
        self._layer = (
            len(elements),
            options["groups"],
            len(weight) // options["groups"],
            self._last,
        )
        general = Layer(elements, windows, weight, options)
        sizes = (elements.size, windows.size, _MOST_SLICES * weight.size)
        self._geometry = describe_axes(
            elements.shape, general.axes, general.counts, self._last, sizes, rank=3
        )

    def convolve(self, bias: Array) -> None:
        """Fill the windows."""
        self._gather("depthwise", self._elements, self._windows, bias)

    def convolve_back(self, bias: Array) -> None:
        """Fill the elements with the adjoint."""
        self._gather("depthwise_adjoint", self._windows, self._elements, bias)

    def weight_gradient(self) -> None:
        """Fill the weight, taking the windows for the result's gradient."""
        weight, lanes = self._weight, 1 if self._last else WARP
        positions = self._windows.size // len(weight)
        length = max(_SLICE * lanes, blocks_for(positions, _MOST_SLICES))
        shape = (blocks_for(positions, length), weight.size // len(weight), len(weight))
        sums = scratch(weight, shape, np.promote_types(weight.dtype, np.float32))
        arguments = (self._elements, self._windows, sums, sums.size, length)
        self._launch("depthwise_gradient", arguments, sums.size * lanes)
        weight[...] = sums.sum(axis=0).T.reshape(weight.shape)

    def _gather(self, kernel: str, source: Array, target: Array, bias: Array) -> None:
        filters = densify(self._weight.reshape(len(self._weight), -1).T, target.dtype)
        self._launch(kernel, (source, filters, bias, target, target.size), target.size)

    def _launch(self, kernel: str, arguments: tuple[Any, ...], threads: int) -> None:
        module.launch(
            kernel,
            *(*arguments, self._layer, self._geometry.fields),
            template=(self._weight.dtype, self._geometry.index),
            blocks=blocks_for(threads),
        )


def _layer(
    elements: Array, windows: Array, weight: Array, options: Arguments
) -> Layer | _Depthwise:
    depthwise = split_shape(weight.shape, options["channels_last"])[1] == 1 < options["groups"]
    return (_Depthwise if depthwise else Layer)(elements, windows, weight, options)


def _convolve(
    source: Array, weight: Array, bias: Array, result: Array, adjoint: bool, options: Arguments
) -> None:
    if not (source.size and result.size):
        result[...] = (
            0 if bias is None else along_channels(bias, result.ndim, options["channels_last"])
        )
    elif adjoint:
        _layer(result, source, weight, options).convolve_back(bias)
    else:
        _layer(source, result, weight, options).convolve(bias)


def _backward(dy: Array, x: Array, weight: Array, out: Any, transposed: bool, options: Any) -> None:
    dx, dweight, dbias = out
    if dx is not None:
        _convolve(dy, weight, None, dx, not transposed, options)
    if dweight is not None and x.size and dy.size:
        _layer(*((dy, x) if transposed else (x, dy)), dweight, options).weight_gradient()
    elif dweight is not None:
        dweight.fill(0)
    if dbias is not None:
        others = range(dy.ndim - 1) if options["channels_last"] else (0, *range(2, dy.ndim))
        dbias[...] = dy.sum(axis=tuple(others), dtype=np.float64)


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


def _columns(kernel: str, x: Array, col: Array, options: Arguments) -> None:
    last = options["channels_last"]
    _, _, size, counts = split_columns(col.shape, last)
    spatial = split_shape(x.shape, last)[2]
    axes = window_axes(spatial, size, options["stride"], options["padding"], options["dilation"])
    launch_columns(kernel, x, col, axes, counts, last)


@backend.kernel("im2col")
@backend.kernel("col2im_backward")
def _im2col(x: Array, *_: Array, out: Array, **options: Any) -> None:
    _columns("im2col", x, out, options)


@backend.kernel("col2im")
@backend.kernel("im2col_backward")
def _col2im(col: Array, *_: Array, out: Array, **options: Any) -> None:
    _columns("col2im", out, col, options)


def _shift(
    x: Array, y: Array, sign: int, kernel_size: Any, dilation: Any, channels_last: bool
) -> None:
    _, channels, spatial = split_shape(x.shape, channels_last)
    each = channels // math.prod(kernel_size)
    steps = tuple(-sign * min(pair) for pair in zip(dilation, spatial, strict=True))
    by = (channels, spatial, channels_last, each, kernel_size if each else (1, 1), steps)
    module.launch("shift", x, y, y.size, by, template=(x.dtype,), blocks=blocks_for(y.size))


@backend.kernel("shift")
def _shift_forward(x: Array, *, out: Array, **options: Any) -> None:
    _shift(x, out, 1, **options)


@backend.kernel("shift_backward")
def _shift_backward(dy: Array, x: Array, *, out: Array, **options: Any) -> None:
    _shift(dy, out, -1, **options)


@backend.kernel("binarize")
@backend.kernel("quantize")
def _levels(x: Array, *, out: Array, bits: int = 0) -> None:
    steps = 2.0**bits - 1
    module.launch("levels", x, out, x.size, steps, template=(x.dtype,), blocks=blocks_for(x.size))


@backend.kernel("binarize_backward")
@backend.kernel("quantize_backward")
def _pass_through(dy: Array, x: Array, *, out: Array, **_: Any) -> None:
    out[...] = dy
