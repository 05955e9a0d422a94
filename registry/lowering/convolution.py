"""Convolution and its transpose, im2col and col2im, shifts and quantisers.

A convolution takes `elements` to `windows`, and its transpose takes them back. So the gradient of
either one's `x` is the other.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..core.arrays import Array, channels_to_last
from ..core.definition import Arguments
from ..core.dtypes import arithmetic_dtype
from ..ops.common.activations import activation_number
from ..ops.common.layout import join_shape
from .common.arrays import scratch
from .common.binding import Lowering, serves

_MOST_WIDENED = 12 << 20  # Elements of images that are held in float32 at once: 48 MB.


def image_runs(x: Array, y: Array, copies: int) -> Iterator[slice]:
    """Cut a batch into one or more runs, which leave room for so many float32 `copies` of them."""
    together = max(_MOST_WIDENED * len(y) // (copies * max(x.size, y.size, 1)), 1)
    return (slice(first, first + together) for first in range(0, max(len(y), 1), together))


def images_of(array: Array, run: slice) -> Array:
    """Return some images of an array that may be None."""
    return None if array is None else array[run]


def _wide_like(array: Array) -> Array:
    return None if array is None else scratch(array, array.shape, arithmetic_dtype(array.dtype))


class Epilogue(NamedTuple):
    """What is added to a convolution, either of which may be None, and its activation's number."""

    bias: Array
    residual: Array
    activation: int


