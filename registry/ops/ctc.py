"""Connectionist temporal classification: the loss, and the greedy decoder."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import check_shape, counted, flag, integer
from .common.index_checks import Fault, other_than, outside, refuse
from .common.reductions import check_reduction, reduce, reduced_spec, share_out
from .losses import log_probabilities
from .samples import ctc as samples
from .scales import ctc as scales

_MASK_UNIT = 2.0**64  # So that a sum of the least float64s does not overflow.
_COARSE_UNIT = 16  # Logarithms up to this size lose no digit that a gradient would show.

# Checks and shapes


def _check_frames(logits: Spec, input_lengths: Spec | None, blank: Any) -> Arguments:
    check_shape("logits", logits, "T", "B", "V")
    _, batch, classes = logits.shape
    check_shape("input_lengths", input_lengths, batch)
    blank = integer("blank", blank, least=0)
    if blank >= classes:
        raise ValueError(f"blank is {blank}, but must be a class below {classes}")
    return {"blank": blank}


def _check_loss(
    labels: Spec, label_lengths: Spec | None, reduction: Any, zero_infinity: Any, **frames: Any
) -> Arguments:
    options = _check_frames(**frames)
    batch = frames["logits"].shape[1]
    if labels.ndim != 1:
        check_shape("labels", labels, batch, "L")
    elif label_lengths is None:
        raise ValueError(
            f"labels has shape {labels.shape}, but must be ({batch}, L) unless label_lengths is "
            "given"
        )
    check_shape("label_lengths", label_lengths, batch)
    return options | {
        "reduction": check_reduction(reduction),
        "zero_infinity": flag("zero_infinity", zero_infinity),
    }


def _wrong_lengths(name: str, lengths: Array, most: int, owner: str, noun: str) -> list[Fault]:
    if lengths is None:
        return []
    because = f"{owner} has {counted(most, noun)}"
    return [Fault(name, lengths, outside(lengths, most + 1), because, ValueError)]


def _wrong_input_lengths(logits: Array, input_lengths: Array) -> list[Fault]:
    return _wrong_lengths("input_lengths", input_lengths, len(logits), "logits", "step")


def _wrong_total(labels: Array, label_lengths: Array) -> list[Fault]:
    total = label_lengths.sum(keepdims=True).reshape(())
    because = f"labels has {counted(len(labels), 'element')}"
    return [Fault("the sum of label_lengths", total, total != len(labels), because, ValueError)]


def _check_targets(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> None:
    classes, longest, joined = logits.shape[2], labels.shape[-1], labels.ndim == 1
    unknown, blanks = outside(labels, classes), ~other_than(labels, blank)
    if label_lengths is not None and labels.size and not joined:
        used = np.arange(longest) < label_lengths[:, None]
        unknown, blanks = unknown & used, blanks & used
    noun = "element" if joined else "column"
    refuse(
        *_wrong_input_lengths(logits, input_lengths),
        *_wrong_lengths("label_lengths", label_lengths, longest, "labels", noun),
        *(_wrong_total(labels, label_lengths) if joined else []),
        Fault("labels", labels, unknown, f"must be a class below {classes}"),
        Fault("labels", labels, blanks, "that is the blank", ValueError),
    )


def _decoded(logits: Spec) -> tuple[Spec, Spec]:
    steps, batch, _ = logits.shape
    return Spec((batch, steps), np.int64), Spec((batch,), np.int64)


# What the references share. A target's states are its labels, with blanks between and around them.


def _utterances(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> Iterator[tuple[Array, Array]]:
    """Yield each item's `(steps, V)` logits, in float64, and its states' classes."""
    start = 0
    for item in range(logits.shape[1]):
        frames = logits[: None if input_lengths is None else input_lengths[item], item]
        length = labels.shape[1] if label_lengths is None else int(label_lengths[item])
        states = np.full(2 * length + 1, blank)
        states[1::2] = labels[start : start + length] if labels.ndim == 1 else labels[item, :length]
        start += length
        yield frames.astype(np.float64), states


def _split_masks(frames: Array) -> tuple[Array, Array]:
    """Return log-probabilities in two parts, since a mask would round away what is added to it.

    The masks are in `_MASK_UNIT`s and have a float's digits, so that they add up exactly.
    """
    logs, peaks = log_probabilities(frames, axis=1), frames.max(axis=1, keepdims=True)
    masked = np.isfinite(frames) & (frames < -(2**32)) & (np.abs(peaks) < 2**16)
    digits, powers = np.frexp(np.where(masked, frames, 0) / _MASK_UNIT)
    masks = np.ldexp(digits.astype(np.float32).astype(np.float64), powers)
    return np.where(masked, logs.max(axis=1, keepdims=True) - peaks, logs), masks


def _split_logs(frames: Array) -> tuple[Array, Array]:
    """Do as `_split_masks` where there are none, with the coarse part of each large logarithm."""
    peaks = frames.max(axis=1, keepdims=True)
    shifted = frames - peaks
    taken = shifted - frames
    error = (frames - (shifted - taken)) - (peaks + taken)  # Knuth's TwoSum
    has_digits = shifted > -(2.0**50)
    coarse = np.where(has_digits, np.trunc(shifted / _COARSE_UNIT) * _COARSE_UNIT, 0)
    fine = shifted - coarse + np.where(has_digits, error, 0)
    return fine + log_probabilities(frames, axis=1).max(axis=1, keepdims=True), coarse / _MASK_UNIT


def _ways_in(row: Array, may_skip: Array) -> Array:
    """Return what comes to each state by staying, by moving on, and by skipping a blank."""
    ways = np.full((3, len(row)), -np.inf)
    ways[0], ways[1, 1:], ways[2, 2:] = row, row[:-1], np.where(may_skip, row[:-2], -np.inf)
    return ways


def _rebased(logs: Array, masks: Array, axis: int) -> tuple[Array, Array]:
    """Take out the mildest mask along an axis, and move the rest of each into its logarithm."""
    masks = np.where(logs > -np.inf, masks, -np.inf)
    mildest = masks.max(axis=axis, keepdims=True)
    rest = np.where(masks < mildest, (masks - mildest) * _MASK_UNIT, 0)
    return logs + rest, mildest


def _arrivals(logs: Array, masks: Array, states: Array) -> tuple[Array, Array, float]:
    """Return both parts of the log-odds of entering each state at each step, and one step more.

    Each step's largest is taken off, or rounding errors would grow with the loss. The last result
    is the sum of those.
    """
    may_skip, is_masked = states[2:] != states[:-2], masks.any()
    arrivals = np.full((len(logs) + 1, len(states)), -np.inf)
    arrivals[0, :2] = 0
    carried, offsets = np.zeros_like(arrivals), np.zeros(len(logs))
    for step, frame in enumerate(logs):
        there = arrivals[step] + frame[states]
        if there.max() > -np.inf:
            offsets[step] = there.max()
        ways = _ways_in(there - offsets[step], may_skip)
        if is_masked:
            met = _ways_in(carried[step] + masks[step, states], may_skip)
            ways, carried[step + 1 : step + 2] = _rebased(ways, met, axis=0)
        arrivals[step + 1] = np.logaddexp.reduce(ways)
    return arrivals, carried, offsets.sum()


def _likelihood(frames: Array, states: Array) -> float:
    """Return the target's log-probability. Beside a mask, it has no digits left to lose."""
    logs = log_probabilities(frames, axis=1)
    arrivals, _, offset = _arrivals(logs, np.zeros_like(logs), states)
    # The alignments that are complete are those that could go on to the last blank.
    return np.nan if np.isnan(logs).any() else offset + arrivals[-1, -1]


