"""Convolution and its transpose, im2col and col2im, shifts and quantisers.

A convolution takes `elements` to `windows`, and its transpose takes them back. So the gradient of
either one's `x` is the other.
"""

from abc import abstractmethod
from typing import Any

from ..core.arrays import Array, channels_to_last
from ..core.definition import Arguments
from .common.binding import Lowering, serves


class Convolution(Lowering):
    """The family's kernels. A `layer` is the op's options; no primitive gets an empty array."""

    in_place = ("binarize", "binarize_backward", "quantize", "quantize_backward")

    @abstractmethod
    def convolve(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        """Fill `y` with the convolution of `x`, or with its transpose. `bias` may be None."""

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
