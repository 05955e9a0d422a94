"""Softmax, entropy and cross entropy."""

import math
from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.dtypes import is_float
from ..core.op import op
from .common.checks import axis_of, check_shape, proportion
from .common.index_checks import Fault, ignored_index, other_than, outside, refuse
from .common.reductions import check_reduction, reduce, reduced_spec, share_out
from .samples import losses as samples
from .scales import losses as scales

# Checks and shapes


def _check_softmax(x: Spec, axis: Any) -> Arguments:
    return {"axis": axis_of("x", x, axis)}


def are_probabilities(logits: Array, labels: Array) -> bool:
    """Tell probabilities from classes. The dtype cannot, as an empty array counts as indices."""
    return bool(labels.ndim == logits.ndim)


def items_of(logits: Array) -> tuple[int, ...]:
    """Return the shape of the items that logits classify."""
    return (logits.shape[0], *logits.shape[2:])


def _check_cross_entropy(
    logits: Spec,
    labels: Spec,
    class_weight: Spec | None,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
) -> Arguments:
    if logits.ndim < 2:
        raise ValueError(f"logits has shape {logits.shape}, but must be (N, C, *rest)")
    reduction = check_reduction(reduction, "weighted_mean")
    if is_float(labels.dtype) or (labels.shape == logits.shape and not math.prod(labels.shape)):
        _check_probabilities(logits, labels, reduction)
    else:
        check_shape("labels", labels, *items_of(logits))
    check_shape("class_weight", class_weight, logits.shape[1])
    return {
        "ignore_index": ignored_index(ignore_index),
        "reduction": reduction,
        "label_smoothing": proportion("label_smoothing", label_smoothing),
    }


def _check_probabilities(logits: Spec, labels: Spec, reduction: str) -> None:
    if labels.shape != logits.shape:
        raise TypeError(
            f"labels has dtype {labels.dtype} and shape {labels.shape}, but must be integers of "
            f"shape {items_of(logits)}, or probabilities of shape {logits.shape}"
        )
    if reduction == "weighted_mean":
        raise ValueError(
            "reduction is 'weighted_mean', but labels holds probabilities, so an item has no "
            "weight of its own: use 'mean'"
        )


def _check_labels(logits: Array, labels: Array, ignore_index: int | None) -> None:
    if are_probabilities(logits, labels):
        return
    classes = logits.shape[1]
    wrong = outside(labels, classes) & other_than(labels, ignore_index)
    because = f"must be a class below {classes}, or ignore_index ({ignore_index})"
    refuse(Fault("labels", labels, wrong, because))


# What the references share


def log_probabilities(x: Array, axis: int) -> Array:
    """Return the logarithm of the softmax, with all its digits even for a near certainty."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    at_peak = shifted == 0
    others = np.exp(shifted).sum(axis, keepdims=True, where=~at_peak)
    return shifted - np.log1p(others + (at_peak.sum(axis, others.dtype, keepdims=True) - 1))


def _labelled(
    logits: Array, labels: Array, class_weight: Array, ignore_index: int | None, reduction: str
) -> tuple[Array, Array, Array, Any]:
    """Return which items count, their log-probabilities and weights, and a mean's divisor."""
    kept = labels != ignore_index
    logs = log_probabilities(np.moveaxis(logits, 1, -1)[kept], axis=1)
    weights = np.ones(len(logs)) if class_weight is None else class_weight[labels[kept]]
    return kept, logs, weights, weights.sum() if reduction == "weighted_mean" else len(logs)


def _soft_labelled(
    logits: Array,
    labels: Array,
    class_weight: Array,
    ignore_index: int | None,
    reduction: str,
    smoothing: float,
) -> tuple[Array, Array, Array, Any]:
    """As `_labelled`, but with a weight for each class of each item: its smoothed target."""
    classes = logits.shape[1]
    if are_probabilities(logits, labels):
        kept = np.ones(items_of(logits), bool)
        logs = log_probabilities(np.moveaxis(logits, 1, -1)[kept], axis=1)
        wanted, divisor = np.moveaxis(labels, 1, -1)[kept].astype(np.float64), kept.size
    else:
        kept, logs, _, divisor = _labelled(logits, labels, class_weight, ignore_index, reduction)
        wanted = np.arange(classes) == labels[kept][:, None]
    targets = (1 - smoothing) * wanted + smoothing / max(classes, 1)
    return kept, logs, targets if class_weight is None else targets * class_weight, divisor


