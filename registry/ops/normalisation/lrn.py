"""Local response normalisation, over neighbouring channels."""

from typing import Any

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import flag, integer, non_negative, positive
from ..samples import normalisation as samples
from ..scales import normalisation as scales
from .planes import channel_count, from_planes, to_planes


def _check_response(x: Spec, size: Any, k: Any, alpha: Any, beta: Any, **flags: Any) -> Arguments:
    channels_last = flag("channels_last", flags["channels_last"])
    channel_count(x, channels_last)
    constants = {"k": non_negative("k", k), "alpha": non_negative("alpha", alpha)}
    constants["beta"] = positive("beta", beta)
    return constants | {"size": integer("size", size), "channels_last": channels_last}


def _window_sums(planes: Array, before: int, after: int) -> Array:
    total = np.empty_like(planes)
    for channel in range(planes.shape[1]):
        total[:, channel] = planes[:, max(channel - before, 0) : channel + after + 1].sum(axis=1)
    return total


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
    planes = to_planes(x, channels_last)
    base = k + alpha * _window_sums(planes**2, (size - 1) // 2, size // 2)
    return from_planes(x, planes * base**-beta, channels_last)


@local_response_norm.backward(wrt="x", error_scale=scales.response_norm_backward)
def local_response_norm_backward(
    dy: Array, x: Array, *, size: int, k: float, alpha: float, beta: float, channels_last: bool
) -> Array:
    """Return the gradient of `x`, which also reaches it through every window that holds it."""
    dy, planes = to_planes(dy, channels_last), to_planes(x, channels_last)
    base = k + alpha * _window_sums(planes**2, (size - 1) // 2, size // 2)
    shares = _window_sums(dy * planes * base ** (-beta - 1), size // 2, (size - 1) // 2)
    return from_planes(x, dy * base**-beta - 2 * alpha * beta * planes * shares, channels_last)
