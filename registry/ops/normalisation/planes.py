"""What the norms that work by channel share: an array seen as `(N, C, pixels)`."""

import math

import numpy as np

from ...core.arrays import Array, Spec
from ..common.layout import from_layout, split_shape, to_layout


def channel_count(x: Spec, channels_last: bool) -> int:
    """Return how many channels `x` has, or refuse it if it has no such axis."""
    if x.ndim < 2:
        form = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(f"x has shape {x.shape}, but must be {form}, with two axes or more")
    return split_shape(x.shape, channels_last)[1]


def to_planes(array: Array, channels_last: bool) -> Array:
    """Return `(N, C, pixels)`, in float64."""
    array = from_layout(array, channels_last)
    # NumPy adds in pairs only along the innermost axis, so float32 sums would drift.
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:])).astype(np.float64)


def from_planes(x: Array, planes: Array, channels_last: bool) -> Array:
    """Give `planes` the shape and the layout of `x`."""
    return to_layout(planes.reshape(from_layout(x, channels_last).shape), channels_last)
