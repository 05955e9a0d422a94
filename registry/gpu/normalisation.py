"""The GPU's primitives for normalisation."""

import functools
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.normalisation import KINDS, ROWS, Norm, Normalisation
from .common.launching import WARP, backend, blocks_for
from .module import CudaModule

_module = CudaModule(SOURCES / "normalisation/group_batch.cu")
_lrn = CudaModule(SOURCES / "normalisation/lrn.cu")
_SHARING = Struct("normalisation/group_batch.cu", "Sharing")
_LRN_WINDOW = Struct("normalisation/lrn.cu", "LrnWindow")
_MOST_COLUMNS = 2**19  # Tables of at most 32 MB.
_PIXELS_FOR_A_WARP = 8  # Floats: one sector. With fewer, neighbouring channels share sectors.
_SUMMED_PER_THREAD = 32  # So that the sums take less room than the data.
_RESCALED_PER_THREAD = 16  # Enough to pay for finding them.


def _launch(kernel: str, x: Array, threads: int, *arguments: Any) -> None:
    _module.launch(kernel, *arguments, template=(x.dtype,), blocks=blocks_for(threads))


def _reals(x: Array, size: int) -> Array:
    return scratch(x, size, arithmetic_dtype(x.dtype))


def _sharing(norm: Norm, per_thread: int) -> tuple[Any, int]:
    """Return a Sharing that gives threads about `per_thread` values, and how many that takes."""
    team = WARP if norm.pixels >= _PIXELS_FOR_A_WARP else 1
    parts = blocks_for(norm.values, team * per_thread)
    return _SHARING(parts=parts, team=team), parts * norm.images * norm.channels * team


def _sums(norm: Norm, x: Array, dy: Array) -> Array:
    size = norm.images * ROWS * norm.channels
    if dy is None and norm.kind == KINDS["RUNNING"]:
        unused = scratch(x, size, np.float64)
        unused.fill(0)
        return unused
    sharing, threads = _sharing(norm, _SUMMED_PER_THREAD)
    sums = scratch(x, sharing.parts * size, np.float64)
    _launch("sum_channels", x, threads, x, dy, sums, norm, sharing)
    if sharing.parts > 1:
        _module.launch("add_parts", sums, size, sharing.parts, blocks=blocks_for(size * WARP))
    return sums


class _Normalisation(Normalisation):
    def normalise(
        self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
    ) -> None:
        (x, dy, *_), (out, dgamma, dbeta) = inputs, outputs
        columns = norm.images * norm.channels
        sums, coefficients = _sums(norm, x, dy), _reals(x, columns * ROWS)
        groups = columns // norm.group_size
        _launch("settle_groups", x, groups * WARP, *inputs, sums, coefficients, norm)
        if out is not None:
            sharing, threads = _sharing(norm, _RESCALED_PER_THREAD)
            _launch("rescale", x, threads, x, dy, sums, coefficients, out, norm, sharing)
        if dgamma is not None or dbeta is not None:
            _launch("sum_images", x, norm.channels, sums, carried, dgamma, dbeta, norm)

    def lrn(self, x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
        window = _LRN_WINDOW(**lrn)
        shares = None if dy is None else scratch(x, x.size, np.float64)
        launch = functools.partial(_lrn.launch, template=(x.dtype,), blocks=blocks_for(x.size))
        launch("lrn", x, dy, out, shares, window, x.size)
        if dy is not None:
            launch("lrn_backward", x, dy, shares, out, window, x.size)


_Normalisation(_MOST_COLUMNS).bind(backend)
