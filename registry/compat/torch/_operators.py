"""Registers ops with `torch.library`, which takes only flat lists of tensors and plain values.

So every op has one schema: its tensors, and a JSON text that says where each belongs.
"""

import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...core.abstract_eval import abstract_eval, stand_in
from ...core.arrays import Array, Spec
from ...core.backend import Backend
from ...core.definition import Arguments, Definition
from ...core.errors import INPUT_ERRORS, raise_named
from ...core.names import BUILT_IN
from ...core.op import Op
from ...core.tree import leaves, map_leaves
from .._pullbacks import pull_back
from ._tensors import as_array, as_tensor, numpy_dtype, torch_stream

_TENSOR = "@"  # Stands for the next tensor, among the arrays of a call's text.
_registering = threading.Lock()


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} cannot pass through PyTorch: use numbers, strings and tuples")
    return value.tolist()


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=512)
def _parse(call: str) -> tuple[Arguments, Arguments]:
    arrays, options = json.loads(call)
    return arrays, {name: _tuples(value) for name, value in options.items()}


def _arrange(call: str, values: Sequence[Any]) -> Arguments:
    """Return a call's arrays by name, with `values` in the places of its tensors."""
    rest = iter(values)
    return {
        name: map_leaves(lambda leaf: next(rest) if leaf == _TENSOR else leaf, nest)
        for name, nest in _parse(call)[0].items()
    }


def _owners(call: str) -> list[str]:
    """Name the argument that each of a call's tensors is, or is in."""
    arrays = _parse(call)[0]
    return [name for name in arrays for leaf in leaves(arrays[name]) if leaf == _TENSOR]


def _stand_in(shape: Sequence[int], dtype: Any, strides: Sequence[int] = ()) -> Array:
    """Sizes are made plain ints, so a traced graph is specialised to them."""
    return stand_in([*map(int, shape)], numpy_dtype(dtype), [*map(int, strides)])


def _fake(spec: Spec, transposed: bool, beside: Any) -> Any:
    shape = [torch.library.get_ctx().new_dynamic_size() if n is None else n for n in spec.shape]
    dtype = getattr(torch, spec.dtype.name)
    if not transposed or len(shape) < 3:
        return beside.new_empty(shape, dtype=dtype)
    return beside.new_empty([shape[0], *shape[2:], shape[1]], dtype=dtype).movedim(-1, 1)


