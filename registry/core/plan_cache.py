"""The plans of recent calls, by the form of the call."""

import marshal
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from . import modes
from ._plain_calls import describe
from .arrays import is_cupy, is_misaligned, is_number
from .backend import backends
from .definition import Arguments
from .plan import Plan

Form: TypeAlias = tuple[Any, ...]
"""All that a plan depends on. It is empty for a call whose plan cannot be kept."""

GENERATION = 512  # Several networks' worth of layers, in about a megabyte.

# When `recent` is full it becomes `_older`, whose plans return to it as they are used. So a stream
# of new shapes never evicts a plan that is in use, and a hit costs one look-up and no lock.
# Each step is one operation of a dict, so with no GIL, threads that race at worst plan again.
recent: dict[Form, Plan] = {}
_older: dict[Form, Plan] = {}
_seen_once: set[int] = set()  # The hashes of forms.

_modes = modes.current.get
_PLAIN = frozenset({bool, float, int, str, type(None)})


def form_of(op: object, arrays: Sequence[Any], options: Arguments) -> Form:
    """Return the form of a call, as far as it can be told quickly. `search` completes it."""
    if plain := describe(arrays, options):
        return (op, backends.state, _modes(), *plain)
    try:
        # Unlike the values, their bytes tell 2 from 2.0 and 0.0 from -0.0, and are hashable.
        # Later versions of the format depend on reference counts.
        settings = marshal.dumps(options, 2)
    except ValueError:
        settings = None
    form: Form = (op, backends.state, _modes(), settings)
    for array in arrays:
        if type(array) is ndarray:
            flags = array.flags
            form += (array.shape, array.dtype, flags.num, flags.c_contiguous or array.strides)
        elif array is None:
            form += (None,)
        elif is_cupy(array):
            data, dtype, layout = array.data, array.dtype, array.flags.c_contiguous or array.strides
            # It may have to be copied as it is taken in, which a kept plan skips.
            if data.ptr % dtype.itemsize or (layout is not True and is_misaligned(array)):
                return ()
            form += (array.shape, dtype, "cuda", data.device_id, layout)
        elif is_number(array):
            form += (type(array),)
        elif type(array) is list and (items := _form_of_list(array)):
            form += (list, items)
        else:
            return ()
    return form


def _form_of_list(items: list[Any]) -> Form:
    """Return the form of a short list of arrays, such as a pyramid. Long ones seldom repeat."""
    are_arrays = 0 < len(items) <= 8 and all(type(a) is ndarray or is_cupy(a) for a in items)
    return form_of(list, items, {}) if are_arrays else ()


def search(form: Form, options: Arguments) -> tuple[Form, Plan | None]:
    """Look further for a form that is not in `recent`. Returns it in full, and any plan for it."""
    try:
        # marshal refuses most classes, and drops the type of a NumPy value. So a call with such an
        # option is kept under a longer form, which `form_of` alone never matches.
        if form and not _are_plain([*options, *options.values()]):
            form += (pickle.dumps(options),)
    except Exception:  # Pickling runs the option's own code.
        return (), None
    return form, _recall(form)


def similar(form: Form) -> Plan | None:
    """Return a reshapable plan for a form that differs from this one in its shapes alone."""
    return _recall(_shapeless(form))


def remember(form: Form, plan: Plan) -> None:
    """Keep a plan for later calls, if it can serve them, and perhaps for `similar` too."""
    if form and plan.reusable:
        _keep(form, plan)
        if plan.reshapable:
            _keep(_shapeless(form), plan)


def remember_reshaped(form: Form, plan: Plan) -> None:
    """Keep a reshaped plan if its form has come before.

    Many never come again, and keeping a plan until it is evicted costs as much as reshaping one.
    """
    seen = hash(form)
    if seen in _seen_once and plan.reusable:
        _keep(form, plan)
    elif len(_seen_once) >= 2 * GENERATION:
        _seen_once.clear()
    _seen_once.add(seen)


def _shapeless(form: Form) -> Form:
    # Shapes, strides and lists are a form's only plain tuples.
    return ("any shape", *[part for part in form if type(part) is not tuple])


def _recall(form: Form) -> Plan | None:
    plan = recent.get(form)
    if plan is None and (plan := _older.get(form)):
        _keep(form, plan)
    return plan


def _are_plain(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _PLAIN and not (type(value) in (tuple, list) and _are_plain(value)):
            return False
    return True


def _keep(form: Form, plan: Plan) -> None:
    global _older
    if len(recent) >= GENERATION:
        _older = recent.copy()
        recent.clear()
    recent[form] = plan


def _forget() -> None:
    recent.clear()
    _older.clear()
    _seen_once.clear()


# Plans hold their choice of kernels.
backends.on_change(_forget)
