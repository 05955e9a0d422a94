"""The activations that a product can apply to its result: the option, and their references."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array
from .pointwise import math_erfc

ACTIVATIONS = (None, "relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish")
"""The values of the option `activation`, in the order of cuda/formulas/activations.h."""

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
"""The activation for each value of `gelu`'s option `approximate`."""

_LINEAR, _CUBIC = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
_SATURATED = 1000  # Past this size, every activation is 0 or x, even in float64.


def check_activation(activation: Any) -> str | None:
    """Return the option `activation`, which must be one of `ACTIVATIONS`."""
    if activation is None or (isinstance(activation, str) and activation in ACTIVATIONS):
        return activation
    choices = " or ".join(map(repr, ACTIVATIONS))
    raise ValueError(f"activation is {activation!r}, but must be {choices}")


def activation_number(activation: str | None) -> int:
    """Return the number that the kernels know an activation by. That of None is 0."""
    return ACTIVATIONS.index(activation)


def logistic(x: Array) -> Array:
    """Return `1 / (1 + exp(-x))`, without overflow."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def gate(activation: str, x: Array) -> tuple[Array, Array]:
    """Return `F(x)` and `x F'(x)`, for a smooth activation that is `x F(x)`."""
    x = np.clip(x, -_SATURATED, _SATURATED)
    if activation == "gelu":
        return math_erfc(-x / math.sqrt(2)) / 2, x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    linear, cubic = (1, 0) if activation == "silu" else (_LINEAR, _CUBIC)
    t = linear * x + cubic * x**3
    return logistic(t), (linear * x + 3 * cubic * x**3) * logistic(t) * logistic(-t)


def activate(activation: str | None, x: Array) -> Array:
    """Apply an activation."""
    if activation is None:
        return x
    if activation in ("relu", "relu6"):
        return np.clip(x, 0, 6 if activation == "relu6" else np.inf)
    if activation == "hardswish":
        return np.maximum(x, -3) * (np.clip(x + 3, 0, 6) / 6)
    return np.maximum(x, -_SATURATED) * gate(activation, x)[0]


def activation_gradient(activation: str | None, x: Array, dy: Array) -> Array:
    """Multiply `dy` by the derivative at `x`. At a kink, that is the straight or flat side's."""
    if activation is None:
        return dy
    if activation == "relu":
        return np.where(x <= 0, 0, dy)
    if activation == "relu6":
        return np.where((x <= 0) | (x >= 6), 0, dy)
    if activation == "hardswish":
        return np.where(x <= -3, 0, np.where(x >= 3, dy, dy * (x + 1.5) / 3))
    share, rise = gate(activation, x)
    return dy * (share + rise)
