"""The form of a call's result, worked out without the arrays' values: for tracers and for Dask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from .arrays import Array
from .definition import Arguments, Definition
from .intake import Intake
from .modes import Modes
from .plan import Plan


def stand_in(
    shape: Sequence[int], dtype: npt.DTypeLike, strides: Sequence[int] | None = None
) -> Array:
    """Return an array of the given form, whose memory is never touched, and so never mapped.

    `strides` count elements, and are 0 by default.
    """
    steps = strides or [0] * len(shape)
    last = sum(max(size - 1, 0) * step for size, step in zip(shape, steps, strict=True))
    memory = np.empty(last + 1, dtype)
    return np.ndarray(shape, dtype, memory, strides=[step * memory.itemsize for step in steps])


def forecast(definition: Definition, arrays: Sequence[Any], options: Arguments) -> Plan:
    """Check a call's shapes and options, and return a plan that tells of its result."""
    harmless = replace(definition, mutates=())
    return Plan(harmless, None, Intake(harmless, arrays, None), options, Modes())
