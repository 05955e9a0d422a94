"""How many bytes or elements a kernel can move with one instruction."""

import math

from ...core.arrays import WIDEST_LOAD, Array, address_of
from ...lowering.common.placeholders import Placeholder

VECTOR = 4
"""The elements that a thread takes together, where it can."""


def _misalignment(array: Array) -> int:
    """Return how many bytes an array starts after a multiple of the widest load."""
    return (array.offset if isinstance(array, Placeholder) else address_of(array)) % WIDEST_LOAD


def word_size(row_bytes: int, *arrays: Array) -> int:
    """Return the widest word of cuda/common/vector_copy.cuh on which every row starts."""
    return math.gcd(WIDEST_LOAD, row_bytes, *map(_misalignment, arrays))


def vector_width(row: int, *arrays: Array) -> int:
    """Return VECTOR if each array's rows of `row` elements are whole aligned vectors, or else 1.

    An array may be None. A result's bits must not depend on its inputs' addresses, so a kernel must
    add in the same order at either width.
    """
    given = (a for a in arrays if a is not None)
    aligned = all(_misalignment(a) % min(VECTOR * a.itemsize, WIDEST_LOAD) == 0 for a in given)
    return VECTOR if aligned and row % VECTOR == 0 else 1
