"""The CPU's other ways to pool: one axis at a time, in pairs, and whole small planes."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck import ops, registry
from opdeck.cpu.threads import forcing

from .conftest import DTYPES, gradient, to_last

pytestmark = pytest.mark.kernels

LAYERS = {
    "small planes": ((2, 5, 14, 13), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "narrower than a vector": ((2, 3, 40, 3), {"kernel_size": (9, 3), "stride": 1, "padding": 1}),
    "one axis, in tiles": ((1, 2, 60_001), {"kernel_size": 23, "stride": 1, "padding": ((7, 2),)}),
    "rows in tiles": ((1, 2, 210, 170), {"kernel_size": (6, 7), "stride": 1, "padding": (5, 3)}),
    "blocks of channels": ((2, 37, 19, 17), {"kernel_size": 7, "stride": 1, "padding": 3}),
    "strided": ((1, 3, 61, 70), {"kernel_size": (13, 16), "stride": (2, 3), "padding": 4}),
    "past the end": ((1, 3, 60, 71), {"kernel_size": 15, "stride": 2, "ceil_mode": True}),
    "three axes": ((1, 2, 13, 15, 18), {"kernel_size": (4, 5, 6), "stride": 1, "padding": 2}),
    "pairs on one axis": ((2, 3, 38), {"kernel_size": 2}),
    "pairs on two": ((2, 3, 6, 34), {"kernel_size": 2}),
    "pairs on three": ((2, 3, 4, 6, 42), {"kernel_size": 2}),
    "global": ((3, 7, 7, 5), {"kernel_size": (7, 5)}),
}


def whole_numbers(rng, shape, dtype=np.float64):
    return rng.integers(-8, 9, shape).astype(dtype)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("shape", "window"), LAYERS.values(), ids=LAYERS)
def test_results_and_gradients_are_the_references(build, rng, shape, window, channels_last):
    x = rng.standard_normal(shape)
    x = to_last(x) if channels_last else x
    window = window | {"channels_last": channels_last}
    with registry.verifying(), forcing(3):
        for data in (x.astype(dtype) for dtype in DTYPES):
            assert ops.max_pool(data, **window).dtype == data.dtype
        for include in (False, True):
            y, pullback = ops.average_pool.vjp(np.float32(x), **window, count_include_pad=include)
            assert pullback(rng.standard_normal(y.shape))[0].shape == x.shape


def test_dilated_windows_are_the_references(build, rng):
    x = rng.standard_normal((1, 2, 70, 90))
    window = {"kernel_size": (5, 11), "stride": 1, "dilation": (3, 2), "padding": 4}
    expected = registry.get("max_pool", backend="reference")(x, **window)
    assert_array_equal(ops.max_pool(x, **window), expected)


@pytest.mark.parametrize(("shape", "window"), LAYERS.values(), ids=LAYERS)
def test_the_first_of_two_zeros_and_any_nan_win(build, rng, shape, window):
    x = rng.choice(np.float32([0.0, -0.0, -1]), shape)
    x.flat[:: x.size // 3] = np.nan
    y, indices = ops.max_pool(x, **window, return_indices=True)
    winners = np.take_along_axis(x.reshape(*shape[:2], -1), indices.reshape(*shape[:2], -1), 2)
    assert ops.max_pool(x, **window).tobytes() == winners.tobytes() == y.tobytes()


def test_a_huge_value_spoils_no_window_that_lacks_it(build):
    x = np.ones((1, 1, 64, 64), np.float32)
    x[0, 0, 0, 0] = 1e30
    y = ops.average_pool(x, kernel_size=16, stride=1)
    assert_array_equal(y.ravel()[1:], 1)


def test_a_huge_window_takes_a_few_passes_and_bounded_scratch(rng):
    """Visiting every tap would take 10^12 steps."""
    x, size = whole_numbers(rng, (1, 1, 2000, 2000), np.float32) // 8, 1001
    tracemalloc.start()
    with forcing(7):
        y = ops.average_pool(x, kernel_size=size, stride=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 2**26 + 2**20
    assert y[0, 0, 3, 700] == x[0, 0, 3:, 700:][:size, :size].sum() / np.float32(size**2)
    dx = gradient(ops.average_pool, x[..., :1200, :1200], kernel_size=size, stride=1)
    assert dx[0, 0, 600, 9] == pytest.approx(200 * 10 / size**2)
