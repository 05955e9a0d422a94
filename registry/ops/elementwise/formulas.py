"""Activations, special functions and arithmetic, element by element."""

import math
from typing import Any

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ..common.activations import GELUS, activate, activation_gradient, logistic
from ..common.checks import choice, finite, real
from ..common.pointwise import elementwise, erfcx_and_slope, math_erf, math_erfc, summed_back
from ..samples import elementwise as samples
from ..scales import elementwise as scales

Names = tuple[str, ...]
Gradients = tuple[Array, ...]

# Checks


def _moderate(name: str, value: Any, digits: int) -> Arguments:
    if not 10.0**-digits <= (number := real(name, value)) <= 10.0**digits:
        raise ValueError(f"{name} is {number}, but must be from 1e-{digits} to 1e{digits}")
    return {name: number}


def _check_root(r: Any) -> Arguments:
    # Within these, r^2 and its product with any float32 can be worked with.
    return _moderate("r", r, digits=6)


def _check_sharpness(beta: Any) -> Arguments:
    # It and its inverse must be normal float32 numbers.
    return _moderate("beta", beta, digits=30)


def _check_approximation(approximate: Any) -> Arguments:
    return {"approximate": choice("approximate", approximate, *GELUS)}


def _check_line(alpha: Any, beta: Any) -> Arguments:
    return {"alpha": finite("alpha", alpha), "beta": finite("beta", beta)}


def _check_floor(x: Spec, floor: Any) -> Arguments:
    if math.isnan(value := real("floor", floor)):
        raise ValueError("floor is nan, but must be a number")
    scalar = x.dtype.type  # np.finfo does not know bfloat16.
    largest = float(np.nextafter(scalar(math.inf), scalar(0)))
    return {"floor": min(max(value, -largest), largest)}


# Activations


@elementwise()
def relu(x: Array) -> Array:
    """Return `max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0.

    Example:
        >>> relu([-1.0, 2.0])
        array([0., 2.])
    """
    return np.maximum(x, 0)


@relu.backward(wrt="x")
def relu_backward(dy: Array, x: Array) -> Array:
    """Pass `dy` where `x` is above 0."""
    return np.where(x <= 0, 0, dy)


@elementwise(lambda slope: {"slope": finite("slope", slope)}, slope=0.2)
def leaky_relu(x: Array, *, slope: float = 0.01) -> Array:
    """Return `x` where it is above 0, and otherwise `slope * x`. The gradient at 0 is `slope`.

    Example:
        >>> leaky_relu([-2.0, 3.0], slope=0.25)
        array([-0.5,  3. ])
    """
    return np.where(x >= 0, x, slope * x)


@leaky_relu.backward(wrt="x")
def leaky_relu_backward(dy: Array, x: Array, *, slope: float) -> Array:
    """Multiply `dy` by 1 or by `slope`."""
    return np.where(x <= 0, slope * dy, dy)


@elementwise(_check_approximation, approximate="none", error_scale=scales.gelu)
@added(api=2, samples=samples.gelu_by_tanh)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    """Return `x * (1 + erf(x / sqrt(2))) / 2`, which keeps its digits far below 0 too.

    With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))` stands in for the `erf`.

    Example:
        >>> gelu([-10.0, 0.0, 1.0])
        array([-7.61985302e-23,  0.00000000e+00,  8.41344746e-01])
    """
    return activate(GELUS[approximate], x)


@gelu.backward(wrt="x", error_scale=scales.gelu_backward)
def gelu_backward(dy: Array, x: Array, *, approximate: str) -> Array:
    """Multiply `dy` by `F(x) + x F'(x)`, where the op is `x F(x)`."""
    return activation_gradient(GELUS[approximate], x, dy)


@elementwise()
def silu(x: Array) -> Array:
    """Return `x * sigmoid(x)`, which is also called swish.

    Example:
        >>> silu([0.0, 1.0, 50.0])
        array([ 0.        ,  0.73105858, 50.        ])
    """
    return activate("silu", x)


