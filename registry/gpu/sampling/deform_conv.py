"""Deformable convolution as products with columns, in chunks of bounded memory.

Neighbouring windows read scattered pixels, so it is a pixel's channels that make a load coalesce.
Where it can, a layer therefore interleaves the channels in its columns, and reads channels-last
copies of channels-first arrays. Columns are not rounded to 16 bits, so products are in float32.
"""

import math
from collections.abc import Iterator

from ...core.arrays import Array
from ...core.dtypes import DType, arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.sampling.deform_conv import DeformConv, Gradients, Layer
from ...ops.common.layout import split_shape
from ..common.conversion import convert, widened
from ..common.launching import backend, even_runs, scratch_limit
from ..common.products import LARGEST_SIZE, Matrices, Product, multiply
from ..common.sums import sum_channels
from ..common.transpose import transpose
from ..common.vectors import VECTOR
from ..convolution.planes import fill_with_bias
from .deformed_columns import DeformedColumns, some_of


def _as_matrices(array: Array, last: bool) -> Array:
    """View an array of either layout with one axis for its pixels."""
    rest = (-1, array.shape[-1]) if last else (array.shape[1], -1)
    return array.reshape(len(array), *rest)


def _copy(source: Array, target: Array, last: bool, transposes: bool) -> None:
    """Copy an array whose layout is `last` to one of any shape, perhaps in the other layout."""
    if transposes:
        matrices = _as_matrices(source, last)
        batch, rows, columns = matrices.shape
        transpose(matrices, target.reshape(batch, columns, rows))
    else:
        convert(source, target)


