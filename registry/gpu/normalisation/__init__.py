"""The GPU's primitives for normalisation."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES
from ...lowering.normalisation import KINDS, ROWS, Norm, Normalisation, RowNorm
from ..common.launching import backend
from ..common.reduce import launch_lines, long_tiling
from ..module import CudaModule
from .lrn import local_response
from .row_norm import row_norm
from .sharing import Grid, fits_a_block, in_parts, settling, whole_groups

_module = CudaModule(SOURCES / "normalisation/group_batch.cu")
_MOST_COLUMNS = 2**19  # Tables of at most 32 MB.


def _launch(kernel: str, grid: Grid, template: tuple[Any, ...], *arguments: Any) -> None:
    blocks, threads, struct = grid
    _module.launch(kernel, *arguments, struct, template=template, blocks=blocks, threads=threads)


def _tables(norm: Norm, x: Array, parts: int) -> tuple[Array, Array]:
    """Allocate a table of sums for each part, and one of coefficients."""
    size = norm.images * ROWS * norm.channels
    return scratch(x, parts * size, np.float64), scratch(x, size, arithmetic_dtype(x.dtype))


def _run(norm: Norm, inputs: tuple[Array, ...], out: Array, *gradients: Array) -> Array:
    """Take the three steps, in one kernel or in one each, and return the table of sums."""
    x, dy, *_ = inputs
    tiling = long_tiling(norm.pixels, (x, dy, out))
    template = x.dtype, tiling.number, dy is not None
    if fits_a_block(norm):
        sums, coefficients = _tables(norm, x, parts=1)
        arguments = *inputs, sums, coefficients, out, *gradients, norm
        _launch("normalise_groups", whole_groups(norm, tiling), template, *arguments)
        return sums
    grid, parts = in_parts(norm, tiling)
    summed = 0 if dy is None and norm.kind == KINDS["RUNNING"] else parts
    sums, coefficients = _tables(norm, x, max(summed, 1))
    if summed:
        _launch("sum_parts", grid, template, x, dy, sums, norm)
    arguments = *inputs, sums, coefficients, *gradients, norm
    _launch("settle_groups", settling(norm, summed), (x.dtype,), *arguments)
    if out is not None:
        _launch("rescale_parts", grid, template, x, dy, sums, coefficients, out, norm)
    return sums


class _Normalisation(Normalisation):
    def normalise(
        self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
    ) -> None:
        out, *gradients = outputs
        if (norm.images == 1 and carried is None) or all(g is None for g in gradients):
            _run(norm, inputs, *outputs)
            return
        sums = _run(norm, inputs, out, None, None)
        launch_lines(
            _module,
            "sum_images",
            *(sums, carried, *gradients, norm.channels),
            dtype=inputs[0].dtype,
            shape=(1, norm.images, ROWS * norm.channels),
        )

    def normalise_rows(
        self, norm: RowNorm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]
    ) -> None:
        row_norm(norm, inputs, outputs)

    def lrn(self, x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
        local_response(x, dy, out, lrn)


_Normalisation(_MOST_COLUMNS).bind(backend)
