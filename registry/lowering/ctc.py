"""The CTC loss and its greedy decoder."""

from abc import abstractmethod
from typing import Any, TypeAlias

import numpy as np

from ..core.arrays import Array
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.reductions import Reductions

Inputs: TypeAlias = tuple[Array, ...]
"""`(logits, labels, input_lengths, label_lengths)`. Either of the lengths may be None.

A primitive always gets `labels` with a row for each item.
"""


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

    @abstractmethod
    def pad_labels(self, logits: Array, joined: Array, label_lengths: Array, most: int) -> Array:
        """Give each joined target a row, cut to `most` labels. The lengths may be unchecked."""

    @serves("ctc_loss")
    def _loss(
        self, *inputs: Array, out: Array, blank: int, reduction: str, zero_infinity: bool
    ) -> None:
        items = inputs[0].shape[1]
        losses = scratch(out, items, np.float64)
        self.item_losses(self._padded(*inputs), blank, zero_infinity, losses)
        self._reductions.write_loss(losses, out, items if reduction == "mean" else 1)

    @serves("ctc_loss_backward")
    def _loss_backward(
        self, dy: Array, *inputs: Array, out: Array, blank: int, reduction: str, **_: Any
    ) -> None:
        if out.size:
            shares = self._reductions.shares_of(dy, out.shape[1] if reduction == "mean" else 1)
            self.gradient(self._padded(*inputs), blank, shares, out)

    @serves("ctc_greedy_decode")
    def _greedy_decode(self, logits: Array, input_lengths: Array, *, out: Any, blank: int) -> None:
        self.decode(logits, input_lengths, blank, *out)

    def _padded(
        self, logits: Array, labels: Array, input_lengths: Array, label_lengths: Array
    ) -> Inputs:
        """Give each target a row, if they are joined."""
        if labels.ndim == 1:
            # Cut to one label more than there are steps, a longer target is still impossible.
            most = min(len(labels), len(logits) + 1)
            labels = self.pad_labels(logits, labels, label_lengths, most)
        return logits, labels, input_lengths, label_lengths
