"""The GPU's primitives for the convolution family."""

import math

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.convolution import Convolution
from ...ops.common.layout import split_columns, split_shape
from ...ops.common.windows import window_axes
from ..common.launching import backend, blocks_for
from ..module import CudaModule
from .columns import Layer, launch_columns
from .depthwise import DepthwiseLayer

_shifts = CudaModule(SOURCES / "convolution/shifts.cu")
_quantisers = CudaModule(SOURCES / "convolution/quantisers.cu")
_SHIFT = Struct("convolution/shifts.cu", "Shift")


def _layer(
    elements: Array, windows: Array, weight: Array, options: Arguments
) -> Layer | DepthwiseLayer:
    depthwise = split_shape(weight.shape, options["channels_last"])[1] == 1 < options["groups"]
    return (DepthwiseLayer if depthwise else Layer)(elements, windows, weight, options)


class _Convolution(Convolution):
    def convolve(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        if transposed:
            _layer(y, x, weight, layer).convolve_back(bias)
        else:
            _layer(x, y, weight, layer).convolve(bias)

    def weight_gradient(
        self, elements: Array, windows: Array, dweight: Array, layer: Arguments
    ) -> None:
        _layer(elements, windows, dweight, layer).weight_gradient()

    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        others = range(dy.ndim - 1) if channels_last else (0, *range(2, dy.ndim))
        dbias[...] = dy.sum(axis=tuple(others), dtype=np.float64)

    def columns(self, x: Array, col: Array, folds: bool, layer: Arguments) -> None:
        last = layer["channels_last"]
        _, _, kernel, counts = split_columns(col.shape, last)
        spatial = split_shape(x.shape, last)[2]
        axes = window_axes(spatial, kernel, layer["stride"], layer["padding"], layer["dilation"])
        launch_columns("col2im" if folds else "im2col", x, col, axes, counts, last)

    def shift(self, x: Array, y: Array, sign: int, layer: Arguments) -> None:
        _, channels, spatial = split_shape(x.shape, layer["channels_last"])
        each = channels // math.prod(layer["kernel_size"])
        by = _SHIFT(
            channels=channels,
            height=spatial[0],
            width=spatial[1],
            channels_last=layer["channels_last"],
            each=each,
            kernel=layer["kernel_size"] if each else (1, 1),
            step=tuple(-sign * min(pair) for pair in zip(layer["dilation"], spatial, strict=True)),
        )
        _shifts.launch("shift", x, y, y.size, by, template=(x.dtype,), blocks=blocks_for(y.size))

    def quantize(self, x: Array, y: Array, steps: int) -> None:
        _quantisers.launch(
            "quantize", x, y, x.size, float(steps), template=(x.dtype,), blocks=blocks_for(x.size)
        )


_Convolution().bind(backend)
