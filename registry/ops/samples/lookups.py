"""Inputs for embeddings and sparse products."""

from collections.abc import Iterator

import numpy as np

from ...core.definition import Arguments, Generator
from .common import skewed_ids, with_extremes


def embedding(rng: Generator) -> Iterator[Arguments]:
    """Ids of several shapes and dtypes, ignored ones, and a long run of one id."""
    weight = rng.standard_normal((7, 37))
    yield {"ids": rng.integers(0, 7, (3, 5)), "weight": weight}
    yield {"ids": rng.integers(-1, 7, 19).astype(np.int8), "weight": weight, "ignore_index": -1}
    yield {"ids": np.array(4, np.uint16), "weight": weight[:, :1]}
    yield {"ids": np.arange(7), "weight": with_extremes(weight, rng), "ignore_index": 3}
    yield {"ids": skewed_ids(rng, 7, (1300,)).astype(np.int32), "weight": weight[:, :3]}
    yield {"ids": np.array([2, 0]), "weight": weight[:, :0]}
    yield {"ids": np.array([9, 9]), "weight": weight[:0], "ignore_index": 9}


def _entries(rng: Generator, shape: tuple[int, ...], rows: int, b: tuple[int, int]) -> Arguments:
    return {
        "data": rng.standard_normal(shape),
        "row": skewed_ids(rng, rows, shape),
        "col": rng.integers(0, b[0], shape).astype(np.int32),
        "b": rng.standard_normal((*shape[:-1], *b)),
        "num_rows": rows,
    }


def coo_matmul(rng: Generator) -> Iterator[Arguments]:
    """Single and batched matrices, with duplicates, a crowded row, and padding that holds NaN."""
    yield _entries(rng, (23,), 9, (7, 37))
    yield _entries(rng, (1300,), 5, (11, 2))
    yield (batched := _entries(rng, (3, 13), 6, (5, 19)))
    no_row, no_col = rng.random((2, 3, 13)) < 0.2
    yield batched | {
        "data": np.where(no_row | no_col, np.nan, batched["data"]),
        "row": np.where(no_row, -1, batched["row"]),
        "col": np.where(no_col, -1, batched["col"]),
    }
    yield _entries(rng, (4,), 3, (2, 0))
    yield _entries(rng, (0, 4), 3, (2, 5))


def long_embedding(rng: Generator) -> Iterator[Arguments]:
    """Ids of more than one byte, one of them crowded, and rows that are whole vectors."""
    ids = np.where(rng.random(90) < 0.5, 257, rng.integers(0, 260, 90))
    yield {"ids": ids, "weight": rng.standard_normal((260, 8))}


def tokens(rng: Generator) -> Arguments:
    """A language model's input layer."""
    return {"ids": skewed_ids(rng, 5000, (16, 256)), "weight": rng.standard_normal((5000, 128))}


def graph(rng: Generator) -> Arguments:
    """A graph convolution's sum over neighbours."""
    return _entries(rng, (20_000,), 2000, (2000, 64)) | {"row": rng.integers(0, 2000, 20_000)}


def wide_coo_matmul(rng: Generator) -> Iterator[Arguments]:
    """Rows whose products are summed in several runs."""
    yield _entries(rng, (11,), 4, (3, 1100))
