"""The CPU's primitives for negative sampling and the hierarchical softmax."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.sampled_loss import SampledLoss, Samples, Terms
from ..ops.common.index_checks import other_than
from .builds import backend, kernels
from .common.reductions import reductions
from .lookups import lookups
from .threads import threads_for


class _Ranges(NamedTuple):
    """Item `i` is scored against the table's `rows[firsts[i]:firsts[i] + counts[i]]`.

    Attributes:
        rows: As the caller gave them, so the kernel must bound them.
        signs: Beside `rows`, as int8; None if each item's first is +1, and its others -1.
        firsts: int64. With `counts`, it stays within `rows` whatever the caller's arrays hold.
        counts: int64.
    """

    rows: Array
    signs: Array
    firsts: Array
    counts: Array


def _ranges_of(terms: Terms) -> _Ranges:
    if isinstance(terms, Samples):
        batch, each = terms.rows.shape
        kept = other_than(terms.rows[:, 0], terms.ignore_index).astype(np.int64)
        return _Ranges(terms.rows, None, each * np.arange(batch, dtype=np.int64), each * kept)
    labels, rows, codes, begins = terms
    classes = len(begins) - 1
    starts = labels.astype(np.int64).clip(0, classes)
    firsts, lasts = (
        begins[at].astype(np.int64).clip(0, len(rows))
        for at in (starts, (starts + 1).clip(0, classes))
    )
    signs, counts = codes.astype(np.int8, copy=False), (lasts - firsts).clip(0, len(rows))
    return _Ranges(rows, signs, firsts, counts)


def _run(x: Array, weight: Array, ranges: _Ranges, per_item: Array, lists: Sequence[Array]) -> None:
    threads = threads_for(int(ranges.counts.sum()) * x.shape[1])
    kernels[x.dtype].sampled_loss(x, weight, *ranges, per_item, per_item.size > 1, *lists, threads)


class _SampledLoss(SampledLoss):
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        _run(x, weight, _ranges_of(terms), losses, [None] * 4)

    def list_slopes(
        self, x: Array, weight: Array, terms: Terms, shares: Array, dx: Array
    ) -> Sequence[Array]:
        ranges = _ranges_of(terms)
        total = int(ranges.counts.sum())
        items, rows = np.empty((2, total), np.int64)
        slopes = np.empty(total, arithmetic_dtype(x.dtype))
        _run(x, weight, ranges, shares, (ranges.counts.cumsum(), items, rows, slopes))
        if dx is not None and dx.size:
            lookups.sum_by_key(weight, items, rows, slopes, dx)
        return items, rows, slopes


_SampledLoss(reductions, lookups).bind(backend)
