"""The GPU's pooling: strips, passes and teams, and the tiles of max_unpool."""

import numpy as np
import pytest

from opdeck import registry

from ..test_convolution import assert_verified, either_layout, laid_out
from .test_kernels import emulated

pytestmark = pytest.mark.usefixtures("emulator")


@either_layout
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (5, 1)])
def test_strips_take_any_padding_and_the_first_of_equals(rng, size, stride, channels_last):
    x = rng.integers(-2, 2, (2, 3, 37, 6)).astype(float).transpose(0, 2, 3, 1).copy()
    x = x if channels_last else x.transpose(0, 3, 1, 2).copy()
    options = {"kernel_size": size, "stride": stride, "channels_last": channels_last}
    for padding in (((size - 1, 0), (0, size - 1)), ((0, 1), (size - 1, 0))):
        options |= {"padding": padding, "ceil_mode": True}
        assert_verified(emulated("max_pool"), rng, x, **options)
        assert_verified(emulated("average_pool"), rng, x, **options)
        assert_verified(emulated("average_pool"), rng, x, **options, count_include_pad=False)


@either_layout
def test_large_windows_are_pooled_in_two_passes_alike(rng, channels_last):
    x, *_ = laid_out(channels_last, *map(rng.standard_normal, ((1, 2, 12, 14), (1, 1, 1, 1), 1)))
    options = {"kernel_size": 9, "stride": 1, "padding": 4, "channels_last": channels_last}
    assert_verified(emulated("average_pool"), rng, x, **options, count_include_pad=False)
    with registry.verifying():
        assert emulated("max_pool")(x, **options).any()


def test_a_long_sum_does_not_drift():
    x = np.full((1, 1, 100_000, 1), 0.1, np.float32)
    y = emulated("average_pool")(x, kernel_size=(99_999, 1))
    np.testing.assert_allclose(y, x[:, :, :1], rtol=2**-22)


@pytest.mark.parametrize("in_order", [False, True])
def test_max_unpool_fills_every_tile_of_a_plane(rng, in_order):
    indices = rng.integers(0, 36_000, (1, 1, 34_000))
    if in_order:
        indices.sort()
    x = rng.integers(-99, 99, indices.shape).astype(np.float32)
    y = emulated("max_unpool")(x, indices, output_size=36_000)
    np.testing.assert_array_equal(y[0, 0], np.bincount(indices.ravel(), x.ravel(), 36_000))
