"""Running an op's NumPy reference, as a kernel or as the judge of one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import Array, Spec, to_host
from .definition import Arguments, Definition
from .dtypes import FLOAT_TYPES, arithmetic_dtype, float_type, is_float, promote
from .errors import MismatchError
from .tree import leaves, map_leaves


def evaluate(
    definition: Definition, arrays: Sequence[Any], options: Arguments, least: type[np.floating[Any]]
) -> tuple[Any, Arguments]:
    """Run the reference in at least the precision `least`, leaving `arrays` as they are.

    Returns its result, and the new values of the arguments that it mutates.
    """

    def widen(array: Array) -> Array:
        host = to_host(array)
        wanted = promote(host.dtype, np.dtype(least)) if is_float(host.dtype) else host.dtype
        return host.astype(wanted, copy=False)

    named = dict(zip(definition.arrays, map_leaves(widen, list(arrays)), strict=True))
    mutated = {name: map_leaves(np.copy, named[name]) for name in definition.mutates}
    with np.errstate(all="ignore"):
        return definition.reference(named | mutated | options), mutated


def as_kernel(definition: Definition, outputs: Any) -> Callable[..., Any]:
    """Return the reference in the form of a kernel for a call whose result is like `outputs`."""

    def narrow(spec: Spec, value: Array) -> Array:
        value = np.asarray(value)
        if not _fits(value.shape, spec.shape):
            raise MismatchError(
                f"{definition.name}: the reference returned shape {value.shape}, but the op's "
                f"outputs declare {spec.shape}"
            )
        return value.astype(spec.dtype, copy=False)

    def kernel(*arrays: Any, out: Any, **options: Any) -> Any:
        result, mutated = evaluate(definition, arrays, options, np.float32)
        named = dict(zip(definition.arrays, arrays, strict=True))
        with np.errstate(over="ignore"):
            result = map_leaves(narrow, outputs, result)
            for name, value in mutated.items():
                map_leaves(np.copyto, named[name], value)
        map_leaves(np.copyto, out, result)
        return result

    return kernel


def _fits(shape: tuple[int, ...], declared: tuple[int | None, ...]) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (None, size) for size, wanted in zip(shape, declared, strict=True)
    )


def verified(
    definition: Definition, backend: str, kernel: Callable[..., Any], outputs: Any
) -> Callable[..., Any]:
    """Wrap a kernel whose result is like `outputs`, to raise MismatchError if it is wrong."""

    def run(*arrays: Any, out: Any, **options: Any) -> Any:
        expectation = _Expectation(definition, arrays, options)
        returned = kernel(*arrays, out=out, **options)
        sized = all(None not in spec.shape for spec in leaves(outputs))
        expectation.require(backend, out if sized else returned, arrays, outputs)
        return returned

    return run


class _Expectation:
    """What the reference, in float64, makes of one call. Taken before the kernel runs."""

    def __init__(self, definition: Definition, arrays: Sequence[Any], options: Arguments) -> None:
        self._definition = definition
        self._result, self._mutated = evaluate(definition, arrays, options, np.float64)
        # Terms that cancel leave an error in proportion to the terms, not to their sum.
        roles = definition.roles.values()
        data = leaves([a for a, role in zip(arrays, roles, strict=True) if role == "data"])
        self._input_scale = largest_finite(to_host(data[0])) if data else 0.0

    def require(self, backend: str, result: Any, arrays: Sequence[Any], outputs: Any) -> None:
        """Raise MismatchError unless a kernel's result and mutated `arrays` are as expected."""
        # Only a kernel that allocates its own result can get these wrong.
        made, declared = (
            ", ".join(str(getattr(part, "dtype", type(part))) for part in leaves(nest)) or "None"
            for nest in (result, outputs)
        )
        if made != declared:
            raise MismatchError(
                f"{self._definition.name} on {backend}: it returned {made}, but the op's outputs "
                f"declare {declared}"
            )
        named = dict(zip(self._definition.arrays, arrays, strict=True))
        pairs = [("the result", result, self._result)]
        pairs += [(name, named[name], value) for name, value in self._mutated.items()]
        for label, got, wanted in pairs:
            if fault := self._difference(label, got, wanted):
                raise MismatchError(f"{self._definition.name} on {backend}: {fault}")

    def _difference(self, label: str, got: Any, wanted: Any) -> str | None:
        if got is None:
            return None
        if not isinstance(got, (tuple, list)):
            fault = first_difference(got, wanted, self._definition.tolerance, self._input_scale)
            return fault and f"{label} {fault}"
        if len(got) != len(wanted):
            return f"{label} has {len(got)} parts, but the reference gives {len(wanted)}"
        parts = enumerate(zip(got, wanted, strict=True))
        faults = (self._difference(f"part {i} of {label}", *pair) for i, pair in parts)
        return next(filter(None, faults), None)


def largest_finite(array: Array) -> float:
    """Return the greatest magnitude among an array's finite values, or 0 if it has none."""
    if is_float(array.dtype):
        array = array.astype(arithmetic_dtype(array.dtype), copy=False)
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def first_difference(got: Array, wanted: Array, tolerance: float, scale: float = 0) -> str | None:
    """Describe the first element of `got` that is not `wanted`, or return None.

    Integers, NaNs and infinities must match exactly. Other values may be off by `tolerance`
    roundings, in the precision that sums run in, of the largest of `wanted` and `scale`, and then
    by being stored.
    """
    got, wanted = to_host(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, but the reference gives {wanted.shape}"
    if row := float_type(got.dtype):
        with np.errstate(all="ignore"):
            stored = wanted.astype(got.dtype)
            right = (got == stored) | (np.isnan(got) & np.isnan(stored))
            if tolerance:
                rounding = FLOAT_TYPES[row.arithmetic].epsilon
                slack = tolerance * rounding * max(scale, largest_finite(wanted))
                storing = np.spacing(np.abs(stored)).astype(np.float64)
                right |= np.isfinite(got) & (np.abs(got - wanted) <= slack + storing)
    else:
        right = got == wanted
    if right.all():
        return None
    where = tuple(int(i) for i in np.argwhere(~right)[0])
    return (
        f"is {got[where]} at {list(where)}, but the reference gives {wanted[where]} "
        f"({np.count_nonzero(~right)} of {right.size} elements differ)"
    )
