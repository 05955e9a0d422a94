"""Which Dask arrays an op can take, and how their chunks divide an axis."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from ...core.definition import Arguments, Definition

Chunks: TypeAlias = tuple[int, ...]


def is_lazy(value: Any) -> bool:
    """Tell a Dask array."""
    return isinstance(value, da.Array)


def ranges_of(chunks: Sequence[int]) -> list[range]:
    """Return the part of an axis that each chunk holds."""
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(chunks)])))


def tiles_over(cuts: Sequence[int], pixels: int, results: int, scale: Fraction) -> list[range]:
    """Divide an axis of the result, which has `scale` elements for each of the input's.

    The tiles follow the input's chunks, which meet at `cuts`, and are regular if those are.
    """
    places = [math.ceil(cut * scale) for cut in cuts]
    if any(places[:1]) and list(cuts) == list(range(cuts[0], pixels, cuts[0])):
        places = list(range(0, results, places[0]))
    inner = sorted({place for place in places if 0 < place < results})
    return list(itertools.starmap(range, itertools.pairwise([0, *inner, results])))


def check_chunks(
    definition: Definition, named: Arguments, options: Arguments, can_tile: bool
) -> bool:
    """Refuse any Dask array that the op cannot take. Tell whether any has spatial chunks."""
    lazy = [(name, array) for name, array in definition.each_array(named) if is_lazy(array)]
    able = () if definition.mutates or definition.forward else definition.per_sample
    is_last = options.get("channels_last", definition.options.get("channels_last"))
    for name, array in lazy:
        if name not in able:
            why = f"only {' and '.join(able)} can be"
            why = why if able else "the op does not treat samples one by one"
            raise TypeError(f"{name} is a Dask array, but {why}: use .compute()")
        if can_tile and array.ndim > 2:
            _check_channels(name, array, array.ndim - 1 if is_last else 1)
        elif not array.ndim or _is_tiled(array):
            remedy = "the op through .map_blocks(), or " * definition.elementwise
            raise ValueError(
                f"{name} has chunks {array.chunksize}, but must be split along axis 0 alone: use "
                f"{remedy}.rechunk({('auto', *[-1] * (array.ndim - 1))})"
            )
        if np.isnan(array.shape).any():
            raise ValueError(f"{name} has chunks of unknown size: use .compute_chunk_sizes()")
    if any(_is_tiled(array) for _, array in lazy):
        return True
    for name, array in lazy:
        if array.chunks[0] != lazy[0][1].chunks[0]:
            raise ValueError(
                f"{name} has chunks {array.chunks[0]} on axis 0, but {lazy[0][0]} has "
                f"{lazy[0][1].chunks[0]}: use .rechunk()"
            )
    return False


def _is_tiled(array: Any) -> bool:
    return any(len(chunks) > 1 for chunks in array.chunks[1:])


def _check_channels(name: str, array: Any, axis: int) -> None:
    if len(array.chunks[axis]) > 1:
        raise ValueError(
            f"{name} has chunks {array.chunks[axis]} on axis {axis}, but its channels must be in "
            f"one chunk: use .rechunk({ {axis: -1} })"
        )
