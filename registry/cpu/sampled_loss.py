"""The CPU's primitives for negative sampling and the hierarchical softmax."""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.sampled_loss import SampledLoss, Terms
from .builds import backend, kernels
from .common.reductions import reductions
from .lookups import lookups
from .threads import threads_for


def _run(x: Array, weight: Array, terms: Terms, per_item: Array, lists: Sequence[Array]) -> None:
    threads = threads_for(int(terms.counts.sum()) * x.shape[1])
    kernels[x.dtype].sampled_loss(x, weight, *terms, per_item, per_item.size > 1, *lists, threads)


class _SampledLoss(SampledLoss):
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        _run(x, weight, terms, losses, [None] * 4)

    def list_slopes(self, x: Array, weight: Array, terms: Terms, shares: Array) -> Sequence[Array]:
        total = int(terms.counts.sum())
        items, rows = np.empty((2, total), np.int64)
        slopes = np.empty(total, arithmetic_dtype(x.dtype))
        _run(x, weight, terms, shares, (terms.counts.cumsum(), items, rows, slopes))
        return items, rows, slopes


_SampledLoss(reductions, lookups).bind(backend)
