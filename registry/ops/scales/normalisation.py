"""Error scales of normalisation. Those of ops with channels work on (N, C, pixels)."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from ..common.layout import from_layout, to_layout

Scales = tuple[Array, ...]


def _planes(array: Array, channels_last: bool) -> Array:
    array = from_layout(array, channels_last)
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _like(x: Array, planes: Array, channels_last: bool) -> Array:
    return to_layout(planes.reshape(from_layout(x, channels_last).shape), channels_last)


def _per_channel(array: Array | None, default: float) -> Any:
    return default if array is None else np.abs(array)[:, None]


def _mean(planes: Array, groups: int | None) -> Array:
    batch, channels, pixels = planes.shape
    if groups is None:
        return planes.sum(axis=(0, 2), keepdims=True) / (batch * pixels)
    size = channels // groups
    means = planes.reshape(batch, groups, size * pixels).sum(axis=2) / (size * pixels)
    return means.repeat(size, axis=1)[..., None]


class _Standardised(NamedTuple):
    """`(x - mean) / deviation`, and what it is made of."""

    unit: Array
    scale: Array
    mean: Array
    mean_scale: Array
    variance: Array
    deviation: Array


def _standardise(
    x: Array,
    eps: float,
    channels_last: bool,
    groups: int | None = None,
    training: bool = True,
    **running: Any,
) -> _Standardised:
    planes = _planes(x, channels_last)
    if training:
        mean, mean_scale = _mean(planes, groups), _mean(np.abs(planes), groups)
        variance = _mean((planes - mean) ** 2, groups)
    else:
        mean, variance = running["running_mean"][:, None], running["running_var"][:, None]
        mean_scale = np.abs(mean)
    deviation = np.sqrt(variance + eps)
    unit, scale = (planes - mean) / deviation, (np.abs(planes) + mean_scale) / deviation
    return _Standardised(unit, scale, mean, mean_scale, variance, deviation)


def _corrections(
    batch: _Standardised, eps: float, rmax: float = 1, dmax: float = 0, **running: Any
) -> tuple[Any, Any]:
    """Return batch renormalisation's r, and the scale of its d. The other ops' are 1 and 0."""
    if (rmax, dmax) == (1, 0):
        return 1, 0
    mean = running["running_mean"][:, None]
    deviation = np.sqrt(running["running_var"][:, None] + eps)
    clipped = np.abs(batch.mean - mean) / deviation > dmax
    d = np.where(clipped, dmax, (batch.mean_scale + np.abs(mean)) / deviation)
    return np.clip(batch.deviation / deviation, 1 / rmax, rmax), d


def _track(batch: _Standardised, running_mean: Array, running_var: Array, decay: float) -> None:
    running_mean[...] = decay * np.abs(running_mean) + (1 - decay) * batch.mean_scale.ravel()
    running_var[...] = decay * np.abs(running_var) + (1 - decay) * batch.variance.ravel()


def norm(x: Array, gamma: Array | None, beta: Array | None, **rest: Any) -> Array:
    """The terms of `gamma * (r * (x - mean) / deviation + d) + beta`, and of the running means."""
    batch = _standardise(x, **rest)
    r, d = _corrections(batch, **rest)
    if rest.get("training", rest.get("update_statistics")) and rest["running_mean"] is not None:
        _track(batch, rest["running_mean"], rest["running_var"], rest["decay"])
    terms = _per_channel(gamma, 1) * (r * batch.scale + d) + _per_channel(beta, 0)
    return _like(x, terms, rest["channels_last"])


def norm_backward(dy: Array, x: Array, gamma: Array | None, **rest: Any) -> Scales:
    """The terms of `g - mean(g) - unit * mean(g * unit)` for `g = gamma * dy`, and two sums."""
    batch, groups = _standardise(x, **rest), rest.get("groups")
    r, d = _corrections(batch, **rest)
    dy, unit = np.abs(_planes(dy, rest["channels_last"])), np.abs(batch.unit)
    terms = g = dy * _per_channel(gamma, 1)
    if rest.get("training", True):
        through_unit = batch.scale * _mean(g * unit, groups) + unit * _mean(g * batch.scale, groups)
        terms = g + _mean(g, groups) + through_unit
    dx = _like(x, terms * r / batch.deviation, rest["channels_last"])
    return dx, (dy * (r * batch.scale + d)).sum(axis=(0, 2)), dy.sum(axis=(0, 2))


def _row_mean(array: Array, axis: int) -> Array:
    return array.sum(tuple(range(axis, array.ndim)), keepdims=True) / math.prod(array.shape[axis:])


def _standardise_rows(x: Array, axis: int, eps: float, centred: bool) -> tuple[Array, Array, Array]:
    """Return the size of `(x - mean) / deviation`, that of its terms, and the deviation."""
    mean, mean_scale = (_row_mean(a, axis) if centred else 0 for a in (x, np.abs(x)))
    deviation = np.sqrt(_row_mean((x - mean) ** 2, axis) + eps)
    return np.abs(x - mean) / deviation, (np.abs(x) + mean_scale) / deviation, deviation


def _row_gradients(
    dy: Array, x: Array, gamma: Array | None, axis: int, eps: float, centred: bool
) -> Scales:
    unit, scale, deviation = _standardise_rows(x, axis, eps, centred)
    g, leading = np.abs(dy if gamma is None else dy * gamma), tuple(range(axis))
    through_unit = scale * _row_mean(g * unit, axis) + unit * _row_mean(g * scale, axis)
    dx = (g + centred * _row_mean(g, axis) + through_unit) / deviation
    return dx, (np.abs(dy) * scale).sum(leading), np.abs(dy).sum(leading)


def layer_norm(x: Array, gamma: Array | None, beta: Array | None, axis: int, eps: float) -> Array:
    """The terms of `gamma * (x - mean) / deviation + beta`."""
    scale = _standardise_rows(x, axis, eps, centred=True)[1]
    return scale * (1 if gamma is None else np.abs(gamma)) + (0 if beta is None else np.abs(beta))


def layer_norm_backward(dy: Array, x: Array, gamma: Array | None, axis: int, eps: float) -> Scales:
    """The terms of `g - mean(g) - unit * mean(g * unit)` for `g = gamma * dy`, and two sums."""
    return _row_gradients(dy, x, gamma, axis, eps, centred=True)


def rms_norm_backward(dy: Array, x: Array, gamma: Array | None, axis: int, eps: float) -> Scales:
    """The terms of `g - unit * mean(g * unit)` for `g = gamma * dy`, and a sum."""
    return _row_gradients(dy, x, gamma, axis, eps, centred=False)[:2]


def _window_sums(planes: Array, before: int, after: int) -> Array:
    total = np.empty_like(planes)
    for channel in range(planes.shape[1]):
        total[:, channel] = planes[:, max(channel - before, 0) : channel + after + 1].sum(axis=1)
    return total


def _damping(planes: Array, size: int, k: float, alpha: float, beta: float) -> tuple[Array, Array]:
    """Return `k + alpha * sum(x^2)`, and the scale of its power, which is an exponential."""
    base = k + alpha * _window_sums(planes**2, (size - 1) // 2, size // 2)
    return base, base**-beta * (1 + beta * (1 + np.abs(np.log(base))))


def response_norm(
    x: Array, size: int, k: float, alpha: float, beta: float, channels_last: bool
) -> Array:
    """A product with a power."""
    planes = _planes(x, channels_last)
    return _like(x, planes * _damping(planes, size, k, alpha, beta)[1], channels_last)


def response_norm_backward(
    dy: Array, x: Array, size: int, k: float, alpha: float, beta: float, channels_last: bool
) -> Array:
    """A value's own term, and one from each window that holds it."""
    dy, planes = np.abs(_planes(dy, channels_last)), np.abs(_planes(x, channels_last))
    base, power = _damping(planes, size, k, alpha, beta)
    shares = _window_sums(dy * planes * power / base, size // 2, (size - 1) // 2)
    return _like(x, dy * power + 2 * alpha * beta * planes * shares, channels_last)
