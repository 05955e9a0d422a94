"""What the region ops' references share: a box's bins, and their maxima or means.

Align interpolates samples, and pool reads whole pixels, which are samples that need no
interpolating. So the references differ only in their bins and in how they reduce one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ..common.boxes import (
    Bin,
    align_bins,
    each_box,
    pool_bins,
)
from ..common.layout import from_layout, to_layout

Divide: TypeAlias = Callable[[tuple[float, float], int, int, Arguments], list[Bin]]
"""Takes the ends of a box's side, its axis, the map's size there and the op's options."""

Sides: TypeAlias = Sequence[Bin]
"""One bin, along each of the map's axes."""


def interpolated(ends: tuple[float, float], axis: int, size: int, options: Arguments) -> list[Bin]:
    """Divide a side as the align ops do."""
    count, ratio = options["output_size"][axis], options["sampling_ratio"][axis]
    return align_bins(ends, count, size, ratio, options["aligned"])


def whole_pixels(ends: tuple[float, float], axis: int, size: int, options: Arguments) -> list[Bin]:
    """Divide a side as the pool ops do."""
    return pool_bins(ends, options["output_size"][axis], size, options["inclusive"])


def each_bin(
    divide: Divide, x: Array, boxes: Array, batch_indices: Array, options: Arguments
) -> Iterator[tuple[tuple[Any, ...], int, Sides]]:
    """Yield each bin that has samples: its place in the result, its image, and its sides."""
    scaled = each_box(boxes, batch_indices, options["spatial_scale"], options["box_format"])
    for box, (image, ends) in enumerate(scaled):
        axes = [divide(ends[axis], axis, size, options) for axis, size in enumerate(x.shape[2:])]
        for numbered in itertools.product(*map(enumerate, axes)):
            place, sides = zip(*numbered, strict=True)
            if _sample_count(sides):
                yield (box, slice(None), *place), image, sides


def _sample_count(sides: Sides) -> int:
    return math.prod(len(side.positions) for side in sides)


def _divisor(sides: Sides) -> float:
    return float(math.prod(side.divisor for side in sides))


def _spread(table: Array, later_axes: int) -> Array:
    """Shape one axis's table to broadcast against two dimensions for each later axis."""
    return table.reshape(table.shape + (1, 1) * later_axes)


def _corners(sides: Sides) -> tuple[Any, ...]:
    """Index an image for the pixels around each sample, as `(C, 2, rows, 2, columns)` in 2-D."""
    pixels = [_spread(side.neighbours[0], later) for later, side in enumerate(reversed(sides))]
    return slice(None), *reversed(pixels)


def blend(low: Array, high: Array, weights: Array) -> Array:
    """Interpolate along one axis."""
    # Equal values pass through exactly: samples of a flat area tie, and no inf meets a weight of 0.
    return np.where(low == high, low, weights[0] * low + weights[1] * high)


def interpolate(image: Array, sides: Sides) -> Array:
    """Return a bin's samples as `(C, samples)`, in row-major order."""
    values = image[_corners(sides)]
    for done, side in enumerate(reversed(sides)):
        low, high = np.moveaxis(values, -2 - done, 0)
        values = blend(low, high, side.neighbours[1].reshape(2, -1, *[1] * done))
    return values.reshape(len(image), _sample_count(sides))


def distribute(d_image: Array, sides: Sides, d_samples: Array) -> None:
    """Add the gradients of a bin's samples to their pixels: the adjoint of `interpolate`."""
    weights = functools.reduce(np.multiply.outer, [side.neighbours[1] for side in sides])
    d_grid = d_samples.reshape(len(d_image), *(n for s in sides for n in (1, len(s.positions))))
    np.add.at(d_image, _corners(sides), np.where(weights, weights * d_grid, 0))


def maxima(
    divide: Divide, x: Array, boxes: Array, batch_indices: Array, fill: float = 0.0, **options: Any
) -> Array:
    """Return each bin's largest sample, or `fill` if it has none."""
    x = from_layout(x, options["channels_last"])
    y = np.full((len(boxes), x.shape[1], *options["output_size"]), fill)
    for place, image, sides in each_bin(divide, x, boxes, batch_indices, options):
        y[place] = interpolate(x[image], sides).max(axis=1)
    return to_layout(y, options["channels_last"])


def maxima_backward(
    divide: Divide, dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Return the gradient of `maxima`."""
    dy, x = from_layout(dy, options["channels_last"]), from_layout(x, options["channels_last"])
    dx = np.zeros(x.shape)
    for place, image, sides in each_bin(divide, x, boxes, batch_indices, options):
        values = interpolate(x[image], sides)
        d_samples = np.zeros(values.shape)
        d_samples[np.arange(len(values)), values.argmax(axis=1)] = dy[place]
        distribute(dx[image], sides, d_samples)
    return to_layout(dx, options["channels_last"])


def means(divide: Divide, x: Array, boxes: Array, batch_indices: Array, **options: Any) -> Array:
    """Return the mean of each bin's samples, or 0 if it has none."""
    x = from_layout(x, options["channels_last"])
    y = np.zeros((len(boxes), x.shape[1], *options["output_size"]))
    for place, image, sides in each_bin(divide, x, boxes, batch_indices, options):
        total = interpolate(x[image], sides).sum(axis=1)
        y[place] = total / _divisor(sides)
    return to_layout(y, options["channels_last"])


def means_backward(
    divide: Divide, dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Return the gradient of `means`."""
    dy, x = from_layout(dy, options["channels_last"]), from_layout(x, options["channels_last"])
    dx = np.zeros(x.shape)
    for place, image, sides in each_bin(divide, x, boxes, batch_indices, options):
        d_samples = np.zeros((x.shape[1], _sample_count(sides)))
        d_samples[:] = dy[place][:, None] / _divisor(sides)
        distribute(dx[image], sides, d_samples)
    return to_layout(dx, options["channels_last"])
