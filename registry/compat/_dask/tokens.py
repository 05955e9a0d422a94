"""The token in a call's keys: the same for equal calls, and different for any others."""

import uuid
import weakref
from typing import Any

import numpy as np
from dask.base import tokenize

from ...core.definition import Arguments, Definition
from ...core.op import Op
from . import halos
from .chunks import is_lazy

_declarations: weakref.WeakKeyDictionary[Definition, str] = weakref.WeakKeyDictionary()


def token_of(op: Op[..., Any], named: Arguments, options: Arguments) -> str:
    """Return the token of a call, whose arguments in memory will not change."""
    definition = op._definition
    # Dask knows an op by its name, which a notebook can give to another function.
    own = definition.built_in or _declarations.setdefault(definition, uuid.uuid4().hex)
    # An array and its persisted copy have one name, but give their halos through different tasks.
    afresh = [halos.are_afresh(array) for _, array in definition.each_array(named)]
    arguments = _told_apart([named, options])
    return str(tokenize(op, own, arguments, afresh, ensure_deterministic=False))


def _told_apart(value: Any) -> Any:
    """Add what Dask's own token of a value would miss."""
    kind: Any = type(value)
    if isinstance(value, (list, tuple)):
        return kind.__name__, [_told_apart(item) for item in value]
    if isinstance(value, dict):
        return {key: _told_apart(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):  # It reads them in memory's order, so equates a transpose.
        return value, value.strides
    is_handle = value is not None and not is_lazy(value) and kind.__eq__ is object.__eq__
    return uuid.uuid4().hex if is_handle else value
