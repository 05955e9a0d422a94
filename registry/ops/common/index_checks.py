"""Checks of index values that have exceptions, or that span several arrays."""

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from .checks import element, integer


class Fault(NamedTuple):
    """The elements of an argument that break a rule. `because` ends the error's message."""

    name: str
    array: Array
    where: Array
    because: str
    error: type[Exception] = IndexError


def refuse(*faults: Fault) -> None:
    """Raise an error that names the first faulty element, if there is one."""
    for name, array, where, because, error in faults:
        if where.any():
            raise error(f"{element(name, array, where)}, but {because}")


def outside(indices: Array, count: int) -> Array:
    """Return where an index is not from 0 to `count - 1`."""
    if count == 0 or indices.size == 0:
        return np.ones_like(indices, bool)
    # Read as unsigned, a negative index is a large one, so that a single pass finds both faults.
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    return unsigned > min(count - 1, int(np.iinfo(indices.dtype).max))


def other_than(indices: Array, value: int | None) -> Array:
    """Return where an index is not `value`, which its dtype need not be able to hold."""
    limits = np.iinfo(indices.dtype) if indices.size else None
    if limits and value is not None and limits.min <= value <= limits.max:
        return indices != value
    return np.ones_like(indices, bool)


def ignored_index(value: Any) -> int | None:
    """Return the option `ignore_index` as an int or None."""
    return None if value is None else integer("ignore_index", value, -(2**63), 2**63 - 1)
