"""The form of a call's result, from tensors that need have no values, nor even fixed sizes."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...core.abstract_eval import AbstractCall, stand_in
from ...core.arrays import Array, Spec
from ...core.definition import Arguments, Definition
from ...core.errors import INPUT_ERRORS, raise_named
from ...core.intake import Intake
from ...core.tree import leaves, map_leaves
from ._calls import Call
from ._symbolic import Lift, example, execute, lower
from ._tensors import numpy_dtype


@contextmanager
def untraced() -> Iterator[None]:
    """Pause `torch.jit.trace`, under which sizes are tensors, and reading one is warned of."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


class _Form(NamedTuple):
    """What stands for a tensor where only the nesting of the result is wanted."""

    shape: Any
    dtype: Any

    def stride(self) -> tuple[int, ...]:
        return ()


class _TracedIntake(Intake):
    """Takes dtypes and memory orders from stand-ins, but sizes from the tensors themselves."""

    def __init__(self, definition: Definition, call: Call, tensors: Sequence[Any], lift: Lift):
        shapes = {}

        def convert(tensor: Any) -> Array:
            sizes, strides = ([*map(example, part)] for part in (tensor.shape, tensor.stride()))
            array = stand_in(sizes, numpy_dtype(tensor.dtype), strides)
            shapes[id(array)] = tuple(map(lift, tensor.shape))
            return array

        super().__init__(definition, list(call.arrays(tensors, convert).values()), None)
        self._shapes = shapes

    def specs(self) -> Arguments:
        specs = super().specs()
        for spec, array in zip(leaves(list(specs.values())), leaves(self.arrays), strict=True):
            spec.shape = self._shapes.get(id(array), spec.shape)
        return specs


@functools.lru_cache(maxsize=512)
def _without_varying(definition: Definition) -> Definition:
    return replace(definition, mutates=(), varying={})


def _summary(checked: AbstractCall) -> list[Any]:
    specs = leaves(checked.outputs)
    kinds = repr(map_leaves(lambda spec: (spec.ndim, spec.dtype), checked.outputs))
    return [kinds, checked.transposed, *(lower(size) for spec in specs for size in spec.shape)]


def _check(definition: Definition, call: Call, tensors: Sequence[Any]) -> AbstractCall:
    options = call.options(tensors, abstract=True)
    known = _without_varying(definition) if call.has_tensor_options else definition.without_updates

    def check(lift: Lift) -> AbstractCall:
        lifted = {name: map_leaves(lift, value) for name, value in options.items()}
        return AbstractCall.of(_TracedIntake(known, call, tensors, lift), lifted)

    try:
        return execute(check, _summary)
    except INPUT_ERRORS as error:
        raise_named(definition.name, error)


@functools.lru_cache(maxsize=512)
def _outputs_for(definition: Definition, call: Call, forms: tuple[tuple[Any, Any], ...]) -> Any:
    return _check(definition, call, [_Form(*form) for form in forms]).outputs


def outputs_of(definition: Definition, call: Call, tensors: Sequence[Any]) -> Any:
    """Check a call, and return the Specs of its result, nested as it is."""
    if torch.jit.is_tracing():
        with untraced():
            return outputs_of(definition, call, tensors)
    forms = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
    if call.has_tensor_options or any(type(n) is not int for shape, _ in forms for n in shape):
        return _check(definition, call, tensors).outputs
    return _outputs_for(definition, call, forms)


def empty_results(definition: Definition, call: Call, tensors: Sequence[Any]) -> list[Any]:
    """Return tensors with the sizes, dtypes and strides of a call's results."""
    checked = _check(definition, call, tensors)
    return [_empty(spec, checked.transposed, tensors[0]) for spec in leaves(checked.outputs)]


def _empty(spec: Spec, transposed: bool, beside: Any) -> Any:
    shape = [
        torch.library.get_ctx().new_dynamic_size() if n is None else lower(n) for n in spec.shape
    ]
    dtype = getattr(torch, spec.dtype.name)
    if not transposed or len(shape) < 3:
        return beside.new_empty(shape, dtype=dtype)
    return beside.new_empty([shape[0], *shape[2:], shape[1]], dtype=dtype).movedim(-1, 1)
