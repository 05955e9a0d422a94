"""Ops with sliding windows, on spatial chunks.

The op runs unchanged on a window of the input that starts at a multiple of the stride, so its
windows are some of the whole array's. The results near the window's inner edges have met padding
that is not really there, and are cropped away.
"""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array
from ...core.definition import Arguments, Definition
from ...core.op import Op
from ...core.tree import leaves
from ...ops.common.checks import sizes
from ...ops.common.windows import Axis, padding_in_numbers, window_axes, window_options
from ...ops.convolution.products import layer_axes
from .calls import LazyCall, run_op
from .chunks import is_lazy, tiles_over
from .graph import Slices
from .tiles import Span, Tiling, cuts_of, in_layout, spatial_of, tiled

_TRANSPOSED = (ops.conv_transpose._definition, ops.unpool._definition)
_WINDOW = {"kernel_size": None, "stride": 1, "padding": 0, "dilation": 1}


def serves(definition: Definition) -> bool:
    """Tell whether an op has a window."""
    return definition.window is not None or definition in _TRANSPOSED


def run(call: LazyCall) -> Any:
    """Run the op once for each tile of the result."""
    definition, specs = call.definition, call.checked.specs
    names = [name for name in definition.per_sample if call.named[name] is not None]
    arrays = {name: call.as_array(name, call.named[name], specs[name]) for name in names}
    x, is_transposed = arrays[names[0]], definition in _TRANSPOSED
    counts = spatial_of(call, leaves(call.checked.outputs)[0].shape)
    cuts, pixels = cuts_of(call, x), spatial_of(call, x.shape)
    if is_transposed:
        axes = _transposed_axes(call)
        spans = [partial(_spreading, *own) for own in zip(axes, pixels, strict=True)]
    else:
        axes = _declared_axes(call, arrays)
        spans = [partial(_sliding, *own) for own in zip(axes, counts, strict=True)]
        # Only a residual is lazy, or another array that a plugin's op reads as it does the first.
        if not is_lazy(x):
            cuts = _cuts_of_others(call, arrays, axes)
    scales = [Fraction(axis.stride) ** (1 if is_transposed else -1) for axis in axes]
    tiles = list(map(tiles_over, cuts, pixels, counts, scales))

    def function_for(_: range, spans: Sequence[Span]) -> Callable[..., list[Array]]:
        crop = [slice(s.results.start - s.made.start, s.results.stop - s.made.start) for s in spans]
        index = in_layout(call, slice(None), slice(None), crop)
        changes = {"output_size": tuple(len(span.made) for span in spans)} if is_transposed else {}
        function = partial(_run_tile, call.op, names, changes, index)
        if definition is ops.max_pool._definition and call.checked.options["return_indices"]:
            window, dtype = [span.pixels for span in spans], call.checked.outputs[1].dtype
            return partial(_index_the_plane, window, pixels, dtype, function)
        return function

    inputs = [
        (array, attrgetter("made" if _is_residual(call, name) else "pixels"))
        for name, array in arrays.items()
    ]
    return tiled(call, Tiling(spans, inputs, call.fixed(*names), function_for), tiles)


def _is_residual(call: LazyCall, name: str) -> bool:
    """Tell the one array that lies like the result, and not like the input."""
    return call.definition is ops.fused_conv._definition and name == "residual"


def _cuts_of_others(call: LazyCall, arrays: Arguments, axes: Sequence[Axis]) -> list[list[int]]:
    name, array = next((name, array) for name, array in arrays.items() if is_lazy(array))
    steps = [axis.stride if _is_residual(call, name) else 1 for axis in axes]
    return [
        [cut * step for cut in own] for own, step in zip(cuts_of(call, array), steps, strict=True)
    ]


# Geometry


