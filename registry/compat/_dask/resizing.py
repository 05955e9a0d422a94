"""`resize` on spatial chunks, whose kernels can fill a window of the result from one of `x`."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array, Spec, as_array, densify, device_of, entering, place_of
from ...core.definition import Definition
from ...core.dispatch import DEFAULTS
from ...lowering import import_before_forks
from ...lowering.common import scalings
from ...lowering.resizing import filtering_of, resampling
from ...ops.common.layout import split_shape
from .calls import LazyCall
from .chunks import tiles_over
from .tiles import Span, Tiling, cuts_of, in_layout, spatial_of, tiled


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
    channels = split_shape(y.shape, call.channels_last)[1]

    def function_for(samples: range, spans: Sequence[Span]) -> Callable[..., Array]:
        shape = in_layout(call, len(samples), channels, [len(span.results) for span in spans])
        return partial(_resize_tile, spans, Spec(shape, y.dtype), call.channels_last)

    tiles = [
        tiles_over(cuts, pixels, results, Fraction(results, pixels)) if results else [range(0)]
        for cuts, pixels, results in zip(cuts_of(call, x), before, after, strict=True)
    ]
    spans = [partial(_span, own) for own in settings]
    inputs = [(x, operator.attrgetter("pixels"))]
    return tiled(call, Tiling(spans, inputs, settings, function_for), tiles)


def _span(settings: tuple[Any, ...], results: range) -> Span:
    if not results:
        return Span(results, range(0), results)
    return Span(results, scalings.pixels_for(scalings.interpolation(*settings), results), results)


def _resize_tile(
    spans: Sequence[Span], y: Spec, is_last: bool, settings: Sequence[tuple[Any, ...]], x: Array
) -> Array:
    x = as_array("x", x)
    with entering(place_of(x)):
        out = np.empty_like(x, y.dtype, "C", shape=y.shape)
        if out.size:
            each = zip(settings, spans, strict=True)
            axes = [(scalings.interpolation(*own), s.pixels, s.results) for own, s in each]
            planes, channels = (len(x), x.shape[-1]) if is_last else (math.prod(x.shape[:2]), 1)
            folder = "cpu" if device_of(x) == "cpu" else "gpu"
            family = import_before_forks(f"opdeck.{folder}.resizing")
            plan = resampling(axes, planes, channels, adjoint=False)
            family.primitives.resample(densify(x, y.dtype), out, plan)
        return out