# The ops


@op(
    check=_check_softmax,
    outputs=lambda x: x,
    samples=samples.softmax,
    workload=samples.scores,
    error_scale=scales.softmax,
)
@added(api=2, samples=samples.long_and_masked_softmax)
def softmax(x: Array, *, axis: int = -1) -> Array:
    """Turn scores into probabilities: `exp(x) / sum(exp(x))`, without overflow.

    A score of -inf gets 0. A line that holds NaN or +inf, or nothing but -inf, is all NaN.

    Args:
        x: Of any shape.
        axis: The axis along which the result sums to 1.

    Returns:
        Shaped like `x`.

    Example:
        >>> softmax([1000.0, 1000.0, float("-inf")])
        array([0.5, 0.5, 0. ])
    """
    return np.exp(log_probabilities(x, axis))


@softmax.backward(wrt="x", error_scale=scales.softmax_backward)
def softmax_backward(dy: Array, x: Array, *, axis: int) -> Array:
    """Return `y * (dy - sum(y * dy))`."""
    y = np.exp(log_probabilities(x, axis))
    return y * (dy - np.sum(y * dy, axis, keepdims=True))


@op(
    check=_check_softmax,
    outputs=lambda x: x,
    samples=samples.softmax,
    workload=samples.scores,
    error_scale=scales.log_softmax,
)
@added(api=2, samples=samples.long_and_masked_softmax)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """Take the logarithm of the softmax: `x - log(sum(exp(x)))`, without overflow or underflow.

    Args:
        x: Of any shape.
        axis: The axis along which the probabilities sum to 1.

    Returns:
        Shaped like `x`.

    Example:
        >>> log_softmax([1000.0, 0.0])
        array([    0., -1000.])
    """
    return log_probabilities(x, axis)


@log_softmax.backward(wrt="x", error_scale=scales.log_softmax_backward)
def log_softmax_backward(dy: Array, x: Array, *, axis: int) -> Array:
    """Return `dy - softmax(x) * sum(dy)`."""
    return dy - np.exp(log_probabilities(x, axis)) * dy.sum(axis, keepdims=True)


@op(
    check=lambda p, axis: {"axis": axis_of("p", p, axis)},
    outputs=lambda p, axis: Spec(p.shape[:axis] + p.shape[axis + 1 :], p.dtype),
    error_scale=scales.entropy,
    samples=samples.entropy,
    workload=samples.distributions,
)
@added(api=2, samples=samples.long_entropy)
def entropy(p: Array, *, axis: int = -1) -> Array:
    """Measure distributions in nats: `-sum(p * log(p))`.

    A probability of 0 adds nothing, and its gradient is 0. A negative one gives NaN.

    Args:
        p: Probabilities, of any shape. They are not normalised first.
        axis: The axis to sum over.

    Returns:
        Shaped like `p` without that axis.

    Example:
        >>> entropy([[0.5, 0.5], [1.0, 0.0]])
        array([0.69314718, 0.        ])
    """
    return 0 - np.sum(p * np.log(np.where(p == 0, 1, p)), axis)


@entropy.backward(wrt="p", error_scale=scales.entropy_backward)
def entropy_backward(dy: Array, p: Array, *, axis: int) -> Array:
    """Return `-dy * (log(p) + 1)`, and 0 where `p` is."""
    return np.where(p == 0, 0, -np.expand_dims(dy, axis) * (np.log(p) + 1))


