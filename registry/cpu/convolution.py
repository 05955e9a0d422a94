"""The CPU's primitives for the convolution family."""

import math
import operator

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..lowering.convolution import Convolution
from ..ops.common.layout import split_shape
from .builds import backend, kernels
from .replay import replayed
from .threads import threads_for

_window = operator.itemgetter("stride", "padding", "dilation")
_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.


def _threads(windows: Array, weight: Array) -> int:
    products = windows.size * (weight.size // weight.shape[0])
    return threads_for(windows.size + weight.size + products // _PRODUCTS_PER_ELEMENT)


def _moves(shape: tuple[int, ...], sign: int, layer: Arguments) -> Array:
    """Return the first channel, the count, and the moves down and right, of each shifted group."""
    _, channels, spatial = split_shape(shape, layer["channels_last"])
    kernel_size, dilation = layer["kernel_size"], layer["dilation"]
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
    return np.array(moves, np.intp)


class _Convolution(Convolution):
    def convolve(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        kernels[y.dtype].convolve(
            *(x, weight, bias, y, *_window(layer), layer["groups"], transposed),
            *(layer["algorithm"] == "direct", layer["channels_last"]),
            _threads(x if transposed else y, weight),
        )

    def weight_gradient(
        self, elements: Array, windows: Array, dweight: Array, layer: Arguments
    ) -> None:
        kernels[dweight.dtype].weight_gradient(
            *(elements, windows, dweight, *_window(layer), layer["groups"]),
            *(layer["channels_last"], _threads(windows, dweight)),
        )

    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        kernels[dy.dtype].bias_gradient(dy, dbias, channels_last, threads_for(dy.size))

    def columns(self, x: Array, col: Array, folds: bool, layer: Arguments) -> None:
        threads = threads_for(x.size + col.size)
        kernels[x.dtype].im2col(x, col, *_window(layer), folds, layer["channels_last"], threads)

    def shift(self, x: Array, y: Array, sign: int, layer: Arguments) -> None:
        moves, threads = _moves(x.shape, sign, layer), threads_for(2 * y.size)
        kernels[x.dtype].shift(x, y, moves, len(moves), layer["channels_last"], threads)

    def quantize(self, x: Array, y: Array, steps: int) -> None:
        kernels[x.dtype].quantize(x, y, steps, threads_for(2 * y.size))


_Convolution().bind(backend, **replayed("conv", "conv_transpose"))
