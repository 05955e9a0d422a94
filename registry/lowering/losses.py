"""Softmax, entropy and cross entropy."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..ops.losses import are_probabilities, items_of
from .common.arrays import scratch, skipped_index
from .common.binding import Lowering, serves
from .common.reductions import Divisor, Reductions, divisor_of


class Targets(NamedTuple):
    """What logits are scored against. It has either `labels` or `probabilities`."""

    labels: Array
    probabilities: Array
    """In the dtype of the logits' arithmetic."""
    class_weight: Array
    ignored: int
    smoothing: float

    @property
    def are_soft(self) -> bool:
        """Whether an item's loss can have a term for every class."""
        return self.labels is None or self.smoothing > 0


def _targets_and_divisor(
    logits: Array,
    labels: Array,
    class_weight: Array,
    ignore_index: int | None,
    reduction: str,
    label_smoothing: float,
) -> tuple[Targets, Divisor]:
    if are_probabilities(logits, labels):
        with np.errstate(over="ignore"):
            wanted = None, labels.astype(arithmetic_dtype(logits.dtype), copy=False)
        divisor: Divisor = math.prod(items_of(logits)) if reduction == "mean" else 1
    else:
        wanted = labels, None
        divisor = divisor_of(labels, class_weight, ignore_index, reduction)
    return Targets(*wanted, class_weight, skipped_index(ignore_index), label_smoothing), divisor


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
    def item_losses(self, logits: Array, targets: Targets, losses: Array) -> None:
        """Fill `losses`, which may be empty, with each item's cross entropy as a float64."""

    @abstractmethod
    def gradient(self, logits: Array, targets: Targets, shares: Array, dlogits: Array) -> None:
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
    def _cross_entropy(self, logits: Array, *labelling: Array, out: Array, **options: Any) -> None:
        targets, divisor = _targets_and_divisor(logits, *labelling, **options)
        losses = scratch(out, items_of(logits), np.float64)
        self.item_losses(logits, targets, losses)
        self._reductions.write_loss(losses, out, divisor)

    @serves("softmax_cross_entropy_backward")
    def _cross_entropy_backward(
        self, dy: Array, logits: Array, *labelling: Array, out: Array, **options: Any
    ) -> None:
        if out.size:
            targets, divisor = _targets_and_divisor(logits, *labelling, **options)
            self.gradient(logits, targets, self._reductions.shares_of(dy, divisor), out)
