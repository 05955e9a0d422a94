"""Inputs for attention."""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments, Generator


def _heads(
    rng: Generator, q: tuple[int, ...], groups: int, keys: int, width: int | None = None
) -> Arguments:
    shared = (*q[:-3], groups, keys)
    return {
        "q": rng.standard_normal(q),
        "k": rng.standard_normal((*shared, q[-1])),
        "v": rng.standard_normal((*shared, q[-1] if width is None else width)),
    }


def _with_holes(rng: Generator, *shape: int) -> Array:
    return np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))


def attention(rng: Generator) -> Iterator[Arguments]:
    """Grouped heads, each way for a mask to broadcast, and more than a tile of queries and keys."""
    yield _heads(rng, (2, 4, 3, 5), 2, 6, 3) | {"mask": rng.standard_normal((4, 3, 6))}
    yield _heads(rng, (1, 5, 17), 1, 3, 35) | {"causal": True, "scale": -0.2}
    yield _heads(rng, (2, 1, 3, 4), 1, 9) | {"mask": np.arange(9) < [[[[7]]], [[[0]]]]}
    yield _heads(rng, (1, 9, 3), 1, 19) | {"mask": rng.random((9, 19)) < 0.7, "causal": True}
    yield _heads(rng, (1, 131, 2), 1, 123) | {"mask": _with_holes(rng, 123), "causal": True}
    yield _heads(rng, (2, 1, 2, 19), 1, 137, 9) | {"mask": _with_holes(rng, 2, 1, 2, 137)}
    yield _heads(rng, (2, 1, 131), 1, 5, 2) | {"causal": True}
    # More keys than the backward pass keeps the scores of. As values too, they do not cancel in dq.
    long = _heads(rng, (1, 3, 1), 1, 3850)
    yield long | {"v": long["k"].copy()}
    yield _heads(rng, (1, 21, 1), 1, 2) | {"causal": True}  # Whole panels see nothing.
    yield _heads(rng, (1, 3, 131), 1, 2, 1)  # Each score is summed in two parts.
    yield _heads(rng, (1, 2, 3), 1, 0)


def image_patches(rng: Generator) -> Arguments:
    """A layer of a small vision transformer."""
    return _heads(rng, (2, 3, 197, 64), 3, 197)
