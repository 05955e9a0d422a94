"""Normalisation over groups of channels, and over the batch."""

from typing import Any

import numpy as np

from ...core.additions import added
from ...core.arrays import PYTHON_VALUES, Array, Spec, as_array
from ...core.definition import Arguments
from ...core.op import Op, op
from ..common.checks import counted, flag, integer, non_negative, proportion, real
from ..samples import normalisation as samples
from ..scales import normalisation as scales
from .planes import channel_count, from_planes, to_planes

_LEARNED = ("x", "gamma", "beta")
_RUNNING = ("running_mean", "running_var")
_FLAGS = ("training", "unbiased", "update_statistics", "channels_last")

# Checks


def _check_norm(x: Spec, eps: Any, **given: Any) -> Arguments:
    options: Arguments = {name: flag(name, given[name]) for name in _FLAGS if name in given}
    channels = channel_count(x, options["channels_last"])
    holding = f"x has {counted(channels, 'channel')}"
    for name in ("gamma", "beta", *_RUNNING):
        if given.get(name) is not None and given[name].shape != (channels,):
            raise ValueError(f"{name} has shape {given[name].shape}, but {holding}")
    if "groups" in given:
        groups = options["groups"] = integer("groups", given["groups"])
        if channels % groups:
            raise ValueError(f"groups is {groups}, but must divide the channels, and {holding}")
    return options | {"eps": non_negative("eps", eps)}


def _check_batch_norm(**given: Any) -> Arguments:
    options = _check_norm(**given)
    missing = [name for name in _RUNNING if given[name] is None]
    if missing and not options["training"]:
        raise TypeError(f"{missing[0]} is None, but must be an array unless training is True")
    if len(missing) == 1:
        raise TypeError(f"{missing[0]} is None, but the other running statistic is not")
    return options


def _at_least(least: float, name: str, value: Any) -> float:
    if not (number := real(name, value)) >= least:
        raise ValueError(f"{name} is {number}, but must be at least {least}")
    return number


# What the references share. All of it works on (N, C, pixels).


def _mean(planes: Array, groups: int | None) -> Array:
    """Average over each image's groups, or else over each channel, in a shape that broadcasts."""
    batch, channels, pixels = planes.shape
    if groups is None:
        return planes.sum(axis=(0, 2), keepdims=True) / (batch * pixels)
    size = channels // groups
    means = planes.reshape(batch, groups, size * pixels).sum(axis=2) / (size * pixels)
    return means.repeat(size, axis=1)[..., None]


def _moments(planes: Array, groups: int | None = None) -> tuple[Array, Array]:
    mean = _mean(planes, groups)
    return mean, _mean((planes - mean) ** 2, groups)


def _standardised(planes: Array, mean: Array, variance: Array, eps: float) -> tuple[Array, Array]:
    deviation = np.sqrt(variance + eps)
    return (planes - mean) / deviation, deviation


def _through_moments(d_unit: Array, unit: Array, groups: int | None = None) -> Array:
    """Take from a gradient what the mean and the variance cancel of it."""
    return d_unit - _mean(d_unit, groups) - unit * _mean(d_unit * unit, groups)


def _affine(unit: Array, gamma: Array, beta: Array = None) -> Array:
    scaled = unit if gamma is None else gamma[:, None] * unit
    return scaled if beta is None else scaled + beta[:, None]


def _affine_gradients(dy: Array, unit: Array) -> tuple[Array, Array]:
    return (dy * unit).sum(axis=(0, 2)), dy.sum(axis=(0, 2))


def _track(planes: Array, mean: Array, variance: Array, decay: float, unbiased: bool) -> None:
    """Update the running `mean` and `variance`."""
    if count := planes.shape[0] * planes.shape[2]:
        new_mean, new_variance = (moment.ravel() for moment in _moments(planes))
        correction = count / max(count - 1, 1) if unbiased else 1
        mean[...] = decay * mean + (1 - decay) * new_mean
        variance[...] = decay * variance + (1 - decay) * new_variance * correction


