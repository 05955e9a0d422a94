"""Summing an array over some of its axes, as the gradient of a bias or of any broadcast needs."""

import itertools
import math

import numpy as np

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...ops.common.layout import around_axis
from ..module import CudaModule
from .division import denominator
from .launching import BLOCK, ENOUGH_BLOCKS, WARP, blocks_for, index_dtype, power_of_two_from

_module = CudaModule(SOURCES / "common/sums.cu")
_SUMS = Struct("common/sums.cu", "Sums")
_PER_THREAD = 8  # Terms: as many as a thread loads at once.
_SHORTEST_PART = 4 * _PER_THREAD  # Terms for each thread. Fewer would not pay for a second launch.


def sum_into(terms: Array, out: Array) -> None:
    """Fill `out` with the sums over the axes on which it has size 1. It has `terms`' rank."""
    if not terms.size:
        out.fill(0)
        return
    axes = [
        (size, kept == 1) for size, kept in zip(terms.shape, out.shape, strict=True) if size > 1
    ]
    # Runs of axes are merged, so that sizes are kept and summed in turn, the last being summed.
    sizes = [math.prod(n for n, _ in run) for _, run in itertools.groupby(axes, lambda a: a[1])]
    sizes = [1, 1, 1, 1, *sizes] + [1] * (not axes or not axes[-1][1])
    *leading, rows, middle, columns = sizes
    outer = math.prod(leading)
    if outer * middle == out.size:
        _sum_axes(terms, out, outer, rows, middle, columns)
        return
    partial = scratch(terms, (*leading, middle), np.float64)
    _sum_axes(terms, partial, outer, rows, middle, columns)
    kept = [1 if (len(leading) - axis) % 2 == 0 else size for axis, size in enumerate(leading)]
    sum_into(partial, out.reshape(*kept, middle))


def sum_channels(terms: Array, out: Array, channels_last: bool) -> None:
    """Fill `out` with the sum of each channel of an array in either layout."""
    shape = around_axis(terms.shape, terms.ndim - 1 if channels_last else 1)
    sum_into(terms.reshape(shape), out.reshape(1, -1, 1))


def _sum_axes(terms: Array, out: Array, outer: int, rows: int, middle: int, columns: int) -> None:
    count, length = outer * middle, rows * columns
    along = min(power_of_two_from(blocks_for(length, _PER_THREAD)), BLOCK)
    # Neighbouring threads share a sum if its terms are neighbours, and otherwise take one each.
    shared = columns >= middle or columns >= WARP
    if not shared:
        along = min(along, BLOCK // min(power_of_two_from(middle), WARP))
    across = BLOCK // along
    groups = blocks_for(count, across)
    per_part = max(blocks_for(length, blocks_for(ENOUGH_BLOCKS, groups)), along * _SHORTEST_PART)
    parts = blocks_for(length, per_part)
    sums = out if parts == 1 else scratch(terms, (parts, count), np.float64)
    shape = _SUMS(
        count=count,
        terms=length,
        rows=rows,
        middle=denominator(middle),
        columns=denominator(columns),
        parts=parts,
        terms_per_part=per_part,
        across=across,
        along=along,
        spacing=1 if shared else across,
    )
    template = terms.dtype, sums.dtype, index_dtype(terms.size)
    _module.launch("sum_axes", terms, sums, shape, template=template, blocks=groups * parts)
    if parts > 1:
        _sum_axes(sums, out, 1, parts, count, 1)
