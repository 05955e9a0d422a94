"""The JAX primitive that runs a task: at once, in a compiled program, or under `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ...core.arrays import Array
from .._extras import needing
from ._batches import fill
from ._tasks import Task

with needing("jax"):
    import jax
    from jax.experimental.buffer_callback import buffer_callback
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

_ALIGNMENT = 64  # XLA adopts host memory that starts on such a boundary, and copies any other.

_primitive = Primitive("opdeck")
_primitive.multiple_results = True


def launch(task: Task, inputs: Sequence[Any]) -> list[Any]:
    """Return a task's results as JAX arrays."""
    # Outside `jit`, a transformation hands on the caller's numbers and NumPy arrays as they are.
    arrays = [value if isinstance(value, jax.Array) else jax.device_put(value) for value in inputs]
    return varying_like(arrays, _primitive.bind(*arrays, task=task, depth=0))


def varying_like(inputs: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Within `shard_map`, mark arrays as differing between devices wherever any input does."""

    def axes_of(array: Any) -> frozenset[Any]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    axes = frozenset[Any]().union(*map(axes_of, inputs))
    if not axes:
        return list(arrays)
    return [jax.lax.pcast(array, tuple(axes - axes_of(array)), to="varying") for array in arrays]


def _results(*inputs: Any, task: Task, depth: int) -> list[Any]:
    """Describe the results. All the arrays start with `depth` axes, one for each `vmap`."""
    if any(None in spec.shape for spec in task.results):
        can_pad = "max_output" in task.op._definition.options
        remedy = "give max_output, to which it is padded" if can_pad else "call it outside them"
        raise TypeError(
            f"{task}: the size of the result depends on the data, which jit and vmap do not "
            f"allow: {remedy}"
        )
    batch = np.broadcast_shapes(*(array.shape[:depth] for array in inputs))
    return [jax.core.ShapedArray(batch + spec.shape, spec.dtype) for spec in task.results]


def _aligned_like(form: Any) -> Array:
    memory = np.empty(form.size * form.dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(form.shape, form.dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _on_host(*inputs: Any, task: Task, depth: int) -> list[Array]:
    arrays = list(map(np.asarray, inputs))
    if not depth and any(None in spec.shape for spec in task.results):
        pairs = zip(task.run(task.arguments(arrays)), task.results, strict=True)
        return [result.astype(spec.dtype, copy=False) for result, spec in pairs]
    out = list(map(_aligned_like, _results(*arrays, task=task, depth=depth)))
    fill(task, depth, arrays, out)
    return out


def _at_once(*inputs: Any, task: Task, depth: int) -> Any:
    """Run outside `jit`, with nothing to compile, and with the op's own exceptions."""
    placed = (a.device for a in inputs if getattr(a, "committed", False) and len(a.devices()) == 1)
    results = _on_host(*inputs, task=task, depth=depth)
    return jax.device_put(results, next(placed, None), may_alias=True)


def _on_buffers(*inputs: Any, task: Task, depth: int) -> Any:
    """Run on XLA's own memory.

    `jax.pure_callback` would copy the results. It also hands over JAX arrays, and to wait for one
    on a thread of XLA's can deadlock when the program is on the CPU too.
    """

    def callback(_: Any, out: Sequence[Any], *buffers: Any) -> None:
        fill(task, depth, list(map(np.asarray, buffers)), list(map(np.asarray, out)))

    results = _results(*inputs, task=task, depth=depth)
    aliases = None if depth else task.aliases()
    return buffer_callback(callback, results, input_output_aliases=aliases)(*inputs)


def _through_host(*inputs: Any, task: Task, depth: int) -> Any:
    """Run beside a program that is on an accelerator, on copies of its arrays."""
    results = _results(*inputs, task=task, depth=depth)
    return jax.pure_callback(functools.partial(_on_host, task=task, depth=depth), results, *inputs)


def _mapped(inputs: Sequence[Any], axes: Sequence[int | None], *, task: Task, depth: int) -> Any:
    moved = [
        array[None] if axis is None else jax.numpy.moveaxis(array, axis, 0)
        for array, axis in zip(inputs, axes, strict=True)
    ]
    results = _primitive.bind(*moved, task=task, depth=depth + 1)
    return results, [0] * len(results)


def _differentiated(*_: Any, task: Task, depth: int) -> NoReturn:
    """Only a derivative of the rules that give the first one gets here."""
    raise NotImplementedError(f"{task.op.name}: it has no second derivative")


_primitive.def_impl(_at_once)
_primitive.def_abstract_eval(_results)
mlir.register_lowering(_primitive, mlir.lower_fun(_on_buffers), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(_through_host))
batching.primitive_batchers[_primitive] = _mapped
ad.primitive_jvps[_primitive] = _differentiated
