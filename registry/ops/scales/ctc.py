"""Error scales of the CTC loss. An alignment is a product of a rounded probability a step."""

import numpy as np

from ...core.arrays import Array
from ..common.reductions import reduce, share_out
from .common import exponential, probabilities


def _steps(logits: Array, input_lengths: Array | None) -> Array:
    steps = len(logits) if input_lengths is None else input_lengths
    return np.broadcast_to(steps, logits.shape[1]).astype(np.float64)


def loss(logits: Array, input_lengths: Array | None, reduction: str, out: Array) -> Array:
    """The logarithm makes each step's relative error absolute. They add up as a random walk."""
    return out + reduce(np.sqrt(_steps(logits, input_lengths)), reduction, logits.shape[1])


def loss_backward(
    dy: Array, logits: Array, input_lengths: Array | None, reduction: str, out: Array
) -> Array:
    """A class's probability, and its share of the alignments, to which every step adds error."""
    steps = _steps(logits, input_lengths)[:, None]
    weights = share_out(dy, (len(steps),), reduction, len(steps))[:, None]
    softmax = probabilities(logits, axis=2)
    terms = exponential(softmax) + np.sqrt(steps) * exponential(softmax - out / weights)
    return np.where(np.arange(len(logits))[:, None, None] < steps, weights * terms, 0)
