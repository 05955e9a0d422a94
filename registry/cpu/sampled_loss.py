"""Binds negative sampling and the hierarchical softmax to pyx/sampled.pxi."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.decisions import Decisions, bind_decisions
from .builds import backend
from .lookups import compiled, sum_by_key
from .reductions import shares_of, write_loss
from .threads import threads_for


def _decide(x: Array, weight: Array, decisions: Decisions, per_item: Array, lists: Any) -> None:
    rows, signs, firsts, counts, _ = decisions
    threads = threads_for(int(counts.sum()) * x.shape[1])
    compiled[x.dtype].decide(x, weight, rows, signs, firsts, counts, per_item, lists, threads)


def _loss(x: Array, weight: Array, decisions: Decisions, out: Array) -> None:
    losses = np.empty(len(x))
    _decide(x, weight, decisions, losses, None)
    write_loss(losses, out, decisions.divisor)


def _gradients(dy: Array, x: Array, weight: Array, decisions: Decisions, out: Any) -> None:
    total = int(decisions.counts.sum())
    items, rows = np.empty((2, total), np.int64)
    slopes = np.empty(total, np.promote_types(x.dtype, np.float32))
    lists = decisions.counts.cumsum(), items, rows, slopes
    _decide(x, weight, decisions, shares_of(dy, decisions.divisor), lists)
    dx, dweight = out
    sum_by_key(weight, items, rows, slopes, dx)
    sum_by_key(x, rows, items, slopes, dweight)


bind_decisions(backend, _loss, _gradients)
