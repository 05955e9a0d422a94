"""Filling images with a bias, and joining channels-first images into one matrix."""

import math
from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Struct
from ..common.division import denominator
from ..common.launching import blocks_for, index_dtype
from ..common.vectors import vector_width
from ..module import CudaModule

_module = CudaModule(SOURCES / "convolution/planes.cu")
_JOINED = Struct("convolution/planes.cu", "Joined")


def fill_with_bias(bias: Array, y: Array, last: bool) -> None:
    """Fill each channel of `y` with its bias."""
    width, pixels = vector_width(y.size, y), 1 if last else math.prod(y.shape[2:])
    _module.launch(
        "fill_with_bias",
        *(bias, y, y.size // width, denominator(bias.size), denominator(pixels)),
        template=(y.dtype, index_dtype(y.size), width),
        blocks=blocks_for(y.size // width),
    )


def join_images(y: Array, first: int, matrix: Array) -> None:
    """Fill a `(channels, count)` matrix with the images' pixels from `first` on."""
    _launch("join_images", y, first, matrix, y, matrix)


def split_images(matrix: Array, bias: Array, y: Array, first: int) -> None:
    """Undo `join_images` on a matrix in the arithmetic dtype, adding `bias` unless it is None."""
    _launch("split_images", y, first, matrix, matrix, bias, y)


def _launch(kernel: str, y: Array, first: int, matrix: Array, *arguments: Any) -> None:
    channels, count = matrix.shape
    pixels = denominator(math.prod(y.shape[2:]))
    joined = _JOINED(first=first, channels=channels, count=denominator(count), pixels=pixels)
    _module.launch(
        kernel,
        *(*arguments, matrix.size, joined),
        template=(y.dtype, index_dtype(y.size)),
        blocks=blocks_for(matrix.size),
    )
