"""Error scales of the elementwise ops. Those that are not here keep their own digits."""

import numpy as np

from ...core.arrays import Array
from ..common.activations import GELUS, gate
from ..common.pointwise import summed_back

Scales = tuple[Array, ...]


def softplus(x: Array, beta: float, out: Array) -> Array:
    """Below 0, the value and its slope fall as `exp(beta * x)`."""
    return out * (1 + beta * np.maximum(-x, 0))


def _exponent(x: Array, r: float) -> Array:
    """Return the logarithm of `(r^2 |x| + 1)^(1/r)`."""
    return np.log1p(r**2 * np.abs(x)) / r


def eru(x: Array, r: float) -> Array:
    """An exponential, from which `1 / r` is taken."""
    exponent = np.where(x >= 0, _exponent(x, r), r * x)
    return np.exp(exponent) * (1 + np.abs(exponent)) + 1 / r


def eru_backward(x: Array, r: float, out: Array) -> Array:
    """A power above 0, and an exponential below."""
    return np.where(x >= 0, oru_backward(x, r, out), out * (1 - r * x))


def oru(x: Array, r: float, out: Array) -> Array:
    """`expm1` of a rounded exponent."""
    return out * (1 + _exponent(x, r))


def oru_backward(x: Array, r: float, out: Array) -> Array:
    """A power whose base and exponent are both rounded."""
    return out * (1 + 1 / r + (1 + r) * _exponent(x, r))


def _steepness(activation: str, x: Array) -> Array:
    """Return what rounding `x` does, in proportion, to the `F(x)` of an activation `x F(x)`."""
    share, rise = gate(activation, x)
    return 1 + np.abs(rise) / share


def _gate_slope(activation: str, dy: Array, x: Array) -> Array:
    share, rise = gate(activation, x)
    return np.abs(dy) * (share + np.abs(rise)) * _steepness(activation, x)


def gelu(x: Array, approximate: str, out: Array) -> Array:
    """Below 0, it falls as an exponential."""
    return out * _steepness(GELUS[approximate], x)


def gelu_backward(dy: Array, x: Array, approximate: str) -> Array:
    """Two exponentials, which cancel at the minimum."""
    return _gate_slope(GELUS[approximate], dy, x)


def silu_backward(dy: Array, x: Array) -> Array:
    """Two exponentials, which cancel at the minimum."""
    return _gate_slope("silu", dy, x)


def hardsigmoid(x: Array, alpha: float, beta: float) -> Array:
    """Two terms, as far as the clipping lets them count."""
    return np.minimum(np.abs(alpha * x), 1 + abs(beta)) + abs(beta)


def gaussian(x: Array, out: Array) -> Array:
    """A multiple of `exp(-x^2)`."""
    return out * (1 + x**2)


def erfcx(x: Array, out: Array) -> Array:
    """Below 0, it grows as `exp(x^2)`."""
    return out * (1 + np.minimum(x, 0) ** 2)


def erfcx_backward(dy: Array, x: Array, out: Array) -> Array:
    """Two terms that cancel more as `x` grows, until a series takes over at 3."""
    return np.abs(erfcx(x, out)) + np.where(x < 3, np.abs(dy) * 4 / np.sqrt(np.pi), 0)


def power_backward(dy: Array, a: Array, b: Array) -> Scales:
    """The exponent `b - 1` is rounded."""
    logarithm = np.abs(np.log(np.where(a == 0, 1, np.abs(a))))
    da = np.abs(dy * b * np.power(a, b - 1)) * (1 + np.abs(b - 1) * logarithm)
    db = np.abs(dy * np.power(a, b)) * logarithm
    return summed_back((np.where(b == 0, 0, da), a), (db, b))


def _routed(dy: Array, a: Array, b: Array, a_wins: Array) -> Scales:
    a_wins = a_wins | np.isnan(a)
    return summed_back((np.abs(dy) * a_wins, a), (np.abs(dy) * ~a_wins, b))


def minimum_backward(dy: Array, a: Array, b: Array) -> Scales:
    """An argument that was broadcast adds up the gradients that it won."""
    return _routed(dy, a, b, a <= b)


def maximum_backward(dy: Array, a: Array, b: Array) -> Scales:
    """An argument that was broadcast adds up the gradients that it won."""
    return _routed(dy, a, b, a >= b)


def lerp(p: Array, a: Array, b: Array) -> Array:
    """Two products."""
    return np.abs(p * a) + np.abs((1 - p) * b)


def lerp_backward(dy: Array, p: Array, a: Array, b: Array) -> Scales:
    """A difference of two inputs is rounded only once, so it counts as one term."""
    pairs = (a - b, p), (p, a), (1 - p, b)
    return summed_back(*((np.abs(dy * slope), argument) for slope, argument in pairs))
