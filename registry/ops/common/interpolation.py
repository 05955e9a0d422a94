"""Interpolation at given points and its gradients, for the references of the ops that sample.

A map is `(C, *sizes)`. Positions are `(axes, *points)`, outermost axis first, in pixels whose
centres are at whole numbers. They are taken in float64.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array

MOST_PIXELS = 2**31 - 16
"""In one map. Kernels number them, and a margin round them, in 32 bits."""

_MARGIN = 3  # Pixels beyond the map, from where on no filter's result changes.
_KEYS = -0.75  # The cubic filter's `a`.


class _Tap(NamedTuple):
    """One of the pixels that each point reads along an axis. An index of -1 is off the map."""

    index: Array
    weight: Array
    slope: Array


def check_pixels(name: str, sizes: Sequence[int]) -> None:
    """Refuse a map that has no pixel, or more than kernels can number."""
    if not 0 < math.prod(sizes) <= MOST_PIXELS:
        raise ValueError(
            f"{name} has a map of size {tuple(sizes)}, but it must have 1 to {MOST_PIXELS} pixels"
        )


def _keys(offset: Array) -> tuple[Array, Array]:
    """Return the cubic filter and its slope, at distances of up to 2."""
    t, a = np.abs(offset), _KEYS
    weight = np.where(t <= 1, (t - 1) * ((a + 2) * t * t - t - 1), a * (t - 1) * (t - 2) ** 2)
    slope = np.where(t <= 1, t * (3 * (a + 2) * t - 2 * (a + 3)), a * (t - 2) * (3 * t - 4))
    return weight, np.sign(offset) * slope


def _padded(index: Array, size: int, padding: str) -> Array:
    if padding == "zeros":
        return np.where((index >= 0) & (index < size), index, -1)
    if padding != "border":
        gap = padding == "mirror_at_edges"
        period = max(2 * (size - 1 + gap), 1)
        index = np.minimum(index % period, period - gap - index % period)
    return np.clip(index, 0, size - 1)


def _axis_taps(position: Array, size: int, mode: str, padding: str) -> list[_Tap]:
    margin = _MARGIN if padding == "zeros" or mode == "cubic" else 0
    moves = 1.0 * ((position > -margin) & (position < size - 1 + margin))
    position = np.clip(position, -margin, size - 1 + margin)
    cell = np.floor(position)
    if mode == "nearest":
        taps = [(np.rint(position), np.ones_like(cell), np.zeros_like(cell))]
    elif mode == "linear":
        taps = [(cell, cell + 1 - position, -moves), (cell + 1, position - cell, moves)]
    else:
        taps = [(cell + k, *_keys(position - (cell + k))) for k in range(-1, 3)]
    beyond = padding if mode == "cubic" else "zeros"
    return [_Tap(_padded(at.astype(np.intp), size, beyond), *rest) for at, *rest in taps]


class Interpolation:
    """The taps of some points on a map.

    A pixel off the map reads as 0. A point that is not finite gives NaN, and reaches no pixel.

    Args:
        positions: `(axes, *points)`.
        sizes: The map's.
        mode: "nearest", "linear" or "cubic".
        padding: "zeros" or "border"; or, for positions that have been folded into the map,
            "mirror_at_edges" or "mirror_at_centres".
        absolute: Take the sizes of the weights and slopes, as an error scale does.
    """

    def __init__(
        self,
        positions: Array,
        sizes: Sequence[int],
        mode: str = "linear",
        padding: str = "zeros",
        *,
        absolute: bool = False,
    ) -> None:
        positions = np.asarray(positions, np.float64)
        self._sizes = tuple(sizes)
        self._finite = np.isfinite(positions).all(axis=0)
        self._axes = [
            _axis_taps(np.where(self._finite, position, 0), size, mode, padding)
            for position, size in zip(positions, sizes, strict=True)
        ]
        if absolute:
            # A cubic weight near 0 is a difference of terms near 1.
            slack = 1 / 16 if mode == "cubic" else 0
            self._axes = [
                [_Tap(tap.index, abs(tap.weight) + slack, abs(tap.slope) + slack) for tap in taps]
                for taps in self._axes
            ]

    def _taps(self, along: int | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield each tap's pixel, one past the last if it is off the map, and weight or slope."""
        for taps in itertools.product(*self._axes):
            indices = [tap.index for tap in taps]
            inside = self._finite & (np.min(indices, axis=0) >= 0)
            pixel = np.ravel_multi_index(indices, self._sizes, mode="clip")
            weight = math.prod(t.slope if n == along else t.weight for n, t in enumerate(taps))
            yield (
                np.where(inside, pixel, math.prod(self._sizes)),
                np.where(self._finite, weight, np.nan),
            )

    def sample(self, x: Array, along: int | None = None) -> Array:
        """Return the map's values at the points, `(C, *points)`, or their slopes along an axis."""
        pixels = np.pad(x.reshape(len(x), math.prod(self._sizes)), [(0, 0), (0, 1)])
        return sum(weight * pixels[:, pixel] for pixel, weight in self._taps(along))

    def scatter(self, dy: Array) -> Array:
        """Return the map's gradient, given that of the values."""
        count = math.prod(self._sizes)
        dx = np.zeros((len(dy), count + 1))
        for pixel, weight in self._taps():
            # Unlike `add.at`, `reduceat` sums pairwise, which a crowded pixel needs.
            order = pixel.argsort(axis=None)
            reached, starts = np.unique(pixel.flat[order], return_index=True)
            terms = (weight * dy).reshape(len(dy), pixel.size)
            dx[:, reached] += np.add.reduceat(terms.take(order, axis=1), starts, axis=1)
        return dx[:, :count].reshape(len(dy), *self._sizes)

    def position_gradients(self, x: Array, dy: Array) -> Array:
        """Return the positions' gradient, given that of the values."""
        return np.stack([(dy * self.sample(x, n)).sum(axis=0) for n in range(len(self._sizes))])
