"""Convolution as matrix products between im2col and col2im, in chunks of bounded memory.

For each group, `windows = filters @ columns`, where both have a column for each window. cuBLAS
reads and writes the arrays where they lie, and channels-last only transposes their matrices.

A product has one batch axis, which is the groups or, channels-first, the images. A channels-first
layer that needs both, or whose images are too small to keep cuBLAS busy, has its windows joined
into one matrix for all the images.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.dtypes import DType
from ...lowering.common.arrays import scratch
from ..common.launching import even_runs
from ..common.products import LARGEST_SIZE, Matrices, Product, multiply
from ..common.sums import sum_into
from .columns import Columns
from .layer import Layer
from .planes import fill_with_bias, join_images, split_images

_SMALL_IMAGE = 256  # Fewer windows than this leave much of cuBLAS's tiles empty.


class _Chunk(NamedTuple):
    """Whole images or part of one, which make a `batch` of matrices of `width` windows."""

    elements: Array
    windows: Array
    columns: Columns
    batch: int
    width: int
    of_filters: Matrices
    of_columns: Matrices
    of_windows: Matrices


class DenseLayer(Layer):
    """A layer with any number of channels in a group."""

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        super().__init__(elements, windows, weight, options)
        # A group's filters are a matrix of this height and depth.
        self._height, self._depth = self.made // self.groups, self.taken // self.groups * self.taps
        pairs = zip(self.axes, self.counts, strict=True)
        pointwise = all((a.size, a.kernel, a.stride, a.before) == (n, 1, 1, 0) for a, n in pairs)
        is_small = self.pixels < _SMALL_IMAGE and not pointwise
        gains = self.images > 1 and (self.groups > 1 or is_small)
        self._joined = not self.last and (gains or self.pixels > LARGEST_SIZE)
        self._by_image = not (self.last or self._joined) and self.groups == 1
        self._unfolds = self._joined or not pointwise  # Or else the elements are their own columns.

    def convolve(self, bias: Array) -> None:
        """Fill the windows."""
        adds = bias is not None and not self._joined
        if adds:
            fill_with_bias(bias, self.windows, self.last)
        for chunk in self._chunks(self.weight.dtype):
            shape = (self.made, chunk.columns.count)
            target = scratch(self.weight, shape, self.real) if self._joined else chunk.windows
            sizes = (chunk.batch, self._height, chunk.width, self._depth)
            product = Product(*sizes, chunk.of_filters, chunk.of_columns, chunk.of_windows, adds)
            multiply(product, self.weight, self._unfolded(chunk), target)
            if self._joined:
                split_images(target, bias, chunk.windows, chunk.columns.first)
            del target

    def convolve_back(self, bias: Array) -> None:
        """Fill the elements with the adjoint."""
        adds = bias is not None and not self._unfolds
        if adds:
            fill_with_bias(bias, self.elements, self.last)
        sums = None
        for chunk in self._chunks(self.real):
            size = chunk.columns.depth * chunk.columns.count
            target = scratch(self.weight, size, self.real) if self._unfolds else chunk.elements
            sizes = (chunk.batch, self._depth, chunk.width, self._height)
            matrices = (chunk.of_filters.transpose(), chunk.of_windows, chunk.of_columns)
            source = self._windows_of(chunk)
            multiply(Product(*sizes, *matrices, adds), self.weight, source, target)
            if self._unfolds:
                sums = self._fold(chunk, target, sums, bias)
            del source, target

    def weight_gradient(self) -> None:
        """Fill the weight, taking the windows for the result's gradient. Chunks add in order."""
        # Where the batch is the images, each has a gradient of its own until they are summed.
        each = self.weight.size * self.real.itemsize if self._by_image else 0
        chunks = [*self._chunks(self.weight.dtype, each)]
        terms = chunks[0].batch if each else 1
        is_final = terms == 1 and (len(chunks) == 1 or self.weight.dtype == self.real)
        shape = (terms, self.weight.size)
        target = self.weight if is_final else scratch(self.weight, shape, self.real)
        of_target = chunks[0].of_filters._replace(stride=self._height * self._depth)
        for number, chunk in enumerate(chunks):
            sizes = (chunk.batch, self._height, self._depth, chunk.width)
            matrices = (chunk.of_windows, chunk.of_columns.transpose(), of_target)
            product = Product(*sizes, *matrices, accumulates=number > 0)
            multiply(product, self._windows_of(chunk), self._unfolded(chunk), target)
        if not is_final:
            sum_into(target, self.weight.reshape(1, -1))

    def _chunks(self, dtype: DType, image_bytes: int = 0) -> Iterator[_Chunk]:
        """Yield even runs of images or, where one is too large, even parts of each.

        Their columns have `dtype`, and each image takes `image_bytes` more of scratch.
        """
        depth = self.taken * self.taps if self._unfolds else 0
        window_bytes = depth * dtype.itemsize + self._joined * self.made * self.real.itemsize
        limit = self.scratch_limit()
        images = min(
            limit // max(self.pixels * window_bytes + image_bytes, 1), LARGEST_SIZE // self.pixels
        )
        windows = min((limit - image_bytes) // max(window_bytes, 1), LARGEST_SIZE)
        for start, stop in even_runs(self.images, images):
            total = (stop - start) * self.pixels
            for first, end in even_runs(total, total if images else windows):
                yield self._chunk(slice(start, stop), first, end - first)

    def _chunk(self, images: slice, first: int, count: int) -> _Chunk:
        batch = images.stop - images.start if self._by_image else self.groups
        width = count // batch if self._by_image else count

        def in_images(rows: int) -> Matrices:
            if self.last:
                return Matrices(rows * self.groups, rows, first * rows * self.groups, True)
            return Matrices(self.pixels, rows * self.pixels, first)

        def in_scratch(rows: int) -> Matrices:
            if self.last:
                return in_images(rows)._replace(offset=0)
            return Matrices(count, width if self._by_image else rows * count)

        return _Chunk(
            self.elements[images],
            self.windows[images],
            Columns(self.axes, self.counts, self.taken, self.groups, self.last, first, count),
            batch,
            width,
            Matrices(self._depth, 0 if self._by_image else self._height * self._depth),
            (in_scratch if self._unfolds else in_images)(self._depth),
            (in_scratch if self._joined else in_images)(self._height),
        )

    def _unfolded(self, chunk: _Chunk) -> Array:
        if not self._unfolds:
            return chunk.elements
        col = scratch(self.weight, chunk.columns.depth * chunk.columns.count, self.weight.dtype)
        chunk.columns.unfold(chunk.elements, col)
        return col

    def _windows_of(self, chunk: _Chunk) -> Array:
        if not self._joined:
            return chunk.windows
        matrix = scratch(self.weight, (self.made, chunk.columns.count), self.weight.dtype)
        join_images(chunk.windows, chunk.columns.first, matrix)
        return matrix

    def _fold(self, chunk: _Chunk, col: Array, earlier: Array, bias: Array) -> Array:
        """Fold a chunk's columns. Until an image is complete, return its unrounded sums."""
        x, columns = chunk.elements, chunk.columns
        if columns.first + columns.count >= self.pixels:
            columns.fold(col, x, earlier, bias)
            return None
        sums = earlier
        if sums is None:
            sums = x if x.dtype == self.real else scratch(x, x.shape, self.real)
        columns.fold(col, sums, earlier)
        return sums
