"""ONNX operators, for `onnx.reference.ReferenceEvaluator(model, new_ops=OPERATORS)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core.arrays import Array
from ..core.definition import Arguments, ByName
from ..core.dtypes import is_float
from ..ops.common.checks import check_indices, choice, sizes
from ..ops.common.windows import Axis
from ._extras import needing

with needing("onnx"):
    from onnx.reference.op_run import OpRun

__all__ = ["OPERATORS"]

OPERATORS: list[type[Any]] = []


class _Node(NamedTuple):
    """What an operator may need besides its inputs and attributes."""

    opset: int
    outputs: int
    given: set[str]
    """The attributes that the node sets. The evaluator fills in the newest opset's defaults."""


def _operator(name: str, *inputs: str) -> Callable[[Callable[..., Any]], None]:
    """Add a function of the `inputs`, and of whichever attributes it names, to OPERATORS."""

    def add(function: Callable[..., Any]) -> None:
        call = ByName(function)

        def run(self: Any, *arrays: Array, **attributes: Any) -> tuple[Array, ...]:
            proto = self.onnx_node
            given = {attribute.name for attribute in proto.attribute}
            node = _Node(self.run_params["opsets"][""], len(proto.output), given)
            named = dict.fromkeys(inputs) | dict(zip(inputs, arrays, strict=False))
            result = call(attributes | named | {"node": node})
            first, *others = result if isinstance(result, tuple) else (result,)
            narrow = arrays[0].dtype if is_float(first.dtype) else first.dtype
            return (first.astype(narrow, copy=False), *others)[: node.outputs]

        OPERATORS.append(
            type(name, (OpRun,), {"op_domain": "", "_run": run, "__module__": __name__})
        )

    return add


# Windows


