"""Inputs for the elementwise ops."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments, Generator

_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -3.0, 2.0, np.inf, -np.inf, np.nan]
_BROADCASTS = [
    [(3, 1, 19), (5, 1), (3, 5, 19)],
    [(), (2, 67), (67,)],
    [(3, 37, 5), (1,), (37, 1)],
    [(2, 1, 2, 1, 2, 1, 2), (2, 1, 2, 1, 2, 1), (1,)],
    [(0, 1), (1, 3), (3,)],
]


def _values(rng: Generator, shape: tuple[int, ...], signed: bool) -> Array:
    """Values that keep away from 0, where several ops have a pole or a kink."""
    return np.asarray(rng.uniform(0.5, 2, shape) * rng.choice([1, -1 if signed else 1], shape))


def operands(names: Sequence[str], given: Arguments, rng: Generator) -> Iterator[Arguments]:
    """Operands of one shape, of shapes that broadcast, and every mixture of edge values."""
    alike: list[tuple[int, ...]] = [(2, 3, 37), (1100,), (), (3, 0)]
    cases = [[shape] * len(names) for shape in alike] + (_BROADCASTS if len(names) > 1 else [])
    for number, shapes in enumerate(cases):
        pairs = zip(names, shapes, strict=False)
        # `a` is power's base, and only the edge values make that negative.
        yield {n: _values(rng, shape, number % 2 == 1 and n != "a") for n, shape in pairs} | given
    mixtures = np.array(list(itertools.product(_EDGES, repeat=len(names))))
    yield dict(zip(names, mixtures.T.copy(), strict=True)) | given


def feature_maps(names: Sequence[str], given: Arguments, rng: Generator) -> Arguments:
    """The activations of one layer."""
    return {name: rng.uniform(0.5, 2, (2, 32, 56, 56)) for name in names} | given


def wide_operands(names: Sequence[str], given: Arguments, rng: Generator) -> Iterator[Arguments]:
    """Values across every branch of a formula, with huge and tiny ones among them."""

    def values(name: str) -> Array:
        sizes = 10 ** rng.uniform(-3, 1, 211)
        if len(names) == 1:
            sizes[::7] = 10 ** rng.uniform(-12, 7, sizes[::7].shape)
        sizes[-1] = np.inf  # Which spares the sample finite differences, whose step is too long.
        return sizes * rng.choice([1, 1 if name == "a" else -1], sizes.shape)

    yield {name: values(name) for name in names} | given


def gelu_by_tanh(rng: Generator) -> Iterator[Arguments]:
    """The other formula, on ordinary values and on extreme ones."""
    given = {"approximate": "tanh"}
    yield {"x": _values(rng, (37,), signed=True)} | given
    yield {"x": np.array(_EDGES)} | given
    yield from wide_operands(["x"], given, rng)


def dropout(rng: Generator) -> Iterator[Arguments]:
    """Ragged sizes, a seed that fills both words of the key, and the rates at both ends."""
    yield {"x": rng.standard_normal((2, 3, 47)), "rate": 0.3, "seed": 2**40 + 7}
    for rate in (0, 0.5, 1):
        yield {"x": np.array(_EDGES), "rate": rate, "seed": 2**64 - 1}
    for shape in [(), (3, 0)]:
        yield {"x": _values(rng, shape, signed=True), "rate": 0.1, "seed": 0}


def dropped_tokens(rng: Generator) -> Arguments:
    """One image's tokens in ViT-B/16."""
    return {"x": rng.standard_normal((197, 768)), "rate": 0.1, "seed": 1}
