"""Coordinates in the dtypes that kernels take: float32, float64, or that of the map."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ...core.arrays import Array


def _is_taken(coordinates: Array, beside: Array) -> bool:
    return bool(coordinates.itemsize > 2 or coordinates.dtype == beside.dtype)


def readable(coordinates: Array, beside: Array) -> Array:
    """Return the coordinates for a kernel on the map `beside`."""
    return coordinates if _is_taken(coordinates, beside) else coordinates.astype(np.float32)


@contextmanager
def writable(gradient: Array, beside: Array) -> Iterator[Array]:
    """Give that kernel an array to fill, which then becomes the coordinates' `gradient`, if any."""
    if gradient is None or _is_taken(gradient, beside):
        yield gradient
        return
    wide = np.empty(gradient.shape, np.float32)
    yield wide
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        gradient[...] = wide
