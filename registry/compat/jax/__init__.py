"""opdeck's ops as JAX functions, which work under `jit`, `grad` and `vmap`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...core.arrays import Spec
from ...core.dtypes import is_float
from ...core.errors import INPUT_ERRORS, raise_named
from ...core.op import Op
from ...core.tree import leaves, map_leaves
from .._extras import needing
from .._wrapped import Wrapped
from ._primitive import launch, varying_like
from ._tasks import INCOMING, Task
from ._tracing import task_for

with needing("jax"):
    import jax
    from jax.custom_derivatives import SymbolicZero

__all__ = ["wrap"]


def wrap(op: Op[..., Any] | str) -> Callable[..., Any]:
    """Return an op, or the op of that name, as a pure function of JAX arrays.

    It takes the op's arguments, but for `out`. An argument for which the op has no gradient counts
    as a constant. The options that the op declares as varying, such as `lr`, may be traced.

    Arrays that the op would update are left as they are, and their new values follow its results,
    as in `y, mean, var = batch_norm(..., training=True)` and `param = sgd(param, grad)`. A result
    whose length depends on the data is padded to `max_output`: integers with -1, and floats with 0.
    """
    return _Function(op)


class _Function(Wrapped):
    def __call__(self, /, *arrays: Any, **options: Any) -> Any:
        try:
            task, inputs = task_for(self._op, arrays, options)
        except INPUT_ERRORS as error:
            raise_named(self._op.name, error)
        if any(isinstance(array, jax.core.Tracer) for array in inputs):
            # So a weight that devices share has the sum of their gradients.
            rest = iter(_differentiable(task, *varying_like(inputs, inputs)))
        else:
            rest = iter(launch(task, inputs))
        result = map_leaves(lambda _: next(rest), task.outputs)
        if not task.updated:
            return result
        arguments = task.arguments(inputs)
        state = map_leaves(lambda _: next(rest), [arguments[name] for name in task.updated])
        own = () if result is None else result if isinstance(result, tuple) else (result,)
        parts = (*own, *state)
        return parts if len(parts) > 1 else parts[0]


def _run(task: Task, *inputs: Any) -> list[Any]:
    return launch(task, inputs)


def _forward(task: Task, *primals: Any) -> tuple[list[Any], Any]:
    """Run the op, and keep its inputs with the names of those that need gradients."""
    gradient, inputs = task.op._definition.gradient, [primal.value for primal in primals]
    pairs = zip(task.owners, primals, strict=True)
    moving = {name for name, primal in pairs if primal.perturbed}
    # As a dict's keys, the names are part of the structure, which JAX does not trace.
    wrt = dict.fromkeys(moving.intersection(gradient.wrt if gradient else ()))
    return launch(task, inputs), (inputs, wrt)


def _backward(task: Task, kept: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """Work out all the gradients that are needed, in one call of the backward op."""
    inputs, wrt = kept
    gradient, outputs = task.op._definition.gradient, leaves(task.outputs)
    # The new state, which follows the op's own results, counts as a constant.
    incoming = [dy for dy, y in zip(cotangents, outputs, strict=False) if is_float(y.dtype)]
    if not gradient and not all(isinstance(dy, SymbolicZero) for dy in cotangents):
        raise TypeError(f"{task}: it has no gradient: use jax.lax.stop_gradient")
    if not wrt or all(isinstance(dy, SymbolicZero) for dy in incoming):
        return (None,) * len(inputs)
    wanted = [array for name, array in zip(task.owners, inputs, strict=True) if name in wrt]
    backward = replace(
        task,
        owners=task.owners + (INCOMING,) * len(incoming),
        results=tuple(Spec(form.shape, form.dtype) for form in map(jax.typeof, wanted)),
        wrt=tuple(wrt),
    )
    gradients = iter(launch(backward, [*inputs, *map(_materialised, incoming)]))
    return tuple(next(gradients) if name in wrt else None for name in task.owners)


def _materialised(dy: Any) -> Any:
    return jax.numpy.zeros(dy.shape, dy.dtype) if isinstance(dy, SymbolicZero) else dy


_differentiable = jax.custom_vjp(_run, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
