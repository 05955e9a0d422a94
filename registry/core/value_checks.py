"""Running an op's `check_values`, and on a GPU the screen that stands in front of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .abstract_eval import AbstractCall, stand_in
from .arrays import Array, to_host
from .backend import BuiltInBackend, Screen, backends
from .definition import Arguments, Definition
from .dispatch import DEFAULTS
from .tree import map_leaves


def check_values(call: AbstractCall, arrays: Sequence[Any], varied: Arguments | None) -> None:
    """Raise the op's own error for a bad value among the arrays, as the caller gave them."""
    definition = call.definition
    assert definition.check_values
    named = call.options | varied if varied else call.options.copy()
    named.update(zip(definition.arrays, arrays, strict=True))
    # Each of CuPy's reductions takes seconds to compile.
    if call.device == "cuda" and definition.built_in:
        read = _read_by_checks(definition)
        for name in definition.arrays:
            named[name] = map_leaves(to_host if name in read else _form_only, named[name])
    definition.check_values(named)


def _read_by_checks(definition: Definition) -> set[str]:
    """Name the arrays whose values a built-in op's checks may read: never its data."""
    named = definition.check_values and definition.check_values.names
    return {
        name
        for name, role in definition.roles.items()
        if role in ("index", "float") or (role == "any" and (not named or name in named))
    }


def _form_only(array: Array) -> Array:
    return stand_in(array.shape, array.dtype)


def screen_maker(call: AbstractCall) -> Callable[[AbstractCall], Screen] | None:
    """Return what makes the screen for calls like this one, if they have any."""
    # A screen sees the kernel's arrays, in which an index past int64 has wrapped around.
    if call.device == "cpu" or np.dtype(np.uint64) in call.dtypes:
        return None
    return _gpu_backend().screens.get(call.definition.qualified_name)


def may_run_ahead(definition: Definition) -> bool:
    """Tell whether opdeck's own GPU kernel for an op can start before its screen has passed."""
    return not (definition.mutates or definition.qualified_name in _gpu_backend().checked_first)


def _gpu_backend() -> BuiltInBackend:
    backend = backends.find(DEFAULTS["cuda"])
    assert isinstance(backend, BuiltInBackend)
    return backend
