"""The form of a call's result, worked out without the arrays' values: for tracers and for Dask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .arrays import Array
from .definition import Arguments, Definition
from .intake import Intake
from .modes import Modes
from .plan import Plan


class AbstractCall(NamedTuple):
    """What a call would be.

    Attributes:
        specs: Each array argument, as a kernel would get it.
        options: Every option, normalised.
        outputs: The result's Specs, nested as it is.
        transposed: Whether the result is a view of channels-last memory.
    """

    specs: Arguments
    options: Arguments
    outputs: Any
    transposed: bool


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


def abstract_eval(
    definition: Definition, arrays: Sequence[Any], options: Arguments
) -> AbstractCall:
    """Check a call's shapes and options, without running it."""
    harmless = definition._without_updates
    plan = Plan(harmless, None, Intake(harmless, arrays, None), options, Modes())
    return AbstractCall(plan._specs, plan._given_options, plan.outputs, plan._transposed)
