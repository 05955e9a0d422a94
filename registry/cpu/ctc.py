"""Binds the CTC loss and decoder to pyx/ctc.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from .builds import Family, backend
from .reductions import shares_of, write_loss
from .threads import threads_for

_compiled = Family("ctc")


def _align(arrays: tuple[Array, ...], blank: int, per_item: Array, dlogits: Array) -> None:
    logits, labels = arrays[:2]
    threads = threads_for(logits.size + 8 * len(logits) * labels.size)
    _compiled[logits.dtype].loss(*arrays, blank, per_item, dlogits, threads)


@backend.kernel("ctc_loss")
def _ctc_loss(*arrays: Array, out: Array, blank: int, reduction: str, zero_infinity: bool) -> None:
    losses = np.empty(arrays[0].shape[1])
    _align(arrays, blank, losses, None)
    if zero_infinity:
        losses[losses == np.inf] = 0
    write_loss(losses, out, len(losses) if reduction == "mean" else 1)


@backend.kernel("ctc_loss_backward")
def _ctc_loss_backward(
    dy: Array, *arrays: Array, out: Array, blank: int, reduction: str, **_: Any
) -> None:
    _align(arrays, blank, shares_of(dy, out.shape[1] if reduction == "mean" else 1), out)


@backend.kernel("ctc_greedy_decode")
def _ctc_greedy_decode(logits: Array, input_lengths: Array, *, out: Any, blank: int) -> None:
    _compiled[logits.dtype].decode(logits, input_lengths, blank, *out, threads_for(logits.size))