class _Pass:
    """One pass of a layer, with `y` as its result or that result's gradient."""

    def __init__(self, layer: Layer, y: Array, out: Gradients | None = None) -> None:
        self._layer, self._y, self._last = layer, y, layer.channels_last
        self._real = real = arithmetic_dtype(y.dtype)
        images, self._made, counts = split_shape(y.shape, self._last)
        channels = split_shape(layer.x.shape, self._last)[1]
        self._windows, self._depth = math.prod(counts), channels * layer.taps
        free = limit = scratch_limit(*layer[:4], y, *(out or ()))
        scatters = out is not None and out.x is not None
        image_bytes, sums_bytes = layer.x[0].nbytes, scatters * layer.x[0].size * real.itemsize

        is_worth_copies = channels // layer.offset_groups % VECTOR == 0
        filter_bytes = (2 if out else 1) * layer.weight.size * real.itemsize
        may_copy = is_worth_copies and image_bytes + sums_bytes + filter_bytes <= limit // 2
        self._interleaved = layer.groups == 1 and (self._last or may_copy)
        self._moves_maps = self._interleaved and not self._last
        self._moves_filters = self._interleaved != self._last and layer.taps > 1
        if self._moves_filters or y.dtype != real:
            free -= filter_bytes
        copies = image_bytes + sums_bytes if self._moves_maps else sums_bytes * (y.dtype != real)

        self._scatter_bytes = limit // 4 if scatters else 0
        free -= self._scatter_bytes
        window_bytes = (self._depth + self._made) * real.itemsize
        whole_images = free // (copies + self._windows * window_bytes)
        self._most_images = max(min(whole_images, images, LARGEST_SIZE // self._windows), 1)
        self._most_windows = min(max(free - copies, limit // 4) // window_bytes, LARGEST_SIZE)
        # A product takes one matrix of windows, which may have to be a channels-last copy.
        is_one_matrix = self._last or (self._most_images == 1 and self._windows <= LARGEST_SIZE)
        self._copies_windows = y.dtype != real or not is_one_matrix

    def forward(self, bias: Array) -> None:
        """Fill `y`."""
        filters, adds = self._filters(), bias is not None
        if adds and self._copies_windows:
            bias = widened(bias)
        elif adds:
            fill_with_bias(bias, self._y, self._last)
        for images, x in self._maps():
            for chunk in self._chunks(images):
                columns, windows = self._columns(chunk), self._windows_of(chunk)
                chunk.unfold(x, columns)
                if adds and self._copies_windows:
                    fill_with_bias(bias, windows, last=True)
                multiply(self._product(chunk)._replace(accumulates=adds), filters, columns, windows)
                if self._copies_windows:
                    self._copy_windows(chunk, windows, stores=True)
                del columns, windows
            del x

    def backward(self, out: Gradients) -> None:
        """Fill the gradients that are wanted. Chunks add to them in order."""
        needs_columns = any(array is not None for array in (out.x, out.offset, out.mask))
        filters = self._filters() if needs_columns else None
        dfilters = self._sums_for(out.weight, self._moves_filters)
        for images, x in self._maps():
            dx = some_of(out.x, images)
            sums = self._sums_for(dx, self._moves_maps)
            for chunk in self._chunks(images):
                self._chunk_backward(chunk, x, filters, out._replace(x=sums, weight=dfilters))
            if sums is not dx:
                _copy(sums, dx, self._interleaved, self._moves_maps)
            del x, sums
        if dfilters is not out.weight:
            _copy(dfilters, out.weight, self._interleaved, self._moves_filters)

    def _chunk_backward(
        self, chunk: DeformedColumns, x: Array, filters: Array, out: Gradients
    ) -> None:
        columns, dy = self._columns(chunk), self._windows_of(chunk)
        if self._copies_windows:
            self._copy_windows(chunk, dy, stores=False)
        groups, height, width, depth, of_filters, of_columns, of_dy, _ = self._product(chunk)
        if out.weight is not None:
            chunk.unfold(x, columns)
            matrices, adds = (of_dy, of_columns.transpose(), of_filters), not chunk.is_first
            multiply(
                Product(groups, height, depth, width, *matrices, adds), dy, columns, out.weight
            )
        if filters is None:
            return
        matrices = of_filters.transpose(), of_dy, of_columns
        multiply(Product(groups, depth, width, height, *matrices), filters, dy, columns)
        if out.offset is not None or out.mask is not None:
            chunk.offset_gradients(x, columns, out.offset, out.mask)
        if out.x is not None:
            chunk.fold(columns, out.x, self._scatter_bytes)

    def _maps(self) -> Iterator[tuple[slice, Array]]:
        """Yield even runs of the images, each with its part of `x` as the columns read it."""
        for start, stop in even_runs(len(self._y), self._most_images):
            x = self._layer.x[start:stop]
            yield slice(start, stop), self._moved(x, x.dtype) if self._moves_maps else x

    def _chunks(self, images: slice) -> Iterator[DeformedColumns]:
        for first, stop in even_runs(self._windows, self._most_windows):
            yield DeformedColumns(self._layer, self._interleaved, images, first, stop - first)

    def _filters(self) -> Array:
        weight = self._layer.weight
        return self._moved(weight, self._real) if self._moves_filters else widened(weight)

    def _moved(self, array: Array, dtype: DType) -> Array:
        """Return a copy of an argument in the other layout."""
        copy = scratch(array, array.size, dtype)
        _copy(array, copy, self._last, transposes=True)
        return copy

    def _sums_for(self, gradient: Array, moves: bool) -> Array:
        """Return where an optional gradient is added up: itself, unless it must be copied."""
        if gradient is None or (gradient.dtype == self._real and not moves):
            return gradient
        batch, rows, columns = _as_matrices(gradient, self._last).shape
        return scratch(gradient, (batch, columns, rows), self._real)

    def _columns(self, chunk: DeformedColumns) -> Array:
        return scratch(self._y, self._depth * chunk.width, self._real)

    def _windows_of(self, chunk: DeformedColumns) -> Array:
        """Return the array in which `_product` finds a chunk's windows."""
        y = self._y[chunk.images]
        shape = (len(y), chunk.count, self._made)
        return scratch(y, shape, self._real) if self._copies_windows else y

    def _copy_windows(self, chunk: DeformedColumns, copy: Array, *, stores: bool) -> None:
        y = _as_matrices(self._y[chunk.images], self._last)
        if self._last:
            y = y.reshape(-1, self._made)[chunk.first : chunk.first + chunk.width]
        source, target = (copy, y) if stores else (y, copy)
        if self._last:
            convert(source, target)
        else:
            transpose(source, target, chunk.first)

    def _product(self, chunk: DeformedColumns) -> Product:
        """Describe `windows = filters @ columns`, for each group."""
        groups, width = self._layer.groups, chunk.width
        height, depth = self._made // groups, self._depth // groups
        if self._copies_windows or self._last:
            first = 0 if self._copies_windows else chunk.first
            of_windows = Matrices(self._made, height, first * self._made, transposed=True)
        else:
            of_windows = Matrices(self._windows, height * self._windows, chunk.first)
        planar = Matrices(width, depth * width)
        of_columns = Matrices(depth, transposed=True) if self._interleaved else planar
        of_filters = Matrices(depth, height * depth)
        return Product(groups, height, width, depth, of_filters, of_columns, of_windows)


class _DeformConv(DeformConv):
    def convolve_deformed(self, layer: Layer, bias: Array, y: Array) -> None:
        _Pass(layer, y).forward(bias)

    def deformed_gradients(self, layer: Layer, dy: Array, out: Gradients) -> None:
        _Pass(layer, dy, out).backward(out)

    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        sum_channels(dy, dbias, channels_last)


_DeformConv().bind(backend)
