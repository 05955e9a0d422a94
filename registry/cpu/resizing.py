"""The CPU's primitive for resizing and adaptive pooling, and its caches of tables."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import DType, arithmetic_dtype
from ..lowering.common.scalings import Table, spacing_of, table_bytes
from ..lowering.resizing import Resampling, Resizing
from .builds import backend, kernels
from .threads import threads_for

_SMALL_TABLES = 256 << 10  # Bytes, for all the axes. Those of images are small.
_LARGEST_KEPT = 8 << 20
_WORK_PER_WEIGHT = 32  # In elements moved, as `threads_for` counts.


def _build(table: Table, dtype: DType) -> tuple[Array, Array]:
    """Return each row's run of taps, and their weights."""
    runs = np.empty((table.rows, 2), np.int64)
    weights = np.empty((table.rows, table.pitch), arithmetic_dtype(dtype))
    threads = threads_for(_WORK_PER_WEIGHT * weights.size)
    kernels[dtype].fill_resizing_table(table, runs, weights, threads)
    return runs, weights


_kept_table = functools.lru_cache(maxsize=3)(_build)


def _large_table(table: Table, dtype: DType) -> tuple[Array, Array]:
    keep = table_bytes(table.rows, table.pitch) <= _LARGEST_KEPT
    return (_kept_table if keep else _build)(table, dtype)


def _suits_dot_products(table: Table) -> bool:
    """Tell whether runs are long, few or far apart. That decides bits, so windows have no say."""
    rows = table.scaling.pixels if table.adjoint else table.scaling.results
    return bool(table.pitch > (64 if rows >= 8 else 7) or spacing_of(table) > table.pitch + 8)


def _arguments(
    plan: Resampling, tables: Sequence[Table], dtype: DType, find: Callable[[Table, DType], Any]
) -> tuple[Any, ...]:
    """Return what the kernel needs, besides the arrays, to fill the rows of these tables."""
    firsts = [sections[0] for sections in plan.sections]
    corner = tuple(t.first_row - f.first_row for t, f in zip(tables, firsts, strict=True))
    runs, weights = map(list, zip(*(find(table, dtype) for table in tables), strict=True))
    dots = plan.source[-1] == 1 and _suits_dot_products(firsts[-1])
    return plan.source, plan.target, corner, runs, weights, plan.order, dots


@functools.lru_cache(maxsize=64)
def _small_arguments(plan: Resampling, dtype: DType) -> tuple[Any, ...] | None:
    """Return the arguments of a whole map, unless its tables are too large to keep many of."""
    tables = [table for sections in plan.sections for table in sections]
    size = sum(table_bytes(table.rows, table.pitch) for table in tables)
    is_small = size <= _SMALL_TABLES and len(tables) == len(plan.sections)
    return _arguments(plan, tables, dtype, _build) if is_small else None


class _Resizing(Resizing):
    def resample(self, source: Array, target: Array, plan: Resampling) -> None:
        dtype, threads = source.dtype, threads_for(source.size + target.size)
        kernel = kernels[dtype].resample
        if arguments := _small_arguments(plan, dtype):
            kernel(source, target, *arguments, threads)
            return
        for tables in itertools.product(*plan.sections):
            kernel(source, target, *_arguments(plan, tables, dtype, _large_table), threads)


primitives = _Resizing()
primitives.bind(backend)
