"""Inputs for deformable convolution."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.definition import Arguments, Generator
from ..common.windows import window_axes, window_options
from .common import in_both_layouts


def _layer(
    rng: Generator,
    x: tuple[int, int, int, int],
    outputs: int,
    kernel: tuple[int, int],
    offset_groups: int = 1,
    **options: Any,
) -> Arguments:
    window = window_options(2, kernel, options.get("stride", 1), options.get("padding", 0))
    axes = window_axes(x[2:], **window, dilation=options.get("dilation"))
    counts, taps = [axis.window_count() for axis in axes], offset_groups * math.prod(kernel)
    return {
        "x": rng.standard_normal(x),
        "weight": rng.standard_normal((outputs, x[1] // options.get("groups", 1), *kernel)),
        "offset": rng.standard_normal((x[0], 2 * taps, *counts)),
        "mask": rng.random((x[0], taps, *counts)),
        "bias": rng.standard_normal(outputs),
    } | options


def _with_offsets(layer: Arguments, dtype: type, *values: float) -> Arguments:
    """Put these values at the start of the first image's offsets."""
    offset = layer["offset"].astype(dtype)
    offset.flat[: len(values)] = values
    return layer | {"offset": offset}


def deform_conv(rng: Generator) -> Iterator[Arguments]:
    """Groups and offset groups that cut across each other, and offsets that are far off or NaN."""
    window = {"stride": (2, 1), "padding": ((1, 0), (2, 1)), "dilation": (1, 2)}
    depthwise = _layer(rng, (1, 9, 3, 4), 9, (3, 3), groups=9, padding=1)
    yield from in_both_layouts(
        [
            _layer(rng, (2, 6, 4, 3), 4, (2, 3), 3, groups=2, **window),
            # The GPU interleaves these channels.
            _with_offsets(_layer(rng, (2, 8, 2, 3), 3, (2, 2), 2), np.float32),
            _with_offsets(depthwise, np.float32, 0, -1, 2, -1e-9, 1e30, -3e9),
        ]
    )
    plain = {"mask": None, "bias": None}
    # More channels, windows and taps than the CPU takes at once.
    yield _with_offsets(_layer(rng, (1, 35, 2, 3), 7, (1, 2)), np.float32) | plain
    yield _layer(rng, (1, 2, 8, 17), 2, (1, 1))
    yield _layer(rng, (1, 2, 3, 6), 3, (2, 5))
    yield _with_offsets(_layer(rng, (2, 2, 3, 4), 2, (2, 1)), np.float32, np.nan, np.inf, -np.inf)
    yield _layer(rng, (1, 0, 2, 2), 2, (1, 1))


def modulated_layer(rng: Generator) -> Arguments:
    """A 3 x 3 layer of a detector's neck, whose taps move by about two pixels."""
    layer = _layer(rng, (1, 64, 19, 25), 64, (3, 3), padding=1)
    return layer | {"offset": np.float32(2 * layer["offset"])}
