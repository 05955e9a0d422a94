"""Calls on Dask arrays, which run block by block along the batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..core.abstract_eval import abstract_eval, stand_in
from ..core.arrays import PYTHON_VALUES, Array, DType, Spec, as_array, is_cupy, to_host
from ..core.definition import Arguments, Definition
from ..core.op import Op
from ..core.snapshot import snapshot
from ..core.tree import leaves, map_leaves

Chunks = tuple[int, ...]


def _is_lazy(value: Any) -> bool:
    return isinstance(value, da.Array)


def _beside(like: Array, name: str, value: Any, dtype: DType | None = None) -> Array:
    """Return an argument as an array. A list goes to the device of `like`, and takes `dtype`."""
    array = as_array(name, value)
    return np.asarray(array, dtype, like=like) if type(value) in PYTHON_VALUES else array


def _batch_chunks(definition: Definition, named: Arguments) -> Chunks:
    """Return the chunks of the batch, refusing any Dask array that cannot be split by them."""
    lazy = [(name, array) for name, array in definition.each_array(named) if _is_lazy(array)]
    for name, array in lazy:
        able = (
            "" if definition.mutates or definition.forward else " and ".join(definition.per_sample)
        )
        if not able or name not in definition.per_sample:
            why = f"only {able} can be" if able else "the op does not treat samples one by one"
            raise TypeError(f"{name} is a Dask array, but {why}: use .compute()")
        if not array.ndim or any(len(chunks) > 1 for chunks in array.chunks[1:]):
            raise ValueError(
                f"{name} has chunks {array.chunks}, but must be split along axis 0 alone: use "
                f".rechunk({('auto', *[-1] * (array.ndim - 1))})"
            )
        if np.isnan(array.shape).any():
            raise ValueError(f"{name} has chunks of unknown size: use .compute_chunk_sizes()")
        if array.chunks[0] != lazy[0][1].chunks[0]:
            raise ValueError(
                f"{name} has chunks {array.chunks[0]} on axis 0, but {lazy[0][0]} has "
                f"{lazy[0][1].chunks[0]}: use .rechunk()"
            )
    return tuple(lazy[0][1].chunks[0])


def _route(
    definition: Definition, named: Arguments, chunks: Chunks, like: Array
) -> tuple[Arguments, Chunks, Array]:
    """Sort the regions by block. Returns them, how many each block has, and their order."""
    rows = {
        name: _beside(like, name, named[name])
        for name in definition.per_region
        if named[name] is not None
    }
    index, count = definition.per_region[0], len(next(iter(rows.values())))
    images = to_host(rows[index]).astype(np.int64) if index in rows else np.zeros(count, np.int64)
    ends = np.cumsum(chunks)
    blocks = np.searchsorted(ends, images, side="right")
    order = np.argsort(blocks, kind="stable")
    if index in rows:
        rows[index] = np.asarray(images - (ends - chunks)[blocks], like=rows[index])
    counts = tuple(np.bincount(blocks, minlength=len(chunks)).tolist())
    return {name: array[order] for name, array in rows.items()}, counts, order


def _run_block(op: Op[..., Any], fixed: Arguments, names: list[str], *blocks: Any) -> Any:
    """Run the op with each block as the argument of its name, or as the next item of that."""
    arguments = dict(fixed)
    for name, block in zip(names, blocks, strict=True):
        while isinstance(block, list):  # Dask nests a block in a list for each of its other axes.
            (block,) = block
        listed = name in op._definition.lists
        arguments[name] = [*arguments.get(name, []), block] if listed else block
    return op(**arguments)


def _nth_leaf(result: Any, number: int) -> Array:
    return leaves(result)[number]


def call(op: Op[..., Any], arrays: Sequence[Any], out: Any, options: Arguments) -> Any:
    """Check a call as far as can be done without computing, and return its result as Dask's."""
    if out is not None:
        raise TypeError("out cannot be given with a Dask array: use dask.array.store")
    definition = op._definition
    named = dict(zip(definition.arrays, arrays, strict=True))
    counts = chunks = _batch_chunks(definition, named)
    meta = next(array._meta for _, array in definition.each_array(named) if _is_lazy(array))

    def form(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(map(_is_lazy, value)):
            return list(map(form, value))
        return stand_in(value.shape, value.dtype) if _is_lazy(value) or is_cupy(value) else value

    checked = abstract_eval(definition, list(map(form, arrays)), options)
    split, order = _per_sample(definition, named, checked.specs, sum(chunks), meta), None
    pieces = [(name, array, chunks) for name, array in definition.each_array(split)]
    if definition.per_region:
        if definition.check_values:
            regions = {
                n: map_leaves(lambda _, n=n: to_host(as_array(n, named[n])), checked.specs[n])
                for n in definition.per_region
            }
            forms = {name: form(value) for name, value in named.items()}
            definition.check_values(forms | regions | checked.options)
        routed, counts, order = _route(definition, named, chunks, meta)
        pieces += [(name, array, counts) for name, array in routed.items()]

    indexed: list[Any] = []
    other_axes = itertools.count(1)
    for _, array, sizes in pieces:
        if not _is_lazy(array):
            array = da.from_array(array, (sizes, *array.shape[1:]), name=False)
        indexed += [array, (0, *itertools.islice(other_axes, array.ndim - 1))]
    names = [name for name, _, _ in pieces]
    fixed = {name: value for name, value in named.items() if name not in names} | snapshot(options)
    results = da.blockwise(
        *(_run_block, (0,), op, None, dask.delayed(fixed, traverse=False), None, names, None),
        *indexed,
        adjust_chunks={0: counts},
        align_arrays=False,
        meta=np.empty(0, object),
        token=definition.qualified_name,
    )
    if order is not None:  # A block with no region is never computed.
        needed = np.flatnonzero(counts).tolist() or [0]
        results, counts = results.blocks[needed], tuple(counts[block] for block in needed)
    numbers = itertools.count()

    def assemble(spec: Spec) -> Any:
        result = results.map_blocks(
            _nth_leaf,
            next(numbers),
            chunks=(counts, *((size,) for size in spec.shape[1:])),
            new_axis=list(range(1, spec.ndim)),
            meta=np.empty_like(meta, spec.dtype, shape=(0,) * spec.ndim),
        )
        return result if order is None or (np.diff(order) > 0).all() else result[np.argsort(order)]

    return map_leaves(assemble, checked.outputs)


def _per_sample(
    definition: Definition, named: Arguments, specs: Arguments, batch: int, like: Array
) -> Arguments:
    """Return the arguments that have the batch as axis 0. The others broadcast against them."""
    rank = max(spec.ndim for name in definition.per_sample for spec in leaves(specs[name]))
    size = max(
        s.shape[0] for n in definition.per_sample for s in leaves(specs[n]) if s.ndim == rank
    )
    # Of the built-in ops, only the elementwise ones broadcast. Another's arrays can differ in rank.
    broadcasts = definition.elementwise or not definition.built_in
    whole = rank, batch
    split: Arguments = {}
    for name in definition.per_sample:
        value, spec = named[name], specs[name]
        if name in definition.lists:
            split[name] = [a if _is_lazy(a) else _beside(like, name, a) for a in value]
        elif broadcasts and _is_lazy(value) and (spec.ndim, batch) != (rank, size):
            raise ValueError(
                f"{name} is a Dask array of shape {spec.shape}, but it is broadcast along the "
                "result's axis 0: use .compute()"
            )
        elif _is_lazy(value):
            split[name] = value
        elif value is not None and (not broadcasts or (spec.ndim, *spec.shape[:1]) == whole):
            split[name] = _beside(like, name, value, spec.dtype)
    return split
