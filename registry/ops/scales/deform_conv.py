"""Error scales of deformable convolution: the same sums over absolute values."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ..convolution.products import bias_gradient, with_bias
from ..sampling.deformed_columns import Columns


def _size(array: Array) -> Array:
    return None if array is None else np.abs(array)


def deform_conv(
    x: Array, weight: Array, offset: Array, mask: Array, bias: Array, **options: Any
) -> Array:
    """The terms of each sum."""
    terms = Columns(_size(x), _size(weight), offset, options).convolve(_size(mask))
    return with_bias(terms, _size(bias), options["channels_last"])


def deform_conv_backward(
    dy: Array, x: Array, weight: Array, offset: Array, mask: Array, **options: Any
) -> tuple[Array, ...]:
    """The terms of each gradient. Every back end finds the same pixels, so no slope can jump."""
    columns, dy = Columns(_size(x), _size(weight), offset, options, absolute=True), _size(dy)
    return *columns.gradients(dy, _size(mask)), bias_gradient(dy, options["channels_last"])
