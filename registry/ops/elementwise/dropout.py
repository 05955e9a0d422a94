"""Dropout, whose mask is a function of a seed and of each element's position."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.op import op
from ..common.checks import integer, proportion
from ..common.philox import random_words
from ..samples import elementwise as samples


def _seed(name: str, value: Any) -> int:
    return integer(name, value, least=0, most=2**64 - 1)


def _dropped(x: Array, rate: float, seed: int) -> Array:
    kept = random_words(seed, x.size).reshape(x.shape) / 2**32 >= rate
    return np.where(kept, x / (1 - rate), 0)


@op(
    outputs=lambda x: x,
    varying={"rate": proportion, "seed": _seed},
    samples=samples.dropout,
    workload=samples.dropped_tokens,
)
def dropout(x: Array, *, rate: float, seed: int) -> Array:
    """Zero each element with probability `rate`, and divide the others by `1 - rate`.

    The choice depends only on `seed` and on the element's index in C order, so it is the same on
    every back end, and the gradient needs no mask. Element `i` is kept if word `i % 4` of
    Philox4x32-10, for the counter `i // 4` and the key `seed`, is at least `rate * 2^32`.

    Args:
        x: Any array. An element that is dropped gives 0 even if it is infinite or NaN.
        rate: From 0 to 1.
        seed: From 0 to 2^64 - 1. Give each layer another at each step, which costs nothing.

    Returns:
        An array shaped like `x`.

    Example:
        >>> dropout([1.0, 2.0, 3.0, 4.0], rate=0.5, seed=0)
        array([0., 4., 6., 8.])
    """
    return _dropped(x, rate, seed)


@dropout.backward(wrt="x", roles={"x": "shape"})
def dropout_backward(dy: Array, x: Array, *, rate: float, seed: int) -> Array:
    """Drop the same elements of `dy`."""
    return _dropped(dy, rate, seed)
