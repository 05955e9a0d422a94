"""The CPU's primitives for negative sampling and the hierarchical softmax."""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.sampled_loss import SampledLoss, Terms
from .builds import Family, backend
from .common.reductions import reductions
from .lookups import lookups
from .threads import threads_for

_compiled = Family("lookups")


class _SampledLoss(SampledLoss):
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        threads = threads_for(int(terms.counts.sum()) * x.shape[1])
        _compiled[x.dtype].decide(x, weight, *terms, losses, None, threads)

    def list_slopes(self, x: Array, weight: Array, terms: Terms, shares: Array) -> Sequence[Array]:
        total = int(terms.counts.sum())
        items, rows = np.empty((2, total), np.int64)
        slopes = np.empty(total, arithmetic_dtype(x.dtype))
        lists = terms.counts.cumsum(), items, rows, slopes
        _compiled[x.dtype].decide(x, weight, *terms, shares, lists, threads_for(total * x.shape[1]))
        return items, rows, slopes


_SampledLoss(reductions, lookups).bind(backend)
