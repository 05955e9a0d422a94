"""The CPU's primitive for resizing and adaptive pooling, and its caches of tables."""

import functools
import itertools

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import DType, arithmetic_dtype
from ..lowering.common.scalings import Table, spacing_of, table_bytes
from ..lowering.resizing import Resampling, Resizing
from .builds import backend, kernels
from .threads import threads_for

_SMALL_TABLE, _LARGE_TABLE = 128 << 10, 8 << 20  # Bytes. An image's are small.
_WORK_PER_WEIGHT = 32  # In elements moved, as `threads_for` counts.


def _build(table: Table, dtype: DType) -> tuple[Array, Array]:
    """Return each row's run of taps, and their weights."""
    runs = np.empty((table.rows, 2), np.int64)
    weights = np.empty((table.rows, table.pitch), arithmetic_dtype(dtype))
    threads = threads_for(_WORK_PER_WEIGHT * weights.size)
    kernels[dtype].fill_resizing_table(table, runs, weights, threads)
    return runs, weights


_small_table = functools.lru_cache(maxsize=64)(_build)
_large_table = functools.lru_cache(maxsize=2)(_build)


def _filled(table: Table, dtype: DType) -> tuple[Array, Array]:
    size = table_bytes(table.rows, table.pitch)
    find = (
        _small_table if size <= _SMALL_TABLE else _large_table if size <= _LARGE_TABLE else _build
    )
    return find(table, dtype)


def _suits_dot_products(table: Table) -> bool:
    """Tell whether runs are long, few or far apart. That decides bits, so windows have no say."""
    rows = table.scaling.pixels if table.adjoint else table.scaling.results
    return bool(table.pitch > (64 if rows >= 8 else 7) or spacing_of(table) > table.pitch + 8)


class _Resizing(Resizing):
    def resample(self, source: Array, target: Array, plan: Resampling) -> None:
        dtype, firsts = source.dtype, [sections[0] for sections in plan.sections]
        dots = plan.source[-1] == 1 and _suits_dot_products(firsts[-1])
        threads = threads_for(source.size + target.size)
        for tables in itertools.product(*plan.sections):
            runs, weights = map(list, zip(*[_filled(t, dtype) for t in tables], strict=True))
            corner = tuple([t.first_row - f.first_row for t, f in zip(tables, firsts, strict=True)])
            shapes = plan.source, plan.target
            kernels[dtype].resample(
                source, target, *shapes, corner, runs, weights, plan.order, dots, threads
            )


primitives = _Resizing()
primitives.bind(backend)
