"""Depthwise convolution, which has kernels of its own."""

from typing import Any

from ...core.arrays import Array, densify
from ...core.definition import Arguments
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ..common.launching import WARP, blocks_for
from ..common.windows import describe_windows
from ..module import CudaModule
from .columns import Layer

_module = CudaModule(SOURCES / "convolution/depthwise.cu")
_DEPTHWISE = Struct("convolution/depthwise.cu", "Depthwise")
_SLICE = 32  # Windows that one thread sums for a depthwise layer's weights, at the least.
_MOST_SLICES = 512


class DepthwiseLayer:
    """Like `Layer`, for one channel of the elements to each group."""

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        self._elements, self._windows, self._weight = elements, windows, weight
        self._last = options["channels_last"]
        self._layer = _DEPTHWISE(
            images=len(elements),
            channels=options["groups"],
            multiplier=len(weight) // options["groups"],
            channels_last=self._last,
        )
        general = Layer(elements, windows, weight, options)
        sizes = (elements.size, windows.size, _MOST_SLICES * weight.size)
        self._geometry = describe_windows(
            elements.shape, general.axes, general.counts, self._last, sizes, rank=3
        )

    def convolve(self, bias: Array) -> None:
        """Fill the windows."""
        self._gather("depthwise", self._elements, self._windows, bias)

    def convolve_back(self, bias: Array) -> None:
        """Fill the elements with the adjoint."""
        self._gather("depthwise_adjoint", self._windows, self._elements, bias)

    def weight_gradient(self) -> None:
        """Fill the weight, taking the windows for the result's gradient."""
        weight, lanes = self._weight, 1 if self._last else WARP
        positions = self._windows.size // len(weight)
        length = max(_SLICE * lanes, blocks_for(positions, _MOST_SLICES))
        shape = (blocks_for(positions, length), weight.size // len(weight), len(weight))
        sums = scratch(weight, shape, arithmetic_dtype(weight.dtype))
        arguments = (self._elements, self._windows, sums, sums.size, length)
        self._launch("depthwise_gradient", arguments, sums.size * lanes)
        weight[...] = sums.sum(axis=0).T.reshape(weight.shape)

    def _gather(self, kernel: str, source: Array, target: Array, bias: Array) -> None:
        filters = densify(self._weight.reshape(len(self._weight), -1).T, target.dtype)
        self._launch(kernel, (source, filters, bias, target, target.size), target.size)

    def _launch(self, kernel: str, arguments: tuple[Any, ...], threads: int) -> None:
        _module.launch(
            kernel,
            *(*arguments, self._layer, self._geometry.windows),
            template=(self._weight.dtype, self._geometry.index),
            blocks=blocks_for(threads),
        )
