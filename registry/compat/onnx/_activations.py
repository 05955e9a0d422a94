"""Activations, softmax and its loss."""

import math
from collections.abc import Callable
from typing import Any

from ... import ops
from ...core.arrays import Array
from ._operator import Node, operator, require


def first_axis(node: Node, axis: int) -> int:
    """Return the axis at which a softmax starts, whose default changed in opset 13."""
    return axis if node.opset >= 13 or "axis" in node.given else 1


def _along(op: Callable[..., Array], x: Array, axis: int, node: Node) -> Array:
    """Apply a softmax, which before opset 13 spans every axis from `axis` on."""
    if node.opset >= 13:
        return op(x, axis=axis)
    axis = first_axis(node, axis)
    return op(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


@operator("Softmax", "x")
def _softmax(x: Array, axis: int, node: Node) -> Array:
    return _along(ops.softmax, x, axis, node)


@operator("LogSoftmax", "x", falls_back=True)
def _log_softmax(x: Array, axis: int, node: Node) -> Array:
    return _along(ops.log_softmax, x, axis, node)


@operator("SoftmaxCrossEntropyLoss", "scores", "labels", "weights")
def _cross_entropy(
    scores: Array, labels: Array, weights: Array, ignore_index: Any, reduction: Any, node: Node
) -> Any:
    loss = ops.softmax_cross_entropy(
        *(scores, labels, weights),
        ignore_index=ignore_index,
        reduction="weighted_mean" if reduction == "mean" else reduction,
    )
    return (loss, ops.log_softmax(scores, axis=1)) if node.outputs > 1 else loss


@operator("Elu", "x")
def _elu(x: Array, alpha: float) -> Array:
    return ops.elu(x, alpha=alpha)


@operator("Softplus", "x")
def _softplus(x: Array) -> Array:
    return ops.softplus(x)


@operator("Erf", "x", falls_back=True)
def _erf(x: Array) -> Array:
    return ops.erf(x)


@operator("Gelu", "x", falls_back=True)
def _gelu(x: Array, approximate: str) -> Array:
    return ops.gelu(x, approximate=approximate)


@operator("HardSigmoid", "x", falls_back=True)
def _hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return ops.hardsigmoid(x, alpha=alpha, beta=beta)


@operator("HardSwish", "x", falls_back=True)
def _hard_swish(x: Array) -> Array:
    return ops.hardswish(x)


@operator("LeakyRelu", "x", falls_back=True)
def _leaky_relu(x: Array, alpha: float) -> Array:
    return ops.leaky_relu(x, slope=alpha)


@operator("Relu", "x", falls_back=True)
def _relu(x: Array) -> Array:
    return ops.relu(x)


@operator("Sigmoid", "x", falls_back=True)
def _sigmoid(x: Array) -> Array:
    return ops.sigmoid(x)


@operator("Swish", "x", falls_back=True)
def _swish(x: Array, alpha: float) -> Array:
    require(alpha == 1)
    return ops.silu(x)


@operator("Tanh", "x", falls_back=True)
def _tanh(x: Array) -> Array:
    return ops.tanh(x)
