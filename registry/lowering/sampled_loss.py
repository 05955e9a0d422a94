"""Negative sampling and the hierarchical softmax, both as sums of logistic losses.

A term of the sum has an item, a row of the table, and the sign that their product should have. The
backward pass lists the terms with their slopes, and the table's gradient is then a sum by key.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.arrays import Array
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.reductions import Divisor, Reductions, divisor_of
from .lookups import Lookups


class Samples(NamedTuple):
    """Item `i` is scored against the table's `rows[i]`, with the sign +1 for the first of them."""

    rows: Array
    ignore_index: int | None


class Paths(NamedTuple):
    """An item with the label `t` is scored against `rows[begins[t]:begins[t + 1]]`."""

    labels: Array
    rows: Array
    codes: Array
    begins: Array


Terms: TypeAlias = Samples | Paths
"""The arrays are as the caller gave them, so a kernel must bound their values."""


class SampledLoss(Lowering):
    """The family's kernels. Their primitives' arrays may be empty."""

    def __init__(self, reductions: Reductions, lookups: Lookups) -> None:
        self._reductions, self._lookups = reductions, lookups

    @abstractmethod
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        """Fill `losses` with a float64 for each item."""

    @abstractmethod
    def list_slopes(
        self, x: Array, weight: Array, terms: Terms, shares: Array, dx: Array
    ) -> Sequence[Array]:
        """Return each term's item, row and slope, in order, and fill `dx` unless it is None.

        A term whose row is -1 is not used. The slopes have the arithmetic dtype.
        """

    @serves("negative_sampling")
    def _sampling(
        self, x: Array, samples: Array, weight: Array, *, out: Array, **options: Any
    ) -> None:
        self._loss(x, weight, *_among_samples(samples, **options), out)

    @serves("negative_sampling_backward")
    def _sampling_backward(
        self, dy: Array, x: Array, samples: Array, weight: Array, *, out: Any, wrt: Any, **rest: Any
    ) -> None:
        self._gradients(dy, x, weight, *_among_samples(samples, **rest), out)

    @serves("hierarchical_softmax")
    def _hierarchy(
        self, x: Array, labels: Array, weight: Array, *tree: Array, out: Array, reduction: str
    ) -> None:
        self._loss(x, weight, *_along_paths(labels, tree, reduction), out)

    @serves("hierarchical_softmax_backward")
    def _hierarchy_backward(
        self, dy: Array, x: Array, labels: Array, weight: Array, *tree: Array, out: Any, **rest: Any
    ) -> None:
        self._gradients(dy, x, weight, *_along_paths(labels, tree, rest["reduction"]), out)

    def _loss(self, x: Array, weight: Array, terms: Terms, divisor: Divisor, out: Array) -> None:
        losses = scratch(x, len(x), np.float64)
        self.item_losses(x, weight, terms, losses)
        self._reductions.write_loss(losses, out, divisor)

    def _gradients(
        self, dy: Array, x: Array, weight: Array, terms: Terms, divisor: Divisor, out: Any
    ) -> None:
        shares = self._reductions.shares_of(dy, divisor)
        dx, dweight = out
        items, rows, slopes = self.list_slopes(x, weight, terms, shares, dx)
        if dweight is not None and dweight.size:
            self._lookups.sum_by_key(x, rows, items, slopes, dweight)


def _among_samples(
    samples: Array, ignore_index: int | None, reduction: str
) -> tuple[Terms, Divisor]:
    divisor = divisor_of(samples, None, ignore_index, reduction, step=samples.shape[1])
    return Samples(samples, ignore_index), divisor


def _along_paths(labels: Array, tree: tuple[Array, ...], reduction: str) -> tuple[Terms, Divisor]:
    return Paths(labels, *tree), len(labels) if reduction == "mean" else 1
