"""Inputs for negative sampling and the hierarchical softmax."""

from collections.abc import Iterator

import numpy as np

from ...core.definition import Arguments, Generator
from ..sampled_loss.huffman import huffman_tree
from .common import skewed_ids


def _factors(rng: Generator, batch: int, rows: int, width: int) -> Arguments:
    weight = rng.standard_normal((rows, width)) / max(width, 1) ** 0.5
    return {"x": rng.standard_normal((batch, width)), "weight": weight}


def _sampled(rng: Generator, batch: int, rows: int, width: int, draws: int) -> Arguments:
    samples = skewed_ids(rng, rows, (batch, 1 + draws))
    return _factors(rng, batch, rows, width) | {"samples": samples}


def negative_sampling(rng: Generator) -> Iterator[Arguments]:
    """Few and many samples, and ignored rows that hold NaN and ids out of range."""
    yield _sampled(rng, 5, 7, 37, 3)
    yield _sampled(rng, 3, 4, 2, 35) | {"reduction": "none", "ignore_index": None}
    yield _sampled(rng, 4, 3, 5, 0) | {"reduction": "mean", "ignore_index": 1}
    yield _sampled(rng, 2, 3, 0, 1)
    skipping = _sampled(rng, 6, 9, 19, 2)
    skipping["x"][::3], skipping["samples"][::3] = np.nan, [-1, 99, 0]
    yield skipping | {"samples": skipping["samples"].astype(np.int32), "reduction": "mean"}


def _coded(rng: Generator, batch: int, counts: list[float], width: int) -> Arguments:
    tree = dict(zip(("paths", "codes", "begins"), huffman_tree(counts), strict=True))
    labels = rng.integers(0, len(counts), batch)
    return _factors(rng, batch, len(counts) - 1, width) | tree | {"labels": labels}


def hierarchical_softmax(rng: Generator) -> Iterator[Arguments]:
    """A bushy tree, a deep one and a single leaf; codes as integers and as floats."""
    yield (bushy := _coded(rng, 5, [3, 1, 4, 1, 5, 9, 2], 37))
    yield bushy | {"codes": bushy["codes"].astype(float), "reduction": "mean"}
    deep = _coded(rng, 3, [2.0**n for n in range(36)], 2)
    yield deep | {"labels": np.array([0, 35, 17], np.int32), "reduction": "none"}
    yield _coded(rng, 2, [1], 3)


def sampled_words(rng: Generator) -> Arguments:
    """A batch of word2vec's, with five negatives for each word."""
    return _sampled(rng, 1024, 5000, 128, 5)


def coded_words(rng: Generator) -> Arguments:
    """A batch of word2vec's, in a tree of words whose frequencies follow Zipf's law."""
    return _coded(rng, 512, [1 / rank for rank in range(1, 5001)], 128)
