"""Inputs for permutations, batches of sequences and the LSTM."""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments, Generator
from .common import with_extremes


def permutate(rng: Generator) -> Iterator[Arguments]:
    """Each axis, both ways, and elements of each size."""
    for shape, axis in [((5, 37), 0), ((3, 7, 2), 1), ((4, 19), -1), ((3, 0), 0)]:
        sample = {"x": rng.standard_normal(shape), "indices": rng.permutation(shape[axis])}
        yield sample | {"axis": axis}
        yield sample | {"axis": axis, "inverse": True}
    for x in (rng.random(11) < 0.5, rng.integers(0, 2**63, 11, np.uint64)):
        yield {"x": x, "indices": rng.permutation(11).astype(np.uint8)}


def inverse_permutation(rng: Generator) -> Iterator[Arguments]:
    """Permutations in narrow and wide dtypes."""
    for count, dtype in [(301, np.int64), (128, np.int8), (1, np.uint64)]:
        yield {"indices": rng.permutation(count).astype(dtype)}


def _ragged(rng: Generator, lengths: list[int], *rest: int) -> list[Array]:
    return [rng.standard_normal((length, *rest)) for length in lengths]


def transpose_sequence(rng: Generator) -> Iterator[Arguments]:
    """Equal, falling and zero lengths; integers, mixed dtypes and no sequences at all."""
    yield {"sequences": _ragged(rng, [7, 4, 4, 1, 0], 19)}
    yield {"sequences": _ragged(rng, [3, 3], 2, 5)}
    yield {"sequences": _ragged(rng, [2, 1], 0)}
    yield {"sequences": [rng.integers(-99, 99, length, np.int8) for length in (9, 5, 2)]}
    yield {"sequences": [np.arange(3, dtype=np.int16), np.arange(2, dtype=np.uint16)]}
    yield {"sequences": []}


def pad_sequence(rng: Generator) -> Iterator[Arguments]:
    """Lengths in any order, with room to spare and other fills."""
    yield from transpose_sequence(rng)
    yield {"sequences": _ragged(rng, [2, 0, 5], 3), "length": 8, "fill": -np.inf}
    yield {"sequences": _ragged(rng, [1, 300]), "fill": 0.1}
    yield {"sequences": [np.arange(length) for length in (1, 3)], "fill": 2**62 + 1}


def _cell(rng: Generator, batch: int, rows: int, units: int) -> Arguments:
    gates = 2 * rng.standard_normal((rows, 4 * units))
    return {"c_prev": rng.standard_normal((batch, units)), "gates": gates}


def lstm_cell(rng: Generator) -> Iterator[Arguments]:
    """Both orders, rows that pass through, and gates that are saturated or undefined."""
    extreme = _cell(rng, 3, 3, 21)
    extreme["gates"] = with_extremes(100 * extreme["gates"], rng)
    sizes = [(3, 3, 37), (5, 2, 16), (2, 0, 3), (2, 2, 0)]
    for sample in [*(_cell(rng, *size) for size in sizes), extreme]:
        yield sample
        yield sample | {"gate_order": "interleaved"}


def shuffled_batch(rng: Generator) -> Arguments:
    """A batch of hidden states, to be sorted by length."""
    return {"x": rng.standard_normal((2048, 256)), "indices": rng.permutation(2048)}


def shuffle(rng: Generator) -> Arguments:
    """The order of a data set's epoch."""
    return {"indices": rng.permutation(100_000)}


def sentences(rng: Generator) -> Arguments:
    """A batch of embedded sentences, the longest first."""
    return {"sequences": _ragged(rng, sorted(rng.integers(5, 80, 32).tolist(), reverse=True), 256)}


def recurrent_step(rng: Generator) -> Arguments:
    """One step of a recurrent layer."""
    return _cell(rng, 256, 256, 512)


def wide_lstm_cell(rng: Generator) -> Iterator[Arguments]:
    """More units than are worked on together."""
    for order in ("ifgo", "interleaved"):
        yield _cell(rng, 2, 2, 261) | {"gate_order": order}


def _layer(rng: Generator, steps: int, batch: int, inputs: int, units: int) -> Arguments:
    return {
        "x": rng.standard_normal((steps, batch, inputs)),
        "weight_ih": rng.standard_normal((4 * units, inputs)) / inputs**0.5,
        "weight_hh": rng.standard_normal((4 * units, units)) / units**0.5,
        "bias": rng.standard_normal(4 * units),
        "h0": rng.standard_normal((batch, units)),
        "c0": rng.standard_normal((batch, units)),
    }


def lstm(rng: Generator) -> Iterator[Arguments]:
    """Both directions, lengths, defaults, and more gates than a block of the weights holds."""
    yield _layer(rng, 3, 2, 4, 5) | {"lengths": np.array([3, 1])}
    yield _layer(rng, 3, 7, 1, 1) | {"lengths": np.arange(7, dtype=np.int32) % 4, "reverse": True}
    yield _layer(rng, 2, 1, 2, 67) | {"bias": None, "h0": None, "c0": None}
    yield _layer(rng, 2, 3, 1, 149)  # Threads share out the units of each step.
    yield _layer(rng, 0, 2, 3, 2)


def recurrent_layer(rng: Generator) -> Arguments:
    """A small layer, on a batch of sentences."""
    return _layer(rng, 16, 8, 64, 64)
