"""Connectionist temporal classification: the loss, and the greedy decoder."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array, Spec, array_module, device_of
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import check_shape, counted, flag, integer
from .common.index_checks import Fault, other_than, outside, refuse
from .common.reductions import check_reduction, reduce, reduced_spec, share_out
from .losses import log_probabilities
from .samples import ctc as samples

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
    check_shape("labels", labels, batch, "L")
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


def _check_targets(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> None:
    classes, longest = logits.shape[2], labels.shape[1]
    unknown, blanks = outside(labels, classes), ~other_than(labels, blank)
    if label_lengths is not None and labels.size:
        used = array_module(device_of(labels)).arange(longest) < label_lengths[:, None]
        unknown, blanks = unknown & used, blanks & used
    refuse(
        *_wrong_input_lengths(logits, input_lengths),
        *_wrong_lengths("label_lengths", label_lengths, longest, "labels", "column"),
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
    """Yield each item's `(steps, V)` log-probabilities, in float64, and its states' classes."""
    for item, padded in enumerate(labels):
        frames = logits[: None if input_lengths is None else input_lengths[item], item]
        target = padded[: None if label_lengths is None else label_lengths[item]]
        states = np.full(2 * len(target) + 1, blank)
        states[1::2] = target
        yield log_probabilities(frames.astype(np.float64), axis=1), states


def _arrivals(logs: Array, states: Array) -> tuple[Array, float]:
    """Return the log-odds of entering each state at each step, and the target's log-probability.

    Each step's largest is taken off, or rounding errors would grow with the loss.
    """
    may_skip = states[2:] != states[:-2]
    arrivals = np.full((len(logs) + 1, len(states)), -np.inf)
    arrivals[0, :2] = 0
    offsets = np.zeros(len(logs))
    for step, frame in enumerate(logs):
        there, onward = arrivals[step] + frame[states], arrivals[step + 1]
        if there.max() > -np.inf:
            offsets[step] = there.max()
        there -= offsets[step]
        onward[:] = there
        onward[1:] = np.logaddexp(onward[1:], there[:-1])
        onward[2:] = np.logaddexp(onward[2:], np.where(may_skip, there[:-2], -np.inf))
    # The alignments that are complete are those that could go on to the last blank.
    return arrivals[:-1], np.nan if np.isnan(logs).any() else offsets.sum() + arrivals[-1, -1]


# The ops


@op(
    check=_check_loss,
    check_values=_check_targets,
    outputs=lambda logits, reduction: reduced_spec(logits.shape[1:2], logits.dtype, reduction),
    roles=dict.fromkeys(("labels", "input_lengths", "label_lengths"), "index"),
    samples=samples.loss,
    workload=samples.transcribed_speech,
)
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

    Args:
        logits: `(T, B, V)`, unnormalised.
        labels: `(B, L)`: the padded targets, which must not hold the blank.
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
    losses = np.array([0 - _arrivals(logs, states)[1] for logs, states in utterances])
    if zero_infinity:
        losses[losses == np.inf] = 0
    return reduce(losses, reduction, len(losses))


@ctc_loss.backward(wrt="logits")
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
    scales = share_out(dy, (len(labels),), reduction, len(labels))
    utterances = _utterances(logits, labels, input_lengths, label_lengths, blank)
    for item, (logs, states) in enumerate(utterances):
        before, likelihood = _arrivals(logs, states)
        if likelihood != -np.inf:
            after = _arrivals(logs[::-1], states[::-1])[0][::-1, ::-1]
            shares = np.exp(log_probabilities(before + logs[:, states] + after, axis=1))
            errors = np.exp(logs)
            np.subtract.at(errors.T, states, shares.T)
            dlogits[: len(logs), item] = np.nan if np.isnan(likelihood) else scales[item] * errors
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
