"""Binds embeddings and sparse products to cuda/lookups.cu."""

from typing import Any

import numpy as np

from ..core.arrays import Array, DType, array_module, device_of
from ..ops.common.index_checks import skipped_index
from ..ops.common.layout import as_tables
from .common import backend, blocks_for, index_dtype, is_wide, scratch
from .lines import launch_lines
from .module import SOURCES, CudaModule
from .words import word_size

_module = CudaModule(SOURCES / "lookups.cu")
_COLUMNS = 4  # As in lookups.cu.
_LEAST_FAN = 32  # Terms to a chunk. Fewer would take more launches, and more make threads wait.


def pick(
    source: Array, indices: Array, target: Array, ignored: int = -1, scatters: bool = False
) -> None:
    """Fill `target` from rows of `source`. Both are `(sets, rows, width)`, of any one dtype."""
    if target.size:
        _, count, width = target.shape
        size = word_size(width * target.itemsize, source, target)
        words, row_words = target.nbytes // size, width * target.itemsize // size
        job = count, source.shape[1], row_words, size, is_wide(indices), ignored
        _module.launch(
            "pick", source, indices, target, words, scatters, job, blocks=blocks_for(words)
        )


def real_dtype(data: Array) -> DType:
    """Return the dtype in which kernels add `data`."""
    return np.promote_types(data.dtype, np.float32)


def _entries(keyed: Array, keys: Array, picked: Array, picks: Array, ignored: int = -1) -> Any:
    """Return the struct `Entries`."""
    (sets, key_rows, _), pick_rows = as_tables(keyed).shape, picked.shape[-2]
    return sets, keys.size // sets, key_rows, pick_rows, is_wide(keys), is_wide(picks), ignored


def sum_by_key(
    source: Array, keys: Array, picks: Array, weights: Array, target: Array, ignored: int = -1
) -> None:
    """Fill row k of `target`, if wanted, with the weighted sum of the rows picked under key k."""
    if target is None or not target.size:
        return
    if not keys.size:
        target.fill(0)
        return
    entries, blocks = _entries(target, keys, source, picks, ignored), blocks_for(keys.size)
    numbers = scratch(keys, keys.size, index_dtype(target.size // target.shape[-1]))
    _module.launch(
        "number_keys", keys, picks, numbers, entries, template=(numbers.dtype,), blocks=blocks
    )
    order = array_module(device_of(keys)).argsort(numbers, kind="stable")
    lined_up = [scratch(keys, keys.size, dtype) for dtype in ("i8", "i8", real_dtype(target))]
    _module.launch(
        "line_up",
        *(keys, picks, weights, 0 if weights is None else weights.itemsize, order),
        *(*lined_up, entries),
        template=(real_dtype(target),),
        blocks=blocks,
    )
    sum_sorted(source, lined_up[0], lined_up[1], lined_up[2], target)


def sum_sorted(source: Array, keys: Array, picks: Array, weights: Array, target: Array) -> None:
    """Like `sum_by_key`, for int64 keys that never fall, and int64 picks that are valid or -1."""
    if target is None or not target.size:
        return
    count, width = keys.size, target.shape[-1]
    rows, row_threads = target.size // width, blocks_for(width, _COLUMNS)
    starts = scratch(target, rows + 1, np.int64)
    _module.launch("find_starts", keys, count, starts, rows, blocks=blocks_for(rows + 1))

    # The chunks' sums must take no more memory than the arrays do.
    fan = max(_LEAST_FAN, count * width // (count + source.size + target.size))
    levels = scratch(target, (count // (fan - 1), width), weights.dtype)
    below, free, span = None, levels, fan
    while chunks := count // span:
        _module.launch(
            "sum_chunks",
            *(source, keys, picks, weights, below, free[:chunks], chunks, span, fan, width),
            template=(target.dtype,),
            blocks=blocks_for(chunks * row_threads),
        )
        below, free, span = free[:chunks], free[chunks:], span * fan
    _module.launch(
        "sum_rows",
        *(source, starts, picks, weights, levels, target, rows, count, fan, width),
        template=(target.dtype,),
        blocks=blocks_for(rows * row_threads),
    )


@backend.kernel("embedding")
def _embedding(ids: Array, weight: Array, *, out: Array, ignore_index: int | None) -> None:
    pick(weight[None], ids, out.reshape(1, ids.size, weight.shape[1]), skipped_index(ignore_index))


@backend.kernel("embedding_backward")
def _embedding_backward(
    dy: Array, ids: Array, weight: Array, *, out: Array, ignore_index: int | None
) -> None:
    rows = dy.reshape(ids.size, out.shape[1])
    sum_by_key(rows, ids, None, None, out, skipped_index(ignore_index))


@backend.kernel("coo_matmul")
def _coo_matmul(data: Array, row: Array, col: Array, b: Array, *, out: Array, **_: Any) -> None:
    sum_by_key(b, row, col, data, out)


@backend.kernel("coo_matmul_backward")
def _coo_matmul_backward(
    dy: Array, data: Array, row: Array, col: Array, b: Array, *, out: Any, **_: Any
) -> None:
    ddata, db = out
    if ddata is not None and ddata.size:
        arguments = dy, row, b, col, ddata, _entries(dy, row, b, col)
        shape = ddata.size, b.shape[-1], 1
        launch_lines(_module, "dot_rows", *arguments, dtype=b.dtype, shape=shape)
    sum_by_key(dy, col, row, data, db)