@silu.backward(wrt="x", error_scale=scales.silu_backward)
def silu_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by `sigmoid(x) * (1 + x * sigmoid(-x))`."""
    return activation_gradient("silu", x, dy)


@elementwise(_check_line, alpha=0.3, beta=0.4, error_scale=scales.hardsigmoid)
def hardsigmoid(x: Array, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """Return `clip(alpha * x + beta, 0, 1)`. The gradient at both kinks is 0.

    The defaults are PyTorch's. ONNX's `alpha` is 0.2.

    Example:
        >>> hardsigmoid([-4.0, 1.5, 4.0])
        array([0.  , 0.75, 1.  ])
    """
    return np.clip(alpha * x + beta, 0, 1)


@hardsigmoid.backward(wrt="x")
def hardsigmoid_backward(dy: Array, x: Array, *, alpha: float, beta: float) -> Array:
    """Multiply `dy` by `alpha` between the kinks."""
    if alpha == 0:
        return 0 * dy
    low, high = sorted([-beta / alpha, (1 - beta) / alpha])
    exact = x.astype(np.float64)  # NumPy would round the kinks to a narrower dtype.
    return np.where((exact <= low) | (exact >= high), 0, alpha * dy)


@elementwise()
def hardswish(x: Array) -> Array:
    """Return `x * clip(x + 3, 0, 6) / 6`. The gradient is 0 at -3, and 1 at 3.

    Example:
        >>> hardswish([-1.5, 1.5, 4.0])
        array([-0.375,  1.125,  4.   ])
    """
    return activate("hardswish", x)


@hardswish.backward(wrt="x")
def hardswish_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by 0, by `x / 3 + 1 / 2` or by 1."""
    return activation_gradient("hardswish", x, dy)


@elementwise()
def sigmoid(x: Array) -> Array:
    """Return `1 / (1 + exp(-x))`.

    Example:
        >>> sigmoid([0.0, 1000.0])
        array([0.5, 1. ])
    """
    return logistic(x)


