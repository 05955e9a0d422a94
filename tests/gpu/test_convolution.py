"""The GPU's convolution: chunks of bounded memory, launches, and the depthwise kernels."""

import tracemalloc

import numpy as np
import pytest

from opdeck import registry
from opdeck.gpu import module
from opdeck.gpu.common import vectors
from opdeck.gpu.convolution import dense, layer
from opdeck.testing.emulator.launcher import counting_loads

from ..test_convolution import assert_verified, either_layout, laid_out
from .test_kernels import emulated

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture
def limit_scratch(monkeypatch):
    return lambda limit: monkeypatch.setattr(layer.Layer, "scratch_limit", lambda _: limit)


@pytest.fixture
def steps(monkeypatch):
    """Record each kernel's name and each product, in place of running them."""
    seen = []
    monkeypatch.setattr(module.CudaModule, "launch", lambda _, name, *a, **k: seen.append(name))
    monkeypatch.setattr(dense, "multiply", lambda product, *_: seen.append(product))
    return seen


@either_layout
@pytest.mark.parametrize("limit", [1, 2_000, 12_000], ids=["windows", "parts", "images"])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 2), {"padding": 1, "groups": 2}),
        ((3, 2), {"stride": (4, 1), "padding": ((7, 5), (0, 1)), "groups": 1}),
        ((3, 2), {"stride": 2, "dilation": (3, 1), "padding": 2, "groups": 2}),
        ((1, 1), {"groups": 1}),
        ((1, 1), {"groups": 2}),
    ],
)
def test_chunks_give_the_whole_result(limit_scratch, rng, kernel, options, limit, channels_last):
    limit_scratch(limit)
    shapes = (5, 4, 7, 3), (6, 4 // options["groups"], *kernel), 6
    arrays = laid_out(channels_last, *map(rng.standard_normal, shapes))
    assert_verified(emulated("conv"), rng, *arrays, **options, channels_last=channels_last)


@pytest.mark.parametrize("limit", [5_000, 300_000], ids=["parts", "images"])
def test_halves_are_rounded_once_however_many_chunks_add_to_them(limit_scratch, rng, limit):
    limit_scratch(limit)
    arrays = (rng.standard_normal(s).astype("e") for s in ((5, 3, 30, 30), (3, 2, 3, 3), 2))
    assert_verified(emulated("conv_transpose"), rng, *arrays)


@pytest.mark.parametrize("shape", [(2, 8, 200, 100), (400, 8, 10, 10), (20, 8, 40, 50)])
def test_scratch_stays_within_the_limit(limit_scratch, steps, shape):
    limit_scratch(2**21)
    x = np.ones(shape, np.float32)
    y, pullback = emulated("conv").vjp(x, np.ones((8, 8, 3, 3), np.float32), padding=1)
    tracemalloc.start()
    try:
        pullback(y)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2**20 < peak - x.nbytes < 2**21 + 2**17


def test_a_batch_is_cut_into_even_chunks(limit_scratch, steps):
    limit_scratch(7 * 18 * 32 * 32 * 8)
    emulated("conv")(np.ones((8, 2, 32, 32)), np.ones((2, 2, 3, 3)), padding=1)
    assert [product.batch for product in steps[1::2]] == [4, 4]


@either_layout
@pytest.mark.parametrize(
    ("size", "kernel", "groups", "launches"),
    [(40, 3, 1, 3), (5, 3, 1, 3), (40, 3, 2, 3), (5, 1, 1, 2), (5, 3, 4, 1)],
)
def test_a_layer_with_a_bias_takes_three_launches_at_most(
    steps, size, kernel, groups, launches, channels_last
):
    shapes = (3, 4, size, size), (4, 4 // groups, kernel, kernel), 4
    arrays = laid_out(channels_last, *map(np.ones, shapes))
    for name in ("conv", "conv_transpose"):
        steps.clear()
        emulated(name)(*arrays, groups=groups, channels_last=channels_last)
        assert 0 < len(steps) <= launches


@either_layout
@pytest.mark.parametrize("weight", [(4, 1, 1, 2), (2, 1, 3, 3)])
def test_a_depthwise_gradient_is_summed_over_several_slices(rng, weight, channels_last):
    arrays = laid_out(channels_last, *map(rng.standard_normal, ((2, 2, 30, 40), weight)))
    assert_verified(emulated("conv"), rng, *arrays, groups=2, channels_last=channels_last)


@either_layout
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 2), (7, 1)])
def test_depthwise_strips_take_any_padding(rng, size, stride, channels_last):
    shapes = (2, 3, 19, 6), (3, 1, size, size), 3
    arrays = laid_out(channels_last, *map(rng.standard_normal, shapes))
    options = {"stride": stride, "groups": 3, "channels_last": channels_last}
    for padding in (((9, 0), (2, 8)), ((0, 5), (3, 0))):
        assert_verified(emulated("conv"), rng, *arrays, padding=padding, **options)


def test_a_long_filter_does_not_drift():
    x, weight = np.full((1, 1, 20_000), 0.1, np.float32), np.ones((1, 1, 20_000), np.float32)
    np.testing.assert_allclose(emulated("conv")(x, weight), 2000, rtol=2**-22)


def test_images_of_one_pixel_take_one_product(steps):
    y, pullback = emulated("conv").vjp(np.ones((5, 4, 1, 1)), np.ones((3, 4, 1, 1)))
    pullback(y)
    assert [product.batch for product in steps] == [1, 1, 1]


def test_an_infinity_meets_only_the_depthwise_windows_that_exist():
    x, weight = np.ones((1, 2, 3, 3)), np.ones((2, 1, 3, 3))
    x[0, 0, 2, 2] = weight[1, 0, 0, 0] = np.inf
    y, pullback = emulated("conv").vjp(x, weight, groups=2)
    dx, dweight, _ = pullback(np.ones_like(y))
    np.testing.assert_array_equal(dx[0], weight[:, 0])
    np.testing.assert_array_equal(dweight[:, 0], x[0])


@either_layout
@pytest.mark.parametrize("groups", [1, 32])
def test_loads_coalesce(monkeypatch, rng, groups, channels_last):
    monkeypatch.setattr(vectors, "VECTOR", 1)  # Or a load that coalesces could take 16 sectors.
    shapes = (1, 32, 8, 64), (32, 32 // groups, 3, 3)
    arrays = laid_out(channels_last, *(rng.standard_normal(s, np.float32) for s in shapes))
    with counting_loads() as loads, registry.verifying():
        y, pullback = emulated("conv").vjp(
            *arrays, padding=1, groups=groups, channels_last=channels_last
        )
        pullback(y)
    assert loads.sectors <= 6 * loads.count
