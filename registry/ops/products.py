"""Dense matrix products: NumPy's, and a layer's with its bias, residual and activation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.activations import activate, activation_gradient, check_activation
from .common.checks import check_shape
from .common.dense import dense_gradients, dense_sums
from .samples import products as samples
from .scales import products as scales

_TOLERANCE = 64  # The CPU adds 256 terms in a row.

# Checks and shapes


def _product(a: Spec, b: Spec) -> Spec:
    for name, operand in (("a", a), ("b", b)):
        if not operand.ndim:
            raise ValueError(f"{name} has shape (), but must have at least one axis")
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if a.shape[-1] != b.shape[-2:][0]:
        axis = "only" if b.ndim == 1 else "second last"
        raise ValueError(f"{shapes}, but a's last axis must be as long as b's {axis}")
    rank = max(a.ndim, b.ndim) - 2
    padded = [(1,) * (rank - len(own)) + own for own in (a.shape[:-2], b.shape[:-2])]
    batch = []
    for sizes in zip(*padded, strict=True):
        if len(set(sizes) - {1}) > 1:
            raise ValueError(f"{shapes}, but the axes before their last two must broadcast")
        batch.append(sizes[sizes[0] == 1])
    return Spec((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)


def _check_linear(
    x: Spec, weight: Spec, bias: Spec | None, residual: Spec | None, activation: Any
) -> Arguments:
    if not x.ndim:
        raise ValueError("x has shape (), but must be (..., in)")
    check_shape("weight", weight, "out", x.shape[-1])
    check_shape("bias", bias, weight.shape[0])
    check_shape("residual", residual, *x.shape[:-1], weight.shape[0])
    return {"activation": check_activation(activation)}


def _summed_to(terms: Array, shape: tuple[int, ...]) -> Array:
    """Undo the broadcasting of an array of this shape."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(axis=tuple(i for i, size in enumerate(padded) if size == 1)).reshape(shape)


# The ops


@op(
    outputs=_product,
    tolerance=_TOLERANCE,
    error_scale="absolute",
    samples=samples.matmul,
    workload=samples.attention_scores,
)
def matmul(a: Array, b: Array) -> Array:
    """Multiply matrices, as `numpy.matmul` does.

    The axes before the last two broadcast. A vector counts as a row on the left and as a column on
    the right, and the result lacks that axis. A transposed view is not copied. On the CPU, a row of
    the result has the same bits whatever other rows there are, and a `b` that is one matrix is
    packed only once if it is [frozen](usage.md#frozen-arrays).

    Args:
        a: `(..., M, K)` or `(K,)`.
        b: `(..., K, N)` or `(K,)`.

    Returns:
        `(..., M, N)`.

    Example:
        >>> matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 10.0])
        array([21., 43.])
    """
    return np.matmul(a, b)


@matmul.backward(wrt=("a", "b"), error_scale="absolute")
def matmul_backward(dy: Array, a: Array, b: Array, *, wrt: Sequence[str]) -> tuple[Array, Array]:
    """Multiply `dy` by the other operand's transpose, and sum over the axes that broadcast."""
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    dy = dy[..., None] if b.ndim == 1 else dy
    dy = dy[..., None, :] if a.ndim == 1 else dy
    da = _summed_to(dy @ right.swapaxes(-1, -2), left.shape)
    db = _summed_to(left.swapaxes(-1, -2) @ dy, right.shape)
    return da.reshape(a.shape), db.reshape(b.shape)


@op(
    check=_check_linear,
    outputs=lambda x, weight: Spec((*x.shape[:-1], weight.shape[0]), x.dtype),
    tolerance=_TOLERANCE,
    error_scale=scales.linear,
    samples=samples.linear,
    workload=samples.feed_forward,
)
def linear(
    x: Array,
    weight: Array,
    bias: Array = None,
    residual: Array = None,
    *,
    activation: str | None = None,
) -> Array:
    """Apply a dense layer: `activation(x @ weight.T + bias + residual)`.

    The result is rounded to its dtype only once. On the CPU, a row of it has the same bits alone as
    among thousands, and a [frozen](usage.md#frozen-arrays) `weight` is packed only once. With an
    activation, the backward pass works the product out again.

    Args:
        x: `(..., in)`.
        weight: `(out, in)`.
        bias: `(out,)`.
        residual: Shaped like the result.
        activation: None, `"relu"`, `"relu6"`, `"gelu"`, `"gelu_tanh"`, `"silu"` or `"hardswish"`.

    Returns:
        `(..., out)`.

    Example:
        >>> linear([[1.0, 2.0]], [[3.0, 4.0], [1.0, -1.0]], [0.5, 0.5], activation="relu")
        array([[11.5,  0. ]])
    """
    return activate(activation, dense_sums(x, weight, bias, residual))


@linear.backward(wrt=("x", "weight", "bias", "residual"), error_scale=scales.linear_backward)
def linear_backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    *,
    activation: str | None,
    wrt: Sequence[str],
) -> tuple[Array, Array, Array, Array]:
    """Take `dy` back through the activation, and then through the product and the sums."""
    dsums = activation_gradient(activation, dense_sums(x, weight, bias, residual), dy)
    return dense_gradients(dsums, x, weight)
