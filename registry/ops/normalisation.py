"""Normalisation over groups of channels, the batch, the last axes, and neighbouring channels."""

import math
from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import PYTHON_VALUES, Array, Spec, as_array
from ..core.definition import Arguments
from ..core.op import Op, op
from .common.checks import axis_of, counted, flag, integer, non_negative, positive, proportion, real
from .common.layout import from_layout, split_shape, to_layout
from .samples import normalisation as samples
from .scales import normalisation as scales

_LEARNED = ("x", "gamma", "beta")
_RUNNING = ("running_mean", "running_var")
_FLAGS = ("training", "unbiased", "update_statistics", "channels_last")

# Checks


def _channels(x: Spec, channels_last: bool) -> int:
    if x.ndim < 2:
        form = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(f"x has shape {x.shape}, but must be {form}, with two axes or more")
    return split_shape(x.shape, channels_last)[1]


def _check_norm(x: Spec, eps: Any, **given: Any) -> Arguments:
    options: Arguments = {name: flag(name, given[name]) for name in _FLAGS if name in given}
    channels = _channels(x, options["channels_last"])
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


def _at_least(least: float, name: str, value: Any) -> float:
    if not (number := real(name, value)) >= least:
        raise ValueError(f"{name} is {number}, but must be at least {least}")
    return number


def _check_response(x: Spec, size: Any, k: Any, alpha: Any, beta: Any, **flags: Any) -> Arguments:
    channels_last = flag("channels_last", flags["channels_last"])
    _channels(x, channels_last)
    constants = {"k": non_negative("k", k), "alpha": non_negative("alpha", alpha)}
    constants["beta"] = positive("beta", beta)
    return constants | {"size": integer("size", size), "channels_last": channels_last}


# What the references share. All of it works on (N, C, pixels).


def _planes(array: Array, channels_last: bool) -> Array:
    array = from_layout(array, channels_last)
    # NumPy adds in pairs only along the innermost axis, so float32 sums would drift.
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:])).astype(np.float64)


def _like(x: Array, planes: Array, channels_last: bool) -> Array:
    return to_layout(planes.reshape(from_layout(x, channels_last).shape), channels_last)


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


def _window_sums(planes: Array, before: int, after: int) -> Array:
    total = np.empty_like(planes)
    for channel in range(planes.shape[1]):
        total[:, channel] = planes[:, max(channel - before, 0) : channel + after + 1].sum(axis=1)
    return total


# What layer and RMS normalisation's references share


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
    planes = _planes(x, channels_last)
    unit, _ = _standardised(planes, *_moments(planes, groups), eps)
    return _like(x, _affine(unit, gamma, beta), channels_last)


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
    dy, planes = _planes(dy, channels_last), _planes(x, channels_last)
    unit, deviation = _standardised(planes, *_moments(planes, groups), eps)
    dx = _through_moments(_affine(dy, gamma), unit, groups) / deviation
    return _like(x, dx, channels_last), *_affine_gradients(dy, unit)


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
    planes = _planes(x, channels_last)
    mean, variance = _moments(planes) if training else (running_mean[:, None], running_var[:, None])
    unit, _ = _standardised(planes, mean, variance, eps)
    if training and running_mean is not None:
        _track(planes, running_mean, running_var, decay, unbiased)
    return _like(x, _affine(unit, gamma, beta), channels_last)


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
    dy, planes = _planes(dy, channels_last), _planes(x, channels_last)
    mean, variance = _moments(planes) if training else (running_mean[:, None], running_var[:, None])
    unit, deviation = _standardised(planes, mean, variance, eps)
    dx = _affine(_through_moments(dy, unit) if training else dy, gamma) / deviation
    return _like(x, dx, channels_last), *_affine_gradients(dy, unit)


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
    planes = _planes(x, channels_last)
    unit, _ = _standardised(planes, *_moments(planes), eps)
    r, d = _corrections(planes, running_mean, running_var, rmax, dmax, eps)
    if update_statistics:
        _track(planes, running_mean, running_var, decay, unbiased=True)
    return _like(x, _affine(r * unit + d, gamma, beta), channels_last)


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
    dy, planes = _planes(dy, channels_last), _planes(x, channels_last)
    unit, deviation = _standardised(planes, *_moments(planes), eps)
    r, d = _corrections(planes, running_mean, running_var, rmax, dmax, eps)
    dx = _through_moments(dy, unit) * r * gamma[:, None] / deviation
    return _like(x, dx, channels_last), *_affine_gradients(dy, r * unit + d)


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


@layer_norm.backward(wrt=_LEARNED, error_scale=scales.layer_norm_backward)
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


@op(
    check=_check_response,
    outputs=lambda x: x,
    layout="x",
    per_sample="x",
    error_scale=scales.response_norm,
    samples=samples.local_response_norm,
    workload=samples.alexnet_layer,
)
@added(api=2, samples=samples.long_response_window)
def local_response_norm(
    x: Array,
    *,
    size: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    channels_last: bool = False,
) -> Array:
    """Damp each value by those in nearby channels: `x * (k + alpha * sum(x^2)) ** -beta`.

    Args:
        x: `(N, C, *spatial)`, with any number of spatial axes, or none.
        size: Channel `c` sums those from `c - (size - 1) // 2` to `c + size // 2`, as in ONNX.
        k: The offset.
        alpha: The weight of the sum. It is not divided by `size`, as PyTorch's and ONNX's are.
        beta: The exponent, above 0.
        channels_last: Whether the channel axis is the last one.

    Returns:
        An array shaped like `x`.

    Example:
        >>> local_response_norm([[3.0, 4.0]], size=2, k=0, alpha=1, beta=0.5)
        array([[0.6, 1. ]])
    """
    planes = _planes(x, channels_last)
    base = k + alpha * _window_sums(planes**2, (size - 1) // 2, size // 2)
    return _like(x, planes * base**-beta, channels_last)


@local_response_norm.backward(wrt="x", error_scale=scales.response_norm_backward)
def local_response_norm_backward(
    dy: Array, x: Array, *, size: int, k: float, alpha: float, beta: float, channels_last: bool
) -> Array:
    """Return the gradient of `x`, which also reaches it through every window that holds it."""
    dy, planes = _planes(dy, channels_last), _planes(x, channels_last)
    base = k + alpha * _window_sums(planes**2, (size - 1) // 2, size // 2)
    shares = _window_sums(dy * planes * base ** (-beta - 1), size // 2, (size - 1) // 2)
    return _like(x, dy * base**-beta - 2 * alpha * beta * planes * shares, channels_last)