def _corrections(
    planes: Array, running_mean: Array, running_var: Array, rmax: float, dmax: float, eps: float
) -> tuple[Array, Array]:
    """Return batch renormalisation's r and d."""
    mean, variance = _moments(planes)
    d, deviation = _standardised(mean, running_mean[:, None], running_var[:, None], eps)
    return np.clip(np.sqrt(variance + eps) / deviation, 1 / rmax, rmax), np.clip(d, -dmax, dmax)


# The ops


@op(
    check=_check_norm,
    outputs=lambda x: x,
    layout="x",
    per_sample="x",
    error_scale=scales.norm,
    samples=samples.group_norm,
    workload=samples.grouped_layer,
)
@added(api=2, nullable=("gamma", "beta"), samples=samples.bare_group_norm)
@added(api=2, samples=samples.tiled_group_norm)
def group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    groups: int,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> Array:
    """Normalise each group of each image: `gamma * (x - mean) / sqrt(variance + eps) + beta`.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes, or none.
        gamma: `(C,)`, or None for ones.
        beta: `(C,)`, or None for zeros.
        groups: How many runs of neighbouring channels there are. It must divide `C`.
        eps: Added to the variance.
        channels_last: Whether the channel axis is the last one.

    Returns:
        An array shaped like `x`.

    Example:
        >>> group_norm([[1.0, 3.0, 10.0, 50.0]], [1, 1, 2, 2], [0, 0, 0, 0], groups=2, eps=0)
        array([[-1.,  1., -2.,  2.]])
    """
    planes = to_planes(x, channels_last)
    unit, _ = _standardised(planes, *_moments(planes, groups), eps)
    return from_planes(x, _affine(unit, gamma, beta), channels_last)


