"""The weights of the resizing ops, as sparse matrices in NumPy, for references and error scales."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from .layout import from_layout, split_shape, to_layout


class Matrix(NamedTuple):
    """The weights on one axis that are not 0, with the row and the column of each."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    weights: Array

    def transposed(self) -> "Matrix":
        """Return the matrix of the gradient."""
        return Matrix((self.shape[1], self.shape[0]), self.columns, self.rows, self.weights)

    def absolute(self) -> "Matrix":
        """Return the matrix of the weights' sizes."""
        return self._replace(weights=np.abs(self.weights))

    def times(self, x: Array, axis: int) -> Array:
        """Multiply each line of `x` along `axis`."""
        order = np.argsort(self.rows, kind="stable")
        rows, starts = np.unique(self.rows[order], return_index=True)
        terms = np.moveaxis(x, axis, -1).take(self.columns[order], -1) * self.weights[order]
        y = np.zeros((*terms.shape[:-1], self.shape[0]))
        y[..., rows] = np.add.reduceat(terms, starts, axis=-1)
        return np.moveaxis(y, -1, axis)


def _from_taps(size: int, taps: Array, weights: Array) -> Matrix:
    """Take a row of ascending taps for each result. Those that are the same pixel add up."""
    rows = np.broadcast_to(np.arange(len(taps))[:, None], taps.shape).ravel()
    is_new = np.diff(taps, axis=1, prepend=-1).ravel() != 0
    sums = np.bincount(is_new.cumsum() - 1, weights.ravel())
    used = sums != 0
    return Matrix((len(taps), size), rows[is_new][used], taps.ravel()[is_new][used], sums[used])


def _positions(n: int, m: int, scale: float | None, coordinates: str) -> tuple[Array, Array, int]:
    """Return each result's place as `whole + part / parts`, exactly if it is a ratio of sizes."""
    i: Array = np.arange(m, dtype=np.int64)
    if coordinates == "align_corners":
        numerators, parts = i * (n - 1), max(m - 1, 1)
    elif scale is None:
        numerators, parts = (2 * i + 1) * n - m if coordinates == "half_pixel" else 2 * i * n, 2 * m
    else:
        step = 1 / scale
        numerators, parts = (i + 0.5) * step - 0.5 if coordinates == "half_pixel" else i * step, 1
    whole, part = np.divmod(numerators, parts)
    return whole.astype(np.int64), part, parts


def _keys(t: Array, a: float) -> Array:
    """Keys's cubic, in factors, which keep its digits near its roots."""
    inner, outer = (t - 1) * (((a + 2) * t - 1) * t - 1), a * (t - 1) * (t - 2) ** 2
    return np.select([t < 1, t < 2], [inner, outer])


def _interpolation(
    n: int, m: int, scale: float | None, mode: str, coordinates: str, antialias: bool, cubic_a: Any
) -> Matrix:
    whole, part, parts = _positions(n, m, scale, coordinates)
    if mode == "nearest":
        nearest = whole if coordinates == "asymmetric" else whole + (2 * part >= parts)
        return _from_taps(n, nearest.clip(0, n - 1)[:, None], np.ones((m, 1)))
    stretched = parts * n / m if scale is None else parts * (1 / scale)
    width = max(stretched, parts) if antialias else parts
    radius = min(math.ceil((2 if mode == "cubic" else 1) * width / parts), n + 1)
    offsets = np.arange(-radius, radius + 1)
    taps, t = whole[:, None] + offsets, np.abs(offsets * parts - part[:, None]) / width
    weights = _keys(t, cubic_a) if mode == "cubic" else np.maximum(1 - t, 0)
    if antialias:
        weights[(taps < 0) | (taps >= n)] = 0
        totals = weights.sum(axis=1, keepdims=True)
        weights /= np.where(totals == 0, 1, totals)
    return _from_taps(n, taps.clip(0, n - 1), weights)


def interpolations(
    x: Array, y_shape: Sequence[int], scale: Any, channels_last: bool, **options: Any
) -> list[Matrix]:
    """Return `resize`'s matrix for each spatial axis."""
    sizes = [split_shape(tuple(shape), channels_last)[2] for shape in (x.shape, y_shape)]
    axes = zip(*sizes, scale or [None] * (x.ndim - 2), strict=True)
    settings = [options[name] for name in ("mode", "coordinates", "antialias", "cubic_a")]
    return [_interpolation(n, m, own, *settings) for n, m, own in axes] if all(y_shape) else []


def _bins(n: int, m: int) -> Matrix:
    i = np.arange(m, dtype=np.int64)[:, None]
    starts, stops = i * n // m, -(-(i + 1) * n // m)
    taps = starts + np.arange((stops - starts).max())
    return _from_taps(n, taps.clip(0, n - 1), (taps < stops) / (stops - starts))


def bins(x: Array, output_size: Any, channels_last: bool) -> list[Matrix]:
    """Return `adaptive_average_pool`'s matrix for each spatial axis."""
    return list(map(_bins, split_shape(x.shape, channels_last)[2], output_size)) if x.size else []


def apply(matrices: Sequence[Matrix], x: Array, shape: Sequence[int], channels_last: bool) -> Array:
    """Multiply `x` along each spatial axis, for a result of `shape`. Empty arrays need none."""
    if not matrices:
        return np.zeros(shape, x.dtype)
    y = from_layout(x, channels_last)
    shrinking_first = sorted(enumerate(matrices, 2), key=lambda m: m[1].shape[0] / m[1].shape[1])
    for axis, matrix in shrinking_first:
        y = matrix.times(y, axis)
    return to_layout(y, channels_last)
