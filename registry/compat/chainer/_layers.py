"""Chainer's normalisations and activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array, as_array


def _per_channel(
    op: Callable[..., Array], x: Array, vectors: Sequence[Array], axis: Any, **options: Any
) -> Array:
    """Run a batch normalisation over `axis`, whose other axes together are the channels."""
    x = as_array("x", x)
    vectors = [as_array("gamma, beta and the statistics", vector) for vector in vectors]
    kept = list(range(1, 1 + vectors[0].ndim))
    if axis is not None:
        summed = np.arange(x.ndim)[np.atleast_1d(axis)]
        kept = [number for number in range(x.ndim) if number not in summed]
    if kept == [1]:
        return op(x, *vectors, **options)
    shape = tuple(x.shape[number] for number in kept if number < x.ndim)
    if any(vector.shape != shape for vector in vectors):
        raise ValueError(f"x has shape {x.shape}, so gamma, beta and the statistics need {shape}")
    front = np.moveaxis(x, kept, range(len(kept)))
    flat = [vector.flatten() for vector in vectors]
    rows = front.reshape(1, math.prod(shape), math.prod(front.shape[len(kept) :]))
    y = op(rows, *flat, **options)
    if options.get("training") or options.get("update_statistics"):
        for running, updated in zip(vectors[2:], flat[2:], strict=True):
            running[...] = updated.reshape(shape)
    return np.moveaxis(y.reshape(front.shape), range(len(kept)), kept)


def batch_normalization(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_var: Array = None,
    decay: float = 0.9,
    axis: Any = None,
) -> Array:
    """By `batch_norm`, in training. The running statistics, if given, are updated in place."""
    gamma = as_array("gamma", gamma)
    running = (np.zeros_like(gamma, float) if r is None else r for r in (running_mean, running_var))
    vectors = (gamma, beta, *running)
    return _per_channel(ops.batch_norm, x, vectors, axis, training=True, decay=decay, eps=eps)


def fixed_batch_normalization(
    x: Array,
    gamma: Array,
    beta: Array,
    mean: Array,
    var: Array,
    eps: float = 2e-5,
    axis: Any = None,
) -> Array:
    """By `batch_norm`."""
    return _per_channel(ops.batch_norm, x, (gamma, beta, mean, var), axis, eps=eps)


def batch_renormalization(
    x: Array,
    gamma: Array,
    beta: Array,
    rmax: float,
    dmax: float,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_var: Array = None,
    decay: float = 0.9,
    update_statistics: bool = False,
) -> Array:
    """By `batch_renorm`."""
    if running_mean is None or running_var is None:
        raise TypeError("batch_renormalization: running_mean and running_var are needed")
    options = {"rmax": rmax, "dmax": dmax, "update_statistics": update_statistics, "decay": decay}
    vectors = (gamma, beta, running_mean, running_var)
    return _per_channel(ops.batch_renorm, x, vectors, None, **options, eps=eps)


def fixed_batch_renormalization(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, eps: float = 2e-5
) -> Array:
    """By `batch_norm`."""
    return fixed_batch_normalization(x, gamma, beta, mean, var, eps)


def group_normalization(
    x: Array, groups: int, gamma: Array, beta: Array, eps: float = 1e-5
) -> Array:
    """By `group_norm`."""
    return ops.group_norm(x, gamma, beta, groups=groups, eps=eps)


def local_response_normalization(
    x: Array, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Array:
    """By `local_response_norm`. An even `n` covers `n` channels, where Chainer's covers `n + 1`."""
    return ops.local_response_norm(x, size=n, k=k, alpha=alpha, beta=beta)


def softmax(x: Array, axis: int = 1) -> Array:
    """By `softmax`."""
    return ops.softmax(x, axis=axis)


def log_softmax(x: Array, axis: int = 1) -> Array:
    """By `log_softmax`."""
    return ops.log_softmax(x, axis=axis)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """By `elu`."""
    return ops.elu(x, alpha=alpha)


def softplus(x: Array, beta: float = 1.0) -> Array:
    """By `softplus`."""
    return ops.softplus(x, beta=beta)


def arctan2(x1: Array, x2: Array) -> Array:
    """By `arctan2`."""
    return ops.arctan2(x1, x2)


def minimum(x1: Array, x2: Array) -> Array:
    """By `minimum`."""
    return ops.minimum(x1, x2)


def maximum(x1: Array, x2: Array) -> Array:
    """By `maximum`."""
    return ops.maximum(x1, x2)


def linear_interpolate(p: Array, x: Array, y: Array) -> Array:
    """By `lerp`."""
    return ops.lerp(p, x, y)
