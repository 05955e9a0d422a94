"""Arithmetic between a large array and a constant, which NumPy would do on one thread.

The results are NumPy's, to the bit.
"""

import numpy as np

from ... import ops
from ...core.arrays import Array
from ._operator import operator, require

# Below this size a result reuses freed memory, and NumPy's shorter call wins. Above it, most of the
# time goes to touching fresh pages, which threads share.
_THREADED_BYTES = 2**19


def scale_and_shift(x: Array, scale: Array, shift: Array) -> Array:
    """Return `scale * x + shift`, given one of each for all channels or for every one."""
    parameters = np.empty((4, x.shape[1]), x.dtype)
    parameters[0], parameters[1], parameters[2], parameters[3] = scale, shift, 0, 1
    return ops.batch_norm(x, *parameters, eps=0)


def _is_number_for(x: Array, other: Array) -> bool:
    """Tell whether `x` is large enough for threads, and `other` is one finite number, not 0."""
    large = x.nbytes >= _THREADED_BYTES and x.ndim > 2 and x.itemsize >= 4
    single = other.size == 1 and other.ndim <= x.ndim
    return bool(large and single and 0 < abs(other.item()) < np.inf)


@operator("Add", "a", "b", falls_back=True)
def _add(a: Array, b: Array) -> Array:
    require(a.dtype == b.dtype)
    a, b = (a, b) if a.size >= b.size else (b, a)
    return scale_and_shift(a, 1, b.item()) if _is_number_for(a, b) else a + b


@operator("Div", "a", "b", falls_back=True)
def _div(a: Array, b: Array) -> Array:
    require(a.dtype == b.dtype)
    return ops.divide(a, b) if _is_number_for(a, b) else a / b
