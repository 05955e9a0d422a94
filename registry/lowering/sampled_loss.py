"""Negative sampling and the hierarchical softmax, both as sums of logistic losses.

A term of the sum has an item, a row of the table, and the sign that their product should have. The
backward pass lists the terms with their slopes, and both gradients are then sums by key.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..ops.common.index_checks import other_than
from .common.arrays import module_of, scratch
from .common.binding import Lowering, serves
from .common.reductions import Divisor, Reductions, divisor_of
from .lookups import Lookups


class Terms(NamedTuple):
    """Item `i` is scored against the table's `rows[firsts[i]:firsts[i] + counts[i]]`.

    Attributes:
        rows: As the caller gave them, so a kernel must bound them.
        signs: Beside `rows`, as int8; None if each item's first is +1, and its others -1.
        firsts: int64. With `counts`, it stays within `rows` whatever the caller's arrays hold.
        counts: int64.
    """

    rows: Array
    signs: Array
    firsts: Array
    counts: Array


class SampledLoss(Lowering):
    """The family's kernels. Their primitives' arrays may be empty."""

    def __init__(self, reductions: Reductions, lookups: Lookups) -> None:
        self._reductions, self._lookups = reductions, lookups

    @abstractmethod
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        """Fill `losses` with a float64 for each item."""

    @abstractmethod
    def list_slopes(self, x: Array, weight: Array, terms: Terms, shares: Array) -> Sequence[Array]:
        """Return each term's item, row and slope, in order, as `Lookups.sum_sorted` takes them."""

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
        items, rows, slopes = self.list_slopes(x, weight, terms, shares)
        dx, dweight = out
        if dx is not None and dx.size:
            self._lookups.sum_sorted(weight, items, rows, slopes, dx)
        if dweight is not None and dweight.size:
            self._lookups.sum_by_key(x, rows, items, slopes, dweight)


def _among_samples(
    samples: Array, ignore_index: int | None, reduction: str
) -> tuple[Terms, Divisor]:
    batch, each = samples.shape
    kept = other_than(samples[:, 0], ignore_index).astype(np.int64)
    firsts = module_of(samples).arange(0, batch * each, each, np.int64)
    divisor = divisor_of(samples, None, ignore_index, reduction, step=each)
    return Terms(samples, None, firsts, kept * each), divisor


def _along_paths(labels: Array, tree: tuple[Array, ...], reduction: str) -> tuple[Terms, Divisor]:
    paths, codes, begins = tree
    classes = len(begins) - 1
    starts = labels.astype(np.int64).clip(0, classes)
    firsts, lasts = (
        begins[at].astype(np.int64).clip(0, len(paths))
        for at in (starts, (starts + 1).clip(0, classes))
    )
    signs, counts = codes.astype(np.int8, copy=False), (lasts - firsts).clip(0, len(paths))
    return Terms(paths, signs, firsts, counts), len(labels) if reduction == "mean" else 1
