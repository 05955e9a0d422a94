"""What the families' samples share."""

from collections.abc import Iterable, Iterator

import numpy as np

from ...core.arrays import Array, channels_to_last
from ...core.definition import Arguments, Generator

NAMED_PADDINGS: list[Arguments] = [
    {"padding": "same", "stride": 1},
    {"padding": "same", "stride": (2, 3), "dilation": (1, 2)},
    {"padding": "valid", "stride": 2},
]


def in_both_layouts(samples: Iterable[Arguments]) -> Iterator[Arguments]:
    """Yield each sample as it is, and then channels-last."""
    for sample in samples:
        yield sample
        moved = {
            name: np.ascontiguousarray(channels_to_last(value))
            for name, value in sample.items()
            if isinstance(value, np.ndarray) and value.ndim > 2
        }
        yield sample | moved | {"channels_last": True}


def with_extremes(values: Array, rng: Generator) -> Array:
    """Return `values` with about a tenth replaced by NaN and infinities."""
    extremes = rng.choice([np.nan, np.inf, -np.inf, -np.inf], values.shape)
    return np.where(rng.random(values.shape) < 0.1, extremes, values)


def skewed_ids(rng: Generator, count: int, shape: tuple[int, ...]) -> Array:
    """Return ids below `count`, of which about half are the same one."""
    return np.where(rng.random(shape) < 0.5, count // 2, rng.integers(0, count, shape))