@op(
    check=_check_cross_entropy,
    check_values=_check_labels,
    outputs=lambda logits, reduction: reduced_spec(items_of(logits), logits.dtype, reduction),
    roles={"labels": "index"},
    error_scale=scales.cross_entropy,
    samples=samples.cross_entropy,
    workload=samples.next_token,
)
@added(
    api=2,
    arguments="label_smoothing",
    cases={"labels shaped like logits": are_probabilities},
    floats="labels",
    samples=samples.soft_cross_entropy,
)
@added(api=2, samples=samples.masked_and_certain_cross_entropy)
def softmax_cross_entropy(
    logits: Array,
    labels: Array,
    class_weight: Array | None = None,
    *,
    ignore_index: int | None = -1,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Score classifications: an item's loss is `-class_weight[label] * log_softmax(logits)[label]`.

    With probabilities `p` as labels, it is `-sum(class_weight * p * log_softmax(logits))`. A class
    for which `class_weight * p` is 0 adds nothing, even if its logit is -inf.

    Args:
        logits: `(N, C, *rest)`.
        labels: `(N, *rest)`, integers from 0 to `C - 1`. Or floating-point probabilities shaped
            like `logits`, which are not normalised and have no gradient.
        class_weight: `(C,)`; by default all ones.
        ignore_index: A label whose items have a loss and a gradient of exactly 0, whatever their
            logits hold. It has no effect on probabilities.
        reduction: "none", "sum", "mean" over the items not ignored, or "weighted_mean", which
            divides by the sum of their weights as PyTorch's mean does. A mean of nothing is 0.
            Probabilities cannot have "weighted_mean": for them, PyTorch's mean is "mean".
        label_smoothing: The share of each label, from 0 to 1, that is spread evenly over all the
            classes.

    Returns:
        A scalar array, or for "none" one of shape `(N, *rest)`.

    Example:
        >>> softmax_cross_entropy([[0.0, 0.0], [5.0, 9.0]], [1, -1])
        array(0.69314718)
        >>> softmax_cross_entropy([[900.0, 0.0]], [[0.75, 0.25]])
        array(225.)
    """
    losses = np.zeros(items_of(logits))
    if label_smoothing or are_probabilities(logits, labels):
        kept, logs, targets, divisor = _soft_labelled(
            logits, labels, class_weight, ignore_index, reduction, label_smoothing
        )
        losses[kept] = np.sum(targets * -logs, axis=1, where=targets != 0)
        return reduce(losses, reduction, divisor)
    kept, logs, weights, divisor = _labelled(logits, labels, class_weight, ignore_index, reduction)
    losses[kept] = -weights * logs[np.arange(len(logs)), labels[kept]]
    return reduce(losses, reduction, divisor)


@softmax_cross_entropy.backward(wrt="logits", error_scale=scales.cross_entropy_backward)
def softmax_cross_entropy_backward(
    dy: Array,
    logits: Array,
    labels: Array,
    class_weight: Array | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
    label_smoothing: float,
) -> Array:
    """Scale `softmax(logits) * sum(targets) - targets` by each item's share of `dy`.

    The targets are the labels as probabilities, smoothed, and times `class_weight`.
    """
    dlogits = np.zeros_like(logits)
    if label_smoothing or are_probabilities(logits, labels):
        kept, logs, targets, divisor = _soft_labelled(
            logits, labels, class_weight, ignore_index, reduction, label_smoothing
        )
        errors = np.exp(logs) * targets.sum(axis=1, keepdims=True) - targets
        shares = share_out(dy, kept.shape, reduction, divisor)[kept]
        np.moveaxis(dlogits, 1, -1)[kept] = shares[:, None] * errors
        return dlogits
    kept, logs, weights, divisor = _labelled(logits, labels, class_weight, ignore_index, reduction)
    labelled = np.arange(logs.shape[1]) == labels[kept][:, None]
    errors = np.where(labelled, np.expm1(logs), np.exp(logs))
    scales = weights * share_out(dy, labels.shape, reduction, divisor)[kept]
    np.moveaxis(dlogits, 1, -1)[kept] = scales[:, None] * errors
    return dlogits
