"""The denominators of cuda/common/division.cuh."""

import functools
from typing import Any

from ...lowering.common.declarations import Struct

_DENOMINATOR = Struct("common/division.cuh", "Denominator")


@functools.lru_cache(maxsize=1024)
def denominator(value: int) -> Any:
    """Return the struct with which a kernel divides by `value`, or by 1 if that is 0."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    multiplier = 2**32 * (2**shift - value) // value + 1
    return _DENOMINATOR(value=value, multiplier=multiplier, shift=shift)
