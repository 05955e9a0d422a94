"""The CPU's primitives for the convolution family."""

import functools
import math
import operator

import numpy as np

from ..core.arrays import Array, address_of
from ..core.definition import Arguments
from ..core.dtypes import arithmetic_dtype
from ..lowering.convolution import Convolution, Epilogue
from ..ops.common.layout import split_shape
from .builds import backend, kernels
from .packing import packed_form
from .replay import replay
from .threads import threads_for

_window = operator.itemgetter("stride", "padding", "dilation")
_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.
_CACHE_LINE = 64


def _threads(windows: Array, weight: Array) -> int:
    products = windows.size * (weight.size // weight.shape[0])
    return threads_for(windows.size + weight.size + products // _PRODUCTS_PER_ELEMENT)


def _kept_filters(weight: Array, groups: int, adjoint: bool, slides: bool, last: bool) -> Array:
    """Return a weight's panels and, if it `slides` pixel by pixel, perhaps its Winograd form."""
    library, length = kernels[weight.dtype], np.empty(1, np.intp)
    is_3x3 = split_shape(weight.shape, last)[2][-2:] == (3, 3)
    arguments = (weight, groups, adjoint, slides and is_3x3, last)
    library.measure_kept_filters(*arguments, length)
    memory = np.empty(length[0] + _CACHE_LINE, arithmetic_dtype(weight.dtype))
    kept = memory[-address_of(memory) % _CACHE_LINE // memory.itemsize :]
    library.keep_filters(*arguments, kept, length[0], threads_for(kept.size))
    return kept


def _convolve(
    x: Array, weight: Array, epilogue: Epilogue, y: Array, adjoint: bool, layer: Arguments
) -> None:
    stride, padding, dilation = _window(layer)
    groups, direct, last = layer["groups"], layer["algorithm"] == "direct", layer["channels_last"]
    slides = not direct and stride[-2:] == dilation[-2:] == (1, 1)
    kernels[y.dtype].convolve(
        *(x, weight, packed_form(weight, _kept_filters, groups, adjoint, slides, last), *epilogue),
        *(y, stride, padding, dilation, groups, adjoint, direct, last),
        _threads(x if adjoint else y, weight),
    )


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
        _convolve(x, weight, Epilogue(bias, None, 0), y, transposed, layer)

    def convolve_fused(
        self, x: Array, weight: Array, epilogue: Epilogue, y: Array, layer: Arguments
    ) -> None:
        _convolve(x, weight, epilogue, y, False, layer)

    def sums_gradient(self, sums: Array, dy: Array, activation: int) -> None:
        kernels[dy.dtype].sums_gradient(sums, dy, dy.size, activation, threads_for(2 * dy.size))

    def convert(self, source: Array, target: Array, adds: bool = False) -> None:
        with np.errstate(all="ignore"):
            target[...] = target + source if adds else source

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


_REPLAYED = {"specialise": functools.partial(replay, threaded=True)}
_Convolution().bind(backend, conv=_REPLAYED, conv_transpose=_REPLAYED, fused_conv=_REPLAYED)
