"""Judging a kernel's results by its op's reference, element by element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import Array, to_host
from .definition import Arguments, ByName, Definition
from .dtypes import FLOAT_TYPES, arithmetic_dtype, float_type, is_float
from .errors import MismatchError
from .reference import evaluate
from .tree import leaves, map_leaves


def verified(
    definition: Definition, backend: str, kernel: Callable[..., Any], outputs: Any, api: int
) -> Callable[..., Any]:
    """Wrap a kernel whose result is like `outputs`, to raise MismatchError if it is wrong.

    `api` is the version that the kernel was written for.
    """
    rule = Expectation if min(api, definition.api) > 1 else _ByTheLargest

    def run(*arrays: Any, out: Any, **options: Any) -> Any:
        expectation = rule(definition, arrays, options)
        returned = kernel(*arrays, out=out, **options)
        sized = all(None not in spec.shape for spec in leaves(outputs))
        expectation.require(backend, out if sized else returned, arrays, outputs)
        return returned

    return run


class Expectation:
    """What the reference, in float64, makes of one call. Taken before the kernel runs.

    Each element may be off in proportion to its own terms, which the op's `error_scale` gives.
    """

    def __init__(self, definition: Definition, arrays: Sequence[Any], options: Arguments) -> None:
        self._definition = definition
        self._result, self._mutated = evaluate(definition, arrays, options, np.float64)
        self._result_scale, self._mutated_scales = self._scales(arrays, options)

    def _scales(self, arrays: Sequence[Any], options: Arguments) -> tuple[Any, Arguments]:
        """Return the error scales of the result, and of the arguments that are updated."""
        definition = self._definition
        if definition.error_scale is None or not definition.tolerance:
            return None, {}
        if callable(definition.error_scale):
            given = options | {"out": self._result}
            return evaluate(definition, arrays, given, np.float64, ByName(definition.error_scale))
        absolute = [
            map_leaves(_absolute, array) if role in ("data", "state", "any") else array
            for array, role in zip(arrays, definition.roles.values(), strict=True)
        ]
        return evaluate(definition, absolute, options, np.float64)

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
        result = _as_computed(self._definition, named, result)
        parts = [("the result", result, self._result, self._result_scale)]
        parts += [(n, named[n], v, self._mutated_scales.get(n)) for n, v in self._mutated.items()]
        for part in parts:
            if fault := self._difference(*part):
                raise MismatchError(f"{self._definition.name} on {backend}: {fault}")

    def _difference(self, label: str, got: Any, wanted: Any, scale: Any) -> str | None:
        if got is None:
            return None
        if not isinstance(got, (tuple, list)):
            fault = self._compare(to_host(got), np.asarray(wanted), scale)
            return fault and f"{label} {fault}"
        if len(got) != len(wanted):
            return f"{label} has {len(got)} parts, but the reference gives {len(wanted)}"
        scales = scale if isinstance(scale, (tuple, list)) else [scale] * len(got)
        if len(scales) != len(got):
            raise ValueError(f"error_scale gives {len(scales)} parts, but {label} has {len(got)}")
        parts = enumerate(zip(got, wanted, scales, strict=True))
        faults = (self._difference(f"part {i} of {label}", *part) for i, part in parts)
        return next(filter(None, faults), None)

    def _compare(self, got: Array, wanted: Array, scale: Any) -> str | None:
        definition = self._definition
        if not (is_float(got.dtype) and definition.tolerance):
            return first_difference(got, wanted, 0, 0)
        fault = first_difference(got, wanted, definition.tolerance, self._sizes(got, wanted, scale))
        if fault and definition.error_scale is None and not definition.built_in:
            return f"{fault}; if terms cancel there, declare the op's error_scale"
        return fault

    def _sizes(self, got: Array, wanted: Array, scale: Any) -> Array:
        """Return, for each element, the size whose roundings it may be off by."""
        try:
            scale = np.broadcast_to(0.0 if scale is None else scale, wanted.shape)
        except ValueError:
            raise ValueError(
                f"error_scale gives shape {np.shape(scale)}, but the reference gives {wanted.shape}"
            ) from None
        # A term that underflows, or that a GPU flushes to 0, may have been multiplied since. So an
        # error of the smallest normal number over epsilon is always allowed.
        limits = np.finfo(arithmetic_dtype(got.dtype))
        underflow = float(limits.tiny) / float(limits.eps) ** 2 / self._definition.tolerance
        return np.fmax(np.maximum(np.abs(wanted), np.float64(underflow)), np.abs(scale))


class _ByTheLargest(Expectation):
    """The rule of API 1: an error in proportion to the largest result, or to the first data's."""

    def _scales(self, arrays: Sequence[Any], options: Arguments) -> tuple[Any, Arguments]:
        roles = self._definition.roles.values()
        data = leaves([a for a, role in zip(arrays, roles, strict=True) if role == "data"])
        scale = largest_finite(to_host(data[0])) if data else 0.0
        return scale, dict.fromkeys(self._mutated, scale)

    def _compare(self, got: Array, wanted: Array, scale: Any) -> str | None:
        return difference_by_the_largest(got, wanted, self._definition.tolerance, scale)


def _as_computed(definition: Definition, named: Arguments, result: Any) -> Any:
    """Round a built-in op's gradients of role "any" or "float" to the precision of its sums.

    Such an array keeps a dtype of its own, as a float64 mask does beside float32 data.
    """
    gradient = definition.forward and definition.forward.gradient
    data = leaves([named[name] for name, role in definition.roles.items() if role == "data"])
    if not (definition.built_in and gradient and data and definition.tolerance):
        return result
    if len(gradient.wrt) == 1:  # It is the data's own.
        return result
    narrow = functools.partial(in_precision_of, data[0])
    return tuple(
        map_leaves(narrow, part) if definition.roles[name] in ("any", "float") else part
        for name, part in zip(gradient.wrt, result, strict=True)
    )


def in_precision_of(data: Array, result: Array) -> Array:
    """Round a result that is wider than the sums of `data` to their dtype."""
    real = arithmetic_dtype(data.dtype)
    with np.errstate(over="ignore"):
        return to_host(result).astype(real) if result.dtype.itemsize > real.itemsize else result


def _absolute(array: Array) -> Array:
    return np.asarray(np.abs(to_host(array))) if is_float(array.dtype) else array


def largest_finite(array: Array) -> float:
    """Return the greatest magnitude among an array's finite values, or 0 if it has none."""
    if is_float(array.dtype):
        array = array.astype(arithmetic_dtype(array.dtype), copy=False)
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def difference_by_the_largest(
    got: Array, wanted: Array, tolerance: float, scale: float
) -> str | None:
    """Do as `first_difference`, with the largest of `wanted` and `scale` for every size."""
    return first_difference(got, wanted, tolerance, max(scale, largest_finite(wanted)))


def first_difference(got: Array, wanted: Array, tolerance: float, sizes: Any) -> str | None:
    """Describe the first element of `got` that is not `wanted`, or return None.

    Integers, NaNs and infinities must match exactly. Other values may be off by `tolerance`
    roundings of their `sizes`, in the precision that sums run in, and then by being stored.
    """
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, but the reference gives {wanted.shape}"
    if row := float_type(got.dtype):
        with np.errstate(all="ignore"):
            stored = wanted.astype(got.dtype)
            right = (got == stored) | (np.isnan(got) & np.isnan(stored))
            if tolerance:
                slack = tolerance * FLOAT_TYPES[row.arithmetic].epsilon * sizes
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
