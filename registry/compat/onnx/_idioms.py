"""Recognising the ops that exporters spell out in arithmetic.

A pattern is an operator's name followed by its operands' patterns. A number stands for a constant
of that value, and a string for any value, which must be the same wherever the string appears.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ... import ops
from ...core.arrays import Array
from ._activations import first_axis
from ._graph import Graph, Step
from ._operator import require

_Pattern: TypeAlias = tuple[Any, ...] | str | float

_ROUNDING = 1e-7  # How far float32 can put a constant from its value, as a share of it.


class _Match(NamedTuple):
    """The names that a pattern's strings stand for, and the steps that it covers."""

    names: dict[str, str]
    steps: tuple[Step, ...]

    def of_kind(self, kind: str) -> list[Step]:
        return [step for step in self.steps if step.kind == kind]


def _number(graph: Graph, name: str) -> float | None:
    """Return a constant of one element whose axes cannot add to those of a vector."""
    array = graph.floats(name)
    return float(array.item()) if array is not None and array.shape in ((), (1,)) else None


def _matches(graph: Graph, pattern: _Pattern, name: str, match: _Match) -> Iterator[_Match]:
    """Yield each way of extending a match so that the value `name` fits the pattern."""
    if isinstance(pattern, str):
        if match.names.get(pattern, name) == name:
            yield match._replace(names=match.names | {pattern: name})
    elif not isinstance(pattern, tuple):
        number = _number(graph, name)
        if number is not None and math.isclose(number, pattern, rel_tol=_ROUNDING):
            yield match
    elif (step := graph.writer(name)) and step.kind == pattern[0]:
        if len(step.inputs) != len(pattern) - 1:
            return
        commutes = step.kind in ("Add", "Mul")
        for inputs in (step.inputs, step.inputs[::-1])[: 1 + commutes]:
            partial = [match._replace(steps=(*match.steps, step))]
            for operand, given in zip(pattern[1:], inputs, strict=True):
                partial = [m for so_far in partial for m in _matches(graph, operand, given, so_far)]
            yield from partial


_Fuser: TypeAlias = Callable[[Graph, _Match], bool]
"""Fuses a match if its constants and attributes allow, and tells whether it did."""

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "hardswish": ops.hardswish,
    "silu": ops.silu,
    "gelu": ops.gelu,
}


def _activation(name: str) -> _Fuser:
    def activate(x: Array) -> Array:
        require(x.ndim)
        return _ACTIVATIONS[name](x)

    def fuse(graph: Graph, match: _Match) -> bool:
        graph.fuse(match.steps, "activation", [match.names["x"]], activate, name=name)
        return True

    return fuse


def _reduced_axis(graph: Graph, mean: Step) -> int | None:
    """Return a ReduceMean's axis, if it has only one and keeps it."""
    axes = graph.constants.get(mean.inputs[1]) if mean.inputs[1:] else mean.attributes.get("axes")
    if axes is None or np.size(axes) != 1 or not mean.attributes["keepdims"]:
        return None
    return int(np.ravel(axes)[0])


def _layer_norm(graph: Graph, match: _Match) -> bool:
    eps, means = _number(graph, match.names["eps"]), match.of_kind("ReduceMean")
    axes = {_reduced_axis(graph, mean) for mean in means}
    if eps is None or None in axes:
        return False

    def normalise(x: Array, gamma: Array, beta: Array) -> Array:
        require(axes <= {-1, x.ndim - 1})
        return ops.layer_norm(x, gamma, beta, eps=eps)

    inputs = [match.names.get(name, "") for name in ("x", "gamma", "beta")]
    graph.fuse(match.steps, "layer_norm", inputs, normalise)
    return True


def _attention(graph: Graph, match: _Match) -> bool:
    scale = _number(graph, match.names["scale"]) if "scale" in match.names else 1.0
    if not scale:
        return False
    scale = 1 / scale if match.of_kind("Div") else scale
    (softmax,) = match.of_kind("Softmax")
    axis = first_axis(softmax.node, softmax.attributes["axis"])

    def attend(q: Array, keys: Array, v: Array, mask: Array) -> Array:
        require(axis in (-1, q.ndim - 1) and q.ndim == keys.ndim == v.ndim)
        return ops.attention(q, keys.swapaxes(-1, -2), v, mask, scale=scale)

    inputs = [match.names.get(name, "") for name in ("q", "keys", "v", "mask")]
    graph.fuse(match.steps, "attention", inputs, attend)
    return True


def _idioms() -> Iterator[tuple[_Pattern, _Fuser]]:
    """Yield each pattern before any that is a part of it."""
    clipped = ("Clip", ("Add", "x", 3), 0, 6)
    yield ("Div", ("Mul", "x", clipped), 6), _activation("hardswish")
    yield ("Mul", "x", ("Div", clipped, 6)), _activation("hardswish")
    for gate in ("x", ("Mul", "x", 1)):
        yield ("Mul", "x", ("Sigmoid", gate)), _activation("silu")
    twice_cdf = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1)
    yield ("Mul", ("Mul", "x", twice_cdf), 0.5), _activation("gelu")
    yield ("Mul", ("Mul", "x", 0.5), twice_cdf), _activation("gelu")
    yield ("Mul", "x", ("Mul", twice_cdf, 0.5)), _activation("gelu")

    for axes in ((), ()), (("axes",), ("other axes",)):  # They are inputs from opset 18 on.
        centred = ("Sub", "x", ("ReduceMean", "x", *axes[0]))
        variance = ("ReduceMean", ("Pow", centred, 2), *axes[1])
        normal = ("Div", centred, ("Sqrt", ("Add", variance, "eps")))
        yield ("Add", ("Mul", normal, "gamma"), "beta"), _layer_norm

    product = ("MatMul", "q", "keys")
    for scores in (("Div", product, "scale"), ("Mul", product, "scale"), product):
        for masked in (("Add", scores, "mask"), scores):
            yield ("MatMul", ("Softmax", masked), "v"), _attention


def fuse_idioms(graph: Graph) -> None:
    """Replace spelled-out activations, layer norms and attention by single ops."""
    idioms = list(_idioms())
    for step in graph.steps():
        for pattern, fuse in idioms:
            for match in _matches(graph, pattern, step.outputs[0], _Match({}, ())):
                inner = {name for part in match.steps for name in part.outputs}
                closed = inner.isdisjoint(match.names.values())
                if closed and graph.can_fuse(match.steps, step) and fuse(graph, match):
                    break
