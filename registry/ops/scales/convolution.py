"""Error scales of the layers: the same sums over absolute values, taken through any activation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ..common.activations import activation_gradient
from ..common.layout import split_shape
from ..convolution.products import (
    bias_gradient,
    convolve,
    convolve_back,
    fused_sums,
    layer_gradients,
    weight_gradient,
)

# The layers' tolerance has room for Winograd's transforms, which the parameters' gradients never
# go through. Their sums are long and cancel heavily, so that room would hide an error of 0.1%.
_WITHOUT_WINOGRAD = 1 / 8
_DOUBT = 2.0**-16  # The share of its terms by which the tolerance lets a float32 sum be off.
_TYPICAL_DOUBT = 1 / 4  # Of that. Winograd's worst sums come to a fifth of this.
_LEAST_SQUARED = 1e-100  # Its square leaves float64 room for those of the inputs.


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


def _slopes(arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, list[Array]]:
    """Return each sum's terms, and the activation's slopes at it and as far off as it may be."""
    x, weight, bias, residual = arrays
    sums = fused_sums(x, weight, bias, residual, options)
    x, weight, bias, residual = (a if a is None else np.abs(a) for a in arrays)
    terms, ones = fused_sums(x, weight, bias, residual, options), np.ones_like(sums)
    doubt = np.where(np.isfinite(sums), _DOUBT * terms, 0)
    places = (sums, sums - doubt, sums + doubt)
    return terms, [activation_gradient(options["activation"], at, ones) for at in places]


def fused_conv(x: Array, weight: Array, bias: Array, residual: Array, **options: Any) -> Array:
    """The sum's terms, times the steepest slope that a rounding of it can meet."""
    terms, slopes = _slopes((x, weight, bias, residual), options)
    return terms * np.abs(slopes).max(axis=0)


def fused_conv_backward(
    dy: Array, x: Array, weight: Array, bias: Array, residual: Array, **options: Any
) -> tuple[Array, ...]:
    """The gradients' terms, and what the rounding of each sum does to its slope.

    Those roundings are independent, so they add as squares. One that crosses a kink counts in full.
    """
    _, (slope, *nearby) = _slopes((x, weight, bias, residual), options)
    change = np.abs(nearby - slope).max(axis=0)
    # hardswish is steepest just inside its kinks, where the slope jumps by a half.
    change = np.where(change > 0.25, np.maximum(change, 0.5), change * _TYPICAL_DOUBT)
    doubt = np.abs(dy) * change / _DOUBT
    # Far in a tail their squares would underflow, so there they add as the terms do.
    sizes = np.abs(dy * slope) + np.where(doubt < _LEAST_SQUARED, doubt, 0)
    terms = (*conv_backward(sizes, x, weight, **options), sizes)
    squares = (*layer_gradients(doubt**2, x**2, weight**2, options), doubt**2)
    return tuple(a if b is None else a + np.sqrt(b) for a, b in zip(terms, squares, strict=True))
