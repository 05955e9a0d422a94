"""Layer and RMS normalisation, over the last axes."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import axis_of, non_negative
from ..samples import normalisation as samples
from ..scales import normalisation as scales


def _check_rows(
    x: Spec, gamma: Spec | None, axis: Any, eps: Any, beta: Spec | None = None
) -> Arguments:
    first = axis_of("x", x, axis)
    for name, scale in (("gamma", gamma), ("beta", beta)):
        if scale is not None and scale.shape != x.shape[first:]:
            raise ValueError(
                f"{name} has shape {scale.shape}, but must be {x.shape[first:]}, the shape of x "
                f"from axis {first} on"
            )
    return {"axis": first, "eps": non_negative("eps", eps)}


# What the references share


def _row_mean(array: Array, axis: int) -> Array:
    axes = tuple(range(axis, array.ndim))
    return array.sum(axes, np.float64, keepdims=True) / math.prod(array.shape[axis:])


def _standardised_rows(x: Array, axis: int, eps: float, centred: bool) -> tuple[Array, Array]:
    spread = x - _row_mean(x, axis) if centred else x.astype(np.float64)
    deviation = np.sqrt(_row_mean(spread**2, axis) + eps)
    return spread / deviation, deviation


def _row_gradients(
    dy: Array, x: Array, gamma: Array, axis: int, eps: float, centred: bool
) -> tuple[Array, ...]:
    unit, deviation = _standardised_rows(x, axis, eps, centred)
    g, leading = dy if gamma is None else dy * gamma, tuple(range(axis))
    dx = g - (_row_mean(g, axis) if centred else 0) - unit * _row_mean(g * unit, axis)
    return dx / deviation, (dy * unit).sum(leading), dy.sum(leading, np.float64)


# The ops


@op(
    check=_check_rows,
    outputs=lambda x: x,
    error_scale=scales.layer_norm,
    samples=samples.layer_norm,
    workload=samples.tokens,
)
def layer_norm(
    x: Array, gamma: Array = None, beta: Array = None, *, axis: int = -1, eps: float = 1e-5
) -> Array:
    """Normalise over the last axes: `gamma * (x - mean) / sqrt(variance + eps) + beta`.

    Args:
        x: Any array with at least one axis.
        gamma: Shaped like `x` from `axis` on, or None for ones.
        beta: Likewise, or None for zeros.
        axis: The first of the axes that the mean and the variance are taken over.
        eps: Added to the variance.

    Returns:
        An array shaped like `x`.

    Example:
        >>> layer_norm([[1.0, 3.0], [50.0, 10.0]], [1, 2], [0, 10], eps=0)
        array([[-1., 12.],
               [ 1.,  8.]])
    """
    unit, _ = _standardised_rows(x, axis, eps, centred=True)
    return unit * (1 if gamma is None else gamma) + (0 if beta is None else beta)


@layer_norm.backward(wrt=("x", "gamma", "beta"), error_scale=scales.layer_norm_backward)
def layer_norm_backward(
    dy: Array, x: Array, gamma: Array, beta: Array, *, axis: int, eps: float, wrt: tuple[str, ...]
) -> tuple[Array, ...]:
    """Return the gradients of `x`, `gamma` and `beta`."""
    return _row_gradients(dy, x, gamma, axis, eps, centred=True)


@op(
    check=_check_rows,
    outputs=lambda x: x,
    samples=samples.rms_norm,
    workload=samples.unshifted_tokens,
)
def rms_norm(x: Array, gamma: Array = None, *, axis: int = -1, eps: float = 1e-6) -> Array:
    """Divide by the root mean square over the last axes: `gamma * x / sqrt(mean(x^2) + eps)`.

    Args:
        x: Any array with at least one axis.
        gamma: Shaped like `x` from `axis` on, or None for ones.
        axis: The first of the axes that the mean is taken over.
        eps: Added to the mean square.

    Returns:
        An array shaped like `x`.

    Example:
        >>> rms_norm([[1.0, 7.0]], [5, 10], eps=0)
        array([[ 1., 14.]])
    """
    unit, _ = _standardised_rows(x, axis, eps, centred=False)
    return unit * (1 if gamma is None else gamma)


@rms_norm.backward(wrt=("x", "gamma"), error_scale=scales.rms_norm_backward)
def rms_norm_backward(
    dy: Array, x: Array, gamma: Array, *, axis: int, eps: float, wrt: tuple[str, ...]
) -> tuple[Array, ...]:
    """Return the gradients of `x` and `gamma`."""
    return _row_gradients(dy, x, gamma, axis, eps, centred=False)[:2]
