"""Error scales of the layers' gradients: the same sums, over absolute values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ..common.layout import split_shape
from ..convolution.products import bias_gradient, convolve, convolve_back, weight_gradient

# The layers' tolerance has room for Winograd's transforms, which the parameters' gradients never
# go through. Their sums are long and cancel heavily, so that room would hide an error of 0.1%.
_WITHOUT_WINOGRAD = 1 / 8


def _parameters(
    elements: Array, windows: Array, dy: Array, weight: Array, wrt: Sequence[str], **options: Any
) -> tuple[Array, Array]:
    dweight = weight_gradient(elements, windows, weight, options) if "weight" in wrt else 0
    dbias = bias_gradient(dy, options["channels_last"])
    return _WITHOUT_WINOGRAD * dweight, _WITHOUT_WINOGRAD * dbias


def conv_backward(dy: Array, x: Array, weight: Array, **options: Any) -> tuple[Array, ...]:
    """The terms of the gradients of `x`, `weight` and `bias`."""
    dy, x, weight = np.abs(dy), np.abs(x), np.abs(weight)
    spatial = split_shape(x.shape, options["channels_last"])[2]
    dx = convolve_back(dy, weight, spatial, options) if "x" in options["wrt"] else 0
    return dx, *_parameters(x, dy, dy, weight, **options)


def conv_transpose_backward(
    dy: Array, x: Array, weight: Array, **options: Any
) -> tuple[Array, ...]:
    """The terms of the gradients of `x`, `weight` and `bias`."""
    dy, x, weight = np.abs(dy), np.abs(x), np.abs(weight)
    counts = split_shape(x.shape, options["channels_last"])[2]
    dx = convolve(dy, weight, options, counts) if "x" in options["wrt"] else 0
    return dx, *_parameters(dy, x, dy, weight, **options)
