"""The CPU's primitive for resizing and adaptive pooling, and its caches of tables."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import DType, arithmetic_dtype
from ..lowering.common.scalings import Table, spacing_of, table_bytes
from ..lowering.resizing import Resampling, Resizing
from .builds import backend, kernels
from .threads import threads_for

_SMALL_TABLES = 256 << 10  # Bytes, for all the axes. Those of images are small.
_LARGE_TABLE = 8 << 20
_WORK_PER_WEIGHT = 32  # In elements moved, as `threads_for` counts.


def _build(table: Table, dtype: DType) -> tuple[Array, Array]:
    """Return each row's run of taps, and their weights."""
    runs = np.empty((table.rows, 2), np.int64)
    weights = np.empty((table.rows, table.pitch), arithmetic_dtype(dtype))
    threads = threads_for(_WORK_PER_WEIGHT * weights.size)
    kernels[dtype].fill_resizing_table(table, runs, weights, threads)
    return runs, weights


_kept_table = functools.lru_cache(maxsize=3)(_build)


def _suits_dot_products(table: Table) -> bool:
    """Tell whether runs are long, few or far apart. That decides bits, so windows have no say."""
    rows = table.scaling.pixels if table.adjoint else table.scaling.results
    return bool(table.pitch > (64 if rows >= 8 else 7) or spacing_of(table) > table.pitch + 8)


def _calls(plan: Resampling, dtype: DType, small: bool) -> Iterator[tuple[Any, ...]]:
    """Yield the kernel's geometry and tables for each section. The latest large tables are kept."""
    firsts = [sections[0] for sections in plan.sections]
    dots = plan.source[-1] == 1 and _suits_dot_products(firsts[-1])
    for tables in itertools.product(*plan.sections):
        runs, weights = [], []
        for table in tables:
            keep = not small and table_bytes(table.rows, table.pitch) <= _LARGE_TABLE
            own_runs, own_weights = (_kept_table if keep else _build)(table, dtype)
            runs.append(own_runs)
            weights.append(own_weights)
        corner = tuple(t.first_row - f.first_row for t, f in zip(tables, firsts, strict=True))
        yield plan.source, plan.target, corner, runs, weights, plan.order, dots


@functools.lru_cache(maxsize=64)
def _kept_calls(plan: Resampling, dtype: DType) -> list[tuple[Any, ...]]:
    """Return them all if their tables are small, and otherwise none."""
    size = sum(table_bytes(t.rows, t.pitch) for sections in plan.sections for t in sections)
    return list(_calls(plan, dtype, True)) if size <= _SMALL_TABLES else []


class _Resizing(Resizing):
    def resample(self, source: Array, target: Array, plan: Resampling) -> None:
        dtype, threads = source.dtype, threads_for(source.size + target.size)
        for arguments in _kept_calls(plan, dtype) or _calls(plan, dtype, False):
            kernels[dtype].resample(source, target, *arguments, threads)


primitives = _Resizing()
primitives.bind(backend)