class Convolution(Lowering):
    """The family's kernels. A `layer` is the op's options; no primitive gets an empty array."""

    in_place = ("binarize", "binarize_backward", "quantize", "quantize_backward")

    @abstractmethod
    def convolve(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        """Fill `y` with the convolution of `x`, or with its transpose. `bias` may be None."""

    @abstractmethod
    def convolve_fused(
        self, x: Array, weight: Array, epilogue: Epilogue, y: Array, layer: Arguments
    ) -> None:
        """Fill `y` with the convolution of `x` and its epilogue, rounding to its dtype once."""

    @abstractmethod
    def sums_gradient(self, sums: Array, dy: Array, activation: int) -> None:
        """Replace float32 or float64 `sums` by `dy` times the activation's derivative there."""

    @abstractmethod
    def convert(self, source: Array, target: Array, adds: bool = False) -> None:
        """Copy or add an array to one like it. Either may have the other's arithmetic dtype."""

    @abstractmethod
    def weight_gradient(
        self, elements: Array, windows: Array, dweight: Array, layer: Arguments
    ) -> None:
        """Fill `dweight`, taking `windows` for the gradient of the convolution of `elements`."""

    @abstractmethod
    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        """Fill `dbias` with the sum of each channel of `dy`."""

    @abstractmethod
    def columns(self, x: Array, col: Array, folds: bool, layer: Arguments) -> None:
        """Fill `col` as im2col does or, if it `folds`, fill `x` as col2im does."""

    @abstractmethod
    def shift(self, x: Array, y: Array, sign: int, layer: Arguments) -> None:
        """Fill `y` as the op does or, for a `sign` of -1, move each group the other way."""

    @abstractmethod
    def quantize(self, x: Array, y: Array, steps: int) -> None:
        """Fill `y` with the nearest of `steps + 1` levels from -1 to 1; for 0 steps, the sign."""

    def pass_straight_through(self, dy: Array, dx: Array) -> None:
        """Copy `dy` to `dx`, which may be empty."""
        dx[...] = dy

    @serves("conv")
    def _conv(self, x: Array, weight: Array, bias: Array, *, out: Array, **layer: Any) -> None:
        self._fill(x, weight, bias, out, False, layer)

    @serves("conv_transpose")
    def _conv_transpose(
        self, x: Array, weight: Array, bias: Array, *, out: Array, **layer: Any
    ) -> None:
        self._fill(x, weight, bias, out, True, layer)

    @serves("conv_backward")
    def _conv_backward(
        self, dy: Array, x: Array, weight: Array, bias: Array, *, out: Any, **layer: Any
    ) -> None:
        self._fill_gradients(dy, x, weight, out, False, layer)

    @serves("conv_transpose_backward")
    def _conv_transpose_backward(
        self, dy: Array, x: Array, weight: Array, bias: Array, *, out: Any, **layer: Any
    ) -> None:
        self._fill_gradients(dy, x, weight, out, True, layer)

    @serves("fused_conv")
    def _fused_conv(
        self, x: Array, weight: Array, bias: Array, residual: Array, *, out: Array, **layer: Any
    ) -> None:
        epilogue = Epilogue(bias, residual, activation_number(layer["activation"]))
        self._fill_fused(x, weight, epilogue, out, layer)

    @serves("fused_conv_backward")
    def _fused_conv_backward(self, dy: Array, *arrays: Array, out: Any, **layer: Any) -> None:
        if layer["activation"] and dy.dtype != arithmetic_dtype(dy.dtype):
            self._fill_widened_gradients(dy, arrays, out, layer)
        else:
            self._fill_fused_gradients(dy, arrays, out, layer)

    @serves("im2col", "col2im_backward")
    def _im2col(self, x: Array, *_: Array, out: Array, **layer: Any) -> None:
        if out.size:
            self.columns(x, out, False, layer)

    @serves("col2im", "im2col_backward")
    def _col2im(self, col: Array, *_: Array, out: Array, **layer: Any) -> None:
        if col.size:
            self.columns(out, col, True, layer)
        else:
            out.fill(0)

    @serves("shift")
    def _shift(self, x: Array, *, out: Array, **layer: Any) -> None:
        if out.size:
            self.shift(x, out, 1, layer)

    @serves("shift_backward")
    def _shift_backward(self, dy: Array, x: Array, *, out: Array, **layer: Any) -> None:
        if out.size:
            self.shift(dy, out, -1, layer)

    @serves("binarize")
    def _binarize(self, x: Array, *, out: Array) -> None:
        if out.size:
            self.quantize(x, out, 0)

    @serves("quantize")
    def _quantize(self, x: Array, *, out: Array, bits: int) -> None:
        if out.size:
            self.quantize(x, out, 2**bits - 1)

    @serves("binarize_backward", "quantize_backward")
    def _pass_through(self, dy: Array, x: Array, *, out: Array, **_: Any) -> None:
        self.pass_straight_through(dy, out)

    def _fill(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        if x.size and y.size:
            self.convolve(x, weight, bias, y, transposed, layer)
        elif bias is None:
            y.fill(0)
        else:
            (y if layer["channels_last"] else channels_to_last(y))[...] = bias

    def widened(self, array: Array) -> Array:
        """Return a copy in the arithmetic dtype, or None for None."""
        wide = _wide_like(array)
        self._convert_all([array], [wide])
        return wide

    def _convert_all(self, sources: Any, targets: Any, adds: bool = False) -> None:
        for source, target in zip(sources, targets, strict=True):
            if target is not None and target.size:
                self.convert(source, target, adds)

    def _fill_fused(
        self, x: Array, weight: Array, epilogue: Epilogue, y: Array, layer: Arguments
    ) -> None:
        if not y.size:
            return
        if not x.size:  # Only the epilogue is left, which a 1 x 1 convolution of zeros gives.
            last, ones = layer["channels_last"], (1,) * (y.ndim - 2)
            spatial = y.shape[1:-1] if last else y.shape[2:]
            x = scratch(y, join_shape(len(y), 1, spatial, last), y.dtype)
            weight = scratch(y, join_shape(len(weight), 1, ones, last), y.dtype)
            x.fill(0)
            weight.fill(0)
            window = {"stride": ones, "padding": ((0, 0),) * len(ones), "dilation": ones}
            layer = layer | window | {"groups": 1}
        self.convolve_fused(x, weight, epilogue, y, layer)

    def _fill_fused_gradients(self, dy: Array, arrays: Any, out: Any, layer: Arguments) -> None:
        (x, weight, bias, residual), (*gradients, dresidual) = arrays, out
        dsums = dy
        if layer["activation"] and dy.size:
            dsums = scratch(dy, dy.shape, dy.dtype) if dresidual is None else dresidual
            self._fill_fused(x, weight, Epilogue(bias, residual, 0), dsums, layer)
            self.sums_gradient(dsums, dy, activation_number(layer["activation"]))
        elif dresidual is not None and dy.size:
            self.convert(dy, dresidual)
        self._fill_gradients(dsums, x, weight, gradients, False, layer)

    def _fill_widened_gradients(self, dy: Array, arrays: Any, out: Any, layer: Arguments) -> None:
        """Work in float32, since the sums' gradient is summed in turn and needs all its digits."""
        (x, weight, bias, residual), (dx, *dparameters, dresidual) = arrays, out
        weight, bias = self.widened(weight), self.widened(bias)
        totals = [*map(_wide_like, dparameters)]

        def fill(run: slice) -> None:
            wide_dy, wide_x, wide_residual = (
                self.widened(images_of(array, run)) for array in (dy, x, residual)
            )
            targets = images_of(dx, run), images_of(dresidual, run)
            wide_dx, wide_dresidual = map(_wide_like, targets)
            terms = [*map(_wide_like, totals)] if run.start else totals
            gradients = (wide_dx, *terms, wide_dresidual)
            self._fill_fused_gradients(
                wide_dy, (wide_x, weight, bias, wide_residual), gradients, layer
            )
            self._convert_all((wide_dx, wide_dresidual), targets)
            if run.start:
                self._convert_all(terms, totals, adds=True)

        for run in image_runs(x, dy, copies=6):
            fill(run)
        self._convert_all(totals, dparameters)

    def _fill_gradients(
        self, dy: Array, x: Array, weight: Array, out: Any, transposed: bool, layer: Arguments
    ) -> None:
        dx, dweight, dbias = out
        if dx is not None:
            self._fill(dy, weight, None, dx, not transposed, layer)
        if dweight is not None and x.size and dy.size:
            elements, windows = (dy, x) if transposed else (x, dy)
            self.weight_gradient(elements, windows, dweight, layer)
        elif dweight is not None:
            dweight.fill(0)
        if dbias is not None and dy.size:
            self.bias_gradient(dy, dbias, layer["channels_last"])
        elif dbias is not None:
            dbias.fill(0)
