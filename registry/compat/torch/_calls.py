"""A call as `torch.library` can take it: a flat list of tensors, and a JSON text for the rest.

The text is `[arrays, options]`, each by name. Among the arrays, "@" stands for the next tensor. An
option that a graph computes is a tensor too, after those: `{"@value": 3}` is the value of tensor 3,
and `{"@size": 3}` is the length of that tensor, which is empty, so that a tracer can read it.
Saved graphs hold these texts, so their meaning cannot change.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.definition import Arguments, Definition
from ...core.tree import leaves, map_leaves

_TENSOR, _VALUE, _SIZE = "@", "@value", "@size"
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def flatten(
    definition: Definition, arrays: Sequence[Any], options: Arguments
) -> tuple[list[Any], str]:
    """Return a call's tensors and its text."""
    tensors: list[Any] = []

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            return _TENSOR
        if isinstance(leaf, (int, float)):
            return leaf
        if type(leaf) in _SYMBOLS:
            return _SYMBOLS[type(leaf)](leaf)  # PyTorch guards the graph on this value.
        raise TypeError(f"got a {type(leaf).__name__}, but takes tensors and numbers")

    def passed(kind: str, tensor: Any) -> Arguments:
        tensors.append(tensor.detach().clone())  # The caller's may change before a backward pass.
        return {kind: len(tensors) - 1}

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and torch.jit.is_tracing():
            return passed(_VALUE, value)
        if isinstance(value, torch.SymInt) and value >= 0:
            return passed(_SIZE, torch.empty(value, 0))
        if type(value) in _SYMBOLS:
            return _SYMBOLS[type(value)](value)
        if not hasattr(value, "tolist"):
            raise TypeError(
                f"{value!r} cannot pass through PyTorch: use numbers, strings and tuples"
            )
        return value.tolist()

    marked = map_leaves(mark, definition.bind_arrays(arrays, options))
    if not tensors:
        raise TypeError("got no tensor, but needs at least one")
    for name in definition.varying:
        value = options.get(name)
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            value = torch.ones((), dtype=dtype) * value
        if isinstance(value, torch.Tensor):
            options[name] = passed(_VALUE, value)
    named = dict(zip(definition.arrays, marked, strict=True))
    return tensors, json.dumps([named, options], default=plain)


class Call:
    """A call's text, parsed.

    Attributes:
        owners: For each tensor, the array argument that it is or is in; None for an option.
        state: The arguments that the call updates.
        has_constants: Whether any array is a list of numbers, and so is in the text.
        has_tensor_options: Whether any option is among the tensors.
    """

    def __init__(self, definition: Definition, text: str) -> None:
        self._arrays, options = json.loads(text)
        self._options = {name: _tuples(value) for name, value in options.items()}
        self._varying = definition.varying
        self.owners: list[str | None] = [
            name for name, nest in self._arrays.items() for leaf in leaves(nest) if leaf == _TENSOR
        ]
        self.has_constants = any(
            isinstance(nest, list) and set(leaves(nest)) != {_TENSOR}
            for nest in self._arrays.values()
        )
        passed = [None for leaf in leaves(list(options.values())) if _is_passed(leaf)]
        self.owners += passed
        self.has_tensor_options = bool(passed)
        self.state = definition.for_call(list(self._arrays.values()), options).mutates

    def arrays(self, tensors: Sequence[Any], convert: Callable[[Any], Any]) -> Arguments:
        """Return the array arguments by name, with each tensor converted."""
        rest = map(convert, tensors)
        return {
            name: map_leaves(lambda leaf: next(rest) if leaf == _TENSOR else leaf, nest)
            for name, nest in self._arrays.items()
        }

    def options(self, tensors: Sequence[Any], *, abstract: bool = False) -> Arguments:
        """Return the options. If `abstract`, a varying one is None where a tensor holds it."""
        if not self.has_tensor_options:
            return self._options

        def read(leaf: Any) -> Any:
            if not _is_passed(leaf):
                return leaf
            if _SIZE in leaf:
                return tensors[leaf[_SIZE]].shape[0]
            return _tuples(tensors[leaf[_VALUE]].tolist())

        return {
            name: None if abstract and name in self._varying else map_leaves(read, nest)
            for name, nest in self._options.items()
        }

    def among(self, values: Sequence[Any], names: Sequence[str]) -> list[Any]:
        """Out of one value for each tensor, pick those of the arguments in `names`."""
        return [value for name, value in zip(self.owners, values, strict=True) if name in names]


parse = functools.lru_cache(maxsize=512)(Call)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _is_passed(option: Any) -> bool:
    return isinstance(option, dict) and (_VALUE in option or _SIZE in option)
