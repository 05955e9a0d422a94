"""Inputs for the dense products."""

from collections.abc import Iterator

from ...core.definition import Arguments, Generator
from ..common.activations import ACTIVATIONS


def matmul(rng: Generator) -> Iterator[Arguments]:
    """Strips of each height, vectors, broadcasts that a gradient sums over, and empty axes."""
    for a, b in [
        ((2, 11, 5), (2, 5, 19)),
        ((8, 259), (259, 3)),
        ((9,), (9, 35)),
        ((35, 9), (9,)),
        ((5,), (5,)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((2, 1, 2, 1, 2, 1, 2), (2, 1, 2, 1, 2, 3)),
        ((3, 0), (0, 2)),
    ]:
        yield {"a": rng.standard_normal(a), "b": rng.standard_normal(b)}


def _layer(rng: Generator, rows: tuple[int, ...], inputs: int, outputs: int) -> Arguments:
    return {
        "x": rng.standard_normal((*rows, inputs)),
        "weight": rng.standard_normal((outputs, inputs)) / max(inputs, 1) ** 0.5,
        "bias": rng.standard_normal(outputs),
        "residual": rng.standard_normal((*rows, outputs)),
    }


def linear(rng: Generator) -> Iterator[Arguments]:
    """Each activation, one row, one output or whole vectors, over a block of inputs, and none."""
    yield _layer(rng, (7,), 5, 67)
    yield _layer(rng, (), 259, 49) | {"residual": None}
    yield _layer(rng, (7,), 3, 16) | {"activation": "relu"}
    yield _layer(rng, (2, 2), 3, 1) | {"bias": None, "residual": None}
    yield _layer(rng, (2,), 0, 3) | {"activation": "relu"}
    for activation in ACTIVATIONS[1:]:
        layer = _layer(rng, (3,), 4, 9)
        yield layer | {"residual": 3 * layer["residual"], "activation": activation}


def attention_scores(rng: Generator) -> Arguments:
    """The queries of four heads, times their keys."""
    return {"a": rng.standard_normal((4, 128, 64)), "b": rng.standard_normal((4, 64, 128))}


def feed_forward(rng: Generator) -> Arguments:
    """A small transformer's first dense layer."""
    return _layer(rng, (128,), 128, 512) | {"residual": None, "activation": "relu"}
