"""Error scales of `resize`: the same sums over absolute values, since weights can be negative."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ..common.scaling import apply, interpolations


def resize(x: Array, out: Array, **options: Any) -> Array:
    """The terms of each result."""
    sizes = [matrix.absolute() for matrix in interpolations(x, out.shape, **options)]
    return apply(sizes, np.abs(x), out.shape, options["channels_last"])


def resize_backward(dy: Array, x: Array, **options: Any) -> Array:
    """The shares of `dy` that each pixel gets."""
    sizes = [matrix.absolute().transposed() for matrix in interpolations(x, dy.shape, **options)]
    return apply(sizes, np.abs(dy), x.shape, options["channels_last"])
