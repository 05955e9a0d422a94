"""Running an op's NumPy reference, for its values or as a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import Array, Spec, to_host
from .definition import Arguments, ByName, Definition
from .dtypes import is_float, promote
from .errors import MismatchError
from .tree import map_leaves


def evaluate(
    definition: Definition,
    arrays: Sequence[Any],
    options: Arguments,
    least: type[np.floating[Any]],
    function: ByName | None = None,
) -> tuple[Any, Arguments]:
    """Run the reference in at least the precision `least`, leaving `arrays` as they are.

    Returns its result, and the new values of the arguments that it mutates. A `function` that
    is written like the reference runs in its place.
    """

    def widen(array: Array) -> Array:
        host = to_host(array)
        wanted = promote(host.dtype, np.dtype(least)) if is_float(host.dtype) else host.dtype
        return host.astype(wanted, copy=False)

    named = dict(zip(definition.arrays, map_leaves(widen, list(arrays)), strict=True))
    mutated = {name: map_leaves(np.copy, named[name]) for name in definition.mutates}
    with np.errstate(all="ignore"):
        return (function or definition.reference)(named | mutated | options), mutated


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