@group_norm.backward(wrt=_LEARNED, error_scale=scales.norm_backward)
def group_norm_backward(
    dy: Array,
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    groups: int,
    eps: float,
    channels_last: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Return the gradients of `x`, `gamma` and `beta`."""
    dy, planes = to_planes(dy, channels_last), to_planes(x, channels_last)
    unit, deviation = _standardised(planes, *_moments(planes, groups), eps)
    dx = _through_moments(_affine(dy, gamma), unit, groups) / deviation
    return from_planes(x, dx, channels_last), *_affine_gradients(dy, unit)


@op(
    check=_check_batch_norm,
    outputs=lambda x: x,
    roles=dict.fromkeys(_RUNNING, "state"),
    mutates=_RUNNING,
    mutates_if="training",
    varying={"decay": proportion},
    layout="x",
    error_scale=scales.norm,
    samples=samples.batch_norm,
    workload=samples.training_layer,
)
@added(api=2, nullable=("gamma", "beta", *_RUNNING), samples=samples.bare_batch_norm)
@added(api=2, samples=samples.tiled_batch_norm)
def batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    training: bool = False,
    decay: float = 0.9,
    unbiased: bool = True,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> Array:
    """Normalise each channel: `gamma * (x - mean) / sqrt(variance + eps) + beta`.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes, or none.
        gamma: `(C,)`, or None for ones.
        beta: `(C,)`, or None for zeros.
        running_mean: `(C,)`. It never promotes `x`, and has no gradient.
        running_var: Likewise. In training both may be None, and then nothing is updated.
        training: Use the batch's statistics, and update the running ones in place to
            `decay * old + (1 - decay) * new`, unless the batch is empty. Otherwise the running ones
            are used, and only read.
        decay: The share of the running statistics that is kept.
        unbiased: Whether `running_var` gets the unbiased variance. ONNX's does not.
        eps: Added to the variance.
        channels_last: Whether the channel axis is the last one.

    Returns:
        An array shaped like `x`.

    Example:
        >>> import numpy as np
        >>> mean, variance = np.zeros(1), np.ones(1)
        >>> batch_norm([[1.0], [3.0]], [1], [0], mean, variance, training=True, eps=0).ravel()
        array([-1.,  1.])
        >>> mean, variance
        (array([0.2]), array([1.1]))
    """
    planes = to_planes(x, channels_last)
    mean, variance = _moments(planes) if training else (running_mean[:, None], running_var[:, None])
    unit, _ = _standardised(planes, mean, variance, eps)
    if training and running_mean is not None:
        _track(planes, running_mean, running_var, decay, unbiased)
    return from_planes(x, _affine(unit, gamma, beta), channels_last)


@batch_norm.backward(wrt=_LEARNED, error_scale=scales.norm_backward)
def batch_norm_backward(
    dy: Array,
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    training: bool,
    eps: float,
    channels_last: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Return the gradients of `x`, `gamma` and `beta`."""
    dy, planes = to_planes(dy, channels_last), to_planes(x, channels_last)
    mean, variance = _moments(planes) if training else (running_mean[:, None], running_var[:, None])
    unit, deviation = _standardised(planes, mean, variance, eps)
    dx = _affine(_through_moments(dy, unit) if training else dy, gamma) / deviation
    return from_planes(x, dx, channels_last), *_affine_gradients(dy, unit)


@op(
    check=_check_norm,
    outputs=lambda x: x,
    roles=dict.fromkeys(_RUNNING, "state"),
    mutates=_RUNNING,
    mutates_if="update_statistics",
    varying={
        "rmax": lambda name, value: _at_least(1, name, value),
        "dmax": lambda name, value: _at_least(0, name, value),
        "decay": proportion,
    },
    layout="x",
    error_scale=scales.norm,
    samples=samples.batch_renorm,
    workload=samples.renormalised_layer,
)
def batch_renorm(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    rmax: float,
    dmax: float,
    update_statistics: bool = True,
    decay: float = 0.9,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> Array:
    """Normalise by the batch's statistics, and then correct towards the running ones.

    The result is `gamma * (r * (x - mean) / std + d) + beta`, where `r` is `std / running_std` and
    `d` is `(mean - running_mean) / running_std`. Both are clipped, and constants to the gradient.
    This is for training; use `batch_norm` for inference.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes, or none.
        gamma: `(C,)`.
        beta: `(C,)`.
        running_mean: `(C,)`. It never promotes `x`, and has no gradient.
        running_var: Likewise.
        rmax: Keeps `r` from `1 / rmax` to `rmax`.
        dmax: Keeps `d` from `-dmax` to `dmax`.
        update_statistics: Afterwards update the running statistics in place, as `batch_norm` does.
        decay: The share of the running statistics that is kept.
        eps: Added to both variances.
        channels_last: Whether the channel axis is the last one.

    Returns:
        An array shaped like `x`.

    Example:
        >>> import numpy as np
        >>> mean, variance = np.zeros(1), np.ones(1)
        >>> batch_renorm([[1.0], [3.0]], [1], [0], mean, variance, rmax=3, dmax=0.5, eps=0).ravel()
        array([-0.5,  1.5])
    """
    planes = to_planes(x, channels_last)
    unit, _ = _standardised(planes, *_moments(planes), eps)
    r, d = _corrections(planes, running_mean, running_var, rmax, dmax, eps)
    if update_statistics:
        _track(planes, running_mean, running_var, decay, unbiased=True)
    return from_planes(x, _affine(r * unit + d, gamma, beta), channels_last)


def _keep_old_statistics(renorm: Op[..., Any], **arguments: Any) -> tuple[Array, Arguments]:
    # Lists cannot be updated, and must go on following the arrays' device.
    changing = [name for name in _RUNNING if not isinstance(arguments[name], PYTHON_VALUES)]
    old = {name: as_array(name, arguments[name]).copy() for name in changing}
    return renorm(**arguments), old


@batch_renorm.backward(
    wrt=_LEARNED, forward=_keep_old_statistics, surrogate=True, error_scale=scales.norm_backward
)
def batch_renorm_backward(
    dy: Array,
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    *,
    rmax: float,
    dmax: float,
    eps: float,
    channels_last: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Return the gradients of `x`, `gamma` and `beta`, given the statistics before their update."""
    dy, planes = to_planes(dy, channels_last), to_planes(x, channels_last)
    unit, deviation = _standardised(planes, *_moments(planes), eps)
    r, d = _corrections(planes, running_mean, running_var, rmax, dmax, eps)
    dx = _through_moments(dy, unit) * r * gamma[:, None] / deviation
    return from_planes(x, dx, channels_last), *_affine_gradients(dy, r * unit + d)
