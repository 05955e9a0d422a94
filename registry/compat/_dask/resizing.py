"""`resize` on spatial chunks, whose kernels can fill a window of the result from one of `x`."""

import importlib
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array, Spec, as_array, densify, device_of, entering, place_of
from ...core.definition import Definition
from ...core.dispatch import DEFAULTS
from ...lowering.common import scalings
from ...lowering.resizing import filtering_of, resampling
from ...ops.common.layout import split_shape
from .calls import LazyCall
from .chunks import tiles_over
from .graph import Task
from .tiles import Span, cuts_of, in_layout, spatial_of, tiled, window_of


def serves(definition: Definition) -> bool:
    """Tell `resize`."""
    return definition is ops.resize._definition


def run(call: LazyCall) -> Any:
    """Give each chunk the results that lie over it."""
    x, options, y = call.named["x"], call.checked.options, call.checked.outputs
    if call.op.backend not in (None, *DEFAULTS.values()):
        raise ValueError(
            f"x has spatial chunks, but the op is pinned to {call.op.backend}, and only opdeck's "
            "own kernels can resize a part of an image"
        )
    before, after = spatial_of(call, x.shape), spatial_of(call, y.shape)
    scales = options["scale"] or [None] * len(before)
    settings = [(*own, *filtering_of(options)) for own in zip(before, after, scales, strict=True)]
    axes = [_spans(own, cuts) for own, cuts in zip(settings, cuts_of(call, x), strict=True)]
    channels = split_shape(y.shape, call.channels_last)[1]

    def task_for(samples: range, spans: Sequence[Span]) -> Task:
        shape = in_layout(call, len(samples), channels, [len(span.results) for span in spans])
        resize = partial(_resize_tile, settings, spans, Spec(shape, y.dtype), call.channels_last)
        return call.graph.add(
            "tile", resize, window_of(call, x, samples, [s.pixels for s in spans])
        )

    return tiled(call, axes, task_for)


def _spans(settings: tuple[Any, ...], cuts: Sequence[int]) -> list[Span]:
    pixels, results = settings[:2]
    if not results:
        return [Span(range(0), range(0), range(0))]
    scaling = scalings.interpolation(*settings)
    parts = tiles_over(cuts, pixels, results, Fraction(results, pixels))
    return [Span(part, scalings.pixels_for(scaling, part), part) for part in parts]


def _resize_tile(
    settings: Sequence[tuple[Any, ...]], spans: Sequence[Span], y: Spec, is_last: bool, x: Array
) -> Array:
    x = as_array("x", x)
    with entering(place_of(x)):
        out = np.empty_like(x, y.dtype, "C", shape=y.shape)
        if out.size:
            each = zip(settings, spans, strict=True)
            axes = [(scalings.interpolation(*own), s.pixels, s.results) for own, s in each]
            planes, channels = (len(x), x.shape[-1]) if is_last else (math.prod(x.shape[:2]), 1)
            folder = "cpu" if device_of(x) == "cpu" else "gpu"
            family = importlib.import_module(f"...{folder}.resizing", __package__)
            plan = resampling(axes, planes, channels, adjoint=False)
            family.primitives.resample(densify(x, y.dtype), out, plan)
        return out
