"""What the elementwise ops' declarations and references share."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments, ErrorScale
from ...core.op import Op, op
from ..samples import elementwise as samples

P = ParamSpec("P")

ARGUMENTS: dict[str, tuple[str, ...]] = {}
"""The names of each elementwise op's arrays."""

_FAR = 3  # From here on, 60 levels of the continued fraction give float64's digits.


def elementwise(
    check: Callable[..., Arguments] | None = None,
    error_scale: ErrorScale | None = None,
    **given: float | str,
) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Declare an op whose arrays broadcast. `given` has each of its options, for its samples."""

    def declare(function: Callable[P, Array]) -> Op[P, Array]:
        parameters = inspect.signature(function).parameters
        names = ARGUMENTS[function.__name__] = tuple(n for n in parameters if n not in given)
        wide = added(api=2, samples=functools.partial(samples.wide_operands, names, given))
        return op(
            check=check,
            outputs=lambda **arguments: _broadcast({name: arguments[name] for name in names}),
            elementwise=True,
            error_scale=error_scale,
            samples=functools.partial(samples.operands, names, given),
            workload=functools.partial(samples.feature_maps, names, given),
        )(wide(function))

    return declare


def _broadcast(specs: dict[str, Spec]) -> Spec:
    rank = max(spec.ndim for spec in specs.values())
    padded = [(1,) * (rank - spec.ndim) + spec.shape for spec in specs.values()]
    sizes = [[size for size in axis if size != 1] or [1] for axis in zip(*padded, strict=True)]
    if any(size != axis[0] for axis in sizes for size in axis):
        shapes = " and ".join(f"{name} has shape {spec.shape}" for name, spec in specs.items())
        raise ValueError(f"{shapes}, but they must broadcast together")
    return Spec([axis[0] for axis in sizes], next(iter(specs.values())).dtype)


def summed_back(*pairs: tuple[Any, Array]) -> tuple[Array, ...]:
    """Sum each gradient over the axes along which its argument was broadcast."""

    def summed(gradient: Any, argument: Array) -> Array:
        shape = (1,) * (np.ndim(gradient) - argument.ndim) + argument.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        return np.sum(gradient, axes, np.float64).reshape(argument.shape)

    return tuple(summed(*pair) for pair in pairs)


def math_erf(x: Array) -> Array:
    """Apply the standard library's erf, which NumPy lacks."""
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def math_erfc(x: Array) -> Array:
    """Apply the standard library's erfc, which NumPy lacks."""
    return np.vectorize(math.erfc, otypes=[np.float64])(x)


def erfcx_and_slope(x: Array) -> tuple[Array, Array]:
    """Return `exp(x^2) * erfc(x)` and its derivative."""
    x = x.astype(np.float64)
    near = np.exp(x**2) * math_erfc(x)
    # Laplace's continued fraction: sqrt(pi) * erfcx(x) = 1 / (x + (1/2) / (x + (2/2) / (x + ...
    tail = np.zeros_like(x)
    for level in range(60, 0, -1):
        tail = level / 2 / (x + tail)
    far = 1 / math.sqrt(math.pi) / (x + tail)
    slope = np.where(x < _FAR, 2 * x * near - 2 / math.sqrt(math.pi), -2 * tail * far)
    return np.where(x < _FAR, near, far), slope
