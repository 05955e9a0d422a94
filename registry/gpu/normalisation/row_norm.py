"""Layer and RMS normalisation on the GPU."""

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES
from ...lowering.normalisation import RowNorm
from ..common.launching import blocks_for
from ..common.reduce import launch_lines
from ..common.sums import sum_into
from ..module import CudaModule

_module = CudaModule(SOURCES / "normalisation/row_norm.cu")
_STANDARDISER = 4  # Reals, as in formulas/row_norm.h.


def _along_rows(kernel: str, norm: RowNorm, tiled: tuple[Array, ...], *others: Array) -> None:
    launch_lines(
        _module,
        kernel,
        *(*tiled, *others, norm.centred, norm.eps, 1 / norm.width),
        dtype=tiled[0].dtype,
        shape=(norm.rows, norm.width, 1),
        tiled=tiled,
    )


def row_norm(norm: RowNorm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    """Do the work of the primitive `normalise_rows`."""
    (x, dy, gamma, beta), (out, *gradients) = inputs, outputs
    if dy is None:
        _along_rows("normalise_rows", norm, (x, gamma, beta, out))
        return
    learns, real = any(g is not None for g in gradients), arithmetic_dtype(x.dtype)
    standardisers = scratch(x, (norm.rows, _STANDARDISER), real) if learns else None
    _along_rows("differentiate_rows", norm, (x, dy, gamma, out), standardisers)
    if not learns:
        return
    shares = [scratch(x, (blocks_for(norm.rows, norm.band), norm.width), real) for _ in gradients]
    _module.launch(
        "sum_bands",
        *(x, dy, standardisers, *shares, norm.rows, norm.width, norm.band),
        template=(x.dtype,),
        blocks=blocks_for(shares[0].size),
    )
    for terms, gradient in zip(shares, gradients, strict=True):
        if gradient is not None:
            sum_into(terms, gradient.reshape(1, norm.width))
