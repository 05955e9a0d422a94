"""Checks on the arrays that a call writes to: `out=` and mutated arguments."""

from itertools import combinations
from typing import Any

import numpy as np

from .arrays import PYTHON_VALUES, Array, Spec, array_module, as_array, device_of, place_of


def as_target(name: str, value: Any) -> Array:
    """Return the array through which `value` is written, refusing what cannot be."""
    is_array = hasattr(value, "__dlpack__") and not isinstance(value, np.generic)
    if isinstance(value, PYTHON_VALUES) or not is_array:
        raise TypeError(f"{name} is written to, so must be an array, not {type(value).__name__}")
    array = as_array(name, value)
    if not getattr(array.flags, "writeable", True):
        raise ValueError(f"{name} is read-only, but is written to")
    if not array.flags.c_contiguous and _overlaps_itself(array):
        raise ValueError(f"{name} has elements that share memory, but is written to")
    return array


def _overlaps_itself(array: Array) -> bool:
    """Tell whether some axis steps less far than the axes with shorter steps reach."""
    reach = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += step * (size - 1)
    return False


def as_out(value: Any, spec: Spec, place: str) -> Array:
    """Return the caller's `out=` as an array, if it can take a result like `spec` at `place`."""
    out = as_target("out", value)
    if place_of(out) != place:
        raise ValueError(f"out is on {place_of(out)}, but the inputs are on {place}")
    if out.shape != spec.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {spec.shape}")
    if out.dtype.newbyteorder("=") != spec.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {spec.dtype}")
    return out


def may_overlap(first: Array, second: Array) -> bool:
    """Tell whether the memory spans of two arrays on one device meet."""
    return bool(array_module(device_of(first)).may_share_memory(first, second))


def is_same_view(first: Array, second: Array) -> bool:
    """Tell whether two arrays on one device are the same elements in the same order."""

    def extent(array: Array) -> tuple[Any, ...]:
        start = array.ctypes.data if device_of(array) == "cpu" else array.data.ptr
        return start, array.shape, array.strides, array.dtype

    return first is second or extent(first) == extent(second)


def refuse_shared_targets(targets: list[tuple[str, Array]]) -> None:
    """Refuse mutated arguments that have an element in common."""
    for (name, array), (other_name, other) in combinations(targets, 2):
        if may_overlap(array, other) and array_module(device_of(array)).shares_memory(array, other):
            raise ValueError(f"{name} and {other_name} share memory, but both are written to")
