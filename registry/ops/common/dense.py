"""A dense layer's sums and their gradients, which its reference and its error scales share."""

import math

from ...core.arrays import Array


def dense_sums(x: Array, weight: Array, bias: Array, residual: Array) -> Array:
    """Return what the activation is applied to."""
    return x @ weight.T + (0 if bias is None else bias) + (0 if residual is None else residual)


def dense_gradients(dsums: Array, x: Array, weight: Array) -> tuple[Array, Array, Array, Array]:
    """Return the gradients of `x`, the weight, the bias and the residual."""
    rows = dsums.reshape(math.prod(x.shape[:-1]), len(weight))
    return dsums @ weight, rows.T @ x.reshape(len(rows), x.shape[-1]), rows.sum(axis=0), dsums
