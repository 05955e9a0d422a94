"""The elementwise ops beside Chainer and PyTorch, and their accuracy by SciPy and mpmath."""

import mpmath
import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.accuracy import TRIALS, slope_error, value_error
from benchmarks.elementwise import ACTIVATIONS, ARITHMETIC
from opdeck.ops.common.pointwise import ARGUMENTS

from .conftest import assert_parity
from .legacy import functions
from .oracles import by_chainer, by_torch

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")

OPTIONS = {trial.name: trial.options for trial in TRIALS}
# The slope of PyTorch's own hardsigmoid is a float32's 1 / 6, even in float64.
TORCH = ACTIVATIONS | ARITHMETIC | {"hardsigmoid": lambda x: functional.relu6(x + 3) / 6}
CHAINER = {
    **{name: getattr(functions, name) for name in TORCH if hasattr(functions, name)},
    "divide": lambda a, b: a / b,
    "power": lambda a, b: a**b,
    "lerp": functions.linear_interpolate,
}
either_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def operands(name, shapes, dtype, rng):
    low = 0.5 if name in ("safe_log", "divide", "power") else -1.2
    return [rng.uniform(low, 1.5, shape).astype(dtype) for shape in shapes[: len(ARGUMENTS[name])]]


@either_dtype
@pytest.mark.parametrize("name", TORCH)
def test_torch_with_broadcasting(ops, name, dtype, rng):
    arrays = operands(name, [(3, 1, 19), (2, 1), (19,)], dtype, rng)
    assert_parity(ops[name], by_torch(TORCH[name], **OPTIONS[name]), *arrays, **OPTIONS[name])


@either_dtype
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gelu", {}),
        ("gelu", {"approximate": "tanh"}),
        ("leaky_relu", {}),
        ("hardsigmoid", {}),
        ("hardswish", {}),
    ],
)
def test_torch_on_both_sides_of_the_kinks_and_at_them(ops, name, options, dtype):
    x = np.arange(-20, 21, dtype=dtype) / 4
    assert_parity(ops[name], by_torch(TORCH[name], **options), x, **options)


@either_dtype
@pytest.mark.parametrize("name", sorted(CHAINER))
def test_chainer(ops, name, dtype, rng):
    arrays = operands(name, [(3, 19)] * 3, dtype, rng)
    assert_parity(ops[name], by_chainer(CHAINER[name], **OPTIONS[name]), *arrays, **OPTIONS[name])


def test_dropout_scales_as_torch_does_where_both_keep_an_element(ops, rng):
    torch.manual_seed(0)
    x, dy = rng.standard_normal((2, 4000))
    y, pullback = ops.dropout.vjp(x, rate=0.3, seed=0)
    ours = np.array([y, *pullback(dy)])
    theirs = np.array(by_torch(functional.dropout, 0.3)(dy, x))
    both = (ours[0] != 0) & (theirs[0] != 0)
    assert both.mean() == pytest.approx(0.7**2, abs=0.03)
    np.testing.assert_allclose(ours[:, both], theirs[:, both], rtol=1e-15)


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)
def test_float32_is_within_a_few_last_places_over_its_whole_range(kernels, trial):
    op, stride = kernels[trial.name], 65_521
    assert value_error(trial, op, stride) <= 4.5
    assert len(ARGUMENTS[trial.name]) > 1 or slope_error(trial, op, stride) <= 8


def test_gelu_is_within_that_limit_where_its_roundings_add_up_the_most(kernels):
    """The worst inputs with fused multiply-add and without, and a hard one near 0."""
    x = np.float32([-1.32184708, -1.3182596, -0.0310442764])
    exact = np.array([float(value * mpmath.ncdf(value)) for value in x.tolist()])
    assert (abs(kernels.gelu(x) - exact) <= 4.5 * np.spacing(np.float32(-exact))).all()


def _erfcx(x):
    return mpmath.hyperu(0.5, 0.5, x * x) / mpmath.sqrt(mpmath.pi) if x > 30 else _plain_erfcx(x)


def _plain_erfcx(x):
    return mpmath.erfc(x) * mpmath.exp(x * x)


# Each op's exact value, and the largest sizes that it is tried at below and above 0.
EXACT = {
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 745, 745),
    "gelu": (lambda x: x * mpmath.ncdf(x), 39, 39),
    "silu": (lambda x: x / (1 + mpmath.exp(-x)), 760, 760),
    "erf": (mpmath.erf, 7, 7),
    "tanh": (mpmath.tanh, 30, 30),
    "elu": (lambda x, alpha: x if x >= 0 else alpha * mpmath.expm1(x), 745, 1e300),
    "softplus": (lambda x, beta: mpmath.log1p(mpmath.exp(beta * x)) / beta, 570, 1e3),
    "eru": (lambda x, r: mpmath.root(r * r * x + 1, r) - mpmath.mpf(1) / r, 0, 1e307),
    "oru": (lambda x, r: mpmath.expm1(mpmath.log1p(r * r * x) / r), 0, 1e307),
    "erfc": (mpmath.erfc, 30, 27),
    "erfcx": (_erfcx, 26, 1e300),
    "safe_log": (mpmath.log, 0, 1e308),
    "power": (mpmath.power, 0, 1e308),
    "arctan2": (mpmath.atan2, 1e300, 1e300),
}


@pytest.mark.parametrize("name", EXACT)
def test_float64_is_within_a_few_last_places(kernels, name, rng):
    exact, below, above = EXACT[name]
    sizes = [
        sign * np.append(np.geomspace(1e-300, most, 150), rng.uniform(0, min(most, 4), 150))
        for sign, most in ((-1, below), (1, above))
        if most
    ]
    x = np.concatenate([*sizes, rng.uniform(-below, above, 150)])
    partner = rng.uniform(-1, 1, x.size) * (700 / np.log(x) if name == "power" else x)
    arrays = [x, partner][: len(ARGUMENTS[name])]
    got = kernels[name](*arrays, **OPTIONS[name])
    with mpmath.workprec(120):
        for y, *point in zip(got, *arrays, strict=True):
            wanted = exact(*map(mpmath.mpf, point), **OPTIONS[name])
            assert abs(y - wanted) <= 5 * np.spacing(abs(float(wanted))), point
