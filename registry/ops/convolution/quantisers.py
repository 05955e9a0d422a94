"""Quantisers for the weights of low-bit networks, with straight-through gradients."""

import functools

import numpy as np

from ...core.arrays import Array
from ...core.op import op
from ..common.checks import integer
from ..samples import convolution as samples


@op(
    outputs=lambda x: x,
    tolerance=0,
    per_sample="x",
    samples=samples.weights,
    workload=samples.activations,
)
def binarize(x: Array) -> Array:
    """Return 1 where `x >= 0`, and otherwise -1, as in BinaryConnect.

    The gradient passes through unchanged, so a binary convolution is `conv` on a binarized weight.

    Args:
        x: Of any shape.

    Returns:
        An array shaped like `x`.

    Example:
        >>> binarize([-0.3, 0.0, 2.0])
        array([-1.,  1.,  1.])
    """
    return np.where(x >= 0, 1.0, -1.0)


@binarize.backward(wrt="x", roles={"x": "shape"}, surrogate=True)
def binarize_backward(dy: Array, x: Array) -> Array:
    """Pass `dy` through."""
    return dy


@op(
    check=lambda bits: {"bits": integer("bits", bits, most=32)},
    outputs=lambda x: x,
    tolerance=1,
    per_sample="x",
    samples=samples.low_bit_weights,
    workload=functools.partial(samples.activations, bits=4),
)
def quantize(x: Array, *, bits: int) -> Array:
    """Round to the nearest of `2**bits` even levels from -1 to 1, as in DoReFa-Net.

    That is `2 * round(u * m) / m - 1`, with `u = clip(x / 2 + 0.5, 0, 1)` and `m = 2**bits - 1`.
    Halves round up. The gradient passes through unchanged.

    Args:
        x: Of any shape.
        bits: From 1 to 32.

    Returns:
        An array shaped like `x`.

    Example:
        >>> quantize([-2.0, 0.0, 0.9], bits=2).round(3)
        array([-1.   ,  0.333,  1.   ])
    """
    steps = 2**bits - 1
    return 2 * np.floor(np.clip(x.astype(np.float64) / 2 + 0.5, 0, 1) * steps + 0.5) / steps - 1


@quantize.backward(wrt="x", roles={"x": "shape"}, surrogate=True)
def quantize_backward(dy: Array, x: Array) -> Array:
    """Pass `dy` through."""
    return dy
