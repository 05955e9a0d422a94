"""Inputs for pooling and unpooling."""

import math
from collections.abc import Iterator

import numpy as np

from ...core.definition import Arguments, Generator
from .common import NAMED_PADDINGS, in_both_layouts, with_extremes

Case = tuple[tuple[int, ...], Arguments]

_EMPTY: list[Case] = [
    (shape, {"kernel_size": 2}) for shape in [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)]
]
_GEOMETRIES: list[Case] = [
    ((2, 35, 5, 17), {"kernel_size": (5, 17)}),
    ((2, 3, 9, 71), {"kernel_size": 2}),
    ((1, 19, 8, 37), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ((3, 2, 5, 21), {"kernel_size": (2, 4), "stride": 1, "padding": ((0, 1), (2, 3))}),
    ((2, 5, 53), {"kernel_size": 4, "stride": 3, "padding": 2}),
    ((1, 2, 5, 6, 19), {"kernel_size": (2, 3, 2), "stride": (3, 1, 2), "padding": (1, 0, 1)}),
    ((2, 1, 3, 4, 5, 6), {"kernel_size": 2, "stride": (1, 2, 3, 1)}),
    ((1, 2, 3), {"kernel_size": 10**9, "stride": 10**9, "padding": 10**9 - 2}),
    ((2, 3, 10, 38), {"kernel_size": 3, "stride": 2, "padding": (0, 1), "ceil_mode": True}),
    ((1, 4, 11, 41), {"kernel_size": (3, 2), "stride": (1, 2), "padding": 1, "dilation": (2, 3)}),
    *_EMPTY,
]


def pool(rng: Generator, **variant: bool) -> Iterator[Arguments]:
    """Windows of many forms, each also with the options `variant`."""

    def samples() -> Iterator[Arguments]:
        for shape, options in _GEOMETRIES:
            yield {"x": rng.standard_normal(shape), **options}
            yield {"x": rng.standard_normal(shape), **options, **variant}
        for shape, options in _GEOMETRIES[:3]:
            tied = with_extremes(rng.integers(-1, 2, shape).astype(float), rng)
            yield {"x": tied, **options}
            yield {"x": tied, **options, **variant}

    return in_both_layouts(samples())


def pool_padded_by_name(rng: Generator) -> Iterator[Arguments]:
    """Odd and even totals of padding, with and without a stride, and none."""
    return in_both_layouts(
        {"x": rng.standard_normal((2, 3, 7, 10)), "kernel_size": (3, 2), **options}
        for options in NAMED_PADDINGS
    )


def unpool(rng: Generator) -> Iterator[Arguments]:
    """Windows that tile, overlap and leave gaps."""
    cases: list[Case] = [
        ((2, 3, 4, 35), {"kernel_size": 2}),
        ((2, 3, 4, 19), {"kernel_size": 2, "output_size": (9, 37)}),
        ((1, 19, 5, 21), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((3, 2, 5, 23), {"kernel_size": (2, 4), "stride": 1, "padding": ((0, 1), (2, 3))}),
        ((2, 5, 18), {"kernel_size": 2, "stride": 5, "padding": 1}),
        ((1, 2, 3, 4, 9), {"kernel_size": (2, 3, 2), "stride": (3, 1, 2), "padding": (1, 0, 1)}),
        ((2, 1, 3, 2, 4, 5), {"kernel_size": 2, "stride": (1, 2, 3, 1)}),
        ((2, 35, 1, 1), {"kernel_size": (5, 7)}),
        ((1, 2, 2), {"kernel_size": 10**9, "padding": 10**9 - 2}),
        *_EMPTY,
    ]
    samples = [{"x": rng.standard_normal(shape), **options} for shape, options in cases]
    samples.append(samples[2] | {"x": with_extremes(samples[2]["x"], rng)})
    return in_both_layouts(samples)


def max_unpool(rng: Generator) -> Iterator[Arguments]:
    """Indices in no order, with repeats."""
    cases = [
        ((2, 3, 4, 19), (9, 38), np.int32),
        ((1, 37, 5, 6), (3, 4), np.int64),
        ((3, 2, 7), (15,), np.uint8),
        ((1, 2, 3, 4, 5), (6, 7, 8), np.int32),
        ((0, 3, 2, 4), (4, 8), np.int32),
        ((2, 3, 0, 4), (1, 8), np.int32),
    ]
    return in_both_layouts(
        {
            "x": rng.standard_normal(shape),
            "indices": rng.integers(0, math.prod(size), shape).astype(dtype),
            "output_size": size,
        }
        for shape, size, dtype in cases
    )


def stem(rng: Generator) -> Arguments:
    """The pooling after a ResNet's first convolution."""
    x = rng.standard_normal((2, 64, 112, 112))
    return {"x": x, "kernel_size": 3, "stride": 2, "padding": 1}


def decoder(rng: Generator) -> Arguments:
    """A decoder's doubling of a feature map."""
    return {"x": rng.standard_normal((2, 64, 56, 56)), "kernel_size": 2}


def indexed_decoder(rng: Generator) -> Arguments:
    """`decoder`, with the indices that a max pooling would give."""
    x = decoder(rng)["x"]
    rows, columns = (2 * grid + rng.integers(0, 2, x.shape) for grid in np.indices((56, 56)))
    return {"x": x, "indices": (112 * rows + columns).astype(np.int32), "output_size": 112}


def large_pool(rng: Generator) -> Iterator[Arguments]:
    """Long rows, many channels, and the windows that have a method of their own."""
    cases: list[Case] = [
        ((1, 2, 2, 2101), {"kernel_size": 2}),
        ((1, 3, 11, 29), {"kernel_size": (9, 11), "stride": (2, 1)}),
        ((2, 131, 3, 5), {"kernel_size": 2, "stride": 1}),
        ((2, 2, 4, 37), {"kernel_size": 3, "stride": 1}),
        ((1, 3, 13, 19), {"kernel_size": 7, "stride": 1, "padding": 3}),
        ((2, 3, 4, 38), {"kernel_size": 2}),
        ((3, 7, 7, 5), {"kernel_size": (7, 5)}),
    ]
    return in_both_layouts({"x": rng.standard_normal(shape), **window} for shape, window in cases)
