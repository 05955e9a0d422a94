"""Binds embeddings and sparse products to pyx/lookups.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.common.index_checks import skipped_index
from ..ops.common.layout import as_tables
from .builds import Family, backend
from .threads import threads_for

compiled = Family("lookups")


def pick(source: Array, indices: Array, target: Array, ignored: int = -1) -> None:
    """Fill `target` from rows of `source`. Both are `(sets, rows, width)`, of any one dtype."""
    if target.size:
        module = compiled[np.dtype(np.float32)]
        module.pick(source, indices, target, ignored, threads_for(target.size))


def sum_by_key(
    source: Array, keys: Array, picks: Array, weights: Array, target: Array, ignored: int = -1
) -> None:
    """Fill row k of `target`, if wanted, with the weighted sum of the rows picked under key k."""
    if target is None or not target.size:
        return
    if weights is not None:
        weights = weights.astype(np.promote_types(target.dtype, np.float32), copy=False)
    threads = threads_for(target.size + keys.size * target.shape[-1])
    compiled[target.dtype].sum_by_key(
        as_tables(source), keys, picks, weights, as_tables(target), ignored, threads
    )


@backend.kernel("embedding")
def _embedding(ids: Array, weight: Array, *, out: Array, ignore_index: int | None) -> None:
    pick(weight[None], ids, out.reshape(1, ids.size, weight.shape[1]), skipped_index(ignore_index))


@backend.kernel("embedding_backward")
def _embedding_backward(
    dy: Array, ids: Array, weight: Array, *, out: Array, ignore_index: int | None
) -> None:
    sum_by_key(
        dy.reshape(ids.size, out.shape[1]), ids, None, None, out, skipped_index(ignore_index)
    )


@backend.kernel("coo_matmul")
def _coo_matmul(data: Array, row: Array, col: Array, b: Array, *, out: Array, **_: Any) -> None:
    sum_by_key(b, row, col, data, out)


@backend.kernel("coo_matmul_backward")
def _coo_matmul_backward(
    dy: Array, data: Array, row: Array, col: Array, b: Array, *, out: Any, **_: Any
) -> None:
    ddata, db = out
    if ddata is not None and ddata.size:
        threads = threads_for(data.size * b.shape[-1])
        compiled[b.dtype].dot_rows(as_tables(dy), row, as_tables(b), col, ddata, threads)
    sum_by_key(dy, col, row, data, db)
