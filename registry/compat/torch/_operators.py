"""Registers ops with `torch.library`. Every op has the same schema, which `_calls.py` describes."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.definition import Arguments
from ...core.errors import INPUT_ERRORS, raise_named
from ...core.names import BUILT_IN
from ...core.op import Op
from ...core.tree import leaves, map_leaves
from .._pullbacks import pull_back
from . import _batching, _derivatives
from ._autocast import autocast
from ._calls import Call, flatten, parse
from ._derivatives import Step, is_transformed
from ._shapes import empty_results, outputs_of
from ._tensors import as_array, as_tensor, torch_stream


class Operator:
    """An op as `torch.ops.opdeck.<name>`, with its gradient as `<name>_pullback`.

    PyTorch differentiates and traces only operators that either change nothing or return nothing.
    So `<name>` returns any new state, which `__call__` copies back, as for `batch_norm`. An op
    with no result, such as an optimiser, runs in place as `<name>_` instead, wherever PyTorch can
    follow that.
    """

    def __init__(self, name: str, op: Op[..., Any]) -> None:
        self.op, self._definition = op, op._definition
        schema = "(Tensor[] tensors, str call) -> Tensor[]"
        self._forward = _define(name, schema, self._run, self._run_fake)
        self._forward.register_vmap(self._run_mapped)
        self._pullback: Any = None
        if op._definition.mutates:
            schema = "(Tensor(a!)[] tensors, str call) -> ()"
            self._update = _define(f"{name}_", schema, self._run_in_place, lambda *_: None)
        if op._definition.gradient:
            schema = "(Tensor[] gradients, Tensor[] tensors, str call, str[] wrt) -> Tensor[]"
            self._pullback = _define(
                f"{name}_pullback", schema, self._pull_back, self._pull_back_fake
            )
            self._pullback.register_vmap(self._pull_back_mapped)
            _derivatives.register(self._definition, self._forward, self._pullback)
        else:
            _derivatives.register_refusal(self._definition, self._forward)

    def flatten(self, arrays: Sequence[Any], options: Arguments) -> tuple[list[Any], str]:
        """Return the arguments that the registered operator takes for a call."""
        try:
            return flatten(self._definition, arrays, dict(options))
        except INPUT_ERRORS as error:
            raise_named(self.op.name, error)

    def __call__(self, arrays: Sequence[Any], options: Arguments) -> Any:
        """Run the op on tensors."""
        given, text = self.flatten(arrays, options)
        call = parse(self._definition, text)
        tensors = autocast(self._definition, call, given)
        outputs = outputs_of(self._definition, call, tensors)
        if outputs is None and self._definition.mutates:
            if not (torch.jit.is_tracing() or is_transformed()):
                return self._update(tensors, text)
            tensors = [tensor.detach() for tensor in tensors]
        results = iter(Step(self._definition, self._forward, self._pullback, text)(tensors))
        result = map_leaves(lambda _: next(results), outputs)
        if call.state:
            for tensor, state in zip(call.among(given, call.state), results, strict=True):
                _overwrite(tensor, state.detach())
        return result

    def _arguments(self, call: Call, tensors: Sequence[Any]) -> Arguments:
        """Return a call's arguments as arrays, with its state copied."""
        arrays = call.arrays(tensors, as_array)
        copies = {name: map_leaves(lambda a: a.copy(), arrays[name]) for name in call.state}
        return arrays | copies | self._definition.bind_options(call.options(tensors))

    def _run(self, tensors: list[Any], text: str) -> list[Any]:
        call = parse(self._definition, text)
        with torch_stream(tensors):
            arguments = self._arguments(call, tensors)
            result = self.op(**arguments)
            state = [arguments[name] for name in self._definition.arrays if name in call.state]
            return list(map(as_tensor, leaves([result, state])))

    def _run_in_place(self, tensors: list[Any], text: str) -> None:
        call = parse(self._definition, text)
        with torch_stream(tensors):
            self.op(**call.arrays(tensors, as_array), **call.options(tensors))

    def _run_fake(self, tensors: list[Any], text: str) -> list[Any]:
        call = parse(self._definition, text)
        state = [tensor.new_empty(tensor.shape) for tensor in call.among(tensors, call.state)]
        return empty_results(self._definition, call, tensors) + state

    def _run_mapped(self, info: Any, axes: Any, tensors: list[Any], text: str) -> Any:
        def run(items: list[Any]) -> Any:
            return self._forward(items, text)

        call = parse(self._definition, text)
        results = _batching.mapped(self._definition, call, run, tensors, axes[0], info.batch_size)
        return results, [0] * len(results)

    def _pull_back(
        self, gradients: list[Any], tensors: list[Any], text: str, wrt: list[str]
    ) -> list[Any]:
        call = parse(self._definition, text)
        with torch_stream(tensors):
            arguments, incoming = self._arguments(call, tensors), list(map(as_array, gradients))
            outputs = outputs_of(self._definition, call, tensors)
            arrays = leaves(list(pull_back(self.op, arguments, outputs, incoming, wrt).values()))
            return list(map(_laid_out_like, map(as_tensor, arrays), call.among(tensors, wrt)))

    def _pull_back_fake(
        self, gradients: list[Any], tensors: list[Any], text: str, wrt: list[str]
    ) -> list[Any]:
        return list(map(torch.empty_like, parse(self._definition, text).among(tensors, wrt)))

    def _pull_back_mapped(
        self, info: Any, axes: Any, gradients: list[Any], tensors: list[Any], *rest: Any
    ) -> Any:
        def run(items: list[Any]) -> Any:
            return self._pullback(items[: len(gradients)], items[len(gradients) :], *rest)

        moved = _batching.in_front([*gradients, *tensors], [*axes[0], *axes[1]], info.batch_size)
        results = _batching.one_by_one(self.op.name, run, moved)
        return results, [0] * len(results)


def _overwrite(tensor: Any, state: Any) -> None:
    """As PyTorch's batch norm does, leave the version that autograd watches, unless traced."""
    is_real = type(state) is torch.Tensor and not torch._is_functional_tensor(state)
    is_eager = is_real and not (torch.jit.is_tracing() or is_transformed())
    (tensor.data if is_eager else tensor.detach()).copy_(state)


def _laid_out_like(gradient: Any, argument: Any) -> Any:
    """Give a gradient its argument's dtype and memory order, which it nearly always has."""
    fits = gradient.dtype == argument.dtype and gradient.stride() == argument.stride()
    return gradient if fits else torch.empty_like(argument).copy_(gradient)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    changed = ["tensors"] if "!" in schema else []
    defined = torch.library.custom_op(name, run, mutates_args=changed, schema=schema)
    defined.register_fake(fake)
    return defined


operators: dict[str, Operator] = {}
"""The operators that have been registered, by name."""

_registering = threading.Lock()


def register(op: Op[..., Any]) -> str:
    """Register an op's operators, once, and return their name.

    A built-in op whose name is not reserved is in `torch.ops.opdeck_ops`, since saved graphs may
    know a plugin's op by the other name.
    """
    pins = "".join(f"__{pin}".replace("-", "_") for pin in (op.device, op.backend) if pin)
    unreserved = op._definition.qualified_name.startswith(BUILT_IN)
    name = f"{'opdeck_ops' if unreserved else 'opdeck'}::{op.name}{pins}"
    with _registering:
        known = operators[name].op if name in operators else None
        if not known or (known._definition, known._backend) != (op._definition, op._backend):
            operators[name] = Operator(name, op)
    return name
