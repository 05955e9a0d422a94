"""Inputs for softmax, entropy and cross entropy."""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments, Generator
from .common import with_extremes

_LINES = [
    ((5, 37), -1),
    ((2, 1100), 1),
    ((3, 5, 35), 1),
    ((19, 2, 3), 0),
    ((7,), 0),
    ((3, 1), 1),
    ((3, 0, 2), 1),
]


def softmax(rng: Generator) -> Iterator[Arguments]:
    """Short and long lines along each axis; large, masked and undefined scores."""
    for shape, axis in _LINES:
        yield {"x": 2 * rng.standard_normal(shape), "axis": axis}
    yield {"x": 100 * rng.standard_normal((4, 21)) - 1000}
    for axis in (0, 1):
        yield {"x": with_extremes(rng.standard_normal((9, 11)), rng), "axis": axis}


def entropy(rng: Generator) -> Iterator[Arguments]:
    """Short and long lines along each axis, zeros, and what is no probability."""
    for shape, axis in _LINES:
        yield {"p": rng.uniform(0.05, 1, shape), "axis": axis}
    yield {"p": rng.uniform(0.05, 1, (4, 21)) * rng.integers(0, 2, (4, 21))}
    yield {"p": with_extremes(rng.uniform(-0.1, 1, (9, 5)), rng)}


def _classified(rng: Generator, *shape: int, least: int = 0) -> Arguments:
    labels = rng.integers(least, shape[1], (shape[0], *shape[2:]))
    return {"logits": 2 * rng.standard_normal(shape), "labels": labels}


def cross_entropy(rng: Generator) -> Iterator[Arguments]:
    """Rows and maps under each reduction, with weights, and ignored items that hold NaN."""
    yield _classified(rng, 5, 37)
    yield _classified(rng, 2, 1100) | {"reduction": "sum", "ignore_index": None}
    for shape in [(19, 3), (2, 4, 5, 7)]:
        weighted = _classified(rng, *shape, least=-1) | {
            "class_weight": rng.uniform(0.5, 2, shape[1])
        }
        for reduction in ("none", "mean", "weighted_mean"):
            yield weighted | {"reduction": reduction}
        labels = np.maximum(weighted["labels"], 0).astype(np.uint8)
        logits = np.where(labels[:, None] == 1, np.nan, weighted["logits"])
        yield {"logits": logits, "labels": labels, "ignore_index": 1}
    extreme = _classified(rng, 23, 6)
    yield extreme | {"logits": with_extremes(extreme["logits"], rng), "reduction": "none"}
    yield {"logits": np.zeros((3, 0)), "labels": np.full(3, -1)}


def _distributed(rng: Generator, *shape: int) -> Arguments:
    labels = rng.uniform(0.05, 1, shape)
    return {"logits": 2 * rng.standard_normal(shape), "labels": labels / labels.sum(1)[:, None]}


def soft_cross_entropy(rng: Generator) -> Iterator[Arguments]:
    """Smoothed labels and probabilities, in rows and maps, with weights and masked classes."""
    yield _classified(rng, 2, 1100) | {"label_smoothing": 0.1, "reduction": "sum"}
    yield _distributed(rng, 2, 1100)
    for shape in [(19, 3), (5, 37), (2, 4, 5, 7)]:
        weight = {"class_weight": rng.uniform(0.5, 2, shape[1])}
        smoothed = _classified(rng, *shape, least=-1) | {"label_smoothing": 0.2}
        yield smoothed | {"reduction": "none"}
        yield smoothed | weight | {"reduction": "weighted_mean"}
        yield _distributed(rng, *shape) | weight | {"reduction": "none", "label_smoothing": 0.3}
    masked = _distributed(rng, 6, 11)
    masked["logits"][:, ::3], masked["labels"][:, ::3] = -np.inf, 0
    yield masked
    extreme = _classified(rng, 23, 6, least=-1) | {"label_smoothing": 1, "reduction": "none"}
    yield extreme | {"logits": with_extremes(extreme["logits"], rng)}
    yield {"logits": np.zeros((3, 0)), "labels": np.zeros((3, 0)), "reduction": "none"}


def scores(rng: Generator) -> Arguments:
    """The attention scores of a transformer layer."""
    return {"x": rng.standard_normal((8, 256, 256))}


def distributions(rng: Generator) -> Arguments:
    """A classifier's predictions."""
    return {"p": rng.dirichlet(np.ones(1000), 256)}


def next_token(rng: Generator) -> Arguments:
    """A language model's output layer."""
    return _classified(rng, 32, 32_000)


def _masked(rng: Generator, shape: tuple[int, ...], mask: float) -> Array:
    """Return scores of which a third are masked, though never the first class."""
    hidden = rng.random(shape) < 1 / 3
    hidden[:, 0] = False
    return np.where(hidden, mask, 2 * rng.standard_normal(shape))


def long_and_masked_softmax(rng: Generator) -> Iterator[Arguments]:
    """Lines whose exponentials are too many to keep, and masks that are large but finite."""
    yield {"x": rng.standard_normal(140_001)}
    yield {"x": _masked(rng, (4, 37), -1e9)}
    yield {"x": _masked(rng, (2, 70, 19), -1e9), "axis": 1}


def long_entropy(rng: Generator) -> Iterator[Arguments]:
    """Nearly certain distributions, along an inner axis that is summed in several runs."""
    yield {"p": rng.dirichlet(np.full(70, 0.2), (2, 19)).swapaxes(1, 2).copy(), "axis": 1}


def masked_and_certain_cross_entropy(rng: Generator) -> Iterator[Arguments]:
    """Masks that are large but finite, answers whose losses are tiny, and a mean of many."""
    yield _classified(rng, 1, 2, 8200, least=-1)
    for shape in [(4, 37), (2, 70, 19)]:
        labels = np.zeros((shape[0], *shape[2:]), int)
        logits = _masked(rng, shape, -1e9)
        logits[0, 0] = 30
        yield {"logits": logits, "labels": labels, "reduction": "none"}
