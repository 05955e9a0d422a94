"""Softmax, entropy and cross entropy."""

from abc import abstractmethod
from typing import Any, TypeAlias

import numpy as np

from ..core.arrays import Array
from .common.arrays import scratch, skipped_index
from .common.binding import Lowering, serves
from .common.reductions import Reductions, divisor_of

Inputs: TypeAlias = tuple[Array, ...]
"""`(logits, labels, class_weight)`. The last may be None, and the others may be empty."""


class Losses(Lowering):
    """The family's kernels."""

    def __init__(self, reductions: Reductions) -> None:
        self._reductions = reductions

    @abstractmethod
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        """Fill `out` with the softmax or its logarithm or, given `dy`, with that one's gradient."""

    @abstractmethod
    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        """Fill `out` with the entropy or, given `dy`, with its gradient."""

    @abstractmethod
    def item_losses(self, inputs: Inputs, ignored: int, losses: Array) -> None:
        """Fill `losses`, which may be empty, with each label's cross entropy as a float64."""

    @abstractmethod
    def gradient(self, inputs: Inputs, ignored: int, shares: Array, dlogits: Array) -> None:
        """Fill `dlogits`, given the gradients of the items' losses."""

    @serves("softmax")
    def _softmax(self, x: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.softmax(x, None, out, axis, False)

    @serves("softmax_backward")
    def _softmax_backward(self, dy: Array, x: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.softmax(x, dy, out, axis, False)

    @serves("log_softmax")
    def _log_softmax(self, x: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.softmax(x, None, out, axis, True)

    @serves("log_softmax_backward")
    def _log_softmax_backward(self, dy: Array, x: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.softmax(x, dy, out, axis, True)

    @serves("entropy")
    def _entropy(self, p: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.entropy(p, None, out, axis)

    @serves("entropy_backward")
    def _entropy_backward(self, dy: Array, p: Array, *, out: Array, axis: int) -> None:
        if out.size:
            self.entropy(p, dy, out, axis)

    @serves("softmax_cross_entropy")
    def _cross_entropy(
        self, *inputs: Array, out: Array, ignore_index: int | None, reduction: str
    ) -> None:
        _, labels, class_weight = inputs
        losses = scratch(out, labels.shape, np.float64)
        self.item_losses(inputs, skipped_index(ignore_index), losses)
        divisor = divisor_of(labels, class_weight, ignore_index, reduction)
        self._reductions.write_loss(losses, out, divisor)

    @serves("softmax_cross_entropy_backward")
    def _cross_entropy_backward(
        self, dy: Array, *inputs: Array, out: Any, ignore_index: int | None, reduction: str
    ) -> None:
        if out.size:
            _, labels, class_weight = inputs
            divisor = divisor_of(labels, class_weight, ignore_index, reduction)
            shares = self._reductions.shares_of(dy, divisor)
            self.gradient(inputs, skipped_index(ignore_index), shares, out)
