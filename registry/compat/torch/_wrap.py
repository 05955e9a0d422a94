"""Any op as a function of tensors.

`torch.compile` does not read the Python below `_run`. It puts that call in its graph, by the
operator's name, and then traces the operators that the call reaches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.backend import Backend
from ...core.definition import Arguments, Definition
from ...core.op import Op
from ...core.registry import registry
from ._graph_breaks import is_trial, trial
from ._operators import operators, register


def wrap(op: Op[..., Any] | str) -> Callable[..., Any]:
    """Return an op, or the op of that name, as a function of tensors.

    It takes the op's arguments, but for `out`, and shares the tensors' memory. It can be
    differentiated, mapped, traced, compiled, exported and pickled. It is registered as
    `torch.ops.opdeck.<name>`, whose arguments `wrap(op).flatten(*tensors, **options)` returns. A
    built-in op whose name is not reserved is `torch.ops.opdeck_ops.<name>` instead.
    """
    if isinstance(op, Op):  # `torch.compile` cannot hand on an op that the compiled code made.
        return _Wrapped(_registered(op._definition, op.device, op._backend))
    return _Wrapped(_registered_by_name(op))


class _Wrapped:
    def __init__(self, name: str) -> None:
        self._name = name
        if not torch.compiler.is_dynamo_compiling():
            functools.update_wrapper(self, operators[name].op._definition.function, updated=())

    def __call__(self, /, *tensors: Any, **options: Any) -> Any:
        return _run(self._name, tensors, options)

    def flatten(self, /, *tensors: Any, **options: Any) -> tuple[list[Any], str]:
        """Return the arguments that the registered operator takes for a call."""
        return operators[self._name].flatten(tensors, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (operators[self._name].op,)

    def __repr__(self) -> str:
        return f"wrap({operators[self._name].op!r})"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered(definition: Definition, device: str | None, backend: Backend | None) -> str:
    return register(Op(definition, device, backend))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered_by_name(name: str) -> str:
    return register(registry.get(name))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(name: str, tensors: Sequence[Any], options: Arguments) -> Any:
    return _run_uncompiled(name, tensors, options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_uncompiled(name: str, tensors: Sequence[Any], options: Arguments) -> Any:
    """Where a graph breaks at `_run`, the compiler would otherwise start on the frames below."""
    operator = operators[name]
    return trial(operator, tensors, options) if is_trial() else operator(tensors, options)
