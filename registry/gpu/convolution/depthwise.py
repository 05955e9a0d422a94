"""Depthwise convolution, which has kernels of its own."""

from typing import Any

from ...core.arrays import Array
from ...core.definition import Arguments
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ..common.division import denominator
from ..common.launching import WARP, blocks_for
from ..common.sums import sum_into
from ..common.windows import blocks_for_strips, describe_windows
from ..module import CudaModule
from .layer import Layer

_general = CudaModule(SOURCES / "convolution/depthwise.cu")
_strips = CudaModule(SOURCES / "convolution/depthwise_strips.cu")
_DEPTHWISE = Struct("convolution/depthwise.cu", "Depthwise")
_COMMON_WINDOWS = {(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)}  # The sizes and strides that get strips.
# What one thread sums for the weights' gradient, unless scratch memory would run short.
_WINDOWS_IN_A_SUM, _STRIPS_IN_A_SUM = 64, 4


class DepthwiseLayer(Layer):
    """A layer with one channel of the elements in each group."""

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        super().__init__(elements, windows, weight, options)
        self._side_by_side = self.last and self.made > 1
        most_sums = self.scratch_limit() // self.real.itemsize
        self._most_slices = max(most_sums // weight.size, 1)
        sizes = (elements.size, windows.size, weight.size, most_sums)
        channels = self.taken if self.last else 1
        self._geometry = describe_windows(self.axes, self.counts, channels, *sizes)
        self._square = self.made == self.taken and self._geometry.square_among(_COMMON_WINDOWS)

    def convolve(self, bias: Array) -> None:
        """Fill the windows."""
        arrays, size = (self.elements, self.weight, bias, self.windows), self.windows.size
        if self._square:
            strips = self._geometry.window_strips(size)
            self._by_strips("depthwise_strips", arrays, strips, blocks_for_strips(strips))
        else:
            self._launch("depthwise", (*arrays, size), size)

    def convolve_back(self, bias: Array) -> None:
        """Fill the elements with the adjoint."""
        arrays, size = (self.windows, self.weight, bias, self.elements), self.elements.size
        if self._square:
            strips = self._geometry.element_strips(size)
            self._by_strips("depthwise_adjoint_strips", arrays, strips, blocks_for_strips(strips))
        else:
            self._launch("depthwise_adjoint", (*arrays, size), size)

    def weight_gradient(self) -> None:
        """Fill the weight, taking the windows for the result's gradient."""
        lanes, length = 1 if self._side_by_side else WARP, self.images * self.pixels
        if self._square:
            strips = self._geometry.window_strips(length * self._geometry.windows.channels)
            sums, each = self._slices(strips.count, _STRIPS_IN_A_SUM * lanes)
            filters = len(sums) * self.made
            arguments = (self.elements, self.windows, sums, filters, each)
            self._by_strips(
                "depthwise_gradient_strips", arguments, strips, blocks_for(filters * lanes)
            )
        else:
            sums, each = self._slices(length, _WINDOWS_IN_A_SUM * lanes)
            arguments = (self.elements, self.windows, sums, sums.size, each)
            self._launch("depthwise_gradient", (*arguments, length), sums.size * lanes)
        sum_into(sums, self.weight.reshape(1, -1))

    def _slices(self, length: int, wanted: int) -> tuple[Array, int]:
        """Return room for the gradient of each slice of `length` terms, and a slice's length."""
        each = max(wanted, blocks_for(length, self._most_slices))
        return scratch(self.weight, (blocks_for(length, each), self.weight.size), self.real), each

    def _by_strips(self, kernel: str, arguments: tuple[Any, ...], strips: Any, blocks: int) -> None:
        assert self._square
        _strips.launch(
            kernel,
            *(*arguments, denominator(self.made), strips, self._geometry.windows),
            template=(self.weight.dtype, *self._square),
            blocks=blocks,
        )

    def _launch(self, kernel: str, arguments: tuple[Any, ...], threads: int) -> None:
        layer = _DEPTHWISE(
            channels_last=self._side_by_side,
            taken=denominator(self.taken),
            made=denominator(self.made),
            multiplier=denominator(self.made // self.taken),
        )
        _general.launch(
            kernel,
            *(*arguments, layer, self._geometry.windows),
            template=(self.weight.dtype, self._geometry.index, self._geometry.rank),
            blocks=blocks_for(threads),
        )
