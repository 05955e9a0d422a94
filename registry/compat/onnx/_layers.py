"""Folding into a convolution or a matrix product the steps that follow it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array
from ...core.frozen import freeze
from ._arithmetic import scale_and_shift
from ._graph import Graph, Step
from ._operator import require
from ._windows import sliding_axes, transposed_convolution, window_options

_CONVOLUTIONS = ("Conv", "ConvTranspose")


def _channels_last(x: Array) -> Array:
    """Return an array with the same axes, in whose memory axis 1 is the innermost."""
    last = np.ascontiguousarray(x.transpose(0, *range(2, x.ndim), 1))
    return last.transpose(0, -1, *range(1, x.ndim - 1))


@dataclass(frozen=True, eq=False)
class _Affine:
    """`scale * x + shift`, with a float64 value of each for every output channel."""

    scale: Array
    shift: Array

    def then(self, other: "_Affine") -> "_Affine":
        return _Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


@dataclass(frozen=True, eq=False)
class _Layer:
    """`after(activation(before(product(x, weight)) + residual))`.

    Attributes:
        kind: The product's operator.
        attributes: Its node's.
        weight: As a convolution's node has it, and otherwise `(out, in)`.
        before: What is folded into the weight and the bias.
        activation: As `fused_conv` and `linear` name it.
        after: What is applied to the result in a pass of its own.
    """

    kind: str
    attributes: dict[str, Any]
    weight: Array
    before: _Affine
    activation: str | None = None
    after: _Affine | None = None

    @cached_property
    def _folded(self) -> tuple[Array, Array]:
        shape = [1] * self.weight.ndim
        shape[self.kind == "ConvTranspose"] = len(self.before.scale)
        weight, dtype = self.weight, self.weight.dtype
        if (self.before.scale != 1).any():
            weight = (weight * self.before.scale.reshape(shape)).astype(dtype)
        weight = _channels_last(weight) if self.kind in _CONVOLUTIONS else weight
        return freeze(weight), self.before.shift.astype(dtype)

    def __call__(self, x: Array, residual: Array = None) -> Array:
        weight, bias = self._folded
        if self.kind not in _CONVOLUTIONS:
            require(x.ndim == 2 or self.kind == "MatMul")
            return ops.linear(x, weight, bias, residual, activation=self.activation)
        require(x.ndim == weight.ndim)
        x = _channels_last(x)
        if self.kind == "ConvTranspose":
            y = transposed_convolution(x, weight, bias, **self.attributes)
            return ops.relu(y, out=y) if self.activation else y
        y = ops.fused_conv(
            *(x, weight, bias, residual),
            activation=self.activation,
            groups=self.attributes["group"],
            **window_options(sliding_axes(x, weight.shape[2:], self.attributes)),
        )
        return scale_and_shift(y, self.after.scale, self.after.shift) if self.after else y

    def is_finite(self) -> bool:
        """Tell whether all that is folded stays within the range of the weight's dtype."""
        folded = [self.before.shift, *((self.after.scale, self.after.shift) if self.after else ())]
        if (self.before.scale != 1).any():
            folded.append(self.before.scale * abs(self.weight).max(initial=0))
        return bool((np.abs(folded) <= np.finfo(self.weight.dtype).max).all())

    def per_channel(self, constant: Array | None) -> Array | None:
        """Return a constant's value for each channel, if that is all that it varies by."""
        trailing = self.weight.ndim - 2
        rank = 1 if self.kind == "MatMul" else self.weight.ndim  # The least that its result has.
        if constant is None or constant.ndim > rank:
            return None
        channels = len(self.before.scale)
        shape = (1,) * (rank - trailing - 1) + (channels,) + (1,) * trailing
        try:
            return np.broadcast_to(constant, shape).ravel().astype(np.float64)
        except ValueError:
            return None