def _axes(spatial: Sequence[int], kernel: Any, attributes: Arguments) -> list[Axis]:
    """Read a node's windows, but for `auto_pad`."""
    rank = len(spatial)
    strides, dilations = (sizes(n, attributes.get(n) or 1, rank) for n in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise ValueError(f"pads is {pads}, but must have two values for each of {rank} axes")
    kernel = sizes("kernel_shape", kernel, rank)
    return list(map(Axis, spatial, kernel, strides, pads[:rank], pads[rank:], dilations))


def _auto_pad(attributes: Arguments) -> str:
    given = attributes.get("auto_pad", "NOTSET")
    return choice("auto_pad", given, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _padded_by(axis: Axis, total: int, auto_pad: str) -> Axis:
    total = max(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _options(axes: Sequence[Axis]) -> Arguments:
    return {
        "stride": [axis.stride for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
        "dilation": [axis.dilation for axis in axes],
    }


def _sliding(x: Array, kernel: Any, attributes: Arguments) -> list[Axis]:
    """Read the windows of a pooling or a convolution. `ceil_mode` is left to the caller."""
    axes, auto_pad = _axes(x.shape[2:], kernel, attributes), _auto_pad(attributes)
    if auto_pad == "NOTSET":
        return axes
    totals = [(auto_pad != "VALID") * (a.extent - 1 - (a.size - 1) % a.stride) for a in axes]
    return [_padded_by(axis, total, auto_pad) for axis, total in zip(axes, totals, strict=True)]


def _pooling(x: Array, kernel_shape: Any, ceil_mode: int, **attributes: Any) -> Arguments:
    axes = _sliding(x, kernel_shape, attributes)
    if ceil_mode and _auto_pad(attributes) == "NOTSET":
        # As padding, what hangs over is counted by `count_include_pad`, which the node cases want.
        overhangs = (a.spread_size(a.window_count(ceil_mode=True)) - a.size for a in axes)
        axes = [
            a._replace(after=max(a.after + more, 0))
            for a, more in zip(axes, overhangs, strict=True)
        ]
    return _options(axes) | {"kernel_size": kernel_shape}


@_operator("MaxPool", "x")
def _max_pool(x: Array, node: _Node, storage_order: int, **attributes: Any) -> Any:
    if node.outputs == 1:
        return ops.max_pool(x, **_pooling(x, **attributes))
    y, indices = ops.max_pool(x, **_pooling(x, **attributes), return_indices=True)
    spatial = x.shape[2:]
    if storage_order:
        indices = np.ravel_multi_index(np.unravel_index(indices, spatial), spatial, order="F")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial))
    return y, planes * math.prod(spatial) + indices


@_operator("AveragePool", "x")
def _average_pool(x: Array, count_include_pad: int, **attributes: Any) -> Array:
    return ops.average_pool(x, **_pooling(x, **attributes), count_include_pad=count_include_pad)


@_operator("MaxUnpool", "x", "indices", "output_shape")
def _max_unpool(x: Array, indices: Array, output_shape: Array, **attributes: Any) -> Array:
    axes = _axes(x.shape[2:], attributes["kernel_shape"], attributes)
    shape = (*x.shape[:2], *(axis.spread_size(axis.size) for axis in axes))
    if output_shape is not None:
        shape = sizes("output_shape", output_shape, x.ndim, least=0)
    if indices.shape != x.shape:
        raise ValueError(f"MaxUnpool: I has shape {indices.shape}, but X has shape {x.shape}")
    check_indices("MaxUnpool: I", indices, math.prod(shape), f"the result has shape {shape}")
    # ONNX keeps the last value of a repeated index, where max_unpool would add them.
    places, last = np.unique(indices.ravel()[::-1], return_index=True)
    values = x.ravel()[::-1][last]
    y = ops.max_unpool(values[None, None], places[None, None], output_size=math.prod(shape))
    return y.reshape(shape)


@_operator("Col2Im", "col", "image_shape", "block_shape")
def _col2im(col: Array, image_shape: Array, block_shape: Array, **attributes: Any) -> Array:
    axes = _axes(image_shape.tolist(), block_shape, attributes)
    counts, taps = [axis.window_count() for axis in axes], math.prod(block_shape.tolist())
    if col.ndim != 3 or col.shape[1] % taps or col.shape[2] != math.prod(counts):
        raise ValueError(
            f"Col2Im: input has shape {col.shape}, but must be (N, C * {taps}, {math.prod(counts)})"
        )
    col = col.reshape(len(col), col.shape[1] // taps, *block_shape, *counts)
    return ops.col2im(col, output_size=image_shape.tolist(), **_options(axes))


@_operator("Conv", "x", "weight", "bias")
def _conv(x: Array, weight: Array, bias: Array, group: int, **attributes: Any) -> Array:
    axes = _sliding(x, weight.shape[2:], attributes)
    return ops.conv(x, weight, bias, groups=group, **_options(axes))


@_operator("ConvTranspose", "x", "weight", "bias")
def _conv_transpose(
    x: Array, weight: Array, bias: Array, group: int, output_shape: Any, **attributes: Any
) -> Array:
    axes, auto_pad = _axes(x.shape[2:], weight.shape[2:], attributes), _auto_pad(attributes)
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [axis.size * axis.stride for axis in axes]
    elif output_shape is not None:
        output_shape = sizes("output_shape", output_shape[-len(axes) :], len(axes))
    extras = sizes("output_padding", attributes["output_padding"] or 0, len(axes), least=0)
    beyond = [0, 0]  # How far the result goes on after the last window.
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        whole = axis.stride * (axis.size - 1) + axis.extent
        if output_shape is None:
            size = axis.spread_size(axis.size) + extra
        else:
            size = output_shape[number]
            axis = _padded_by(axis, whole + extra - size, auto_pad)
        after = whole - axis.before - size
        axes[number] = axis._replace(after=max(after, 0))
        beyond.append(max(-after, 0))
    if not any(beyond):
        return ops.conv_transpose(x, weight, bias, groups=group, **_options(axes))
    y = ops.conv_transpose(x, weight, groups=group, **_options(axes))
    y = np.pad(y, [(0, more) for more in beyond])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(axes))


# Boxes


@_operator("RoiAlign", "x", "boxes", "images")
def _roi_align(x: Array, boxes: Array, images: Array, node: _Node, **attributes: Any) -> Array:
    if choice("mode", attributes["mode"], "avg", "max") == "max":
        raise NotImplementedError(
            "RoiAlign: ONNX defines mode='max' as the largest weighted corner, which opdeck lacks; "
            "roi_max_align takes the largest interpolated sample"
        )
    if x.ndim != 4:
        raise ValueError(f"RoiAlign: X has shape {x.shape}, but must be (N, C, H, W)")
    name = "coordinate_transformation_mode"
    shift = choice(name, attributes[name], "half_pixel", "output_half_pixel")
    return ops.roi_average_align(
        *(x, boxes, images),
        output_size=(attributes["output_height"], attributes["output_width"]),
        spatial_scale=attributes["spatial_scale"],
        sampling_ratio=attributes["sampling_ratio"] or None,
        aligned=node.opset >= 16 and shift == "half_pixel",
    )


@_operator("NonMaxSuppression", "boxes", "scores", "most", "iou", "least_score")
def _nms(
    boxes: Array, scores: Array, most: Array, iou: Array, least_score: Array, center_point_box: int
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(
            f"NonMaxSuppression: boxes has shape {boxes.shape} and scores has shape "
            f"{scores.shape}, but they must be (N, K, 4) and (N, classes, K)"
        )
    first, second = np.split(boxes.astype(np.float64), 2, axis=2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=2)
    passing = np.ones(scores.shape, bool) if least_score is None else scores > least_score.item()
    images, classes, numbers = np.nonzero(passing)
    groups = images * scores.shape[1] + classes
    # ONNX compares in float32, where an overlap up to half a place above the threshold equals it.
    threshold = np.float32(0 if iou is None else iou.item())
    limit = float(threshold) + float(np.spacing(threshold)) / 2 * (0 < threshold < 1)
    kept = ops.nms(corners[images, numbers], scores[passing], groups, iou_threshold=limit)
    kept = kept[np.argsort(groups[kept], kind="stable")]
    places = np.arange(len(kept)) - np.searchsorted(groups[kept], groups[kept])
    kept = kept[places < (0 if most is None else most.item())]
    return np.column_stack([images, classes, numbers])[kept].astype(np.int64, copy=False)


# Normalisation, activations and losses


@_operator("LRN", "x")
def _lrn(x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
    return ops.local_response_norm(x, size=size, k=bias, alpha=alpha / max(size, 1), beta=beta)


@_operator("GroupNormalization", "x", "scale", "bias")
def _group_norm(x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float) -> Array:
    if x.ndim > 1 and scale.shape == bias.shape == (num_groups,):  # as in opset 18
        scale, bias = (np.repeat(array, x.shape[1] // num_groups) for array in (scale, bias))
    return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)


@_operator("BatchNormalization", "x", "scale", "bias", "mean", "var")
def _batch_norm(x: Array, scale: Array, bias: Array, node: _Node, **given: Any) -> Any:
    if node.opset < 14 and node.outputs > 1:
        raise NotImplementedError("BatchNormalization: training needs opset 14 or later")
    running = given["mean"].copy(), given["var"].copy()
    y = ops.batch_norm(
        *(x[:, None] if x.ndim == 1 else x, scale, bias, *running),
        training=given["training_mode"],
        decay=given["momentum"],
        unbiased=False,
        eps=given["epsilon"],
    )
    return y.reshape(x.shape), *running


@_operator("Softmax", "x")
def _softmax(x: Array, axis: int, node: _Node) -> Array:
    if node.opset >= 13:
        return ops.softmax(x, axis=axis)
    axis = axis if "axis" in node.given else 1
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return ops.softmax(rows).reshape(x.shape)


@_operator("SoftmaxCrossEntropyLoss", "scores", "labels", "weights")
def _cross_entropy(
    scores: Array, labels: Array, weights: Array, ignore_index: Any, reduction: Any, node: _Node
) -> Any:
    loss = ops.softmax_cross_entropy(
        *(scores, labels, weights),
        ignore_index=ignore_index,
        reduction="weighted_mean" if reduction == "mean" else reduction,
    )
    return (loss, ops.log_softmax(scores, axis=1)) if node.outputs > 1 else loss


@_operator("Elu", "x")
def _elu(x: Array, alpha: float) -> Array:
    return ops.elu(x, alpha=alpha)


@_operator("Softplus", "x")
def _softplus(x: Array) -> Array:
    return ops.softplus(x)
