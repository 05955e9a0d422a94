"""Deformable convolution."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from ...core.arrays import Array
from ...ops.common.layout import split_shape
from ..common.binding import Lowering, serves


class Layer(NamedTuple):
    """A layer's arrays and its normalised options. Only `mask` may be None, and none is empty.

    `offset` has any floating-point dtype. A tap's position is its place plus its offset, added in
    float64: a float32 sum could round to the next pixel, where the slope differs.
    """

    x: Array
    weight: Array
    offset: Array
    mask: Array
    stride: tuple[int, int]
    padding: tuple[tuple[int, int], tuple[int, int]]
    dilation: tuple[int, int]
    groups: int
    channels_last: bool

    @property
    def taps(self) -> int:
        """The kernel's height times its width."""
        return math.prod(split_shape(self.weight.shape, self.channels_last)[2])

    @property
    def offset_groups(self) -> int:
        """The number of runs of channels that have offsets of their own."""
        return split_shape(self.offset.shape, self.channels_last)[1] // (2 * self.taps)


class Gradients(NamedTuple):
    """The arrays to fill, each with its argument's dtype. One that is not wanted is None."""

    x: Array
    weight: Array
    offset: Array
    mask: Array


class DeformConv(Lowering):
    """The op's kernels."""

    @abstractmethod
    def convolve_deformed(self, layer: Layer, bias: Array, y: Array) -> None:
        """Fill `y`. `bias` may be None."""

    @abstractmethod
    def deformed_gradients(self, layer: Layer, dy: Array, out: Gradients) -> None:
        """Fill those of `out` that are wanted, which is at least one."""

    @abstractmethod
    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        """Fill `dbias` with the sum of each channel of `dy`, as for a plain convolution."""

    @serves("deform_conv")
    def _deform_conv(
        self,
        x: Array,
        weight: Array,
        offset: Array,
        mask: Array,
        bias: Array,
        *,
        out: Array,
        **options: Any,
    ) -> None:
        if out.size and x.size:
            self.convolve_deformed(Layer(x, weight, offset, mask, **options), bias, out)
        elif bias is None:
            out.fill(0)
        else:
            out[...] = bias if options["channels_last"] else bias.reshape(len(bias), 1, 1)

    @serves("deform_conv_backward")
    def _deform_conv_backward(
        self, dy: Array, *arrays: Array, out: Any, wrt: Any, **options: Any
    ) -> None:
        x, weight, offset, mask, _ = arrays
        *gradients, dbias = out
        wanted = [gradient for gradient in gradients if gradient is not None]
        if wanted and dy.size and x.size:
            layer = Layer(x, weight, offset, mask, **options)
            self.deformed_gradients(layer, dy, Gradients(*gradients))
        else:
            for gradient in wanted:
                gradient.fill(0)
        if dbias is not None and dy.size:
            self.bias_gradient(dy, dbias, options["channels_last"])
        elif dbias is not None:
            dbias.fill(0)
