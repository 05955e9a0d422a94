"""Resizing and adaptive pooling, on values worked out by hand."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu import resizing as cpu
from opdeck.cpu.threads import forcing
from opdeck.gpu import resizing as gpu
from opdeck.gpu.module import stand_in
from opdeck.lowering.common import scalings
from opdeck.lowering.resizing import resampling
from opdeck.testing.emulator.launcher import ORDERS, Launcher

from .conftest import BACKENDS

pytestmark = pytest.mark.kernels

NAN, INF = np.nan, np.inf
COORDINATES = ["half_pixel", "asymmetric", "align_corners"]


def line(op, values, **options):
    return op(np.float32([[values]]), **options)[0, 0]


def line_gradient(op, size, dy, **options):
    return op.vjp(np.zeros((1, 1, size), np.float32), **options)[1](np.float32([[dy]]))[0][0, 0]


# Values


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"output_size": 6}, [0, 3, 9, 18, 30, 36]),
        ({"output_size": 6, "coordinates": "asymmetric"}, [0, 6, 12, 24, 36, 36]),
        ({"output_size": 5, "coordinates": "align_corners"}, [0, 6, 12, 24, 36]),
        ({"output_size": 1, "coordinates": "align_corners"}, [0]),
        ({"output_size": 2}, [3, 30]),
        ({"scale": 0.8}, [1.5, 21]),  # Also two results, but 1.25 apart and not 1.5.
        ({"output_size": 2, "mode": "nearest"}, [0, 36]),
        ({"output_size": 2, "mode": "nearest", "coordinates": "asymmetric"}, [0, 12]),
        (
            {"output_size": 5, "mode": "nearest", "coordinates": "align_corners"},
            [0, 12, 12, 36, 36],
        ),
        ({"output_size": 1, "antialias": True}, [(3 * 12 + 2 * 36) / 7]),
    ],
)
def test_results_lie_where_their_coordinates_say(ops, options, expected):
    assert_allclose(line(ops.resize, [0, 12, 36], **options), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "near", "far"),
    [({}, 19, -3), ({"antialias": True}, 18, -2), ({"cubic_a": -1}, 20, -4)],
)
def test_a_cubic_weighs_four_pixels_by_its_parameter(ops, options, near, far):
    impulse = [0, 0, 0, 32, 0, 0, 0]
    y = line(ops.resize, impulse, scale=2, mode="cubic", coordinates="asymmetric", **options)
    assert_array_equal(y[2:11], [0, far, 0, near, 32, near, 0, far, 0])


def test_nearest_is_exact_where_a_result_lies_on_a_boundary(ops):
    for n, m in [(26, 22), (14, 46), (2, 82), (490, 98)]:
        i, options = np.arange(m), {"output_size": m, "mode": "nearest"}
        assert_array_equal(line(ops.resize, range(n), **options), (2 * i + 1) * n // (2 * m))
        down = line(ops.resize, range(n), **options, coordinates="asymmetric")
        assert_array_equal(down, i * n // m)


@pytest.mark.parametrize("size", [2, 50])
def test_nearest_keeps_the_sign_of_a_zero(ops, size):
    x = np.full((1, 3, 25, 25), -0.0, np.float32)
    assert np.signbit(ops.resize(x, output_size=size, mode="nearest")).all()


def test_the_gradient_gives_each_pixel_its_weights(ops):
    dx = line_gradient(ops.resize, 2, [4, 40, 400, 4000], scale=2)
    assert_array_equal(dx, [4 + 30 + 100, 10 + 300 + 4000])
    assert_array_equal(line_gradient(ops.resize, 6, [1, 2], output_size=2), [0, 1, 0, 0, 2, 0])
    assert_array_equal(line_gradient(ops.resize, 2, [], scale=0.4), [0, 0])


def test_adaptive_bins_share_the_pixels_on_their_edges(ops):
    pool = ops.adaptive_average_pool
    assert_allclose(line(pool, [1, 3, 5, 10, 20], output_size=3), [2, 6, 15], rtol=1e-6)
    assert_array_equal(line(pool, [1, 3], output_size=3), [1, 2, 3])
    assert_allclose(line_gradient(pool, 5, [2, 30, 200], output_size=3), [1, 11, 10, 110, 100])


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_pixel_of_no_weight_is_not_used(ops, bad):
    x = np.ones((1, 2, 9, 9), np.float32)
    x[0, 0, 4, 4] = bad
    options = {"mode": "cubic", "coordinates": "align_corners", "output_size": 17}
    used = np.isin(range(17), [5, 7, 8, 9, 11])  # Results 6 and 10 lie on other pixels.
    spoilt = ~np.isfinite(ops.resize(x, **options))
    assert_array_equal(spoilt[0], [np.outer(used, used), np.zeros((17, 17))])
    dy = [1, 1, bad, 1, 1, 1, 1]
    dx = line_gradient(ops.resize, 4, dy, **options | {"output_size": 7})
    assert_array_equal(np.isfinite(dx), [True, False, True, True])


@pytest.mark.parametrize("step", [3, 21])
def test_a_root_within_a_widened_filter_is_not_used(ops, step):
    x = np.ones(5 * step)
    x[2 * step + step // 2] = NAN  # Under the middle result, and a whole step from its neighbours.
    y = line(ops.resize, x, output_size=5, mode="cubic", antialias=True)
    assert_array_equal(np.isnan(y), [False, False, True, False, False])


# Extreme sizes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_million_terms_do_not_drift(dtype, channels):
    many, one = (np.full((1, size, channels), 0.1, dtype) for size in (10**6, 1))
    close, last = {"rtol": 16 * np.finfo(dtype).eps}, {"channels_last": True}
    assert_allclose(opdeck.ops.adaptive_average_pool(many, output_size=1, **last), one, **close)
    smooth = opdeck.ops.resize(many, output_size=1, mode="cubic", antialias=True, **last)
    assert_allclose(smooth, one, **close)
    y, pullback = opdeck.ops.resize.vjp(one, output_size=10**6, **last)
    assert_allclose(y, many, **close)
    assert_allclose(pullback(many)[0], 10**6 * one, **close)


def test_a_long_run_neither_drifts_nor_loses_an_infinity(kernels):
    x = np.full((1, 2, 20_000), 0.1, np.float32)
    x[0, 1, 7] = INF
    assert_allclose(kernels.adaptive_average_pool(x, output_size=1).ravel(), [0.1, INF], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((1, 10**5), (10**5, 1)), ((10**5, 1), (1, 10**5)), ((1, 2), (1, 4 * 10**6))],
)
def test_scratch_stays_small_at_any_shape(shape, size):
    x = np.ones((1, 1, *shape), np.float32)
    tracemalloc.start()
    try:
        y = opdeck.ops.resize(x, output_size=size, antialias=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - y.nbytes < 32 << 20
    assert_allclose([y.min(), y.max()], 1, rtol=2e-6)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2, 150, 700), {"output_size": (410, 333), "mode": "cubic", "antialias": True}),
        ((1, 40, 50, 70), {"scale": 2.3, "channels_last": True}),
        ((1, 1, 40, 50, 60), {"output_size": (70, 9, 110)}),
    ],
)
def test_tiles_are_right_and_change_no_bit(rng, shape, options):
    x, found = rng.standard_normal(shape, np.float32), []
    for threads in (1, 7):
        with forcing(threads), registry.verifying():
            y, pullback = opdeck.ops.resize.vjp(x, **options)
            found.append((y, *pullback(y)))
    for first, second in zip(*found, strict=True):
        assert_array_equal(first, second)


# Windows and sections


@pytest.fixture(params=[name for name in ("cython", "cuda-emulated") if name in BACKENDS])
def resample(request):
    """Give a device's primitive, as a function of an array of planes and its axes' windows."""

    def run(source, axes, adjoint=False):
        plan = resampling(axes, len(source), 1, adjoint)
        target = np.full((len(source), *(len(window) for *_, window in axes)), NAN, source.dtype)
        primitives = (cpu if request.param == "cython" else gpu).primitives
        primitives.resample(np.ascontiguousarray(source), target, plan)
        return target

    token = stand_in.set(Launcher(ORDERS[0]))
    yield run
    stand_in.reset(token)


def window_of(array, windows):
    return array[(slice(None), *(slice(window.start, window.stop) for window in windows))]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(("mode", "antialias"), [("nearest", False), ("cubic", True)])
def test_a_window_of_the_result_needs_only_a_window_of_x(
    resample, rng, mode, antialias, coordinates
):
    x = rng.standard_normal((2, 9, 47), np.float32)
    options = {"mode": mode, "coordinates": coordinates, "antialias": antialias}
    y = opdeck.ops.resize(x[None], output_size=(20, 14), **options)[0]
    axes = [scalings.interpolation(*n, None, *options.values(), -0.5) for n in [(9, 20), (47, 14)]]
    for results in itertools.product([range(7), range(9, 20)], [range(5, 8), range(13, 14)]):
        pixels = list(map(scalings.pixels_for, axes, results))
        assert len(pixels[1]) < 25
        part = resample(window_of(x, pixels), list(zip(axes, pixels, results, strict=True)))
        assert_allclose(part, window_of(y, results), rtol=0, atol=1e-6)


def test_the_gradients_of_windows_add_up_to_the_whole(resample, rng):
    x, dy = np.zeros((1, 2, 23), np.float32), rng.standard_normal((2, 40), np.float32)
    (dx,) = opdeck.ops.resize.vjp(x, scale=1.74, mode="cubic")[1](dy[None])
    axis = scalings.interpolation(23, 40, 1.74, "cubic", "half_pixel", False, -0.75)
    for results in (range(11), range(11, 29), range(29, 40)):
        pixels = scalings.pixels_for(axis, results)
        part = resample(window_of(dy, [results]), [(axis, results, pixels)], adjoint=True)
        window_of(x[0], [pixels])[...] += part
    assert_allclose(x, dx, rtol=0, atol=1e-6)


@pytest.mark.parametrize("antialias", [False, True])
def test_a_table_in_sections_gives_the_same_bits(resample, rng, monkeypatch, antialias):
    x = rng.standard_normal((2, 40, 9), np.float32)
    filtering = "linear", "half_pixel", antialias, 0
    axes = [
        (scalings.interpolation(n, m, None, *filtering), range(n), range(m))
        for n, m in [(40, 5), (9, 13)]
    ]
    whole = resample(x, axes)
    monkeypatch.setattr(scalings, "_SECTION_BYTES", 128)
    assert all(len(tables) > 1 for tables in resampling(axes, 2, 1, False).sections)
    assert_array_equal(resample(x, axes), whole)


# Bad input


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 1, 4), {}, "neither output_size nor scale is given"),
        ((1, 1, 4), {"scale": 2, "output_size": 8}, "output_size and scale are given"),
        ((1, 1, 4), {"scale": NAN}, "scale is nan, but must be positive and finite"),
        ((1, 1, 4), {"scale": 1e308}, r"scale is 1e\+308 on an axis of 4"),
        ((1, 1, 4), {"scale": (1, 2)}, "one for each of 1 spatial axes"),
        ((1, 1, 4), {"output_size": 0}, "output_size is 0, but must be at least 1"),
        ((1, 1, 0), {"output_size": 2}, r"no pixels to fill \(2,\) from"),
        ((1, 1, 4), {"scale": 2, "mode": "bilinear"}, "mode is 'bilinear'"),
        ((1, 1, 4), {"scale": 2, "coordinates": "corners"}, "coordinates is 'corners'"),
        ((1, 1, 4), {"scale": 2, "cubic_a": INF}, "cubic_a is inf, but must be finite"),
        ((1, 1, 4), {"scale": 2, "mode": "nearest", "antialias": True}, "antialias is True, so"),
        ((1, 4), {"scale": 2}, "three axes or more"),
        ((1,) * 6, {"scale": 2}, "one to three spatial axes"),
    ],
)
def test_a_bad_call_says_what_is_wrong(shape, options, message):
    with pytest.raises(ValueError, match=f"^resize: .*{message}"):
        opdeck.ops.resize(np.zeros(shape), **options)
