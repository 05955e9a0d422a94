"""The GPU's primitives for embeddings and sparse products."""

from typing import Any

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.lookups import Lookups, as_tables
from .common.launching import backend, blocks_for, float_number, is_wide
from .common.reduce import launch_lines
from .common.sort import KeySort
from .common.sum_tree import SumTree
from .common.vectors import vector_width, word_size
from .module import CudaModule

_module = CudaModule(SOURCES / "lookups.cu")
_PICKING = Struct("lookups.cu", "Picking")
_ENTRIES = Struct("lookups.cu", "Entries")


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


def _sum_sorted(
    source: Array, keys: Array, starts: Array, picks: Array, weights: Array, target: Array
) -> None:
    count, width, rows = keys.size, target.shape[-1], starts.size - 1
    # The chunks' sums must take no more memory than the arrays do.
    chunks = SumTree(weights, count, width, room=count + source.size + target.size)
    columns = vector_width(width, source, target, chunks.levels)
    template, threads = (target.dtype, keys.dtype, columns), width // columns
    tree = chunks.struct(threads)
    for below, level, span_bits in chunks.from_below():
        _module.launch(
            "sum_chunks",
            *(source, keys, picks, weights, below, level, span_bits, tree),
            template=template,
            blocks=blocks_for(len(level) * threads),
        )
    _module.launch(
        "sum_rows",
        *(source, starts, picks, weights, chunks.levels, target, rows, tree),
        template=template,
        blocks=blocks_for(rows * threads),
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
        entries, count = _entries(target, keys, source, picks, ignored), keys.size
        rows, real = target.size // target.shape[-1], arithmetic_dtype(target.dtype)
        sort = KeySort(keys, count, rows, count + source.size + target.size)
        _module.launch(
            "list_sort_keys",
            *(keys, picks, sort.keys, sort.counts, entries, sort.sorting),
            template=(sort.dtype,),
            blocks=sort.blocks,
        )
        sorted_keys, order = sort.run()
        starts = scratch(keys, rows + 1, sort.dtype)
        lined_up = scratch(keys, count, sort.dtype), scratch(keys, count, real)
        _module.launch(
            "line_up_entries",
            *(keys, picks, weights, 0 if weights is None else float_number(weights.dtype)),
            *(sorted_keys, order, starts, *lined_up, entries),
            template=(real, sort.dtype),
            blocks=blocks_for(rows + 1 + count),
        )
        _sum_sorted(source, sorted_keys, starts, *lined_up, target)

    def dot_rows(
        self, keyed: Array, keys: Array, picked: Array, picks: Array, products: Array
    ) -> None:
        arguments = keyed, keys, picked, picks, products, _entries(keyed, keys, picked, picks)
        shape = products.size, picked.shape[-1], 1
        launch_lines(_module, "dot_rows", *arguments, dtype=picked.dtype, shape=shape)


lookups = _Lookups()
lookups.bind(backend)
