"""The GPU's primitives for embeddings and sparse products."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import module_of, scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.lookups import Lookups, as_tables
from .common.launching import backend, blocks_for, float_number, index_dtype, is_wide
from .common.reduce import launch_lines
from .common.vectors import word_size
from .module import CudaModule

_module = CudaModule(SOURCES / "lookups.cu")
_PICKING = Struct("lookups.cu", "Picking")
_ENTRIES = Struct("lookups.cu", "Entries")
_COLUMNS = 4  # As in lookups.cu.
_LEAST_FAN = 32  # Terms to a chunk. Fewer would take more launches, and more make threads wait.


def move_rows(source: Array, indices: Array, target: Array, ignored: int, scatters: bool) -> None:
    """Pick rows as `Lookups.pick` does or, if it `scatters`, send each to its index."""
    _, count, width = target.shape
    size = word_size(width * target.itemsize, source, target)
    job = _PICKING(
        count=count,
        rows=source.shape[1],
        row_words=width * target.itemsize // size,
        word_size=size,
        wide=is_wide(indices),
        ignored=ignored,
    )
    words = target.nbytes // size
    _module.launch(
        "gather_rows", source, indices, target, words, scatters, job, blocks=blocks_for(words)
    )


def _entries(keyed: Array, keys: Array, picked: Array, picks: Array, ignored: int = -1) -> Any:
    sets, key_rows, _ = as_tables(keyed).shape
    return _ENTRIES(
        sets=sets,
        count=keys.size // sets,
        key_rows=key_rows,
        pick_rows=picked.shape[-2],
        wide_keys=is_wide(keys),
        wide_picks=is_wide(picks),
        ignored=ignored,
    )


class _Lookups(Lookups):
    def pick(self, source: Array, indices: Array, target: Array, ignored: int = -1) -> None:
        move_rows(source, indices, target, ignored, scatters=False)

    def sum_by_key(
        self,
        source: Array,
        keys: Array,
        picks: Array,
        weights: Array,
        target: Array,
        ignored: int = -1,
    ) -> None:
        if not keys.size:
            target.fill(0)
            return
        entries, blocks = _entries(target, keys, source, picks, ignored), blocks_for(keys.size)
        numbers = scratch(keys, keys.size, index_dtype(target.size // target.shape[-1]))
        _module.launch(
            "make_sort_keys",
            keys,
            picks,
            numbers,
            entries,
            template=(numbers.dtype,),
            blocks=blocks,
        )
        order = module_of(keys).argsort(numbers, kind="stable")
        real = arithmetic_dtype(target.dtype)
        sorted_keys, sorted_picks, sorted_weights = (
            scratch(keys, keys.size, dtype) for dtype in ("i8", "i8", real)
        )
        _module.launch(
            "sort_entries",
            *(keys, picks, weights, 0 if weights is None else float_number(weights.dtype), order),
            *(sorted_keys, sorted_picks, sorted_weights, entries),
            template=(real,),
            blocks=blocks,
        )
        self.sum_sorted(source, sorted_keys, sorted_picks, sorted_weights, target)

    def sum_sorted(
        self, source: Array, keys: Array, picks: Array, weights: Array, target: Array
    ) -> None:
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

    def dot_rows(
        self, keyed: Array, keys: Array, picked: Array, picks: Array, products: Array
    ) -> None:
        arguments = keyed, keys, picked, picks, products, _entries(keyed, keys, picked, picks)
        shape = products.size, picked.shape[-1], 1
        launch_lines(_module, "dot_rows", *arguments, dtype=picked.dtype, shape=shape)


lookups = _Lookups()
lookups.bind(backend)
