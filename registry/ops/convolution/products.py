"""What the layers' references share. A convolution takes `elements` to `windows`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ..common.layout import from_layout, split_shape, to_layout
from ..common.windows import Axis, window_axes
from .columns import fold, unfold


def layer_axes(spatial: Sequence[int], weight: Spec | Array, options: Arguments) -> list[Axis]:
    """Describe a layer's windows over elements of these spatial sizes."""
    kernel = split_shape(weight.shape, options["channels_last"])[2]
    return window_axes(spatial, kernel, options["stride"], options["padding"], options["dilation"])


def _by_group(array: Array, groups: int, rank: int) -> Array:
    """Reshape `(N, C, *kernel, *windows)`, or `(N, C, *windows)`, to a matrix for each group."""
    rows, columns = math.prod(array.shape[1:-rank]) // groups, math.prod(array.shape[-rank:])
    return array.reshape(len(array), groups, rows, columns)


def _filters(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def convolve(
    elements: Array, weight: Array, options: Arguments, counts: Sequence[int] = ()
) -> Array:
    """Return the filters' products with the first `counts` windows, or else with all."""
    spatial = split_shape(elements.shape, options["channels_last"])[2]
    axes, groups = layer_axes(spatial, weight, options), options["groups"]
    elements, weight = (from_layout(a, options["channels_last"]) for a in (elements, weight))
    counts = counts or [axis.window_count() for axis in axes]
    columns = _by_group(unfold(elements, axes, counts), groups, len(axes))
    windows = (_filters(weight, groups) @ columns).reshape(len(elements), len(weight), *counts)
    return to_layout(windows, options["channels_last"])


def convolve_back(windows: Array, weight: Array, spatial: Any, options: Arguments) -> Array:
    """Return the adjoint of `convolve`, of these spatial sizes."""
    axes, groups = layer_axes(spatial, weight, options), options["groups"]
    windows, weight = (from_layout(a, options["channels_last"]) for a in (windows, weight))
    columns = _filters(weight, groups).swapaxes(1, 2) @ _by_group(windows, groups, len(axes))
    shape = (len(windows), groups * weight.shape[1], *weight.shape[2:], *windows.shape[2:])
    return to_layout(fold(columns.reshape(shape), axes), options["channels_last"])


def weight_gradient(elements: Array, windows: Array, weight: Array, options: Arguments) -> Array:
    """Correlate the elements with the windows, over the whole batch."""
    spatial = split_shape(elements.shape, options["channels_last"])[2]
    axes, groups = layer_axes(spatial, weight, options), options["groups"]
    elements, windows, weight = (
        from_layout(a, options["channels_last"]) for a in (elements, windows, weight)
    )
    columns = _by_group(unfold(elements, axes, windows.shape[2:]), groups, len(axes))
    gradient = (_by_group(windows, groups, len(axes)) @ columns.swapaxes(2, 3)).sum(axis=0)
    return to_layout(gradient.reshape(weight.shape), options["channels_last"])


def with_bias(y: Array, bias: Array, channels_last: bool) -> Array:
    """Add the bias, if there is one."""
    if bias is None:
        return y
    return y + (bias if channels_last else np.expand_dims(bias, tuple(range(1, y.ndim - 1))))


def fused_sums(x: Array, weight: Array, bias: Array, residual: Array, options: Arguments) -> Array:
    """Return what a fused convolution activates."""
    sums = with_bias(convolve(x, weight, options), bias, options["channels_last"])
    return sums if residual is None else sums + residual


def layer_gradients(
    dy: Array, x: Array, weight: Array, options: Arguments
) -> tuple[Array, Array, Array]:
    """Return a convolution's gradients of `x`, `weight` and `bias`, or None if not in `wrt`."""
    spatial, wrt = split_shape(x.shape, options["channels_last"])[2], options["wrt"]
    return (
        convolve_back(dy, weight, spatial, options) if "x" in wrt else None,
        weight_gradient(x, dy, weight, options) if "weight" in wrt else None,
        bias_gradient(dy, options["channels_last"]) if "bias" in wrt else None,
    )


def bias_gradient(dy: Array, channels_last: bool) -> Array:
    """Add up each channel of `dy`."""
    return from_layout(dy, channels_last).sum(axis=(0, *range(2, dy.ndim)))
