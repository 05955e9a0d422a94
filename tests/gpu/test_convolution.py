"""The GPU's convolution: chunks of bounded memory, and the depthwise kernels."""

import numpy as np
import pytest

from opdeck import registry
from opdeck.gpu.convolution import columns
from opdeck.testing.emulator.launcher import counting_loads

from ..test_convolution import assert_verified, either_layout, laid_out
from .test_kernels import emulated

pytestmark = pytest.mark.usefixtures("emulator")


@either_layout
@pytest.mark.parametrize("limit", [1, 2_000, 12_000], ids=["rows", "slabs", "images"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"stride": (4, 1), "padding": ((7, 5), (0, 1))},
        {"stride": 2, "dilation": (3, 1), "padding": 2},
    ],
)
def test_chunks_give_the_whole_result(monkeypatch, rng, options, limit, channels_last):
    monkeypatch.setattr(columns, "_COLUMN_BYTES", limit)
    arrays = laid_out(channels_last, *map(rng.standard_normal, ((5, 4, 9, 3), (6, 2, 3, 2), 6)))
    assert_verified(
        emulated("conv"), rng, *arrays, **options, groups=2, channels_last=channels_last
    )


def test_no_chunk_of_columns_passes_the_limit(monkeypatch):
    sizes, launch = [], columns.launch_columns
    monkeypatch.setattr(columns, "_COLUMN_BYTES", 20_000)
    monkeypatch.setattr(
        columns, "launch_columns", lambda *a: (sizes.append(a[2].nbytes), launch(*a))
    )
    y, pullback = emulated("conv").vjp(np.ones((2, 3, 20, 10)), np.ones((2, 3, 3, 3)), padding=1)
    pullback(y)
    assert max(sizes) <= 20_000 < sum(sizes)


@either_layout
def test_a_depthwise_gradient_is_summed_over_several_slices(rng, channels_last):
    arrays = laid_out(channels_last, *map(rng.standard_normal, ((2, 2, 30, 40), (4, 1, 1, 2))))
    assert_verified(emulated("conv"), rng, *arrays, groups=2, channels_last=channels_last)


@either_layout
@pytest.mark.parametrize("groups", [1, 32])
def test_loads_coalesce(rng, groups, channels_last):
    shapes = (1, 32, 4, 64), (32, 32 // groups, 3, 3)
    arrays = laid_out(channels_last, *(rng.standard_normal(s, np.float32) for s in shapes))
    with counting_loads() as loads, registry.verifying():
        y, pullback = emulated("conv").vjp(
            *arrays, padding=1, groups=groups, channels_last=channels_last
        )
        pullback(y)
    assert loads.sectors <= 6 * loads.count
