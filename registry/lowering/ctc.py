"""The CTC loss and its greedy decoder."""

from abc import abstractmethod
from typing import Any, TypeAlias

import numpy as np

from ..core.arrays import Array
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.reductions import Reductions

Inputs: TypeAlias = tuple[Array, ...]
"""`(logits, labels, input_lengths, label_lengths)`. Either of the lengths may be None."""


class Ctc(Lowering):
    """The family's kernels."""

    def __init__(self, reductions: Reductions) -> None:
        self._reductions = reductions

    @abstractmethod
    def item_losses(self, inputs: Inputs, blank: int, zero_infinity: bool, losses: Array) -> None:
        """Fill `losses` with a float64 for each item. Any of the arrays may be empty."""

    @abstractmethod
    def gradient(self, inputs: Inputs, blank: int, shares: Array, dlogits: Array) -> None:
        """Fill `dlogits`, given the gradients of the items' losses."""

    @abstractmethod
    def decode(
        self, logits: Array, input_lengths: Array, blank: int, labels: Array, lengths: Array
    ) -> None:
        """Fill `labels` and `lengths` as the op does. Any of the arrays may be empty."""

    @serves("ctc_loss")
    def _loss(
        self, *inputs: Array, out: Array, blank: int, reduction: str, zero_infinity: bool
    ) -> None:
        items = inputs[0].shape[1]
        losses = scratch(out, items, np.float64)
        self.item_losses(inputs, blank, zero_infinity, losses)
        self._reductions.write_loss(losses, out, items if reduction == "mean" else 1)

    @serves("ctc_loss_backward")
    def _loss_backward(
        self, dy: Array, *inputs: Array, out: Array, blank: int, reduction: str, **_: Any
    ) -> None:
        if out.size:
            shares = self._reductions.shares_of(dy, out.shape[1] if reduction == "mean" else 1)
            self.gradient(inputs, blank, shares, out)

    @serves("ctc_greedy_decode")
    def _greedy_decode(self, logits: Array, input_lengths: Array, *, out: Any, blank: int) -> None:
        self.decode(logits, input_lengths, blank, *out)
