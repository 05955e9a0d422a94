"""The CPU's primitives for the CTC loss and decoder."""

import numpy as np

from ..core.arrays import Array
from ..lowering.ctc import Ctc, Inputs
from .builds import Family, backend
from .common.reductions import reductions
from .threads import threads_for

_compiled = Family("ctc")


def _threads(logits: Array, labels: Array) -> int:
    return threads_for(logits.size + 8 * len(logits) * labels.size)


class _Ctc(Ctc):
    def item_losses(self, inputs: Inputs, blank: int, zero_infinity: bool, losses: Array) -> None:
        _compiled[inputs[0].dtype].loss(*inputs, blank, losses, None, _threads(*inputs[:2]))
        if zero_infinity:
            losses[losses == np.inf] = 0

    def gradient(self, inputs: Inputs, blank: int, shares: Array, dlogits: Array) -> None:
        _compiled[dlogits.dtype].loss(*inputs, blank, shares, dlogits, _threads(*inputs[:2]))

    def decode(
        self, logits: Array, input_lengths: Array, blank: int, labels: Array, lengths: Array
    ) -> None:
        threads = threads_for(logits.size)
        _compiled[logits.dtype].decode(logits, input_lengths, blank, labels, lengths, threads)


_Ctc(reductions).bind(backend)
