"""Normalisation: values worked by hand, hard data, and the running statistics."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import ops as unpinned
from opdeck import registry
from opdeck.gpu.normalisation import sharing
from opdeck.testing.cases import HOST_FORMS
from opdeck.testing.emulator.launcher import counting_loads

from .conftest import DTYPES, EMULATES, assert_refused, gradient, to_last

pytestmark = pytest.mark.kernels

OPTIONS = {
    "group_norm": {"groups": 2},
    "batch_norm": {"training": True},
    "batch_renorm": {"rmax": 1, "dmax": 0},
}
each_norm = pytest.mark.parametrize("name", OPTIONS)
either_layout = pytest.mark.parametrize("channels_last", [False, True])


def in_layout(x, channels_last):
    return np.moveaxis(to_last(x), -1, 1) if channels_last else x


def plain_arguments(name, x):
    """Return a call that only standardises `x`."""
    ones = np.ones(x.shape[1], x.dtype)
    arguments = {"x": x, "gamma": ones, "beta": 0 * ones} | OPTIONS[name]
    if name != "group_norm":
        arguments |= {"running_mean": np.zeros(len(ones)), "running_var": np.ones(len(ones))}
    return arguments


def standardised(name, x):
    x = np.float64(x)
    grouped, axes = (x.reshape(len(x), 2, -1), 2) if name == "group_norm" else (x, (0, 2, 3))
    centred = grouped - grouped.mean(axes, keepdims=True)
    return (centred / np.sqrt(centred.var(axes, keepdims=True) + 1e-5)).reshape(x.shape)


# Group and batch normalisation


def test_group_norm_takes_each_group_of_each_image_apart(ops):
    x = [[[0, 0], [4, 4], [1, 7], [7, 1]], [[5, -5], [5, -5], [0, 1], [0, 1]]]
    y = ops.group_norm(x, [1, 2, 3, 4], [0, 0, 10, 10], groups=2, eps=0)
    assert_allclose(y, [[[-1, -1], [2, 2], [7, 13], [14, 6]], [[1, -1], [2, -2], [7, 13], [6, 14]]])


@each_norm
@either_layout
def test_the_variance_does_not_cancel(ops, name, channels_last, rng):
    x = in_layout(np.float32(1e4 + rng.standard_normal((2, 6, 40, 41))), channels_last)
    assert_allclose(ops[name](**plain_arguments(name, x)), standardised(name, x), atol=1e-5)


@each_norm
@either_layout
@pytest.mark.parametrize(("corner", "scale"), [(1e4, 1), (1, 1e30)], ids=["outlier", "huge"])
def test_an_outlier_or_a_huge_scale_spoils_nothing(ops, name, channels_last, corner, scale, rng):
    x = np.float32(scale * rng.standard_normal((2, 6, 40, 41)))
    x[0, :, 0, 0] *= corner
    arguments = plain_arguments(name, in_layout(x, channels_last))
    if name != "group_norm":
        arguments["decay"] = 1  # The variance of the huge data is past float32's range.
    assert_allclose(ops[name](**arguments), standardised(name, x), rtol=1e-6, atol=1e-6)


@each_norm
@either_layout
def test_the_gradients_do_not_cancel(kernels, name, channels_last, rng):
    near, dy = np.float32(rng.integers(-64, 64, (2, 2, 6, 9, 11)) / 32)
    moved, expected = (
        kernels[name].vjp(**plain_arguments(name, in_layout(x, channels_last)))[1](dy)
        for x in (near + 1e4, near)
    )
    for got, wanted in zip(moved, expected, strict=True):
        assert_allclose(got, wanted, atol=1e-5)


def results(op, dy, **arguments):
    """The result, and the gradients that there are."""
    y, pullback = op.vjp(**arguments)
    return [y, *(g for g in pullback(dy) if g is not None)]


def test_the_gradient_of_huge_data_keeps_the_variances_share(ops):
    x = np.float32([[1, 2, 4, 9]]) * np.float32(1e22)
    dx = results(ops.group_norm, [[1, 0, 0, 0]], x=x, gamma=None, beta=None, groups=1)[1]
    # The mean is 4 and the variance 9.5.
    expected = (np.array([1, 0, 0, 0]) - 1 / 4 + 3 * np.array([-3, -2, 0, 5]) / 38) / 9.5**0.5
    assert_allclose(dx[0] * 1e22, expected, rtol=1e-6)


@each_norm
@either_layout
@pytest.mark.parametrize(
    ("dtype", "x_power", "gamma_power", "dy_power"),
    [
        (np.float32, 75, 0, 0),
        (np.float32, -75, 0, 0),
        (np.float32, 126, 0, 20),  # x less its mean overflows.
        (np.float32, -135, 0, -30),  # So does the inverse of the deviation.
        (np.float32, 80, -80, 80),
        (np.float32, -80, 80, -80),
        (np.float64, 400, 0, 0),
        (np.float64, -400, 0, 0),
    ],
)
def test_results_follow_the_scale_of_the_data(
    ops, name, channels_last, dtype, x_power, gamma_power, dy_power, rng
):
    x, dy = rng.integers(64, 250, (2, 2, 6, 3, 7)).astype(dtype) / 64
    x[..., 0] *= -1

    def scaled(x_power, gamma_power, dy_power):
        arguments = plain_arguments(name, in_layout(np.ldexp(x, x_power), channels_last))
        arguments |= {"gamma": np.ldexp(arguments["gamma"], gamma_power), "eps": 0}
        if name != "group_norm":
            arguments["decay"] = 1
        return results(ops[name], np.ldexp(dy, dy_power), **arguments)

    powers = gamma_power, gamma_power + dy_power - x_power, dy_power, dy_power
    found = scaled(x_power, gamma_power, dy_power)
    for got, power, expected in zip(found, powers, scaled(0, 0, 0), strict=True):
        assert_allclose(np.ldexp(np.float64(got), -power), expected, rtol=1e-6, atol=1e-6)


@either_layout
def test_inference_takes_a_gain_that_no_float32_holds(ops, channels_last):
    x = in_layout(np.full((2, 2, 3), 2.0**-100, np.float32), channels_last)
    gamma, mean, variance = np.float32([[2.0**100, 1], [0, 0], [2.0**-100, 1]])
    running = {"running_mean": mean, "running_var": variance, "eps": 0}
    for got in results(ops.batch_norm, x, x=x, gamma=gamma, beta=None, **running)[:2]:
        assert_array_equal(got[1, :, 2], [2.0**50, 2.0**-100])


@either_layout
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_images_bits_do_not_depend_on_its_batch(build, rng, dtype, channels_last):
    x, dy = rng.standard_normal((2, 40, 6, 30, 31)).astype(dtype)
    x[1, 0, 0, 0] = np.nan
    x = in_layout(x, channels_last)
    among, alone = (
        results(unpinned.group_norm, dy[part], **plain_arguments("group_norm", x[part]))
        for part in (np.s_[:], np.s_[39:])
    )
    for many, one in zip(among[:2], alone[:2], strict=True):
        assert many[39:].tobytes() == one.tobytes()


@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
@pytest.mark.parametrize("absent", [("gamma",), ("beta",), ("gamma", "beta")], ids=" and ".join)
def test_none_stands_for_ones_or_zeros_and_has_no_gradient(ops, name, absent, rng):
    x, dy = rng.standard_normal((2, 3, 4, 5), np.float32)
    y, pullback = ops[name].vjp(**plain_arguments(name, x) | dict.fromkeys(absent))
    expected = results(ops[name], dy, **plain_arguments(name, x))
    names = "y", "x", "gamma", "beta"
    for key, got, wanted in zip(names, (y, *pullback(dy)), expected, strict=True):
        assert_array_equal(got, None if key in absent else wanted, strict=True)


@each_norm
def test_constant_data_gives_beta(ops, name):
    arguments = plain_arguments(name, np.full((3, 2, 37), 1234.567, np.float32))
    assert_array_equal(ops[name](**arguments | {"beta": [5, 5]}), 5)


@each_norm
def test_float16_sums_neither_stall_nor_overflow(ops, name):
    x = np.tile(np.float16([60000, 40000]), (1, 2, 2500))
    y, pullback = ops[name].vjp(**plain_arguments(name, x))
    assert_array_equal(y, np.tile(np.float16([1, -1]), (1, 2, 2500)), strict=True)
    assert_array_equal(pullback(np.ones_like(y))[2], [5000, 5000])


@each_norm
def test_an_empty_batch_has_zero_gradients_and_leaves_the_statistics(ops, name):
    arguments = plain_arguments(name, np.zeros((0, 2, 3)))
    y, pullback = ops[name].vjp(**arguments)
    assert_array_equal(pullback(y)[1:], np.zeros((2, 2)))
    assert_array_equal(arguments.get("running_var", 1), 1)


@either_layout
def test_images_that_are_taken_a_few_at_a_time_all_count(kernels, channels_last, rng, monkeypatch):
    monkeypatch.setattr("opdeck.lowering.normalisation._WIDEST_VECTOR", 2**17)
    x, dy = rng.standard_normal((2, 7, 6, 5))
    with registry.verifying():
        _, pullback = kernels.group_norm.vjp(
            **plain_arguments("group_norm", in_layout(x, channels_last))
        )
        assert_allclose(pullback(dy)[2], dy.sum(axis=(0, 2)))


@pytest.mark.skipif(not EMULATES, reason="needs the emulator")
@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
@pytest.mark.parametrize("shape", [(3, 2, 1, 700), (3, 2, 1, 701), (90, 2, 1, 12), (90, 2, 1, 13)])
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_gpu_shares_out_long_and_short_rows(name, shape, in_parts, rng, monkeypatch):
    if in_parts:
        monkeypatch.setattr("opdeck.gpu.normalisation.in_parts", sharing.in_parts.__wrapped__)
        monkeypatch.setattr(sharing, "_LARGEST_GROUP", 0)
        monkeypatch.setattr(sharing, "_PER_THREAD", 2)
    x, dy = rng.standard_normal((2, *shape), np.float32)
    with registry.verifying():
        y, *_ = results(registry.get(name, backend="cuda-emulated"), dy, **plain_arguments(name, x))
    assert_allclose(y, standardised(name, x), atol=1e-5)


def test_many_small_images_need_little_memory():
    arguments = plain_arguments("group_norm", np.ones((8192, 512), np.float32))
    tracemalloc.start()
    try:
        y = unpinned.group_norm(**arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * y.nbytes


# The running statistics

BATCH = np.array([[1.0], [3.0], [3.0], [1.0]])  # A mean of 2 and a variance of 1.


@pytest.mark.parametrize(("unbiased", "new"), [(True, 4 / 3), (False, 1)])
def test_training_updates_the_running_statistics_once(ops, unbiased, new):
    mean, variance = running = np.array([[10.0], [4.0]])
    options = {"training": True, "decay": 0.75, "unbiased": unbiased, "eps": 0}
    y, pullback = ops.batch_norm.vjp(BATCH, [2], [5], mean, variance, **options)
    dx, dgamma, dbeta = pullback([[1], [0], [0], [0]])
    pullback(y)
    assert_allclose(y.ravel(), [3, 7, 7, 3])
    assert_allclose([*dx.ravel(), *dgamma, *dbeta], [1, 0, 0, -1, -1, 1], atol=1e-15)
    assert_allclose(running.ravel(), [8, 3 + new / 4])


def test_training_needs_no_running_statistics(ops):
    y, pullback = ops.batch_norm.vjp(BATCH, [2], [5], None, None, training=True, eps=0)
    assert_allclose(y.ravel(), [3, 7, 7, 3])
    assert_allclose(pullback([[1], [0], [0], [0]])[0].ravel(), [1, 0, 0, -1], atol=1e-15)


def test_one_value_has_a_variance_of_0(ops):
    mean, variance = np.zeros(1), np.ones(1)
    y = ops.batch_norm([[8.0]], [1], [3], mean, variance, training=True, decay=0.5)
    assert (y, mean, variance) == (3, 4, 0.5)


@pytest.mark.parametrize("form", [HOST_FORMS["read-only"], np.ndarray.tolist, np.int8])
def test_inference_only_reads_the_running_statistics(ops, form):
    y, pullback = ops.batch_norm.vjp(BATCH, [6], [1], *map(form, np.array([[3.0], [4.0]])), eps=0)
    dx, dgamma, dbeta = pullback(np.ones_like(y))
    assert_allclose(y.ravel(), [-5, 1, 1, -5])
    assert_allclose([*dx.ravel(), *dgamma, *dbeta], [3, 3, 3, 3, -2, 4])


@pytest.mark.parametrize("running_dtype", [np.float16, np.float64])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_running_statistics_never_promote_the_data(ops, dtype, running_dtype):
    mean, variance = np.zeros((1, 2), running_dtype).T  # Strided, too.
    y = ops.batch_norm(BATCH.astype(dtype), [1], [0], mean, variance, training=True, decay=0.25)
    assert (y.dtype, mean, variance) == (dtype, 1.5, 1)


@pytest.mark.parametrize(
    ("rmax", "dmax", "r", "d"), [(1, 0, 1, 0), (2, 1, 1 / 2, -1), (np.inf, np.inf, 1 / 4, -2)]
)
def test_batch_renorm_corrects_by_the_statistics_before_the_update(ops, rmax, dmax, r, d):
    mean, variance = running = np.array([[10.0], [16.0]])
    options = {"rmax": rmax, "dmax": dmax, "decay": 0.25, "eps": 0}
    y, pullback = ops.batch_renorm.vjp(BATCH, [2], [5], mean, variance, **options)
    assert_allclose(y, 2 * (r * (BATCH - 2) + d) + 5)
    assert_allclose(running.ravel(), [4, 5])
    dx, dgamma, dbeta = pullback([[1], [0], [0], [0]])
    assert_allclose([*dx.ravel(), *dgamma, *dbeta], [r, 0, 0, -r, d - r, 1], atol=1e-15)


def test_batch_renorm_can_leave_the_statistics_alone(ops):
    running = map(HOST_FORMS["read-only"], np.array([[10.0], [16.0]]))
    y = ops.batch_renorm(BATCH, [1], [0], *running, rmax=9, dmax=9, update_statistics=False, eps=0)
    assert_allclose(y, (BATCH - 10) / 4)


@pytest.mark.parametrize("name", ["batch_norm", "batch_renorm"])
def test_a_refused_call_leaves_the_statistics_unchanged(ops, name):
    arguments = plain_arguments(name, BATCH)
    ops[name](**plain_arguments(name, BATCH))
    for change, message in [
        ({"running_var": HOST_FORMS["read-only"](np.ones(1))}, "running_var is read-only"),
        ({"running_var": arguments["running_mean"]}, "running_mean and running_var share memory"),
        ({"out": np.zeros(3)}, "out has shape"),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: {message}"):
            ops[name](**arguments | change)
        assert (arguments["running_mean"], arguments["running_var"]) == (0, 1)


# Local response


@pytest.mark.parametrize(
    ("size", "sums"),
    [
        (1, [1, 4, 9, 16]),
        (2, [5, 13, 25, 16]),
        (3, [5, 14, 29, 25]),
        (4, [14, 30, 29, 25]),
        (2**40, [30] * 4),
    ],
)
def test_a_window_reaches_further_up_than_down_and_alpha_is_not_divided(ops, size, sums):
    x = np.array([[1.0, 2, 3, 4]])
    y = ops.local_response_norm(x, size=size, k=2, alpha=0.5, beta=2)
    assert_allclose(y, x / (2 + np.array(sums) / 2) ** 2)


@either_layout
@pytest.mark.parametrize("spoiler", [1e18, 1e30, np.inf, np.nan])
def test_one_channel_spoils_none_outside_its_window(ops, channels_last, spoiler, rng):
    clean = in_layout(rng.standard_normal((2, 21, 19), np.float32), channels_last)
    spoilt, op = clean.copy(order="K"), ops.local_response_norm
    spoilt[:, 9] = spoiler
    outside, far_outside = (np.abs(np.arange(21) - 9) > reach for reach in (2, 4))
    assert_array_equal(op(spoilt)[:, outside], op(clean)[:, outside])
    assert_array_equal(gradient(op, spoilt)[:, far_outside], gradient(op, clean)[:, far_outside])


@either_layout
@pytest.mark.parametrize(
    ("scale", "dy_scale", "options"),
    [
        (1e19, 1, {}),  # What an element sends to its window underflows.
        (1e30, 1e20, {}),  # The squares overflow,
        (1e-25, 1e-5, {"k": 0}),  # or underflow.
        (1e-21, 1, {"k": 0, "alpha": 1e42}),
        (1e4, 1e-30, {"alpha": 1e-4}),
        (0.01, 1e35, {"k": 0, "alpha": 1, "beta": 0.5}),
        (1e10, 1e30, {"alpha": 1, "beta": 2}),
    ],
)
def test_local_response_has_the_range_of_float32(
    kernels, channels_last, scale, dy_scale, options, rng
):
    x, dy = (np.float32(size * rng.uniform(1, 2, (2, 11, 3))) for size in (scale, dy_scale))
    exact = registry.get("local_response_norm", backend="reference")
    found = results(kernels.local_response_norm, dy, x=in_layout(x, channels_last), **options)
    for got, expected in zip(found, results(exact, dy, x=np.float64(x), **options), strict=True):
        assert_allclose(got, expected, rtol=0, atol=3e-6 * np.abs(expected).max())


def test_local_response_with_very_many_channels(build, rng):
    x = rng.standard_normal((1, 7000, 41), np.float32)
    with registry.verifying():
        assert gradient(unpinned.local_response_norm, x, alpha=0.1).any()


# Every op


@pytest.mark.skipif(not EMULATES, reason="needs the emulator")
@either_layout
@pytest.mark.parametrize("name", [*OPTIONS, "local_response_norm"])
def test_loads_coalesce_on_a_gpu(name, channels_last, rng):
    """A warp's 32 floats take 4 sectors, or 5 if unaligned. Scattered loads take 32."""
    x = in_layout(rng.standard_normal((2, 32, 15, 65), np.float32), channels_last)
    floats_in_a_load = 4 if channels_last and name == "local_response_norm" else 1
    arguments = plain_arguments(name, x) if name in OPTIONS else {"x": x}
    with counting_loads() as loads:
        y, pullback = registry.get(name, backend="cuda-emulated").vjp(**arguments)
        pullback(y)
    assert 0 < loads.sectors <= 6 * floats_in_a_load * loads.count


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("group_norm", {"groups": 3}, ValueError, "groups is 3, but must divide the channels"),
        ("group_norm", {"groups": 0}, ValueError, "groups is 0, but must be at least 1"),
        ("group_norm", {"x": np.ones(4)}, ValueError, r"x has shape \(4,\), but must be \(N, C,"),
        ("group_norm", {"gamma": 1.0}, ValueError, r"gamma has shape \(\), but x has 4 channels"),
        ("group_norm", {"channels_last": True}, ValueError, "gamma has .*, but x has 5 channels"),
        ("batch_norm", {"running_var": np.ones(3)}, ValueError, r"running_var has shape \(3,\)"),
        ("batch_norm", {"running_mean": [0] * 4}, TypeError, "running_mean is written to, so"),
        ("batch_norm", {"training": "yes"}, TypeError, "training is 'yes', but must be True"),
        ("batch_norm", {"running_var": None}, TypeError, "running_var is None, but the other"),
        (
            "batch_norm",
            {"running_mean": None, "running_var": None, "training": False},
            TypeError,
            "running_mean is None, but must be an array unless training is True",
        ),
        ("batch_renorm", {"gamma": None}, TypeError, "gamma is None, but must be an array"),
        ("batch_norm", {"decay": 1.5}, ValueError, "decay is 1.5, but must be from 0 to 1"),
        ("batch_norm", {"eps": -1}, ValueError, "eps is -1.0, but must be finite and at least 0"),
        ("batch_renorm", {"rmax": 0.5}, ValueError, "rmax is 0.5, but must be at least 1"),
        ("batch_renorm", {"dmax": np.nan}, ValueError, "dmax is nan, but must be at least 0"),
        ("local_response_norm", {"size": 0}, ValueError, "size is 0, but must be at least 1"),
        ("local_response_norm", {"k": -1}, ValueError, "k is -1.0"),
        ("local_response_norm", {"beta": np.inf}, ValueError, "beta is inf"),
    ],
)
def test_bad_arguments_are_refused(name, change, error, message):
    x = np.ones((2, 4, 5))
    arguments = plain_arguments(name, x) if name in OPTIONS else {"x": x}
    assert_refused(getattr(unpinned, name), arguments | change, error, message)
