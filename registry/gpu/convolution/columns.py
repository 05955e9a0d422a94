"""Convolution as matrix products between im2col and col2im, in chunks of bounded memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...core.arrays import Array, densify
from ...core.definition import Arguments
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES
from ...ops.common.layout import join_shape, split_shape
from ...ops.common.windows import Axis, window_axes
from ..common.launching import blocks_for
from ..common.windows import describe_windows
from ..module import CudaModule

_module = CudaModule(SOURCES / "convolution/columns.cu")
_COLUMN_BYTES = 64 << 20


def launch_columns(
    kernel: str, x: Array, col: Array, axes: Sequence[Axis], counts: Sequence[int], last: bool
) -> None:
    """Run "im2col" from `x` to `col`, or "col2im" back. `last` is `channels_last`."""
    geometry = describe_windows(x.shape, axes, counts, last, (x.size, col.size), rank=3)
    taps = math.prod(axis.kernel for axis in axes)
    source, target, count = (x, col, col.size // taps) if kernel == "im2col" else (col, x, x.size)
    _module.launch(
        kernel,
        *(source, target, last, count, geometry.windows),
        template=(x.dtype, geometry.index),
        blocks=blocks_for(count),
    )


class _Chunk(NamedTuple):
    """A convolution of part of the elements, to part of the windows."""

    elements: tuple[slice, ...]
    windows: tuple[slice, ...]
    axes: list[Axis]
    counts: tuple[int, ...]


class Layer:
    """A convolution from `elements` to `windows`, none of which is empty.

    Its matrices are (images, groups, channels or taps, pixels). Channels-last they are transposed
    views with the images among the pixels, so that in both layouts no product needs a copy.
    """

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        self._elements, self._windows = elements, windows
        self._last, self._groups = options["channels_last"], options["groups"]
        # 16-bit data is widened, since the sums over chunks and over windows must not round in it.
        self._real = arithmetic_dtype(weight.dtype)
        self._weight = weight
        self._filter_shape = (self._groups, len(weight) // self._groups, -1)
        _, self._channels, sizes = split_shape(elements.shape, self._last)
        self._kernel = split_shape(weight.shape, self._last)[2]
        self.counts = split_shape(windows.shape, self._last)[2]
        self.axes = window_axes(
            sizes, self._kernel, options["stride"], options["padding"], options["dilation"]
        )

    def convolve(self, bias: Array) -> None:
        """Fill the windows."""
        filters = self._filters()
        for chunk in self._chunks():
            target = self._windows[chunk.windows]
            made = self._product(filters, self._unfold(chunk))
            self._finish(target, self._from_matrices(made, target.shape, 1), bias)

    def convolve_back(self, bias: Array) -> None:
        """Fill the elements with the adjoint."""
        filters = self._filters().swapaxes(-1, -2)
        for chunk in self._chunks(by_elements=True):
            target = self._elements[chunk.elements]
            folded = scratch(target, target.shape, self._real)
            if chunk.counts[0]:
                made = self._product(filters, self._matrices(self._windows[chunk.windows], 1))
                col = self._from_matrices(made, (-1,), math.prod(self._kernel))
                launch_columns("col2im", folded, col, chunk.axes, chunk.counts, self._last)
            else:
                folded.fill(0)
            self._finish(target, folded, bias)

    def weight_gradient(self) -> None:
        """Fill the weight, taking the windows for the result's gradient. Chunks add in order."""
        total: Any = 0
        for chunk in self._chunks():
            gradients = self._matrices(self._windows[chunk.windows], 1)
            total = total + (gradients @ self._unfold(chunk).swapaxes(-1, -2)).sum(axis=0)
        self._weight[...] = total.reshape(self._weight.shape)

    def _chunks(self, by_elements: bool = False) -> Iterator[_Chunk]:
        """Yield runs of images or, where one is too large, slabs of each along the first axis."""
        axis, (count, *other_counts) = self.axes[0], self.counts
        per_slab = self._channels * math.prod((*self._kernel, *other_counts))
        slabs = max(_COLUMN_BYTES // (per_slab * self._real.itemsize), 1)
        # Channels-first, the weights' gradient has a product for each image before they are summed.
        images = max(min(slabs // count, _COLUMN_BYTES // self._weight.nbytes), 1)
        # Neighbouring runs of elements share windows. Each is long enough to be worth that.
        elements = max(slabs * axis.stride - axis.extent + 1, axis.extent)
        length, step = (axis.size, elements) if by_elements else (count, slabs)
        step = length if slabs >= count else step
        for image in range(0, len(self._elements), images):
            for start in range(0, length, step):
                stop = min(start + step, length)
                if by_elements:
                    low, high = start, stop
                    first = max((low + axis.before - axis.extent) // axis.stride + 1, 0)
                    last = max(min((high - 1 + axis.before) // axis.stride + 1, count), first)
                else:
                    first, last = start, stop
                    low = min(max(first * axis.stride - axis.before, 0), axis.size)
                    high = (last - 1) * axis.stride - axis.before + axis.extent
                    high = axis.size if last == count else min(max(high, low), axis.size)
                part = axis._replace(
                    size=high - low, before=axis.before + low - first * axis.stride
                )
                lead = (slice(image, image + images), *[slice(None)] * (not self._last))
                yield _Chunk(
                    (*lead, slice(low, high)),
                    (*lead, slice(first, last)),
                    [part, *self.axes[1:]],
                    (last - first, *other_counts),
                )

    def _filters(self) -> Array:
        return densify(self._weight, self._real).reshape(self._filter_shape)

    def _unfold(self, chunk: _Chunk) -> Array:
        x, taps = densify(self._elements[chunk.elements], self._real), math.prod(self._kernel)
        pairs = zip(chunk.axes, chunk.counts, strict=True)
        if all(axis[:5] == (n, 1, 1, 0, 0) for axis, n in pairs):  # 1 x 1: x is its own columns.
            return self._matrices(x, 1)
        inner = (math.prod(chunk.counts), taps) if self._last else (taps, math.prod(chunk.counts))
        col = scratch(x, join_shape(len(x), self._channels, inner, self._last), self._real)
        launch_columns("im2col", x, col, chunk.axes, chunk.counts, self._last)
        return self._matrices(col, taps)

    def _matrices(self, array: Array, taps: int) -> Array:
        array = densify(array, self._real)
        rows = taps * split_shape(array.shape, self._last)[1] // self._groups
        if not self._last:
            return array.reshape(len(array), self._groups, rows, -1)
        by_group = array.reshape(-1, taps, self._groups, rows // taps).transpose(2, 0, 1, 3)
        return by_group.reshape(1, self._groups, -1, rows).swapaxes(-1, -2)

    def _from_matrices(self, matrices: Array, shape: tuple[int, ...], taps: int) -> Array:
        if self._last:
            pixels = matrices.shape[-1]
            by_tap = matrices.swapaxes(-1, -2).reshape(self._groups, pixels, taps, -1)
            matrices = by_tap.transpose(1, 2, 0, 3)
        return densify(matrices, self._real).reshape(shape)

    def _product(self, filters: Array, matrices: Array) -> Array:
        if not self._last:
            return filters @ matrices
        return (matrices.swapaxes(-1, -2) @ filters.swapaxes(-1, -2)).swapaxes(-1, -2)

    def _finish(self, target: Array, values: Array, bias: Array) -> None:
        if bias is not None:
            values += bias if self._last else bias.reshape(len(bias), *[1] * (values.ndim - 2))
        target[...] = values
