"""Inputs for the optimisers."""

from collections.abc import Iterator

from ...core.definition import Arguments, Generator


def _arrays(state: tuple[str, ...], shape: tuple[int, ...], rng: Generator) -> Arguments:
    arrays = {name: rng.standard_normal(shape) for name in ("param", "grad")}
    return arrays | {name: rng.uniform(0.1, 2, shape) for name in state}


def steps(state: tuple[str, ...], given: Arguments, rng: Generator) -> Iterator[Arguments]:
    """Steps with the options `given`, and with only what the optimiser must have."""
    required = {name: value for name, value in given.items() if name == "step"}
    for shape in [(2, 3, 37), (300,), (), (3, 0)]:
        yield _arrays(state, shape, rng) | given
        yield _arrays(state[:2], shape, rng) | required
    yield _arrays(state, (5,), rng) | given | {"grad": None}


def layer(state: tuple[str, ...], given: Arguments, rng: Generator) -> Arguments:
    """The weights of a wide convolution."""
    return _arrays(state, (256, 256, 3, 3), rng) | given
