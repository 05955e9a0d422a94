"""A checked call on Dask arrays, with its own copies of all that is in memory."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array.utils import meta_from_array

from ...core.abstract_eval import abstract_eval, stand_in
from ...core.arrays import PYTHON_VALUES, Array, Spec, as_array, is_cupy
from ...core.definition import Arguments
from ...core.frozen import freeze
from ...core.op import Op
from ...core.snapshot import snapshot
from ...core.tree import leaves, map_leaves
from .chunks import Chunks, is_lazy
from .graph import Block, Graph, Task
from .tokens import token_of


def form_of(value: Any) -> Any:
    """Replace an argument that is not in the host's memory by a stand-in."""
    if isinstance(value, (list, tuple)) and any(map(is_lazy, value)):
        return list(map(form_of, value))
    return stand_in(value.shape, value.dtype) if is_lazy(value) or is_cupy(value) else value


def _own(value: Any) -> Any:
    """Copy an argument, which its caller may change. A frozen weight is also packed only once."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_own, value)) if type(value) in (list, tuple) else snapshot(value)
    is_number = type(value) in PYTHON_VALUES or isinstance(value, np.generic)
    return value if value is None or is_number or is_lazy(value) else freeze(value)


def run_op(op: Op[..., Any], names: Sequence[str], fixed: Arguments, *blocks: Any) -> Any:
    """Run an op with each block as the argument of its name, or as the next item of that."""
    arguments = dict(fixed)
    for name, block in zip(names, blocks, strict=True):
        listed = name in op._definition.lists
        arguments[name] = [*arguments.get(name, []), block] if listed else block
    return op(**arguments)


def nth_leaf(number: int, result: Any) -> Array:
    """Pick one of an op's results."""
    return leaves(result)[number]


class LazyCall:
    """A call whose shapes and options have been checked.

    Attributes:
        op: The op, with its pin.
        named: The array arguments.
        given: The options, as the caller wrote them.
        checked: The arguments' Specs, the normalised options and the result's Specs.
        like: An empty array on the device of the Dask arrays.
        batch: Their chunks on axis 0.
        graph: Where its tasks go.
    """

    def __init__(self, op: Op[..., Any], named: Arguments, options: Arguments) -> None:
        self.op, self.definition = op, op._definition
        self.checked = abstract_eval(self.definition, list(map(form_of, named.values())), options)
        self.named = {name: _own(value) for name, value in named.items()}
        self.given: Arguments = snapshot(options)
        first = next(a for _, a in self.definition.each_array(named) if is_lazy(a))
        self.like: Array = meta_from_array(first)
        self.batch: Chunks = tuple(first.chunks[0])
        self.graph = Graph(op.name, token_of(op, self.named, self.given))

    @property
    def channels_last(self) -> bool:
        """Whether the channels are the last axis, and not axis 1."""
        return bool(self.checked.options.get("channels_last"))

    def as_array(self, name: str, value: Any, spec: Spec | None = None) -> Any:
        """Return an argument as an array. A list goes to the call's device, in the Spec's dtype."""
        if is_lazy(value):
            return value
        array = as_array(name, value)
        is_list = type(value) in PYTHON_VALUES
        return np.asarray(array, spec and spec.dtype, like=self.like) if is_list else array

    def fixed(self, *split: str) -> Arguments:
        """Return the options, and all the arrays but some."""
        return {name: value for name, value in self.named.items() if name not in split} | self.given

    def results(
        self, blocks: dict[Block, Task], chunks_of: Callable[[Spec], Sequence[Chunks]]
    ) -> Any:
        """Return the call's arrays, given each block's task. A block's last 0s are implied."""
        numbers = itertools.count()

        def result(spec: Spec) -> Any:
            pick, zeros = partial(nth_leaf, next(numbers)), (0,) * spec.ndim
            own: dict[Block, Task] = {
                (*at, *zeros)[: spec.ndim]: (pick, task) for at, task in blocks.items()
            }
            return self.graph.array(own, chunks_of(spec), spec.dtype, self.like)

        return map_leaves(result, self.checked.outputs)
