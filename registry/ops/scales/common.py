"""What the families' error scales share."""

import numpy as np

from ...core.arrays import Array


def exponential(value: Array) -> Array:
    """Return the scale of a value that is `exp(t)` for a rounded `t`."""
    size = np.abs(value)
    return size * (1 + np.abs(np.log(np.where(size > 0, size, 1))))


def probabilities(x: Array, axis: int) -> Array:
    """Return the softmax."""
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def logistic(x: Array) -> Array:
    """Return the sigmoid."""
    return 1 / (1 + np.exp(-x))