def _layer_of(graph: Graph, step: Step) -> _Layer | None:
    """Return the layer that a product with constant weights starts."""
    if step.kind not in (*_CONVOLUTIONS, "MatMul", "Gemm") or len(step.inputs) < 2:
        return None
    weight, given = graph.floats(step.inputs[1]), step.attributes
    # In 16 bits, a folded weight would lose digits or overflow.
    if weight is None or weight.itemsize < 4:
        return None
    if weight.ndim < 2 or (weight.ndim > 2) != (step.kind in _CONVOLUTIONS):
        return None
    if step.kind == "ConvTranspose" and given["group"] != 1:
        return None
    if step.kind == "Gemm" and (given["transA"] or not given["alpha"] == given["beta"] == 1):
        return None
    if weight.ndim == 2 and not given.get("transB"):
        weight = weight.T
    channels = weight.shape[step.kind == "ConvTranspose"]
    bias = graph.floats(step.inputs[2]) if any(step.inputs[2:]) else np.zeros(channels)
    if bias is None or bias.shape != (channels,):
        return None
    return _Layer(step.kind, given, weight, _Affine(np.ones(channels), bias.astype(np.float64)))


def _affine_of(graph: Graph, step: Step, position: int, layer: _Layer) -> _Affine | None:
    """Return what a step does to its input at `position`, if it scales and shifts channels."""
    ones = np.ones_like(layer.before.scale)
    if step.kind == "BatchNormalization":
        training = step.attributes["training_mode"] or len(step.outputs) > 1
        parameters: list[Any] = [graph.floats(name) for name in step.inputs[1:]]
        if training or layer.kind == "MatMul" or any(np.shape(p) != ones.shape for p in parameters):
            return None
        gamma, beta, mean, var = (array.astype(np.float64) for array in parameters)
        scale = gamma / np.sqrt(var + step.attributes["epsilon"])
        return _Affine(scale, beta - mean * scale)
    if step.kind not in ("Add", "Mul") and (step.kind not in ("Sub", "Div") or position):
        return None
    if (value := layer.per_channel(graph.floats(step.inputs[1 - position]))) is None:
        return None
    if step.kind in ("Add", "Sub"):
        return _Affine(ones, value if step.kind == "Add" else -value)
    return _Affine(value if step.kind == "Mul" else 1 / value, 0 * ones)


def _activation_of(graph: Graph, step: Step) -> str | None:
    if step.kind == "Clip":
        bounds = [graph.floats(name) for name in step.inputs[1:]]
        numbers = [None if bound is None else bound.tolist() for bound in bounds]
        numbers = numbers or [step.attributes.get(name) for name in ("min", "max")]
        return "relu6" if numbers == [0, 6] else None
    if step.kind == "Gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(step.attributes["approximate"])
    if step.kind == "activation":
        return str(step.attributes["name"])
    return {"Relu": "relu", "HardSwish": "hardswish"}.get(step.kind)


@np.errstate(all="ignore")
def _absorb(graph: Graph, source: Step, step: Step, position: int) -> bool:
    """Fuse a step into the layer that gives its input at `position`, and tell whether it could."""
    layer: _Layer = source.attributes["layer"]
    inputs = list(source.inputs)
    if affine := _affine_of(graph, step, position, layer):
        if len(inputs) == 1 and not layer.activation:
            layer = replace(layer, before=layer.before.then(affine))
        elif layer.kind == "Conv":
            layer = replace(layer, after=layer.after.then(affine) if layer.after else affine)
        else:
            return False
        if not layer.is_finite():
            return False
    elif layer.activation or layer.after or (layer.kind == "ConvTranspose" and step.kind != "Relu"):
        return False
    elif position == 0 and (activation := _activation_of(graph, step)):
        layer = replace(layer, activation=activation)
    elif step.kind == "Add" and len(inputs) == 1 and len(set(step.inputs)) == 2:
        inputs.append(step.inputs[1 - position])
    else:
        return False
    graph.fuse([source, step], "layer", inputs, layer, layer=layer)
    return True


def fuse_layers(graph: Graph) -> None:
    """Give each product with constant weights its batch norm, bias, residual and activation."""
    for step in graph.steps():
        if layer := _layer_of(graph, step):
            graph.fuse([step], "layer", step.inputs[:1], layer, layer=layer)
            continue
        for position, name in enumerate(step.inputs):
            source = graph.writer(name)
            fusable = source and source.kind == "layer" and graph.can_fuse([source], step)
            if source and fusable and _absorb(graph, source, step, position):
                break
