"""The GPU's primitives for the convolution family."""

import math

from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.convolution import Convolution, Epilogue, image_runs, images_of
from ...ops.common.layout import split_columns, split_shape
from ...ops.common.windows import window_axes
from ..common.division import denominator
from ..common.launching import backend, blocks_for, index_dtype
from ..common.sums import sum_channels
from ..common.vectors import word_size
from ..module import CudaModule
from .columns import Columns
from .dense import DenseLayer
from .depthwise import DepthwiseLayer
from .epilogue import apply_epilogue, convert, sums_gradient

_shifts = CudaModule(SOURCES / "convolution/shifts.cu")
_quantisers = CudaModule(SOURCES / "convolution/quantisers.cu")
_SHIFT = Struct("convolution/shifts.cu", "Shift")


def _is_depthwise(weight: Array, options: Arguments) -> bool:
    made, taken, _ = split_shape(weight.shape, options["channels_last"])
    return taken == 1 and (options["groups"] > 1 or made == 1)


def _layer(
    elements: Array, windows: Array, weight: Array, options: Arguments
) -> DenseLayer | DepthwiseLayer:
    kind = DepthwiseLayer if _is_depthwise(weight, options) else DenseLayer
    return kind(elements, windows, weight, options)


class _Convolution(Convolution):
    def convolve(
        self, x: Array, weight: Array, bias: Array, y: Array, transposed: bool, layer: Arguments
    ) -> None:
        if transposed:
            _layer(y, x, weight, layer).convolve_back(bias)
        else:
            _layer(x, y, weight, layer).convolve(bias)

    def convolve_fused(
        self, x: Array, weight: Array, epilogue: Epilogue, y: Array, layer: Arguments
    ) -> None:
        if epilogue.residual is None and not epilogue.activation:
            _layer(x, y, weight, layer).convolve(epilogue.bias)
        elif y.dtype == arithmetic_dtype(y.dtype):
            _layer(x, y, weight, layer).convolve(None)
            apply_epilogue(y, epilogue, y, layer["channels_last"])
        else:
            for run in image_runs(x, y, copies=2):
                part = epilogue._replace(residual=images_of(epilogue.residual, run))
                self._convolve_through_scratch(x[run], weight, part, y[run], layer)

    def _convolve_through_scratch(
        self, x: Array, weight: Array, epilogue: Epilogue, y: Array, layer: Arguments
    ) -> None:
        if _is_depthwise(weight, layer):  # Unlike cuBLAS, its kernels write the dtype they read.
            x, weight = self.widened(x), self.widened(weight)
        sums = scratch(y, y.shape, arithmetic_dtype(y.dtype))
        _layer(x, sums, weight, layer).convolve(None)
        apply_epilogue(sums, epilogue, y, layer["channels_last"])

    def sums_gradient(self, sums: Array, dy: Array, activation: int) -> None:
        sums_gradient(sums, dy, activation)

    def convert(self, source: Array, target: Array, adds: bool = False) -> None:
        convert(source, target, adds)

    def weight_gradient(
        self, elements: Array, windows: Array, dweight: Array, layer: Arguments
    ) -> None:
        _layer(elements, windows, dweight, layer).weight_gradient()

    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        sum_channels(dy, dbias, channels_last)

    def columns(self, x: Array, col: Array, folds: bool, layer: Arguments) -> None:
        last = layer["channels_last"]
        images, channels, kernel, counts = split_columns(col.shape, last)
        spatial = split_shape(x.shape, last)[2]
        axes = window_axes(spatial, kernel, layer["stride"], layer["padding"], layer["dilation"])
        if not last:  # The op's columns are those of one image that has every plane as a channel.
            images, channels = 1, images * channels
        columns = Columns(axes, counts, channels, 1, last, 0, images * math.prod(counts))
        if folds:
            columns.fold(col, x)
        else:
            columns.unfold(x, col)

    def shift(self, x: Array, y: Array, sign: int, layer: Arguments) -> None:
        _, channels, spatial = split_shape(x.shape, layer["channels_last"])
        each = channels // math.prod(layer["kernel_size"])
        kernel = layer["kernel_size"] if each else (1, 1)
        steps = [min(pair) for pair in zip(layer["dilation"], spatial, strict=True)]
        by = _SHIFT(
            channels_last=layer["channels_last"],
            channels=denominator(channels),
            height=denominator(spatial[0]),
            width=denominator(spatial[1]),
            each=denominator(each),
            kernel_height=kernel[0],
            kernel_width=denominator(kernel[1]),
            step=tuple(-sign * step for step in steps),
        )
        template = (x.dtype, index_dtype(x.size))
        _shifts.launch("shift", x, y, y.size, by, template=template, blocks=blocks_for(y.size))

    def quantize(self, x: Array, y: Array, steps: int) -> None:
        _quantisers.launch(
            "quantize", x, y, x.size, float(steps), template=(x.dtype,), blocks=blocks_for(x.size)
        )

    def pass_straight_through(self, dy: Array, dx: Array) -> None:
        size = word_size(dx.nbytes, dy, dx)
        words = dx.nbytes // size
        _quantisers.launch("copy_words", dy, dx, size, words, blocks=blocks_for(words))


_Convolution().bind(backend)
