"""The elementwise ops: values worked by hand, edges, broadcasting and refusals."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import ops as unpinned
from opdeck.core.plan_cache import recent as plans
from opdeck.ops.common.pointwise import ARGUMENTS

from .conftest import DTYPES, assert_alike, assert_refused, gradient, to_last

pytestmark = pytest.mark.kernels

INF, NAN, E, ROOT_PI = math.inf, math.nan, math.e, math.sqrt(math.pi)
# The normal law's density at -12, and its tail there by the asymptotic series.
BELL = math.exp(-72) / math.sqrt(2 * math.pi)
TAIL = BELL / 12 * sum(math.prod(range(1, 2 * k, 2)) / (-144) ** k for k in range(20))
# At -8, what GELU's approximation takes the sigmoid of, and x times the slope of that.
INNER, INNER_RISE = (-((8 / math.pi) ** 0.5) * (8 + n * 0.044715 * 8**3) for n in (1, 3))
TANH = {"approximate": "tanh"}

# An op, its options, x, and the values and slopes there.
WORKED = [
    ("relu", {}, [-2, 0, 3, -INF, INF], [0, 0, 3, 0, INF], [0, 0, 1, 0, 1]),
    ("leaky_relu", {"slope": 0.25}, [-2, 0, 3, -INF], [-0.5, 0, 3, -INF], [0.25, 0.25, 1, 0.25]),
    ("leaky_relu", {}, [-100], [-1], [0.01]),
    *(
        (name, options, [0, 1e-30, 3e38, -3e38], [0, 5e-31, 3e38, 0], [1 / 2, 1 / 2, 1, 0])
        for name, options in [("gelu", {}), ("gelu", TANH), ("silu", {})]
    ),
    ("gelu", {}, [-12, -INF, INF], [-12 * TAIL, 0, INF], [TAIL - 12 * BELL, 0, 1]),
    ("gelu", TANH, [-8, -INF, INF], [-8 * E**INNER, 0, INF], [(1 + INNER_RISE) * E**INNER, 0, 1]),
    ("silu", {}, [-80, -INF, INF], [-80 * E**-80, 0, INF], [-79 * E**-80, 0, 1]),
    ("silu", {}, [math.log(3)], [3 / 4 * math.log(3)], [3 / 4 + 3 / 16 * math.log(3)]),
    ("hardsigmoid", {}, [-INF, -3, 1.5, 3, INF], [0, 0, 3 / 4, 1, 1], [0, 0, 1 / 6, 0, 0]),
    ("hardsigmoid", {}, [3 - 2**-22], [1 - 2**-22 / 6], [1 / 6]),
    ("hardsigmoid", {"beta": 2, "alpha": -1}, [0, 1.25, 2], [1, 3 / 4, 0], [0, -1, 0]),
    ("hardsigmoid", {"alpha": 0}, [-7, 7], [1 / 2, 1 / 2], [0, 0]),
    ("hardswish", {}, [-INF, -3, -1, 3, INF], [0, 0, -1 / 3, 3, INF], [0, 0, 1 / 6, 1, 1]),
    ("erf", {}, [0, 1e-30, -INF], [0, 2e-30 / ROOT_PI, -1], [2 / ROOT_PI, 2 / ROOT_PI, 0]),
    ("erf", {}, [-2], [math.erf(-2)], [2 / ROOT_PI * E**-4]),
    ("sigmoid", {}, [0, math.log(3), -1000, INF], [1 / 2, 3 / 4, 0, 1], [1 / 4, 3 / 16, 0, 0]),
    ("sigmoid", {}, [-80, 80], [E**-80, 1], [E**-80, E**-80]),
    (
        "tanh",
        {},
        [math.log(2), 1e-30, 40, -INF],
        [3 / 5, 1e-30, 1, -1],
        [16 / 25, 1, 4 * E**-80, 0],
    ),
    ("elu", {"alpha": 2}, [3, 0, -1e-30, -INF], [3, 0, -2e-30, -2], [1, 1, 2, 0]),
    ("elu", {}, [-math.log(4)], [-3 / 4], [1 / 4]),
    ("softplus", {}, [1000, -1000, -80, INF], [1000, 0, E**-80, INF], [1, 0, E**-80, 1]),
    ("softplus", {"beta": 2}, [0, 3e38], [math.log(2) / 2, 3e38], [1 / 2, 1]),
    ("eru", {"r": 2}, [0, 2, -INF, INF], [1 / 2, 5 / 2, -1 / 2, INF], [2, 2 / 3, 0, 0]),
    ("eru", {"r": 2}, [-2, 2.0**126], [E**-4 - 1 / 2, 2.0**64], [2 * E**-4, 2.0**-63]),
    ("oru", {"r": 3}, [7, -7, 0, 1e-30, -INF], [3, -3, 0, 3e-30, -INF], [3 / 16, 3 / 16, 3, 3, 0]),
    ("oru", {"r": 1}, [-5, INF], [-5, INF], [1, 1]),
    ("erfc", {}, [0, -30, 30, -INF, INF], [1, 2, 0, 2, 0], [-2 / ROOT_PI, 0, 0, 0, 0]),
    ("erfc", {}, [9], [math.erfc(9)], [-2 / ROOT_PI * E**-81]),
    ("erfcx", {}, [0, -30, INF], [1, INF, 0], [-2 / ROOT_PI, -INF, 0]),
    ("erfcx", {}, [1e4], [(1 - 0.5e-8) / 1e4 / ROOT_PI], [-(1 - 1.5e-8) / 1e8 / ROOT_PI]),
    ("safe_log", {}, [0, -0.0, E, INF], [-1e10, -1e10, 1, INF], [0, 0, 1 / E, 0]),
    ("safe_log", {"floor": -7}, [0, -2], [-7, NAN], [0, -1 / 2]),
]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 5e-7), (np.float64, 1e-14)])
@pytest.mark.parametrize(("name", "options", "x", "values", "slopes"), WORKED)
def test_values_and_slopes_out_to_the_tails(kernels, name, options, x, values, slopes, dtype, rtol):
    x, op = np.array(x, dtype), kernels[name]
    assert_allclose(op(x, **options), values, rtol)
    assert_allclose(gradient(op, x, **options), slopes, rtol)
    assert np.isnan(op(dtype(NAN), **options))


@pytest.mark.parametrize("r", [1e-3, 0.3, 1, 1 + 1e-9, 7, 1e6])
@pytest.mark.parametrize("name", ["eru", "oru"])
def test_float32_root_units_are_accurate_for_any_root(kernels, name, r):
    x = np.geomspace(1e-30, 3e38, 300, dtype=np.float32)
    x = x[np.log1p(r**2 * np.float64(x)) / r < 80]
    rise = np.expm1(np.log1p(r**2 * np.float64(x)) / r)
    offset = 1 - 1 / r if name == "eru" else 0
    errors = np.abs(kernels[name](x, r=r) - (rise + offset))
    assert (errors <= 5e-7 * (rise + (name == "eru") * max(1, 1 / r)) + 1e-38).all()
    slopes = r * (rise + 1) / (r**2 * np.float64(x) + 1)
    assert_allclose(gradient(kernels[name], x, r=r), slopes, rtol=5e-7, atol=r * 1e-38)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_floor_is_clamped_to_the_finite_range(ops, dtype):
    zero, largest = np.zeros(1, dtype), np.finfo(dtype).max
    assert ops.safe_log(zero, floor=-INF) == -largest
    assert ops.safe_log(zero) == max(-1e10, -float(largest))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["power", "arctan2", "divide"])
def test_special_cases_and_signed_zeros_are_those_of_c(kernels, name, dtype):
    sizes = [0, 0.5, 1, 2, 3, INF]
    edges = np.array([*sizes, *np.negative(sizes), NAN])
    a, b = np.array(list(itertools.product(edges, edges))).T.copy()
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    got = kernels[name](a.astype(dtype), b.astype(dtype))
    assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_whole_powers_are_exact(ops, dtype):
    a, b = np.arange(-9, 10)[:, None], np.arange(7)
    assert_array_equal(ops.power(a.astype(dtype), b.astype(dtype)), a**b)


@pytest.mark.parametrize("name", ["power", "erfc", "oru", "softplus"])
def test_a_value_does_not_depend_on_its_neighbours(kernels, name, rng):
    arrays = rng.uniform(0.1, 3, (2 if name == "power" else 1, 400)).astype(np.float32)
    options = {"r": 3} if name == "oru" else {}
    plain = kernels[name](*arrays, **options)
    arrays[:, ::2] = rng.choice([NAN, INF, -200, 0, 1e-40, 2], arrays[:, ::2].shape)
    assert_array_equal(kernels[name](*arrays, **options)[1::2], plain[1::2])


@pytest.mark.parametrize(
    ("name", "arguments", "value", "gradients"),
    [
        ("divide", (6, 4), 1.5, (1 / 4, -6 / 16)),
        ("divide", (1e-200, 1e-200), 1, (1e200, -1e200)),
        ("power", (2, 3), 8, (12, 8 * math.log(2))),
        ("power", (0, 2), 0, (0, 0)),
        ("power", (0, 0), 1, (0, 0)),
        ("power", (-2, 2), 4, (-4, NAN)),
        ("arctan2", (1, -1), 3 * math.pi / 4, (-1 / 2, -1 / 2)),
        ("arctan2", (1e200, 1e200), math.pi / 4, (5e-201, -5e-201)),
        ("arctan2", (0, 0), 0, (0, 0)),
        ("minimum", (1, 2), 1, (1, 0)),
        ("minimum", (2, 2), 2, (1, 0)),
        ("minimum", (1, NAN), NAN, (0, 1)),
        ("maximum", (1, 2), 2, (0, 1)),
        ("maximum", (2, 2), 2, (1, 0)),
        ("maximum", (NAN, NAN), NAN, (1, 0)),
        ("lerp", (0.25, 8, 4), 5, (4, 0.25, 0.75)),
        ("lerp", (1, 1e-20, 1e20), 1e-20, (-1e20, 1, 0)),
    ],
)
def test_arithmetic_and_its_gradients(ops, name, arguments, value, gradients):
    y, pullback = ops[name].vjp(*arguments)
    assert_allclose([y, *pullback(1.0)], [value, *gradients], rtol=1e-15)


# Broadcasting


@given(shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=8, min_side=0, max_side=3))
def test_each_gradient_is_summed_back_to_its_argument(kernels, shapes):
    rng = np.random.default_rng(0)
    p, a, b = arrays = [np.float64(rng.integers(-4, 5, shape)) for shape in shapes.input_shapes]
    dy = np.float64(rng.integers(-4, 5, shapes.result_shape))
    y, pullback = kernels.lerp.vjp(*arrays)
    assert_array_equal(y, p * a + (1 - p) * b, strict=True)
    for array, got, slope in zip(arrays, pullback(dy), (a - b, p, 1 - p), strict=True):
        owners = np.broadcast_to(np.arange(array.size).reshape(array.shape), dy.shape)
        expected = np.bincount(owners.ravel(), np.ravel(dy * slope), array.size)
        assert_array_equal(got, np.float64(expected).reshape(array.shape), strict=True)


@pytest.mark.parametrize("other", [(), (701,), (5, 1), (3, 1, 701), (3, 1, 1)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_broadcasting_goes_on_from_one_block_to_the_next(kernels, other, dtype, rng):
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((3, 5, 701), other))
    assert_array_equal(kernels.maximum(a, b), np.maximum(a, b), strict=True)


def test_a_float16_gradient_is_summed_without_stalling_or_overflowing(ops):
    _, pullback = ops.maximum.vjp(np.zeros(5000, np.float16), np.float16(1))
    assert pullback(np.ones(5000))[1] == 5000
    # The terms are 120,000 and -120,000, past float16's range, and 2.
    _, pullback = ops.divide.vjp(np.float16(1), np.float16([0.5] * 3))
    assert pullback([60000, -60000, 1])[0] == 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_argument_may_be_a_number_that_does_not_promote(ops, dtype):
    x = np.array([1, 2], dtype)
    for number in (4, 8, 0.5, 2.0):  # The later ones meet the earlier ones' plans.
        assert_array_equal(ops.divide(x, number), x / number, strict=True)
        assert_array_equal(ops.divide(number, x), number / x, strict=True)
        assert_array_equal(ops.lerp(0.5, number, x), (number + x) / 2, strict=True)


def test_only_the_wanted_gradient_is_returned(ops):
    assert_array_equal(ops.divide.vjp([6.0], 2, wrt="b")[1]([1.0]), [-1.5])


def test_the_largest_argument_sets_the_memory_order(ops, rng):
    x = rng.standard_normal((2, 3, 4, 5))
    view, scale = np.moveaxis(to_last(x), -1, 1), np.array([1.0, 2, 4]).reshape(1, 3, 1, 1)
    for first in (2.0, scale):
        y, pullback = ops.divide.vjp(first, view)
        d_first, dx = pullback(x)
        assert_allclose(y, first / x)
        assert_allclose(dx, -first / x)
        assert_alike(d_first, np.full_like(first, x.size / np.size(first)))
        assert all(np.moveaxis(a, 1, -1).flags.c_contiguous for a in (y, dx))
    assert_allclose(ops.divide(view, x[0, 0]), x / x[0, 0])


def test_out_may_be_the_input(ops):
    x = np.arange(-600.0, 600)
    assert ops.relu(x, out=x) is x
    assert_array_equal(x, np.arange(-600.0, 600).clip(0))


def test_a_changing_number_needs_no_new_plan():
    x = np.ones(3)
    unpinned.divide(x, 1.0)
    before = dict(plans)
    assert [unpinned.divide(x, 2.0**n)[0] for n in range(3)] == [1, 0.5, 0.25]
    assert plans == before


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        (
            "divide",
            {"a": [1, 2], "b": [1, 2, 3]},
            ValueError,
            r"a has shape \(2,\) and b has shape",
        ),
        ("power", {"a": 1, "b": 1j}, TypeError, "b has dtype complex128"),
        ("lerp", {"p": None, "a": 1, "b": 1}, TypeError, "p is None"),
        ("elu", {"x": 1, "alpha": INF}, ValueError, "alpha is inf, but must be finite"),
        ("softplus", {"x": 1, "beta": 0}, ValueError, "beta is 0.0, but must be from 1e-30"),
        ("gelu", {"x": 1, "approximate": True}, ValueError, "approximate is True, but must be 'n"),
        ("leaky_relu", {"x": 1, "slope": NAN}, ValueError, "slope is nan, but must be finite"),
        ("hardsigmoid", {"x": 1, "beta": None}, TypeError, "beta is None, but must be a number"),
        ("eru", {"x": 1}, TypeError, "the option r is missing"),
        ("eru", {"x": 1, "r": 0}, ValueError, "r is 0.0, but must be from"),
        ("oru", {"x": 1, "r": "3"}, TypeError, "r is '3', but must be a number"),
        ("safe_log", {"x": 1, "floor": NAN}, ValueError, "floor is nan"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, error, message):
    assert_refused(getattr(unpinned, name), arguments, error, message)


def test_a_result_too_large_to_allocate_is_an_error():
    column = np.zeros((2**24, 1), np.float16)
    with pytest.raises((MemoryError, ValueError), match=r"^divide: "):
        unpinned.divide(column, column.T)


# In place


def assert_works_in_place(op, arrays, target, **options):
    """Require the bits of an ordinary call, and no allocation near the size of the result."""
    expected = op(*arrays, **options)
    tracemalloc.start()
    try:
        assert op(*arrays, out=target, **options) is target
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(target, expected)
    assert peak < target.nbytes / 2


@pytest.mark.parametrize("name", [*ARGUMENTS, "binarize", "quantize"])
def test_an_op_and_its_gradient_work_in_place_with_no_temporary(kernels, rng, name):
    definition = kernels[name]._definition
    options = TANH if name == "gelu" else dict.fromkeys(definition.options, 2)
    calls = [(kernels[name], len(definition.arrays))]
    if len(definition.gradient.wrt) == 1:
        calls.append((kernels[f"{name}_backward"], len(definition.arrays) + 1))
    for op, count in calls:
        for place in range(count):
            arrays = list(rng.standard_normal((count, 20_003), np.float32))
            assert_works_in_place(op, arrays, arrays[place], **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_broadcasting_works_in_place_in_either_layout(kernels, rng, dtype, channels_last):
    x, floor = (
        rng.standard_normal(shape).astype(dtype) for shape in [(3, 7, 43, 43), (1, 7, 1, 1)]
    )
    x = np.moveaxis(to_last(x), -1, 1) if channels_last else x
    assert_works_in_place(kernels.maximum, (x, floor), x)
    assert_works_in_place(kernels.minimum, (0.5, x), x)
