"""Binds normalisation to cuda/normalisation.cu."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.normalisation import ROWS, RUNNING, Norm, Response, bind
from .common import WARP, backend, blocks_for, scratch
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "normalisation.cu")
_MOST_COLUMNS = 2**19  # Tables of at most 32 MB.
_PIXELS_FOR_A_WARP = 8  # Floats: one sector. With fewer, neighbouring channels share sectors.
_SUMMED_PER_THREAD = 32  # So that the sums take less room than the data.
_RESCALED_PER_THREAD = 16  # Enough to pay for finding them.


def _launch(kernel: str, x: Array, threads: int, *arguments: Any) -> None:
    _module.launch(kernel, *arguments, template=(x.dtype,), blocks=blocks_for(threads))


def _reals(x: Array, size: int) -> Array:
    return scratch(x, size, np.promote_types(x.dtype, np.float32))


def _sharing(norm: Norm, per_thread: int) -> tuple[tuple[int, int], int]:
    """Return a Sharing that gives threads about `per_thread` values, and how many that takes."""
    team = WARP if norm.pixels >= _PIXELS_FOR_A_WARP else 1
    parts = blocks_for(norm.values, team * per_thread)
    return (parts, team), parts * norm.images * norm.channels * team


def _sums(norm: Norm, x: Array, dy: Array) -> Array:
    size = norm.images * ROWS * norm.channels
    if dy is None and norm.kind == RUNNING:
        unused = scratch(x, size, np.float64)
        unused.fill(0)
        return unused
    (parts, team), threads = _sharing(norm, _SUMMED_PER_THREAD)
    sums = scratch(x, parts * size, np.float64)
    _launch("sum_channels", x, threads, x, dy, sums, norm, (parts, team))
    if parts > 1:
        _module.launch("add_parts", sums, size, parts, blocks=blocks_for(size * WARP))
    return sums


def _normalise(
    norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
) -> None:
    (x, dy, *_), (out, dgamma, dbeta) = inputs, outputs
    columns = norm.images * norm.channels
    sums, coefficients = _sums(norm, x, dy), _reals(x, columns * ROWS)
    _launch(
        "settle_groups", x, columns // norm.group_size * WARP, *inputs, sums, coefficients, norm
    )
    if out is not None:
        read = None if dy is not None and norm.kind == RUNNING else x
        sharing, threads = _sharing(norm, _RESCALED_PER_THREAD)
        _launch("rescale", x, threads, read, dy, coefficients, out, norm, sharing)
    if dgamma is not None or dbeta is not None:
        _launch("sum_images", x, norm.channels, sums, carried, dgamma, dbeta, norm)


def _respond(response: Response, x: Array, dy: Array, out: Array) -> None:
    tables = (None, None) if dy is None else (_reals(x, x.size), _reals(x, x.size))
    _launch("respond", x, x.size, x, dy, out, *tables, response, x.size)
    if dy is not None:
        _launch("spread_response", x, x.size, x, dy, *tables, out, response, x.size)


bind(backend, _normalise, _respond, _MOST_COLUMNS)
