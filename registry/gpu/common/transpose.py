"""Transposing a batch of matrices, as from one layout to the other."""

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Struct
from ..module import CudaModule
from .division import denominator
from .launching import WARP, blocks_for, index_dtype

_module = CudaModule(SOURCES / "common/transpose.cu")
_TRANSPOSITION = Struct("common/transpose.cu", "Transposition")


def transpose(source: Array, target: Array, first: int = 0) -> None:
    """Copy `(batch, rows, columns)` to `(batch, columns, rows)`, which is not empty.

    Either array may have the other's arithmetic dtype. If the rows of either are longer than that,
    only their part from `first` on is read or written.
    """
    (batch, rows, source_leading), (_, columns, target_leading) = source.shape, target.shape
    down, across = blocks_for(rows, WARP), blocks_for(columns, WARP)
    job = _TRANSPOSITION(
        tiles=batch * down * across,
        rows=rows,
        columns=columns,
        source_leading=source_leading,
        source_stride=rows * source_leading,
        target_leading=target_leading,
        target_stride=columns * target_leading,
        tiles_down=denominator(down),
        tiles_across=denominator(across),
    )
    _module.launch(
        "transpose",
        source.ravel()[first if source_leading > columns else 0 :],
        target.ravel()[first if target_leading > rows else 0 :],
        job,
        template=(source.dtype, target.dtype, index_dtype(source.size, target.size)),
        blocks=job.tiles,
    )
