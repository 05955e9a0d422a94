"""Describes each normalisation as cuda/formulas/normalisation.h and the local-response kernels take it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.arrays import Array, array_module, device_of
from ..core.backend import Backend
from ..ops.common.layout import split_shape

GROUPS, RUNNING, BATCH, RENORMALISED = range(4)
ROWS = 4  # Of a table of sums, and of one of coefficients.
_WIDEST_VECTOR = 16  # Channels, to a multiple of which the CPU pads its tables.


class Norm(NamedTuple):
    """Group or batch normalisation.

    Attributes:
        kind: Where the statistics come from.
        images: How many have statistics of their own; a whole batch is one.
        values: How many each channel has, in one of those images.
        pixels: How many of them lie side by side: 1 if channels do.
        channels: The number of channels.
        group_size: How many share their statistics.
        updates: Whether the running statistics are updated.
        unbiased: Whether they get the unbiased variance.
    """

    kind: int
    images: int
    values: int
    pixels: int
    channels: int
    group_size: int
    updates: bool
    unbiased: bool
    eps: float
    decay: float
    rmax: float
    dmax: float


class Response(NamedTuple):
    """Local response normalisation, over `before` channels below each one and `after` above it."""

    channels: int
    pixels: int
    before: int
    after: int
    k: float
    alpha: float
    beta: float


Normalise: TypeAlias = Callable[[Norm, tuple[Array, ...], tuple[Array, ...], Array], None]
"""Takes `(x, dy, gamma, beta, running_mean, running_var)`, and fills `(y or dx, dgamma, dbeta)`.
Last comes `gradient_of`'s `carried`. What a call does not have or want is None. x is not empty."""

Respond: TypeAlias = Callable[[Response, Array, Array, Array], None]
"""Takes x, which is not empty, and dy or None, and fills y or dx."""


def _describe(x: Array, backward: bool, options: dict[str, Any]) -> Norm:
    batch, channels, spatial = split_shape(x.shape, options["channels_last"])
    plane = math.prod(spatial)
    pixels = 1 if options["channels_last"] else plane
    if "groups" in options:
        shape = (batch, plane, pixels, channels, channels // options["groups"])
        return Norm(GROUPS, *shape, False, False, options["eps"], 0.0, 1.0, 0.0)
    shape = (1, batch * plane, pixels, channels, 1)
    rates = (options["eps"], options["decay"])
    if "training" in options:
        kind, updates = BATCH if options["training"] else RUNNING, options["training"]
        return Norm(kind, *shape, updates and not backward, options["unbiased"], *rates, 1.0, 0.0)
    updates = options["update_statistics"] and not backward
    return Norm(RENORMALISED, *shape, updates, True, *rates, options["rmax"], options["dmax"])


def _run(
    normalise: Normalise,
    most_columns: int,
    norm: Norm,
    inputs: tuple[Array, ...],
    outputs: tuple[Array, ...],
) -> None:
    """Go through the images a few at a time, since for small ones the tables outweigh the data."""
    at_once = max(most_columns // (norm.channels + _WIDEST_VECTOR), 1)
    if norm.images <= at_once:
        normalise(norm, inputs, outputs, None)
        return
    carried = array_module(device_of(inputs[0])).zeros((ROWS, norm.channels), np.float64)
    for start in range(0, norm.images, at_once):
        images = slice(start, start + at_once)
        x, dy, out = (None if a is None else a[images] for a in (*inputs[:2], outputs[0]))
        some = norm._replace(images=min(at_once, norm.images - start))
        normalise(some, (x, dy, *inputs[2:]), (out, *outputs[1:]), carried)


def _forward(
    run: Callable[..., None], x: Array, *arrays: Array, out: Array, **options: Any
) -> None:
    if x.size:
        inputs = (x, None, *arrays, None, None)[:6]
        run(_describe(x, False, options), inputs, (out, None, None))


def _backward(
    run: Callable[..., None], dy: Array, x: Array, *arrays: Array, out: Any, **options: Any
) -> None:
    if x.size:
        run(_describe(x, True, options), (x, dy, *arrays, None, None)[:6], out)
        return
    for gradient in out:
        if gradient is not None:
            gradient.fill(0)


def _local_response(
    respond: Respond, *arrays: Array, out: Array, size: int, channels_last: bool, **constants: Any
) -> None:
    dy, x = (None, *arrays)[-2:]
    _, channels, spatial = split_shape(out.shape, channels_last)
    if out.size:
        reach = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)
        pixels = 1 if channels_last else math.prod(spatial)
        respond(Response(channels, pixels, *reach, **constants), x, dy, out)


def bind(backend: Backend, normalise: Normalise, respond: Respond, most_columns: int) -> None:
    """Give `backend` a kernel for each normalisation and for its backward op.

    A call of `normalise` gets one image, or as many as have `most_columns` channels between them.
    """
    run = functools.partial(_run, normalise, most_columns)
    for name in ("group_norm", "batch_norm", "batch_renorm"):
        backend.kernel(name)(functools.partial(_forward, run))
        backend.kernel(f"{name}_backward")(functools.partial(_backward, run))
    for name in ("local_response_norm", "local_response_norm_backward"):
        backend.kernel(name)(functools.partial(_local_response, respond))
