"""Grid sampling: values worked out by hand, wild and crowded grids, layouts and scratch memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu import threads
from opdeck.ops.samples.sampling import near_affine_grid

from .conftest import DTYPES, assert_refused, peak_of, to_last

pytestmark = pytest.mark.kernels

ROW = np.array([[[[1.0, 2.0, 4.0, 8.0]]]])
PADDINGS = ("zeros", "border", "reflection")
ON_CPU = opdeck.registry.get("opdeck.grid_sample", backend="cython")


@pytest.fixture
def grid_sample(ops):
    return ops["opdeck.grid_sample"]


def along_row(*xs):
    return np.array([[[[x, 0.0] for x in xs]]])


def both_passes(op, x, grid, dy=None, **options):
    y, pullback = op.vjp(x, grid, **options)
    return y, *pullback(np.ones_like(y) if dy is None else dy)


def test_a_point_shares_itself_among_four_pixels_and_moves_by_their_slopes(grid_sample):
    x = [[[[1.0, 2.0], [4.0, 8.0]]]]
    y, dx, dgrid = both_passes(grid_sample, x, [[[[-0.5, 0.0]]]], align_corners=True)
    assert y.item() == (1.25 + 5) / 2
    assert dx.ravel().tolist() == [3 / 8, 1 / 8, 3 / 8, 1 / 8]
    assert dgrid.ravel().tolist() == [(1 + 4) / 2 / 2, (5 - 1.25) / 2]


def test_a_volumes_grid_is_x_then_y_then_z(grid_sample):
    z, y, x = np.indices((2, 3, 5))
    volume, point = (100.0 * z + 10 * y + x)[None, None], [[[[[0.25, -0.5, 0.5]]]]]
    value, _, dgrid = both_passes(grid_sample, volume, point, align_corners=True)
    assert value.item() == 75 + 5 + 2.5
    assert dgrid.ravel().tolist() == [2, 10, 50]


@pytest.mark.parametrize(
    ("padding_mode", "values", "slopes"),
    [
        ("zeros", [4, 0, 0], [-16, 0, 0]),
        ("border", [8, 8, 1], [0, 0, 0]),
        ("reflection", [8, 6, 3], [0, -8, -4]),
    ],
)
def test_what_lies_beyond_the_map(grid_sample, padding_mode, values, slopes):
    y, _, dgrid = both_passes(grid_sample, ROW, along_row(1, 1.5, -2), padding_mode=padding_mode)
    assert_allclose(y.ravel(), values)
    assert_allclose(dgrid[..., 0].ravel(), slopes)


def test_nearest_rounds_halves_to_even_and_has_no_slope(grid_sample):
    y, dx, dgrid = both_passes(grid_sample, ROW, along_row(-0.5, 0, 0.5, 1), mode="nearest")
    assert y.ravel().tolist() == [1, 4, 4, 0]
    assert dx.ravel().tolist() == [1, 0, 2, 0]
    assert not dgrid.any()


def test_cubic_weighs_four_pixels_by_keys_filter(grid_sample):
    y, dx, _ = both_passes(grid_sample, ROW, along_row(0), mode="cubic")
    assert dx.ravel().tolist() == [-3 / 32, 19 / 32, 19 / 32, -3 / 32]
    assert y.item() == (19 * 6 - 3 * 9) / 32


@pytest.mark.parametrize(
    ("padding_mode", "expected"), list(zip(PADDINGS, ([0, 0], [8, 1], [3, 3]), strict=True))
)
@pytest.mark.parametrize("huge", [np.float32(3e38), 1.7e308], ids=["float32", "float64"])
def test_a_huge_coordinate_follows_the_padding(grid_sample, padding_mode, expected, huge):
    grid = along_row(huge, -huge).astype(type(huge))
    assert grid_sample(ROW, grid, padding_mode=padding_mode).ravel().tolist() == expected


@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_point_that_is_not_finite_gives_nan_and_reaches_no_pixel(grid_sample, mode, padding_mode):
    grid = along_row(np.nan, np.inf, -np.inf)
    y, dx, dgrid = both_passes(grid_sample, ROW, grid, mode=mode, padding_mode=padding_mode)
    assert np.isnan(y).all()
    assert np.isnan(dgrid).all()
    assert not dx.any()


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_point_off_the_map_reads_none_of_its_nans(grid_sample, channels_last):
    x, grid = np.full((1, 2, 2, 2), np.nan), along_row(-3, 3)
    assert not any(a.any() for a in both_passes(grid_sample, x, grid, channels_last=channels_last))


def test_a_position_is_exact_far_along_a_wide_map(grid_sample):
    x = np.zeros((1, 1, 1, 3 * 2**14), np.float32)
    x[..., -1] = 1
    grid = np.float32(along_row(1 - 2**-15 - 2**-24))
    assert grid_sample(x, grid).item() == 0.75 - 3 * 2**-11


@pytest.mark.parametrize("grid_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_grid_and_its_gradient_keep_their_own_dtype(grid_sample, dtype, grid_dtype):
    y, dx, dgrid = both_passes(grid_sample, ROW.astype(dtype), along_row(0).astype(grid_dtype))
    assert (y.dtype, dx.dtype, dgrid.dtype) == (dtype, dtype, grid_dtype)
    assert (y.item(), dgrid[..., 0].item()) == (3, 4)


def test_a_view_of_channels_last_memory_keeps_its_order_and_the_grid_its_own(grid_sample, rng):
    x, grid = rng.standard_normal((2, 3, 4, 5)), rng.uniform(-1, 1, (2, 6, 7, 2))
    y, dx, dgrid = results = both_passes(grid_sample, np.moveaxis(to_last(x), -1, 1), grid)
    assert all(np.moveaxis(array, 1, -1).flags.c_contiguous for array in (y, dx))
    assert dgrid.flags.c_contiguous
    for got, expected in zip(results, both_passes(grid_sample, x, grid), strict=True):
        assert_allclose(got, expected, atol=1e-13)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_million_points_on_one_pixel_sum_to_a_rounding(build, dtype):
    grid, dy = np.zeros((1, 1000, 1000, 2), np.float32), np.full((1, 1, 1000, 1000), 0.1, dtype)
    (dx,) = ON_CPU.vjp(np.zeros((1, 1, 3, 3), dtype), grid, wrt="x")[1](dy)
    assert_allclose(dx[0, 0, 1, 1], 10**6 * float(dtype(0.1)), rtol=np.finfo(dtype).eps)
    assert np.count_nonzero(dx) == 1


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 131, 150), (1, 33, 40, 57), (1, 2, 19, 23, 29)])
def test_the_bands_of_a_large_map_are_right_however_it_is_cut_up(build, rng, shape, scattered):
    x, grid = rng.standard_normal(shape, np.float32), near_affine_grid(rng, 1, shape[2:])
    grid = rng.uniform(-1, 1, grid.shape) if scattered else grid
    with registry.verifying(), threads.forcing(1):
        expected = both_passes(ON_CPU, x, grid, x)
    with threads.forcing(7):
        for got, wanted in zip(both_passes(ON_CPU, x, grid, x), expected, strict=True):
            assert_array_equal(got, wanted)


def test_scratch_for_scattered_points_stays_within_64_mb(rng):
    x, grid = np.zeros((1, 1, 2000, 2000), np.float32), rng.uniform(-1, 1, (1, 1000, 1000, 2))
    y, pullback = ON_CPU.vjp(x, grid, wrt="x")
    with threads.forcing(8):
        assert peak_of(lambda: pullback(y)) < x.nbytes + 64 * 2**20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((1, 1, 4))}, r"x has shape \(1, 1, 4\), but must be \(N, C, H, W\) or"),
        ({"x": np.ones((1, 1, 0, 4))}, r"x has a map of size \(0, 4\), but it must have 1 to"),
        ({"x": np.broadcast_to(1.0, (1, 1, 2**16, 2**15))}, "x has a map of size"),
        ({"grid": np.ones((2, 2, 2, 2))}, r"grid has shape .*must be \(1, H_out, W_out, 2\)"),
        ({"grid": np.ones((1, 2, 2, 3))}, "grid has shape"),
        ({"mode": "bilinear"}, "mode is 'bilinear', but must be 'nearest' or 'linear' or"),
        ({"padding_mode": "wrap"}, "padding_mode is 'wrap'"),
        (
            {"x": np.ones((1, 1, 2, 2, 2)), "grid": np.ones((1, 1, 1, 1, 3)), "mode": "cubic"},
            "mode is 'cubic', which is for two axes",
        ),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"x": ROW, "grid": np.zeros((1, 2, 2, 2))} | changes
    assert_refused(opdeck.ops.grid_sample, arguments, ValueError, message)


@pytest.mark.parametrize("last", [False, True])
def test_any_count_of_channels_gets_the_whole_gradient(build, last):
    for channels in range(1, 70):
        x = np.ones((1, 3, 3, channels) if last else (1, channels, 3, 3), np.float32)
        y, pullback = ON_CPU.vjp(x, np.zeros((1, 4, 5, 2)), wrt="x", channels_last=last)
        (dx,) = pullback(np.ones_like(y))
        assert_array_equal(dx[0, 1, 1] if last else dx[0, :, 1, 1], 20, f"{channels} channels")


def test_the_grids_gradient_does_not_drift_over_many_channels(build):
    x = np.zeros((1, 4096, 2, 2), np.float32)
    x[..., 1, 1] = 1
    y, pullback = ON_CPU.vjp(x, np.zeros((1, 1, 1, 2), np.float32), wrt="grid")
    assert_allclose(*pullback(np.full_like(y, 0.1)), 4096 * 0.1 / 2, rtol=1e-6)