@sigmoid.backward(wrt="x")
def sigmoid_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by `sigmoid(x) * sigmoid(-x)`."""
    return dy * logistic(x) * logistic(-x)


@elementwise()
def tanh(x: Array) -> Array:
    """Return the hyperbolic tangent.

    Example:
        >>> tanh([0.0, -1000.0])
        array([ 0., -1.])
    """
    return np.tanh(x)


@tanh.backward(wrt="x")
def tanh_backward(dy: Array, x: Array) -> Array:
    """Divide `dy` by `cosh(x)^2`."""
    return dy * np.cosh(x) ** -2


@elementwise(lambda alpha: {"alpha": finite("alpha", alpha)}, alpha=1.3)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    """Return `x` where it is at least 0, and otherwise `alpha * (exp(x) - 1)`.

    Example:
        >>> elu([-1000.0, 3.0], alpha=2)
        array([-2.,  3.])
    """
    return np.where(x >= 0, x, alpha * np.expm1(x))


@elu.backward(wrt="x")
def elu_backward(dy: Array, x: Array, *, alpha: float) -> Array:
    """Multiply `dy` by 1 or by `alpha * exp(x)`."""
    return dy * np.where(x >= 0, 1, alpha * np.exp(x))


@elementwise(_check_sharpness, beta=1.3, error_scale=scales.softplus)
def softplus(x: Array, *, beta: float = 1.0) -> Array:
    """Return `log(1 + exp(beta * x)) / beta`, for a `beta` from 1e-30 to 1e30.

    Example:
        >>> softplus([-1000.0, 1000.0])
        array([   0., 1000.])
    """
    return np.maximum(x, 0) + np.log1p(np.exp(-beta * np.abs(x))) / beta


@softplus.backward(wrt="x", error_scale=scales.softplus)
def softplus_backward(dy: Array, x: Array, *, beta: float) -> Array:
    """Multiply `dy` by `sigmoid(beta * x)`."""
    return dy * logistic(beta * x)


@elementwise(_check_root, r=3, error_scale=scales.eru)
def eru(x: Array, *, r: float) -> Array:
    """Return `(r^2 x + 1)^(1/r) - 1/r` where `x` is at least 0, and otherwise `exp(r x) - 1/r`.

    This is the exponential root unit of arXiv:1804.11237. `r` is from 1e-6 to 1e6.

    Example:
        >>> eru([-1000.0, 2.0], r=2)
        array([-0.5,  2.5])
    """
    return np.where(x >= 0, (r**2 * x + 1) ** (1 / r), np.exp(r * x)) - 1 / r


@eru.backward(wrt="x", error_scale=scales.eru_backward)
def eru_backward(dy: Array, x: Array, *, r: float) -> Array:
    """Multiply `dy` by `r (r^2 x + 1)^(1/r - 1)` or by `r exp(r x)`."""
    return dy * r * np.where(x >= 0, (r**2 * x + 1) ** (1 / r - 1), np.exp(r * x))


@elementwise(_check_root, r=3, error_scale=scales.oru)
def oru(x: Array, *, r: float) -> Array:
    """Return `sign(x) * ((r^2 |x| + 1)^(1/r) - 1)`.

    This is the odd root unit of arXiv:1804.11237. `r` is from 1e-6 to 1e6.

    Example:
        >>> oru([-2.0, 6.0], r=2)
        array([-2.,  4.])
    """
    return np.copysign(np.expm1(np.log1p(r**2 * np.abs(x)) / r), x)


@oru.backward(wrt="x", error_scale=scales.oru_backward)
def oru_backward(dy: Array, x: Array, *, r: float) -> Array:
    """Multiply `dy` by `r (r^2 |x| + 1)^(1/r - 1)`."""
    return dy * r * (r**2 * np.abs(x) + 1) ** (1 / r - 1)


# Special functions


@elementwise()
def erf(x: Array) -> Array:
    """Return the error function.

    Example:
        >>> erf([0.0, 1.0, -10.0])
        array([ 0.        ,  0.84270079, -1.        ])
    """
    return math_erf(x)


@erf.backward(wrt="x", error_scale=scales.gaussian)
def erf_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by `2 exp(-x^2) / sqrt(pi)`."""
    return dy * 2 / math.sqrt(math.pi) * np.exp(-(x**2))


@elementwise()
def erfc(x: Array) -> Array:
    """Return the complementary error function, `1 - erf(x)`.

    Example:
        >>> erfc([0.0, 10.0])
        array([1.00000000e+00, 2.08848758e-45])
    """
    return math_erfc(x)


@erfc.backward(wrt="x", error_scale=scales.gaussian)
def erfc_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by `-2 exp(-x^2) / sqrt(pi)`."""
    return dy * -2 / math.sqrt(math.pi) * np.exp(-(x**2))


@elementwise(error_scale=scales.erfcx)
def erfcx(x: Array) -> Array:
    """Return `exp(x^2) * erfc(x)`, which neither overflows nor underflows for a large `x`.

    Example:
        >>> erfcx([0.0, 1e4])
        array([1.00000000e+00, 5.64189581e-05])
    """
    return erfcx_and_slope(x)[0]


@erfcx.backward(wrt="x", error_scale=scales.erfcx_backward)
def erfcx_backward(dy: Array, x: Array) -> Array:
    """Multiply `dy` by `2 x erfcx(x) - 2 / sqrt(pi)`."""
    return dy * erfcx_and_slope(x)[1]


@elementwise(_check_floor, floor=-7)
def safe_log(x: Array, *, floor: float = -1e10) -> Array:
    """Return `log(x)`, but `floor`, with a gradient of 0, where `x` is 0.

    `floor` is clamped to the dtype's finite range.

    Example:
        >>> safe_log([0.0, 1.0], floor=-99)
        array([-99.,   0.])
    """
    return np.where(x == 0, floor, np.log(x))


@safe_log.backward(wrt="x")
def safe_log_backward(dy: Array, x: Array) -> Array:
    """Divide `dy` by `x`, unless that is 0."""
    return np.where(x == 0, 0, dy / x)


# Arithmetic


@elementwise()
def divide(a: Array, b: Array) -> Array:
    """Return `a / b`.

    Example:
        >>> divide([1.0, 3.0], 2)
        array([0.5, 1.5])
    """
    return a / b


@divide.backward(wrt=("a", "b"), error_scale="absolute")
def divide_backward(dy: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Multiply `dy` by `1 / b` and by `-a / b^2`."""
    return summed_back((dy / b, a), (-dy * (a / b) / b, b))


