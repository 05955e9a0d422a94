"""Binds negative sampling and the hierarchical softmax to cuda/sampled_loss.cu."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.decisions import Decisions, bind_decisions
from .common import WARP, backend, blocks_for, is_wide, scratch
from .lookups import real_dtype, sum_by_key, sum_sorted
from .module import SOURCES, CudaModule
from .reductions import shares_of, write_loss

_module = CudaModule(SOURCES / "sampled_loss.cu")


def _decide(kernel: str, x: Array, weight: Array, decisions: Decisions, *arguments: Any) -> None:
    rows, signs, firsts, counts, _ = decisions
    _module.launch(
        kernel,
        *(x, weight, rows, signs, firsts, counts, *arguments),
        (*x.shape, len(weight), is_wide(rows)),
        template=(x.dtype,),
        blocks=blocks_for(len(x) * WARP),
    )


def _loss(x: Array, weight: Array, decisions: Decisions, out: Array) -> None:
    losses = scratch(x, len(x), np.float64)
    _decide("sum_losses", x, weight, decisions, losses)
    write_loss(losses, out, decisions.divisor)


def _gradients(dy: Array, x: Array, weight: Array, decisions: Decisions, out: Any) -> None:
    # Only the device knows how long the labels' paths are, so for those the host has to wait.
    room = decisions.rows.size if decisions.signs is None else int(decisions.counts.sum())
    items, rows, slopes = (scratch(x, room, dtype) for dtype in ("i8", "i8", real_dtype(x)))
    # The room that ignored items leave is at the end, and must belong to no item.
    items.fill(len(x))
    rows.fill(-1)
    lists = decisions.counts.cumsum(), items, rows, slopes
    _decide("list_slopes", x, weight, decisions, *shares_of(dy, decisions.divisor), *lists)
    dx, dweight = out
    sum_sorted(weight, items, rows, slopes, dx)
    sum_by_key(x, rows, items, slopes, dweight)


bind_decisions(backend, _loss, _gradients)
