"""Binds softmax, entropy and cross entropy to pyx/losses.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.common.index_checks import skipped_index
from ..ops.common.layout import around_axis
from ..ops.divisors import divisor_of
from .builds import Family, backend
from .reductions import shares_of, write_loss
from .threads import threads_for

_compiled = Family("losses")


def _along(kernel: str, x: Array, dy: Array, out: Array, axis: int, *settings: bool) -> None:
    if out.size:
        shape = around_axis(x.shape, axis)
        getattr(_compiled[x.dtype], kernel)(x, dy, out, shape, *settings, threads_for(2 * x.size))


@backend.kernel("softmax")
def _softmax(x: Array, *, out: Array, axis: int) -> None:
    _along("softmax", x, None, out, axis, False)


@backend.kernel("softmax_backward")
def _softmax_backward(dy: Array, x: Array, *, out: Array, axis: int) -> None:
    _along("softmax", x, dy, out, axis, False)


@backend.kernel("log_softmax")
def _log_softmax(x: Array, *, out: Array, axis: int) -> None:
    _along("softmax", x, None, out, axis, True)


@backend.kernel("log_softmax_backward")
def _log_softmax_backward(dy: Array, x: Array, *, out: Array, axis: int) -> None:
    _along("softmax", x, dy, out, axis, True)


@backend.kernel("entropy")
def _entropy(p: Array, *, out: Array, axis: int) -> None:
    _along("entropy", p, None, out, axis)


@backend.kernel("entropy_backward")
def _entropy_backward(dy: Array, p: Array, *, out: Array, axis: int) -> None:
    _along("entropy", p, dy, out, axis)


def _classify(
    logits: Array,
    labels: Array,
    class_weight: Array,
    ignore_index: int | None,
    per_item: Array,
    dlogits: Array,
) -> None:
    _compiled[logits.dtype].cross_entropy(
        *(logits, labels, class_weight, skipped_index(ignore_index), per_item, dlogits),
        around_axis(logits.shape, 1),
        threads_for(2 * logits.size),
    )


@backend.kernel("softmax_cross_entropy")
def _cross_entropy(
    logits: Array, labels: Array, class_weight: Array, *, out: Array, **options: Any
) -> None:
    losses = np.empty(labels.shape)
    _classify(logits, labels, class_weight, options["ignore_index"], losses, None)
    write_loss(losses, out, divisor_of(labels, class_weight, **options))


@backend.kernel("softmax_cross_entropy_backward")
def _cross_entropy_backward(
    dy: Array, logits: Array, labels: Array, class_weight: Array, *, out: Array, **options: Any
) -> None:
    shares = shares_of(dy, divisor_of(labels, class_weight, **options))
    _classify(logits, labels, class_weight, options["ignore_index"], shares, out)
