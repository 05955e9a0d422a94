"""Checks on the arrays that a call writes to: `out=` and mutated arguments."""

from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np

from .arrays import PYTHON_VALUES, Array, Spec, address_of, as_view, is_misaligned, place_of


def as_target(name: str, value: Any) -> Array:
    """Return the array through which `value` is written, refusing what cannot be."""
    is_array = hasattr(value, "__dlpack__") and not isinstance(value, np.generic)
    if isinstance(value, PYTHON_VALUES) or not is_array:
        raise TypeError(f"{name} is written to, so must be an array, not {type(value).__name__}")
    array = as_view(name, value)
    if is_misaligned(array):
        raise ValueError(f"{name} is written to, so its elements must be aligned on a GPU")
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
    if isinstance(first, np.ndarray):
        return bool(np.may_share_memory(first, second))
    # CuPy's own test misses views that have different owners, as those from DLPack do.
    (start, stop), (other_start, other_stop) = _span(first), _span(second)
    return max(start, other_start) < min(stop, other_stop)


def _span(array: Array) -> tuple[int, int]:
    """Return the addresses of a CuPy array's lowest byte, and of the one after its highest."""
    start = array.data.ptr
    if array.flags.c_contiguous or not array.size:
        return start, start + array.nbytes
    reaches = [step * (size - 1) for step, size in zip(array.strides, array.shape, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return start + below, start + above + array.itemsize


def _share_an_element(first: Array, second: Array) -> bool:
    def outline(array: Array) -> Array:
        """Return a NumPy array at the same addresses. A GPU's can only be compared, never read."""
        form = {"shape": array.shape, "strides": array.strides, "typestr": f"V{array.itemsize}"}
        interface = form | {"data": (address_of(array), True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return may_overlap(first, second) and bool(np.shares_memory(outline(first), outline(second)))


def is_same_view(first: Array, second: Array) -> bool:
    """Tell whether two arrays on one device are the same elements in the same order."""

    def extent(array: Array) -> tuple[Any, ...]:
        return address_of(array), array.shape, array.strides, array.dtype

    return first is second or extent(first) == extent(second)


def refuse_shared_targets(targets: list[tuple[str, Array]]) -> None:
    """Refuse mutated arguments that have an element in common."""
    for (name, array), (other_name, other) in combinations(targets, 2):
        if _share_an_element(array, other):
            raise ValueError(f"{name} and {other_name} share memory, but both are written to")
