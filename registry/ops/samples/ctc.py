"""Inputs for the CTC loss and decoder."""

from collections.abc import Iterator

import numpy as np

from ...core.definition import Arguments, Generator
from .common import with_extremes


def _transcribed(rng: Generator, steps: int, batch: int, classes: int, length: int) -> Arguments:
    return {
        "logits": 2 * rng.standard_normal((steps, batch, classes)),
        "labels": rng.integers(1, classes, (batch, length)),
    }


def loss(rng: Generator) -> Iterator[Arguments]:
    """Repeated labels, every kind of length, impossible targets, and padding that is NaN."""
    yield _transcribed(rng, 9, 2, 19, 3)
    yield _transcribed(rng, 41, 1, 3, 18) | {"reduction": "sum"}
    yield _transcribed(rng, 3, 2, 4, 0)
    yield _transcribed(rng, 3, 0, 4, 2)

    steps, lengths = np.array([7, 4, 0, 0, 2, 5], np.uint8), np.array([3, 0, 0, 1, 3, 2], np.int32)
    ragged = _transcribed(rng, 7, 6, 5, 3)
    ragged |= {"input_lengths": steps, "label_lengths": lengths, "blank": 4}
    ragged["labels"] = np.where(np.arange(3) < lengths[:, None], ragged["labels"] - 1, -7)
    yield ragged | {"zero_infinity": True}
    unread = np.arange(7)[:, None, None] >= steps[:, None]
    yield ragged | {"logits": np.where(unread, np.nan, ragged["logits"]), "reduction": "none"}

    extreme = _transcribed(rng, 6, 5, 4, 2)
    logits = extreme["logits"]
    logits[:, 0] *= 8
    logits[2, 1, 0] = logits[:, 2, extreme["labels"][2, 0]] = -np.inf
    logits[3, 3, 1], logits[0, 4, 2] = np.nan, np.inf
    yield extreme | {"reduction": "none"}


def joined_labels(rng: Generator) -> Iterator[Arguments]:
    """Targets that are empty, longer than the input and last, and no labels at all."""
    for lengths in ([2, 0, 9, 3], [0, 0]):
        yield {
            "logits": rng.standard_normal((6, len(lengths), 5)),
            "labels": rng.integers(1, 5, sum(lengths)),
            "label_lengths": np.array(lengths, np.uint8),
            "zero_infinity": True,
        }


def decode(rng: Generator) -> Iterator[Arguments]:
    """Long and short inputs, ties and NaN."""
    yield {"logits": rng.standard_normal((5, 3, 37))}
    lengths = np.array([70, 0, 33])
    yield {"logits": rng.standard_normal((70, 3, 2)), "input_lengths": lengths, "blank": 1}
    yield {"logits": with_extremes(rng.integers(-1, 2, (9, 2, 5)).astype(float), rng)}
    yield {"logits": with_extremes(rng.integers(-1, 2, (3, 2, 71)).astype(float), rng)}
    yield {"logits": np.full((2, 1, 3), -np.inf), "blank": 2}
    yield {"logits": np.zeros((2, 0, 3))}


def transcribed_speech(rng: Generator) -> Arguments:
    """A batch of utterances, spelled in letters."""
    return _transcribed(rng, 200, 8, 29, 40)


def speech(rng: Generator) -> Arguments:
    """A batch of utterances, to be spelled in word pieces."""
    return {"logits": rng.standard_normal((200, 8, 512))}


def masked_targets(rng: Generator) -> Iterator[Arguments]:
    """A target's class that is masked at one step, and at every step, by large finite values."""
    for mask in (-1e30, float(np.finfo(np.float32).min)):
        sample = _transcribed(rng, 7, 3, 5, 2)
        logits, labels = sample["logits"], sample["labels"]
        logits[3, 0, labels[0, 0]] = logits[:, 1, labels[1, 1]] = mask
        logits[0, 2, 0] = -np.inf  # Which spares it finite differences, lost in such a loss.
        yield sample | {"reduction": "none"}
