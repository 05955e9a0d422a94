"""The CPU's primitives for the CTC loss and decoder."""

import numpy as np

from ..core.arrays import Array
from ..lowering.common.reductions import Divisor, Reductions
from ..lowering.ctc import Ctc, Inputs
from .builds import backend, kernels
from .common.reductions import reductions
from .threads import threads_for

_WIDE_UNIT = 2.0**64  # In which no sum of float64s overflows.


def _run(inputs: Inputs, blank: int, per_item: Array, dlogits: Array) -> None:
    logits, labels = inputs[:2]
    threads = threads_for(logits.size + 8 * len(logits) * labels.size)
    kernels[logits.dtype].ctc_loss(*inputs, blank, per_item, per_item.size > 1, dlogits, threads)


class _WideReductions(Reductions):
    """A masked class can give several items the largest finite loss, whose mean is finite too."""

    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        reductions.write_loss(losses, out, divisor)
        if divisor != 1 and out.item() == np.inf:
            with np.errstate(all="ignore"):
                out[...] = np.mean(losses / _WIDE_UNIT) * _WIDE_UNIT

    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        return reductions.shares_of(dy, divisor)


class _Ctc(Ctc):
    def item_losses(self, inputs: Inputs, blank: int, zero_infinity: bool, losses: Array) -> None:
        _run(inputs, blank, losses, None)
        if zero_infinity:
            losses[losses == np.inf] = 0

    def gradient(self, inputs: Inputs, blank: int, shares: Array, dlogits: Array) -> None:
        _run(inputs, blank, shares, dlogits)

    def pad_labels(self, logits: Array, joined: Array, label_lengths: Array, most: int) -> Array:
        columns = min(int(label_lengths.max(initial=0)), most)
        lengths = label_lengths.astype(np.int64).clip(0, len(joined))
        places = (lengths.cumsum() - lengths)[:, None] + np.arange(columns)
        return joined[places.clip(0, len(joined) - 1)]

    def decode(
        self, logits: Array, input_lengths: Array, blank: int, labels: Array, lengths: Array
    ) -> None:
        threads = threads_for(logits.size)
        kernels[logits.dtype].ctc_greedy_decode(
            logits, input_lengths, blank, labels, lengths, threads
        )


_Ctc(_WideReductions()).bind(backend)
