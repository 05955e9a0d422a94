"""The GPU's sampling ops: crowded pixels, work in chunks, scratch memory and coalescing."""

import numpy as np
import pytest

from opdeck import registry
from opdeck.core.abstract_eval import abstract_eval
from opdeck.core.arrays import channels_to_last
from opdeck.gpu.common.launching import scratch_limit
from opdeck.ops.samples.sampling import near_affine_grid
from opdeck.testing.emulator.launcher import counting_loads

from .test_kernels import emulated
from .test_launches import traced

pytestmark = pytest.mark.usefixtures("emulator")
either_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


@pytest.fixture
def limit_scratch(monkeypatch):
    def limit(name, size):
        monkeypatch.setattr(f"opdeck.gpu.sampling.{name}.scratch_limit", lambda *_: size)

    return limit


def laid_out(channels_last, *arrays):
    return [channels_to_last(a).copy() if channels_last else a for a in arrays]


def assert_verified(name, rng, *arrays, **options):
    with registry.verifying():
        y, pullback = emulated(name).vjp(*arrays, **options)
        gradients = pullback(rng.standard_normal(y.shape).astype(y.dtype))
    assert all(gradient.any() for gradient in gradients)


def test_a_crowded_pixel_is_summed_accurately():
    """Added one by one in float32, these terms would be off by 4e-5 of their sum."""
    dy, grid = np.full((1, 1, 70, 71), 0.1, np.float32), np.zeros((1, 70, 71, 2), np.float32)
    dx, _ = emulated("grid_sample_backward")(dy, np.zeros((1, 1, 2, 2), "f"), grid, wrt=("x",))
    np.testing.assert_allclose(dx, np.full(dx.shape, dy.sum(dtype=float) / 4), rtol=1e-6)


def test_a_nan_reaches_only_its_own_corners():
    dy, grid = np.float32([[[[np.nan, 1]]]]), np.float32([[[[1, -1], [-0.5, 1]]]])
    dx, _ = emulated("grid_sample_backward")(dy, np.zeros((1, 1, 3, 2), "f"), grid, wrt=("x",))
    np.testing.assert_array_equal(dx[0, 0], [[0, np.nan], [0, 0], [0.5, 0]])


@either_layout
@pytest.mark.parametrize("channels", [37, 64])
def test_a_thread_takes_many_channels_of_a_crowd(monkeypatch, rng, channels, channels_last):
    monkeypatch.setattr("opdeck.gpu.sampling.teams._ENOUGH_THREADS", 1)
    (x,) = laid_out(channels_last, rng.standard_normal((1, channels, 2, 2), np.float32))
    grid = rng.uniform(-0.6, 0.6, (1, 9, 11, 2))
    assert_verified("grid_sample", rng, x, grid, channels_last=channels_last)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_points_in_rounds_give_the_whole_gradient(limit_scratch, rng, dtype):
    limit_scratch("grid_sample", 4_000)
    x, grid = rng.standard_normal((2, 3, 4, 5)).astype(dtype), rng.uniform(-1, 1, (2, 9, 11, 2))
    assert_verified("grid_sample", rng, x, grid)


@either_layout
@pytest.mark.parametrize("limit", [6_000, 24_000], ids=["parts", "images"])
@pytest.mark.parametrize(("dtype", "groups"), [(np.float32, 1), (np.float32, 2), (np.float16, 1)])
def test_chunks_of_columns_give_the_whole_result(
    limit_scratch, rng, dtype, groups, limit, channels_last
):
    limit_scratch("deform_conv", limit)
    shapes = (3, 8, 5, 7), (6, 8 // groups, 2, 3), (3, 24, 4, 5), (3, 12, 4, 5)
    arrays = laid_out(channels_last, *(rng.standard_normal(s).astype(dtype) for s in shapes))
    bias = rng.standard_normal(6).astype(dtype)
    assert_verified("deform_conv", rng, *arrays, bias, groups=groups, channels_last=channels_last)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("grid_sample", {"x": (1, 1, 2000, 2000), "grid": (1, 2000, 2000, 2)}, {}),
        ("grid_sample", {"x": (1, 3, 50, 50), "grid": (1, 900, 900, 2)}, {"mode": "cubic"}),
        ("grid_sample", {"x": (1, 4, 96, 96, 96), "grid": (1, 96, 96, 96, 3)}, {}),
        (
            "deformable_attention",
            {
                "value": (1, 17000, 8, 32),
                "locations": (1, 17000, 8, 2, 8, 2),
                "weights": (1, 17000, 8, 2, 8),
            },
            {"shapes": [(100, 136), (50, 68)]},
        ),
        (
            "deform_conv",
            {"x": (2, 256, 100, 136), "weight": (256, 256, 3, 3), "offset": (2, 18, 100, 136)},
            {"padding": 1},
        ),
        (
            "deform_conv",
            {"x": (900, 64, 7, 7), "weight": (64, 1, 5, 5), "offset": (900, 50, 7, 7)},
            {"padding": 2, "groups": 64},
        ),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scratch_stays_within_the_limit(name, shapes, options, dtype):
    arrays = {key: np.broadcast_to(dtype(0), shape) for key, shape in shapes.items()}
    definition, given = registry.get(name)._definition, arrays | options
    result = abstract_eval(definition, definition.bind_arrays((), given), given).kernel_outputs
    dy = np.broadcast_to(dtype(0), result.shape)
    forward = traced(name, arrays | options)
    backward = traced(f"{name}_backward", arrays | options | {"dy": dy})
    assert forward.scratch_bytes <= scratch_limit(dy, *arrays.values())
    assert backward.scratch_bytes <= scratch_limit(dy, *arrays.values(), *arrays.values())


@either_layout
def test_loads_coalesce(rng, channels_last):
    """A warp's vectors fill 16 sectors, and its floats 4. Scattered loads take 32."""
    (x,) = laid_out(channels_last, rng.standard_normal((1, 16, 8, 32), np.float32))
    with counting_loads() as loads:
        grid = near_affine_grid(rng, 1, (8, 32))
        y, pullback = emulated("grid_sample").vjp(x, grid, channels_last=channels_last)
        pullback(y)
    assert loads.sectors <= 10 * loads.count