def _occupancies(logs: Array, masks: Array, states: Array) -> Array | None:
    """Return the share of the alignments in each state at each step, or None if there are none."""
    before, masks_before, _ = _arrivals(logs, masks, states)
    if before[-1, -1] == -np.inf:
        return None
    after, masks_after, _ = _arrivals(logs[::-1], masks[::-1], states[::-1])
    through, _ = _rebased(
        before[:-1] + logs[:, states] + after[:-1][::-1, ::-1],
        masks_before[:-1] + masks[:, states] + masks_after[:-1][::-1, ::-1],
        axis=1,
    )
    return np.exp(log_probabilities(through, axis=1))


# The ops


@op(
    check=_check_loss,
    check_values=_check_targets,
    outputs=lambda logits, reduction: reduced_spec(logits.shape[1:2], logits.dtype, reduction),
    roles=dict.fromkeys(("labels", "input_lengths", "label_lengths"), "index"),
    error_scale=scales.loss,
    samples=samples.loss,
    workload=samples.transcribed_speech,
)
@added(api=2, cases={"1-D labels": lambda labels: labels.ndim == 1}, samples=samples.joined_labels)
@added(api=2, samples=samples.masked_targets)
def ctc_loss(
    logits: Array,
    labels: Array,
    input_lengths: Array | None = None,
    label_lengths: Array | None = None,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Score transcriptions: minus the log of the probability of all alignments that spell a target.

    An alignment has a class for each step, and spells what is left when repeats are merged and
    blanks dropped. A target that none spells has an infinite loss and a gradient of 0. The
    recursion runs in float64 for every dtype. What lies past a length is never read.

    A class can be masked with a huge negative logit, such as the dtype's least. If a target needs
    that class, its gradient comes from the alignments that use it least, even where the loss
    overflows to infinity.

    Args:
        logits: `(T, B, V)`, unnormalised.
        labels: `(B, L)`: the padded targets, which must not hold the blank. Or one axis, with the
            targets joined end to end, whose `label_lengths` must then add up to its size.
        input_lengths: `(B,)`; by default all `T`.
        label_lengths: `(B,)`; by default all `L`.
        blank: The class that spells nothing.
        reduction: "none", "sum", or "mean" over the batch. Unlike PyTorch's mean, it does not
            divide by the targets' lengths.
        zero_infinity: Count infinite losses as 0.

    Returns:
        A scalar array, or for "none" `(B,)`.

    Example:
        >>> ctc_loss([[[0.0, 0.0]]] * 3, [[1, 1]])  # Only 1, blank, 1 spells it: log(8).
        array(2.07944154)
    """
    utterances = _utterances(logits, labels, input_lengths, label_lengths, blank)
    losses = np.array([0 - _likelihood(frames, states) for frames, states in utterances])
    if zero_infinity:
        losses[losses == np.inf] = 0
    total = reduce(losses, reduction, len(losses))
    if reduction == "mean" and total == np.inf:  # Perhaps only the sum has overflowed.
        return np.mean(losses / _MASK_UNIT) * _MASK_UNIT
    return total


@ctc_loss.backward(wrt="logits", error_scale=scales.loss_backward)
def ctc_loss_backward(
    dy: Array,
    logits: Array,
    labels: Array,
    input_lengths: Array | None = None,
    label_lengths: Array | None = None,
    *,
    blank: int,
    reduction: str,
) -> Array:
    """Take from each step's softmax the share of the alignments that pass through each class."""
    dlogits = np.zeros(logits.shape)
    weights = share_out(dy, logits.shape[1:2], reduction, logits.shape[1])
    utterances = _utterances(logits, labels, input_lengths, label_lengths, blank)
    for item, (frames, states) in enumerate(utterances):
        logs, masks = _split_masks(frames)
        if not masks[:, states].any():
            logs, masks = _split_logs(frames)
        if np.isnan(logs).any():
            dlogits[: len(frames), item] = np.nan
        elif (shares := _occupancies(logs, masks, states)) is not None:
            errors = np.exp(log_probabilities(frames, axis=1))
            np.subtract.at(errors.T, states, shares.T)
            dlogits[: len(frames), item] = weights[item] * errors
    return dlogits


@op(
    check=_check_frames,
    check_values=lambda logits, input_lengths: refuse(*_wrong_input_lengths(logits, input_lengths)),
    outputs=_decoded,
    roles={"input_lengths": "index"},
    tolerance=0,
    samples=samples.decode,
    workload=samples.speech,
)
def ctc_greedy_decode(
    logits: Array, input_lengths: Array | None = None, *, blank: int = 0
) -> tuple[Array, Array]:
    """Take the likeliest class at each step, merge repeats and drop blanks.

    The first of equal logits wins, and so does the first NaN.

    Args:
        logits: `(T, B, V)`.
        input_lengths: `(B,)`; by default all `T`.
        blank: The class that spells nothing.

    Returns:
        The labels, `(B, T)` and padded with -1, and their lengths, `(B,)`. Both are int64.

    Example:
        >>> ctc_greedy_decode([[[0.0, 1.0]], [[0.0, 1.0]], [[1.0, 0.0]], [[0.0, 1.0]]])
        (array([[ 1,  1, -1, -1]]), array([2]))
    """
    steps, batch, _ = logits.shape
    labels, lengths = np.full((batch, steps), -1), np.zeros(batch, np.int64)
    for item in range(batch):
        best = logits[: None if input_lengths is None else input_lengths[item], item].argmax(axis=1)
        spelled = best[(best != blank) & (np.diff(best, prepend=-1) != 0)]
        labels[item, : len(spelled)], lengths[item] = spelled, len(spelled)
    return labels, lengths
