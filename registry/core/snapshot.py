"""Copies of the options that are kept beyond their call, by a pullback or by a Dask graph."""

import copy
from typing import Any

_SCALARS = frozenset({bool, float, int, str, type(None)})


def snapshot(value: Any) -> Any:
    """Return `value` as it is now, whatever the caller goes on to do with it.

    Whatever compares by value is copied: a list, a dict, an array, a tensor or a dataclass. An
    object that compares by identity, such as a sentinel, a function or a handle, stays itself.
    """
    kind: Any = type(value)
    if kind in _SCALARS or kind.__eq__ is object.__eq__:
        return value
    if kind is tuple or kind is list:
        return kind(map(snapshot, value))
    if kind is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if callable(value):  # A bound method's copy would have an object of its own.
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # Copying runs the option's own code, which need not support it.
        return value