class Operator:
    """An op as `torch.ops.opdeck.<name>`, with its gradient as `<name>_pullback`.

    PyTorch differentiates and traces only operators that either change nothing or return nothing.
    So `<name>` returns any new state, which `__call__` copies back, as for `batch_norm`. An op
    with no result, such as an optimiser, runs in place as `<name>_` instead.

    A built-in op whose name is not reserved is in `torch.ops.opdeck_ops`, since saved graphs may
    know a plugin's op by the other name.
    """

    def __init__(self, op: Op[..., Any]) -> None:
        self._op, self._definition = op, op._definition
        pins = "".join(f"__{pin}".replace("-", "_") for pin in (op.device, op.backend) if pin)
        unreserved = self._definition.qualified_name.startswith(BUILT_IN)
        name = f"{'opdeck_ops' if unreserved else 'opdeck'}::{op.name}{pins}"
        schema = "(Tensor[] tensors, str call) -> Tensor[]"
        self._forward = _define(name, schema, self._run, self._run_fake)
        if op._definition.mutates:
            schema = "(Tensor(a!)[] tensors, str call) -> ()"
            self._update = _define(f"{name}_", schema, self._run_in_place, lambda *_: None)
        if op._definition.gradient:
            schema = "(Tensor[] gradients, Tensor[] tensors, str call, str[] wrt) -> Tensor[]"
            self._pullback = _define(
                f"{name}_pullback", schema, self._pull_back, self._pull_back_fake
            )
            self._forward.register_autograd(self._backward, setup_context=self._remember)

    def flatten(self, *arrays: Any, **options: Any) -> tuple[list[Any], str]:
        """Return the arguments that the registered operator takes for a call."""
        tensors: list[Any] = []

        def mark(leaf: Any) -> Any:
            if not isinstance(leaf, (torch.Tensor, int, float)):
                raise TypeError(f"got a {type(leaf).__name__}, but takes tensors and numbers")
            tensors.extend([leaf] if isinstance(leaf, torch.Tensor) else [])
            return _TENSOR if isinstance(leaf, torch.Tensor) else leaf

        try:
            marked = map_leaves(mark, self._definition.bind_arrays(arrays, options))
            if not tensors:
                raise TypeError("got no tensor, but needs at least one")
            named = dict(zip(self._definition.arrays, marked, strict=True))
            return tensors, json.dumps([named, options], default=_plain)
        except INPUT_ERRORS as error:
            raise_named(self._op.name, error)

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Run the op on tensors."""
        tensors, call = self.flatten(*arrays, **options)
        outputs = _outputs(self._op, call, tensors)
        if outputs is None and self._definition.mutates:
            return self._update(tensors, call)
        results = iter(self._forward(tensors, call))
        result = map_leaves(lambda _: next(results), outputs)
        for tensor, state in zip(self._state_among(call, tensors), results, strict=True):
            # As PyTorch's own batch norm does, this leaves the version that autograd watches.
            tensor.data.copy_(state.detach())
        return result

    def _state_among(self, call: str, values: Sequence[Any]) -> list[Any]:
        state = self._state(call)
        return [value for name, value in zip(_owners(call), values, strict=True) if name in state]

    def _state(self, call: str) -> tuple[str, ...]:
        """Name the arguments that a call updates by way of copies."""
        arrays, options = _parse(call)
        return self._definition.for_call(list(arrays.values()), options).mutates

    def _arguments(self, call: str, tensors: Sequence[Any]) -> Arguments:
        """Return a call's arguments as arrays, with its state copied."""
        arrays = _arrange(call, list(map(as_array, tensors)))
        copies = {name: map_leaves(lambda a: a.copy(), arrays[name]) for name in self._state(call)}
        return arrays | copies | self._definition.bind_options(_parse(call)[1])

    def _run(self, tensors: list[Any], call: str) -> list[Any]:
        with torch_stream(tensors):
            arguments = self._arguments(call, tensors)
            result = self._op(**arguments)
            updated = self._state(call)
            state = [arguments[name] for name in self._definition.arrays if name in updated]
            return list(map(as_tensor, leaves([result, state])))

    def _run_in_place(self, tensors: list[Any], call: str) -> None:
        with torch_stream(tensors):
            self._op(**_arrange(call, list(map(as_array, tensors))), **_parse(call)[1])

    def _run_fake(self, tensors: list[Any], call: str) -> list[Any]:
        arrays = _arrange(call, [_stand_in(t.shape, t.dtype, t.stride()) for t in tensors])
        checked = abstract_eval(self._definition, list(arrays.values()), _parse(call)[1])
        results = [_fake(spec, checked.transposed, tensors[0]) for spec in leaves(checked.outputs)]
        return results + [t.new_empty(t.shape) for t in self._state_among(call, tensors)]

    def _remember(self, ctx: Any, inputs: tuple[list[Any], str], output: list[Any]) -> None:
        tensors, ctx.call = inputs
        state, named = self._state(ctx.call), zip(_owners(ctx.call), tensors, strict=True)
        ctx.save_for_backward(*(t.clone() if name in state else t for name, t in named))
        results = len(output) - len(self._state_among(ctx.call, tensors))
        ctx.floating = [t.is_floating_point() for t in output[:results]]

    def _backward(self, ctx: Any, gradients: list[Any]) -> tuple[list[Any], None]:
        assert self._definition.gradient
        owners, tensors = _owners(ctx.call), list(ctx.saved_tensors)
        needed = set(itertools.compress(owners, ctx.needs_input_grad[0]))
        wrt = [name for name in self._definition.gradient.wrt if name in needed]
        incoming = list(itertools.compress(gradients, ctx.floating))
        found = iter(self._pullback(incoming, tensors, ctx.call, wrt) if wrt else ())
        return [next(found) if name in wrt else None for name in owners], None

    def _pull_back(
        self, gradients: list[Any], tensors: list[Any], call: str, wrt: list[str]
    ) -> list[Any]:
        with torch_stream(tensors):
            arguments, incoming = self._arguments(call, tensors), list(map(as_array, gradients))
            found = pull_back(self._op, arguments, _outputs(self._op, call, tensors), incoming, wrt)
            arrays = leaves(list(found.values()))
            return list(map(_laid_out_like, map(as_tensor, arrays), _wanted(call, tensors, wrt)))

    def _pull_back_fake(
        self, gradients: list[Any], tensors: list[Any], call: str, wrt: list[str]
    ) -> list[Any]:
        return list(map(torch.empty_like, _wanted(call, tensors, wrt)))


def _wanted(call: str, tensors: Sequence[Any], wrt: Sequence[str]) -> Iterator[Any]:
    return (t for name, t in zip(_owners(call), tensors, strict=True) if name in wrt)


def _laid_out_like(gradient: Any, argument: Any) -> Any:
    """Give a gradient its argument's dtype and memory order, which it nearly always has."""
    fits = gradient.dtype == argument.dtype and gradient.stride() == argument.stride()
    return gradient if fits else torch.empty_like(argument).copy_(gradient)


def _outputs(op: Op[..., Any], call: str, tensors: Sequence[Any]) -> Any:
    """Return the Specs of a call's result, nested as it is."""
    return _outputs_for(op, call, tuple((tensor.shape, tensor.dtype) for tensor in tensors))


@functools.lru_cache(maxsize=512)
def _outputs_for(op: Op[..., Any], call: str, forms: tuple[tuple[Any, Any], ...]) -> Any:
    try:
        arrays = _arrange(call, list(itertools.starmap(_stand_in, forms)))
        return abstract_eval(op._definition, list(arrays.values()), _parse(call)[1]).outputs
    except INPUT_ERRORS as error:
        raise_named(op.name, error)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    changed = ["tensors"] if "!" in schema else []
    defined = torch.library.custom_op(name, run, mutates_args=changed, schema=schema)
    defined.register_fake(fake)
    return defined


@functools.cache
def _operator(definition: Definition, device: str | None, backend: Backend | None) -> Operator:
    return Operator(Op(definition, device, backend))


def operator_for(op: Op[..., Any]) -> Operator:
    """Return an op's operator, which is registered once."""
    with _registering:
        return _operator(op._definition, op.device, op._backend)
