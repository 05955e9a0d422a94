"""Turning a call's arguments into a task and its inputs, and checking them by their shapes."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.abstract_eval import abstract_eval, stand_in
from ...core.arrays import PYTHON_VALUES, Array, Spec, as_array, check_dtype
from ...core.definition import Arguments, Definition
from ...core.dtypes import is_float, promote
from ...core.op import Op
from ...core.snapshot import snapshot
from ...core.tree import leaves
from .._extras import needing
from ._tasks import Task

with needing("jax"):
    import jax


def task_for(op: Op[..., Any], arrays: Sequence[Any], options: Arguments) -> tuple[Task, list[Any]]:
    """Return a call's forward pass, and the JAX arrays that it takes."""
    definition = op._definition
    named = dict(zip(definition.arrays, definition.bind_arrays(arrays, options), strict=True))
    if "out" in options:
        raise TypeError("out cannot be given, since JAX's arrays never change")
    fixed, varied = _split_options(definition, definition.bind_options(options))
    # An optimiser that has no gradient to apply still returns its arrays, unchanged.
    by_array = definition.mutates_if in named
    mutates = (definition if by_array else definition.for_call([], fixed)).mutates
    updated = tuple(name for name in named if name in mutates and named[name] is not None)
    held = {
        name: value
        for name, value in named.items()
        if name in updated or not _is_constant(name, value, definition)
    }
    pairs = [(name, _as_input(name, value)) for name, value in definition.each_array(held)]
    pairs = [*_with_weak_types_resolved(definition, pairs), *varied.items()]
    constants = snapshot({name: named[name] for name in named if name not in held} | fixed)
    owners, inputs = tuple(name for name, _ in pairs), [array for _, array in pairs]

    task = Task(op, constants, owners, updated, outputs=None, results=())
    forms = task.arguments([stand_in(array.shape, array.dtype) for array in inputs])
    definition.read_varying(fixed)
    checked = abstract_eval(
        _without_readers(definition),
        [forms[name] for name in named],
        fixed | dict.fromkeys(varied),
    )
    most = checked.options.get("max_output")
    state = [Spec(array.shape, array.dtype) for name, array in pairs if name in updated]
    results = (*(_for_jax(spec, most) for spec in leaves(checked.outputs)), *state)
    return replace(task, outputs=checked.outputs, results=results), inputs


@functools.cache
def _without_readers(definition: Definition) -> Definition:
    """Return the op as it is checked before the values of its varying options are known."""
    return replace(definition, varying={})


def _split_options(definition: Definition, options: Arguments) -> tuple[Arguments, Arguments]:
    """Return the options whose values are known now, and those that are traced."""
    fixed, varied = {}, {}
    for name, value in options.items():
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(value)):
            fixed[name] = value.tolist() if isinstance(value, jax.Array) else value
        elif name not in definition.varying:
            able = f"only {', '.join(definition.varying)}" if definition.varying else "no option"
            raise TypeError(f"{name} is traced, but {able} can be: make it a static argument")
        elif getattr(value, "shape", None) != ():
            raise ValueError(f"{name} is traced, so must be a single number")
        else:
            varied[name] = _as_input(name, value)
    return fixed, varied


def _is_constant(name: str, value: Any, definition: Definition) -> bool:
    """Tell an argument that goes to the op as it is, to take its dtype from the arrays there."""
    if name in definition.lists:
        return not (isinstance(value, (list, tuple)) and value)
    return all(type(leaf) in PYTHON_VALUES for leaf in leaves(value))


def _as_input(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise TypeError(f"{name} is a random key, but must be a number: use jax.random.bits")
        return value
    if any(isinstance(leaf, jax.Array) for leaf in leaves(value)):
        return jax.numpy.asarray(value)
    # `jax.numpy.asarray` would compile a program for each new shape.
    return jax.device_put(_narrowed(name, as_array(name, value)))


def _narrowed(name: str, array: Array) -> Array:
    """Return a NumPy array in the dtype that JAX gives it, where an index must not wrap round."""
    check_dtype(name, "any", array)
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), copy=False)
    if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
        raise ValueError(f"{name} holds integers beyond {narrow.dtype}, which need jax_enable_x64")
    return narrow


def _with_weak_types_resolved(
    definition: Definition, pairs: list[tuple[str, Any]]
) -> list[tuple[str, Any]]:
    """Let a Python number that `jit` has made an array go on following the other data's dtype."""
    data = {name for name, role in definition.roles.items() if role in ("data", "shape")}
    leaders = [array.dtype for name, array in pairs if name in data and not array.weak_type]
    if not (leaders and all(map(is_float, leaders))):
        return pairs
    dtype = promote(*leaders)
    return [(name, a.astype(dtype) if name in data and a.weak_type else a) for name, a in pairs]


def _for_jax(spec: Spec, most: int | None) -> Spec:
    """Return a result with `most` rows if their number is unknown, and a dtype that JAX allows."""
    shape = (most, *spec.shape[1:]) if spec.shape[:1] == (None,) else spec.shape
    return Spec(shape, jax.dtypes.canonicalize_dtype(spec.dtype))
