"""What the references of `deform_conv` and their error scales share."""

import math
from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ..common.interpolation import Interpolation
from ..common.layout import from_layout, to_layout
from ..common.windows import window_axes


class Columns:
    """A layer's taps, which read columns of `(N, offset groups, C of each, taps, windows)`.

    With `absolute`, the interpolation's slopes are taken by their sizes.
    """

    def __init__(
        self, x: Array, weight: Array, offset: Array, options: Arguments, absolute: bool = False
    ) -> None:
        self._last, self._groups = options["channels_last"], options["groups"]
        self._x, self._weight, offset = (from_layout(a, self._last) for a in (x, weight, offset))
        self._absolute = absolute
        (batch, channels, *sizes), kernel = self._x.shape, self._weight.shape[2:]
        self._counts = offset.shape[2:]
        taps, windows = math.prod(kernel), math.prod(self._counts)
        offset_groups = offset.shape[1] // (2 * taps)
        self._shape = (batch, offset_groups, channels // offset_groups, taps, windows)
        self._maps = self._x.reshape(*self._shape[:3], *sizes)
        axes = window_axes(sizes, kernel, *(options[n] for n in ("stride", "padding", "dilation")))
        places = [
            np.add.outer(tap.ravel() * axis.dilation, window.ravel() * axis.stride - axis.before)
            for axis, tap, window in zip(
                axes, np.indices(kernel), np.indices(self._counts), strict=True
            )
        ]
        moves = offset.reshape(batch, offset_groups, taps, 2, windows).swapaxes(2, 3)
        self._positions = np.array(places, np.float64) + moves.astype(np.float64)

    def _each_map(self) -> Iterator[tuple[tuple[int, ...], Interpolation]]:
        for index in np.ndindex(self._shape[:2]) if self._x.size else ():
            sizes = self._x.shape[2:]
            yield index, Interpolation(self._positions[index], sizes, absolute=self._absolute)

    def _samples(self) -> Array:
        samples = np.zeros(self._shape, self._x.dtype)
        for index, taps in self._each_map():
            samples[index] = taps.sample(self._maps[index])
        return samples

    def _modulated(self, columns: Array, mask: Array) -> Array:
        if mask is None:
            return columns
        return columns * from_layout(mask, self._last).reshape(
            *self._shape[:2], 1, *self._shape[3:]
        )

    def _filters(self) -> Array:
        outputs, *rest = self._weight.shape
        return self._weight.reshape(self._groups, outputs // self._groups, math.prod(rest))

    def _matrices(self, columns: Array) -> Array:
        return columns.reshape(len(columns), self._groups, self._filters().shape[2], self._shape[4])

    def _on_windows(self, array: Array) -> Array:
        """Turn `(N, *channels, windows)` into an array in the caller's layout."""
        shape = (len(array), math.prod(array.shape[1:-1]), *self._counts)
        return to_layout(array.reshape(shape), self._last)

    def convolve(self, mask: Array) -> Array:
        """Return the layer's result, without its bias."""
        columns = self._modulated(self._samples(), mask)
        return self._on_windows(self._filters() @ self._matrices(columns))

    def gradients(self, dy: Array, mask: Array) -> tuple[Array, Array, Array, Array]:
        """Return the gradients of `x`, `weight`, `offset` and `mask`."""
        filters, samples = self._filters(), self._samples()
        dy = from_layout(dy, self._last).reshape(len(dy), *filters.shape[:2], self._shape[4])
        dweight = dy @ self._matrices(self._modulated(samples, mask)).swapaxes(2, 3)
        dcolumns = (filters.swapaxes(1, 2) @ dy).reshape(self._shape)
        dsamples = self._modulated(dcolumns, mask)
        dx, dpositions = np.zeros(self._maps.shape), np.zeros(self._positions.shape)
        for index, taps in self._each_map():
            dx[index] = taps.scatter(dsamples[index])
            dpositions[index] = taps.position_gradients(self._maps[index], dsamples[index])
        return (
            to_layout(dx.reshape(self._x.shape), self._last),
            to_layout(dweight.sum(axis=0).reshape(self._weight.shape), self._last),
            self._on_windows(dpositions.swapaxes(2, 3)),
            self._on_windows((dcolumns * samples).sum(axis=2)),
        )