def _declared_axes(call: LazyCall, arrays: Arguments) -> list[Axis]:
    """Read the op's `window`, and hold the call's shapes to it."""
    assert call.definition.window
    window = call.definition.window(call.checked.specs | call.checked.options)
    if not isinstance(window, Mapping) or not {"kernel_size"} <= window.keys() <= _WINDOW.keys():
        raise TypeError(
            f"its window is {window!r}, but must be a dict with kernel_size, and perhaps stride, "
            "padding and dilation"
        )
    first, shape = next((name, array.shape) for name, array in arrays.items())
    spatial = spatial_of(call, shape)
    kernel, stride, padding, dilation = (_WINDOW | dict(window)).values()
    padding = padding_in_numbers(padding, spatial, kernel, stride, dilation)
    options = window_options(len(spatial), kernel, stride, padding)
    axes = window_axes(spatial, **options, dilation=sizes("dilation", dilation, len(spatial)))
    for name, array in arrays.items():
        fits = array.shape[:1] == shape[:1] and spatial_of(call, array.shape) == spatial
        if not (fits or _is_residual(call, name)):
            raise ValueError(
                f"{name} has shape {array.shape}, but with spatial chunks it must have the batch "
                f"and spatial sizes of {first}, which has shape {shape}"
            )
    rounded = [tuple(axis.window_count(up) for axis in axes) for up in (False, True)]
    results = leaves(call.checked.outputs)
    for spec in results:
        found = spatial_of(call, spec.shape) if spec.ndim == len(shape) else None
        if found not in rounded or found != spatial_of(call, results[0].shape):
            raise ValueError(
                f"its window gives the spatial sizes {rounded[0]}, but its result has shape "
                f"{spec.shape}"
            )
    return axes


def _transposed_axes(call: LazyCall) -> list[Axis]:
    """Describe the windows over the result, one for each element of the input."""
    options = call.checked.options
    if "weight" in call.named:
        return layer_axes(options["output_size"], call.checked.specs["weight"], options)
    window = (options[name] for name in ("kernel_size", "stride", "padding"))
    return window_axes(options["output_size"], *window)


def _sliding(axis: Axis, count: int, results: range) -> Span:
    """Find the pixels for some of an axis's `count` windows."""
    size, stride = axis.size, axis.stride
    is_padded = axis.before or axis.after
    # With room for a whole window the op's checks still pass, and its padding can be a reflection.
    least = max(axis.extent, axis.before + 1, axis.after + 1)
    start = max(min(results.start * stride - axis.before, size - least), 0)
    start -= start % stride
    stop = max((results.stop - 1) * stride - axis.before, start) + axis.extent
    if is_padded:  # What is left over decides the last windows, and "same".
        stop = max(stop, start + least)
        stop += (size - stop) % stride
    stop = size if results.stop == count else min(stop, size)
    made = count - (size - stop) // stride if is_padded else results.stop
    return Span(results, range(start, stop), range(start // stride, made))


def _spreading(axis: Axis, count: int, results: range) -> Span:
    """Find those of the input's `count` elements whose windows reach some results."""
    stride = axis.stride
    first = -(-(results.start + axis.before - axis.extent + 1) // stride)
    first = max(min(first, results.start // stride, count - 1), 0)
    reaching = (results.stop - 1 + axis.before) // stride + 1
    stop = min(max(reaching, count - (axis.size - results.stop) // stride, first + 1), count)
    made = range(first * stride, axis.size - (count - stop) * stride)
    return Span(results, range(first, stop), made)


# Tasks


def _run_tile(
    op: Op[..., Any],
    names: Sequence[str],
    changes: Arguments,
    crop: Slices,
    fixed: Arguments,
    *windows: Array,
) -> list[Array]:
    return [array[crop] for array in leaves(run_op(op, names, fixed | changes, *windows))]


def _index_the_plane(
    window: Sequence[range],
    plane: Sequence[int],
    dtype: Any,
    pool: Callable[..., list[Array]],
    *arguments: Any,
) -> list[Array]:
    """Turn `max_pool`'s positions in a window into those in the whole plane."""
    y, local = pool(*arguments)
    places = np.unravel_index(local, tuple(map(len, window)))
    flat: Array = 0
    for place, part, size in zip(places, window, plane, strict=True):
        flat = flat * size + place + part.start
    return [y, np.asarray(flat, dtype, like=local)]
