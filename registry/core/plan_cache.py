"""The plans of recent calls, by the form of the call."""

import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from . import modes
from .arrays import is_cupy, is_number
from .backend import backends
from .definition import Arguments
from .plan import Plan

Form: TypeAlias = tuple[Any, ...]

GENERATION = 512  # Several networks' worth of layers, in about a megabyte.

# When `recent` is full it becomes `_older`, whose plans return to it as they are used. So a stream
# of new shapes never evicts a plan that is in use, and a hit costs one look-up and no lock.
recent: dict[Form, Plan] = {}
_older: dict[Form, Plan] = {}

_modes = modes.current.get


def form_of(op: object, arrays: Sequence[Any], options: Arguments) -> Form | None:
    """Return all that a plan depends on, or None unless the arrays need no intake.

    `op` is anything hashable that stands for the op and its pin.
    """
    try:
        # Unlike the values, their pickle tells 2 from 2.0 and 0.0 from -0.0, and is hashable.
        form: Form = (op, _modes(), pickle.dumps(options))
    except Exception:
        return None
    for array in arrays:
        if type(array) is ndarray:
            form += (array.shape, array.strides, array.dtype, array.flags.num)
        elif array is None:
            form += (None,)
        elif is_cupy(array):
            form += (array.shape, array.strides, array.dtype, array.device.id, "cuda")
        elif is_number(array):
            form += (type(array),)
        else:
            return None
    return form


def revive(form: Form) -> Plan | None:
    """Return the plan for a form that is not in `recent`, if it is still kept."""
    plan = _older.get(form)
    if plan:
        remember(form, plan)
    return plan


def remember(form: Form, plan: Plan) -> None:
    """Keep a plan for later calls."""
    global _older
    if len(recent) >= GENERATION:
        _older = recent.copy()
        recent.clear()
    recent[form] = plan


def _forget() -> None:
    recent.clear()
    _older.clear()


# Plans hold their choice of kernels.
backends.on_change(_forget)
