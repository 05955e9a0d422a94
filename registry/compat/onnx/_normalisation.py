"""The norms."""

import math
from typing import Any

import numpy as np
import onnx

from ... import ops
from ...core.arrays import Array
from ._operator import Node, operator, require


@operator("LRN", "x")
def _lrn(x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
    return ops.local_response_norm(x, size=size, k=bias, alpha=alpha / max(size, 1), beta=beta)


@operator("GroupNormalization", "x", "scale", "bias")
def _group_norm(x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float) -> Array:
    if x.ndim > 1 and scale.shape == bias.shape == (num_groups,):  # as in opset 18
        scale, bias = (np.repeat(array, x.shape[1] // num_groups) for array in (scale, bias))
    return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)


@operator("BatchNormalization", "x", "scale", "bias", "mean", "var")
def _batch_norm(x: Array, scale: Array, bias: Array, node: Node, **given: Any) -> Any:
    if node.opset < 14 and node.outputs > 1:
        raise NotImplementedError("BatchNormalization: training needs opset 14 or later")
    shape, mean, var = x.shape, given["mean"], given["var"]
    if x.ndim == 1:
        x = x[:, None]
    elif given.get("spatial") == 0 and scale.size == math.prod(shape[1:]):
        # Up to opset 7, each element of a sample can have parameters of its own.
        x = x.reshape(len(x), scale.size)
        scale, bias, mean, var = (array.ravel() for array in (scale, bias, mean, var))
    running = mean.copy(), var.copy()
    y = ops.batch_norm(
        *(x, scale, bias, *running),
        training=given["training_mode"],
        decay=given["momentum"],
        unbiased=False,
        eps=given["epsilon"],
    )
    return y.reshape(shape), *running


@operator("InstanceNormalization", "x", "scale", "bias", falls_back=True)
def _instance_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return ops.group_norm(x, scale, bias, groups=x.shape[1], eps=epsilon)


def _spread(parameter: Array, x: Array, axis: int) -> Array:
    """Broadcast a parameter over the normalised axes."""
    shape = x.shape[axis:]
    if parameter is None or parameter.shape == shape:
        return parameter
    return np.broadcast_to(parameter, (1,) * (x.ndim - len(shape)) + shape).reshape(shape)


@operator("LayerNormalization", "x", "scale", "bias", falls_back=True)
def _layer_norm(
    x: Array, scale: Array, bias: Array, node: Node, axis: int, epsilon: float, stash_type: int
) -> Any:
    require(stash_type == onnx.TensorProto.FLOAT)
    y = ops.layer_norm(x, _spread(scale, x, axis), _spread(bias, x, axis), axis=axis, eps=epsilon)
    if node.outputs == 1:
        return y
    wide, axes = x.astype(np.float32, copy=False), tuple(range(axis % x.ndim, x.ndim))
    return y, wide.mean(axes, keepdims=True), (wide.var(axes, keepdims=True) + epsilon) ** -0.5


@operator("RMSNormalization", "x", "scale", falls_back=True)
def _rms_norm(x: Array, scale: Array, axis: int, epsilon: float, stash_type: int) -> Array:
    require(stash_type == onnx.TensorProto.FLOAT and scale.dtype == x.dtype)
    return ops.rms_norm(x, _spread(scale, x, axis), axis=axis, eps=epsilon)