@elementwise()
def power(a: Array, b: Array) -> Array:
    """Return `a ** b`, with the special cases of C's `pow`.

    The gradient of `a` is 0 where `b` is 0. That of `b` is 0 where `a` is 0 and `b` is at least 0.

    Example:
        >>> power([-2.0, 9.0], [3.0, 0.5])
        array([-8.,  3.])
    """
    return np.power(a, b)


@power.backward(wrt=("a", "b"), error_scale=scales.power_backward)
def power_backward(dy: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Multiply `dy` by `b a^(b - 1)` and by `a^b log(a)`."""
    da = np.where(b == 0, 0, dy * b * np.power(a, b - 1))
    db = np.where((a == 0) & (b >= 0), 0, dy * np.power(a, b) * np.log(a))
    return summed_back((da, a), (db, b))


@elementwise()
def arctan2(a: Array, b: Array) -> Array:
    """Return the angle of the point `(b, a)`, from -pi to pi. The gradients at the origin are 0.

    Example:
        >>> arctan2([0.0, 1.0], [-1.0, 0.0])
        array([3.14159265, 1.57079633])
    """
    return np.arctan2(a, b)


@arctan2.backward(wrt=("a", "b"), error_scale="absolute")
def arctan2_backward(dy: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Multiply `dy` by `b / (a^2 + b^2)` and by `-a / (a^2 + b^2)`."""
    radius = np.where((a == 0) & (b == 0), 1, np.hypot(a, b))
    return summed_back((dy * (b / radius / radius), a), (-dy * (a / radius / radius), b))


def _routed(dy: Array, a: Array, b: Array, a_wins: Array) -> Gradients:
    a_wins = a_wins | np.isnan(a)
    return summed_back((np.where(a_wins, dy, 0), a), (np.where(a_wins, 0, dy), b))


@elementwise()
def minimum(a: Array, b: Array) -> Array:
    """Return the smaller value, or NaN if either is. At a tie, `a` gets the gradient.

    Example:
        >>> minimum([1.0, 7.0], 6)
        array([1., 6.])
    """
    return np.minimum(a, b)


@minimum.backward(wrt=("a", "b"), error_scale=scales.minimum_backward)
def minimum_backward(dy: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Pass `dy` to the smaller."""
    return _routed(dy, a, b, a <= b)


@elementwise()
def maximum(a: Array, b: Array) -> Array:
    """Return the larger value, or NaN if either is. At a tie, `a` gets the gradient.

    Example:
        >>> maximum([1.0, 7.0], 6)
        array([6., 7.])
    """
    return np.maximum(a, b)


@maximum.backward(wrt=("a", "b"), error_scale=scales.maximum_backward)
def maximum_backward(dy: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Pass `dy` to the larger."""
    return _routed(dy, a, b, a >= b)


@elementwise(error_scale=scales.lerp)
def lerp(p: Array, a: Array, b: Array) -> Array:
    """Return `p * a + (1 - p) * b`.

    Example:
        >>> lerp([0.0, 0.25, 1.0], 8, 4)
        array([4., 5., 8.])
    """
    return p * a + (1 - p) * b


@lerp.backward(wrt=("p", "a", "b"), error_scale=scales.lerp_backward)
def lerp_backward(dy: Array, p: Array, a: Array, b: Array, *, wrt: Names) -> Gradients:
    """Multiply `dy` by `a - b`, by `p` and by `1 - p`."""
    return summed_back((dy * (a - b), p), (dy * p, a), (dy * (1 - p), b))
