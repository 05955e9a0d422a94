"""The words in which cuda/common/vector_copy.cuh moves data of any dtype."""

import math

import numpy as np

from ...core.arrays import Array

_WIDEST = 16


def word_size(row_bytes: int, *arrays: Array) -> int:
    """Return the widest word, in bytes, on which every row of these arrays starts."""
    addresses = (a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr for a in arrays)
    return math.gcd(_WIDEST, row_bytes, *addresses)
