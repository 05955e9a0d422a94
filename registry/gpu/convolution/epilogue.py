"""A fused convolution's bias, residual and activation, and what their gradient needs."""

import math

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES
from ...lowering.convolution import Epilogue
from ..common.division import denominator
from ..common.launching import blocks_for, index_dtype
from ..common.vectors import vector_width
from ..module import CudaModule

_module = CudaModule(SOURCES / "convolution/epilogue.cu")


def apply_epilogue(sums: Array, epilogue: Epilogue, y: Array, last: bool) -> None:
    """Fill `y` from `sums`, which have the arithmetic dtype and may be `y` itself."""
    channels, pixels = (y.shape[-1], 1) if last else (y.shape[1], math.prod(y.shape[2:]))
    width = vector_width(y.size, sums, epilogue.residual, y)
    _module.launch(
        "apply_epilogue",
        *(sums, *epilogue, y, y.size // width, denominator(channels), denominator(pixels)),
        template=(y.dtype, index_dtype(y.size), width),
        blocks=blocks_for(y.size // width),
    )


def sums_gradient(sums: Array, dy: Array, activation: int) -> None:
    """Replace `sums` by `dy` times the activation's derivative there."""
    arguments = (sums, dy, activation, dy.size)
    _module.launch("sums_gradient", *arguments, template=(dy.dtype,), blocks=blocks_for(dy.size))


def convert(source: Array, target: Array, adds: bool) -> None:
    """Copy or add an array to one like it. Either may have the other's arithmetic dtype."""
    arguments, template = (source, target, adds, source.size), (source.dtype, target.dtype)
    _module.launch("convert", *arguments, template=template, blocks=blocks_for(source.size))
