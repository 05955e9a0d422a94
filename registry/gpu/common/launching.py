"""The back end itself, and what every launch needs: grid sizes and the types of arrays."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.backend import BuiltInBackend
from ...core.dtypes import DType
from ...lowering.common.declarations import Enum
from ..replay import replay

BLOCK, WARP = 256, 32  # As in opdeck.cuh.
SECTOR = 8  # Neighbouring threads whose floats fill the least that a load fetches.
ENOUGH_BLOCKS = 2048  # To fill the largest cards.
_LARGEST_NARROW = 2**30 - 1
_SCRATCH_BYTES = 64 << 20
_FLOAT_TYPES = Enum("common/floats.cuh", "FloatType")

backend = BuiltInBackend("cupy", device="cuda", replay=replay)


def blocks_for(count: int, per_block: int = BLOCK) -> int:
    """Return how many blocks cover `count` items."""
    return -(-count // per_block)


def even_runs(total: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut a range into the fewest runs of at most `most`, or 1. None is longer than the first."""
    runs = blocks_for(total, max(most, 1))
    return itertools.pairwise(blocks_for(total * number, runs) for number in range(runs + 1))


def scratch_limit(*arrays: Array) -> int:
    """Return the most bytes that a call on these arrays, which may be None, can allocate."""
    return max(_SCRATCH_BYTES, sum(array.nbytes for array in arrays if array is not None))


def power_of_two_from(number: int) -> int:
    """Return the least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def index_dtype(*sizes: int) -> type[np.signedinteger[Any]]:
    """Return int32 if a kernel can add any two of `sizes` in it, and otherwise int64."""
    return np.int32 if max(sizes) <= _LARGEST_NARROW else np.int64


def is_wide(indices: Array) -> bool:
    """Tell whether an optional array of indices is int64."""
    return indices is not None and indices.itemsize == 8


@functools.cache  # Working out a dtype's name takes microseconds.
def float_number(dtype: DType) -> int:
    """Return a floating-point dtype as the `FloatType` that `load_as_double` takes."""
    return _FLOAT_TYPES[dtype.name.upper()]
