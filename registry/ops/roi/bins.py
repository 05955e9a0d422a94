"""What the region ops' references share: a box's bins, and their maxima or means.

Align interpolates samples, and pool reads whole pixels, which are samples that need no
interpolating. So the references differ only in their bins and in how they reduce one.
"""

import itertools
from collections.abc import Callable, Iterator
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


def interpolated(ends: tuple[float, float], axis: int, size: int, options: Arguments) -> list[Bin]:
    """Divide a side as the align ops do."""
    count, ratio = options["output_size"][axis], options["sampling_ratio"][axis]
    return align_bins(ends, count, size, ratio, options["aligned"])


def whole_pixels(ends: tuple[float, float], axis: int, size: int, options: Arguments) -> list[Bin]:
    """Divide a side as the pool ops do."""
    return pool_bins(ends, options["output_size"][axis], size, options["inclusive"])


def each_bin(
    divide: Divide, x: Array, boxes: Array, batch_indices: Array, options: Arguments
) -> Iterator[tuple[tuple[Any, ...], int, Bin, Bin]]:
    """Yield each bin that has samples: its place in the result, its image, its rows and columns."""
    scaled = each_box(boxes, batch_indices, options["spatial_scale"], options["box_format"])
    for box, (image, *ends) in enumerate(scaled):
        sides = (enumerate(divide(ends[axis], axis, x.shape[2 + axis], options)) for axis in (0, 1))
        for (i, rows), (j, columns) in itertools.product(*sides):
            if len(rows.positions) and len(columns.positions):
                yield (box, slice(None), i, j), image, rows, columns


def _corners(rows: Bin, columns: Bin) -> tuple[Any, ...]:
    """Index an image for each sample's four pixels, as `(C, 2, rows, 2, columns)`."""
    return np.s_[:, rows.neighbours[0][:, :, None, None], columns.neighbours[0]]


def _blend(low: Array, high: Array, weights: Array) -> Array:
    # Equal values pass through exactly: samples of a flat area tie, and no inf meets a weight of 0.
    return np.where(low == high, low, weights[0] * low + weights[1] * high)


def interpolate(image: Array, rows: Bin, columns: Bin) -> Array:
    """Return a bin's samples as `(C, samples)`, in row-major order."""
    pixels = image[_corners(rows, columns)]
    lines = _blend(pixels[..., 0, :], pixels[..., 1, :], columns.neighbours[1])
    samples = _blend(lines[:, 0], lines[:, 1], rows.neighbours[1][..., None])
    return samples.reshape(len(image), len(rows.positions) * len(columns.positions))


def distribute(d_image: Array, rows: Bin, columns: Bin, d_samples: Array) -> None:
    """Add the gradients of a bin's samples to their pixels: the adjoint of `interpolate`."""
    weights = np.multiply.outer(rows.neighbours[1], columns.neighbours[1])
    d_grid = d_samples.reshape(len(d_image), 1, len(rows.positions), 1, len(columns.positions))
    np.add.at(d_image, _corners(rows, columns), np.where(weights, weights * d_grid, 0))


def maxima(
    divide: Divide, x: Array, boxes: Array, batch_indices: Array, fill: float = 0.0, **options: Any
) -> Array:
    """Return each bin's largest sample, or `fill` if it has none."""
    x = from_layout(x, options["channels_last"])
    y = np.full((len(boxes), x.shape[1], *options["output_size"]), fill)
    for place, image, rows, columns in each_bin(divide, x, boxes, batch_indices, options):
        y[place] = interpolate(x[image], rows, columns).max(axis=1)
    return to_layout(y, options["channels_last"])


def maxima_backward(
    divide: Divide, dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Return the gradient of `maxima`."""
    dy, x = from_layout(dy, options["channels_last"]), from_layout(x, options["channels_last"])
    dx = np.zeros(x.shape)
    for place, image, rows, columns in each_bin(divide, x, boxes, batch_indices, options):
        values = interpolate(x[image], rows, columns)
        d_samples = np.zeros(values.shape)
        d_samples[np.arange(len(values)), values.argmax(axis=1)] = dy[place]
        distribute(dx[image], rows, columns, d_samples)
    return to_layout(dx, options["channels_last"])


def means(divide: Divide, x: Array, boxes: Array, batch_indices: Array, **options: Any) -> Array:
    """Return the mean of each bin's samples, or 0 if it has none."""
    x = from_layout(x, options["channels_last"])
    y = np.zeros((len(boxes), x.shape[1], *options["output_size"]))
    for place, image, rows, columns in each_bin(divide, x, boxes, batch_indices, options):
        total = interpolate(x[image], rows, columns).sum(axis=1)
        y[place] = total / (rows.divisor * columns.divisor)
    return to_layout(y, options["channels_last"])


def means_backward(
    divide: Divide, dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Return the gradient of `means`."""
    dy, x = from_layout(dy, options["channels_last"]), from_layout(x, options["channels_last"])
    dx = np.zeros(x.shape)
    for place, image, rows, columns in each_bin(divide, x, boxes, batch_indices, options):
        d_samples = np.zeros((x.shape[1], len(rows.positions) * len(columns.positions)))
        d_samples[:] = dy[place][:, None] / float(rows.divisor * columns.divisor)
        distribute(dx[image], rows, columns, d_samples)
    return to_layout(dx, options["channels_last"])
