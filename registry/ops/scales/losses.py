"""Error scales of softmax, entropy and cross entropy.

A probability is the exponential of its score's distance from the largest. So no scale depends on
the size of the scores themselves, nor on that of a mask.
"""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ..common.reductions import reduce, share_out
from .common import exponential, probabilities


def softmax(out: Array) -> Array:
    """An exponential."""
    return exponential(out)


def softmax_backward(dy: Array, x: Array, axis: int) -> Array:
    """The terms of `y * (dy - sum(y * dy))`."""
    y, dy = probabilities(x, axis), np.abs(dy)
    rounded = exponential(y)
    through_sum = y * np.sum(rounded * dy, axis, keepdims=True)
    return rounded * (dy + np.sum(y * dy, axis, keepdims=True)) + through_sum


def log_softmax(out: Array) -> Array:
    """Near 0, it is the sum of the other classes' exponentials."""
    return np.where(np.abs(out) < 1, exponential(out), np.abs(out))


def log_softmax_backward(dy: Array, x: Array, axis: int) -> Array:
    """The terms of `dy - softmax(x) * sum(dy)`."""
    return np.abs(dy) + exponential(probabilities(x, axis)) * np.abs(dy).sum(axis, keepdims=True)


def entropy(p: Array, axis: int) -> Array:
    """Terms cancel only where some `p` is above 1."""
    return np.abs(p * np.log(np.where(p == 0, 1, p))).sum(axis)


def entropy_backward(dy: Array, p: Array, axis: int) -> Array:
    """The terms of `dy * (log(p) + 1)`."""
    return np.where(p == 0, 0, np.expand_dims(dy, axis) * (np.abs(np.log(p)) + 1))


def _targets(
    logits: Array,
    labels: Array,
    class_weight: Array | None,
    ignore_index: int | None,
    reduction: str,
    label_smoothing: float = 0.0,
    **_others: Any,
) -> tuple[Array, Any]:
    """Return the weight of each log-probability, with the classes last, and a mean's divisor."""
    classes = logits.shape[1]
    weights = np.ones(classes) if class_weight is None else class_weight
    if labels.ndim == logits.ndim:
        shares = np.abs(np.moveaxis(labels, 1, -1))
        kept = np.ones(shares.shape[:-1], bool)
    else:
        shares, kept = labels[..., None] == np.arange(classes), labels != ignore_index
    divisor = (weights * shares)[kept].sum() if reduction == "weighted_mean" else kept.sum()
    shares = (1 - label_smoothing) * shares + label_smoothing / max(classes, 1)
    return np.abs(weights) * shares * kept[..., None], divisor


def _minus_logs(logits: Array) -> Array:
    """Return `-log_softmax`, with the classes last, and with a near certainty's digits."""
    distances = np.moveaxis(logits.max(1, keepdims=True, initial=-np.inf) - logits, 1, -1)
    others = np.exp(-distances).sum(-1, keepdims=True, where=distances != 0)
    return distances + np.log1p(others + ((distances == 0).sum(-1, keepdims=True) - 1))


def cross_entropy(logits: Array, reduction: str, **labelling: Any) -> Array:
    """A weighted sum of log-probabilities."""
    targets, divisor = _targets(logits, reduction=reduction, **labelling)
    losses = np.sum(targets * log_softmax(_minus_logs(logits)), axis=-1, where=targets != 0)
    return reduce(losses, reduction, divisor)


def cross_entropy_backward(dy: Array, logits: Array, reduction: str, **labelling: Any) -> Array:
    """The terms of `p * sum(targets) - targets`. For an only target, they are the others' `p`."""
    targets, divisor = _targets(logits, reduction=reduction, **labelling)
    logs, total = -_minus_logs(logits), targets.sum(-1, keepdims=True)
    terms = exponential(np.exp(logs)) * total + targets
    if labelling["labels"].ndim < logits.ndim:
        terms = np.where(targets == total, total * exponential(np.expm1(logs)), terms)
    return np.moveaxis(
        share_out(dy, terms.shape[:-1], reduction, divisor)[..., None] * terms, -1, 1
    )
