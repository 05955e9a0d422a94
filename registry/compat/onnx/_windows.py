"""Pooling and convolution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array
from ...core.definition import Arguments
from ...ops.common.checks import check_indices, choice, sizes
from ...ops.common.windows import Axis
from ._operator import Node, operator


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


def window_options(axes: Sequence[Axis]) -> Arguments:
    """Return the options that give an op these windows."""
    return {
        "stride": [axis.stride for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
        "dilation": [axis.dilation for axis in axes],
    }


def sliding_axes(x: Array, kernel: Any, attributes: Arguments) -> list[Axis]:
    """Read the windows of a pooling or a convolution. `ceil_mode` is left to the caller."""
    axes, auto_pad = _axes(x.shape[2:], kernel, attributes), _auto_pad(attributes)
    if auto_pad == "NOTSET":
        return axes
    totals = [(auto_pad != "VALID") * (a.extent - 1 - (a.size - 1) % a.stride) for a in axes]
    return [_padded_by(axis, total, auto_pad) for axis, total in zip(axes, totals, strict=True)]


def _pooling(x: Array, kernel_shape: Any, ceil_mode: int, **attributes: Any) -> Arguments:
    options = window_options(sliding_axes(x, kernel_shape, attributes))
    rounds_up = bool(ceil_mode) and _auto_pad(attributes) == "NOTSET"
    return options | {"kernel_size": kernel_shape, "ceil_mode": rounds_up}


@operator("MaxPool", "x")
def _max_pool(x: Array, node: Node, storage_order: int, **attributes: Any) -> Any:
    if node.outputs == 1:
        return ops.max_pool(x, **_pooling(x, **attributes))
    y, indices = ops.max_pool(x, **_pooling(x, **attributes), return_indices=True)
    spatial = x.shape[2:]
    if storage_order:
        indices = np.ravel_multi_index(np.unravel_index(indices, spatial), spatial, order="F")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial))
    return y, planes * math.prod(spatial) + indices


@operator("AveragePool", "x")
def _average_pool(x: Array, count_include_pad: int, **attributes: Any) -> Array:
    return ops.average_pool(x, **_pooling(x, **attributes), count_include_pad=count_include_pad)


@operator("GlobalAveragePool", "x", falls_back=True)
def _global_average_pool(x: Array) -> Array:
    return ops.average_pool(x, kernel_size=x.shape[2:])


@operator("GlobalMaxPool", "x", falls_back=True)
def _global_max_pool(x: Array) -> Array:
    return ops.max_pool(x, kernel_size=x.shape[2:])


@operator("MaxUnpool", "x", "indices", "output_shape")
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


@operator("Col2Im", "col", "image_shape", "block_shape")
def _col2im(col: Array, image_shape: Array, block_shape: Array, **attributes: Any) -> Array:
    axes = _axes(image_shape.tolist(), block_shape, attributes)
    counts, taps = [axis.window_count() for axis in axes], math.prod(block_shape.tolist())
    if col.ndim != 3 or col.shape[1] % taps or col.shape[2] != math.prod(counts):
        raise ValueError(
            f"Col2Im: input has shape {col.shape}, but must be (N, C * {taps}, {math.prod(counts)})"
        )
    col = col.reshape(len(col), col.shape[1] // taps, *block_shape, *counts)
    return ops.col2im(col, output_size=image_shape.tolist(), **window_options(axes))


@operator("Conv", "x", "weight", "bias")
def _conv(x: Array, weight: Array, bias: Array, node: Node, group: int, **attributes: Any) -> Array:
    axes = sliding_axes(x, weight.shape[2:], attributes)
    return ops.conv(x, node.frozen(1, weight), bias, groups=group, **window_options(axes))


@operator("ConvTranspose", "x", "weight", "bias")
def _conv_transpose(x: Array, weight: Array, node: Node, **arguments: Any) -> Array:
    return transposed_convolution(x, node.frozen(1, weight), **arguments)


def transposed_convolution(
    x: Array, weight: Array, bias: Array, group: int, output_shape: Any, **attributes: Any
) -> Array:
    """Run ConvTranspose with a node's attributes."""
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
        return ops.conv_transpose(x, weight, bias, groups=group, **window_options(axes))
    y = ops.conv_transpose(x, weight, groups=group, **window_options(axes))
    y = np.pad(y, [(0, more) for more in beyond])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(axes))


@operator("DeformConv", "x", "weight", "offset", "bias", "mask", falls_back=True)
def _deform_conv(x: Array, weight: Array, offset: Array, node: Node, **given: Any) -> Array:
    options = window_options(_axes(x.shape[2:], weight.shape[2:], given))
    arrays = x, node.frozen(1, weight), offset, given["mask"], given["bias"]
    return ops.deform_conv(*arrays, groups=given["group"], **options)
