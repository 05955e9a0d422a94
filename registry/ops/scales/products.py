"""Error scales of a dense layer: its sums over absolute values, taken through the activation."""

import numpy as np

from ...core.arrays import Array
from ..common.activations import activate, activation_gradient
from ..common.dense import dense_gradients, dense_sums

_DOUBT = 2.0**-20  # A share of a sum's terms, by which rounding may move it across a kink.


def _sums(*arrays: Array) -> tuple[Array, Array]:
    """Return the sums, and the same over absolute values."""
    return dense_sums(*arrays), dense_sums(*(a if a is None else np.abs(a) for a in arrays))


def _slope(activation: str | None, sums: Array) -> Array:
    return activation_gradient(activation, sums, np.ones_like(sums))


def linear(x: Array, weight: Array, bias: Array, residual: Array, activation: str | None) -> Array:
    """The result, and the sum's terms times the steepest slope within a rounding of it."""
    sums, terms = _sums(x, weight, bias, residual)
    below, above = (np.abs(_slope(activation, sums + side * _DOUBT * terms)) for side in (-1, 1))
    return np.abs(activate(activation, sums)) + terms * np.maximum(below, above)


def linear_backward(
    dy: Array, x: Array, weight: Array, bias: Array, residual: Array, activation: str | None
) -> tuple[Array, ...]:
    """The gradients' terms, with the slope and what a rounding of the sum does to it."""
    sums, terms = _sums(x, weight, bias, residual)
    below, above = (_slope(activation, sums + side * _DOUBT * terms) for side in (-1, 1))
    slope = np.abs(_slope(activation, sums)) + np.abs(above - below) / (2 * _DOUBT)
    return dense_gradients(np.abs(dy) * slope, np.abs(x), np.abs(weight))
