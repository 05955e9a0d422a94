"""Holds an op's reference backward pass to finite differences of its reference."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.autodiff import floating_outputs
from ..core.definition import Arguments, Definition, Generator
from ..core.dispatch import REFERENCE
from ..core.errors import MismatchError
from ..core.op import Op
from ..core.tree import leaves, map_leaves
from .cases import arrays_of, fresh

# In float64, a step of this size leaves truncation and rounding both far below the tolerance.
_STEP = 1e-6
_TOLERANCE = 1e-5
_ROUNDINGS = 4 * 2.0**-52


def check_derivatives(definition: Definition, samples: list[Arguments], rng: Generator) -> None:
    """Compare each gradient with the slope along a random direction, in every sample."""
    assert definition.gradient
    reference: Op[..., Any] = Op(definition, "cpu", REFERENCE)
    finite = [s for s in samples if all(np.isfinite(a).all() for a in arrays_of(definition, s))]
    for name in definition.gradient.wrt:
        compared = [_compare(reference, sample, name, rng) for sample in finite]
        if not any(compared):
            raise MismatchError(
                f"{definition.name}: no sample lets the gradient of {name} be checked; one must "
                "give it finite float64 values, away from ties and kinks"
            )


def _compare(reference: Op[..., Any], sample: Arguments, name: str, rng: Generator) -> bool:
    """Check one gradient, and return whether this sample allowed it."""
    definition, point = reference._definition, sample.get(name)
    arrays = leaves(point)
    if not all(getattr(a, "dtype", None) == np.float64 for a in arrays) or not _dot(point, point):
        return False

    result, pullback = reference.vjp(**fresh(definition, sample), wrt=name)
    outputs = floating_outputs(result)
    # An output that is infinite, such as a fill value, has no slope and gets no weight.
    weights = map_leaves(lambda y: rng.standard_normal(y.shape) * np.isfinite(y), outputs)
    (gradient,) = pullback(*weights)
    direction = map_leaves(lambda a: rng.standard_normal(a.shape), point)

    def slope(step: float) -> float:
        moved = map_leaves(lambda a, d: np.asarray(a + step * d), point, direction)
        there = floating_outputs(reference(**fresh(definition, sample | {name: moved})))
        with np.errstate(invalid="ignore"):
            rises = map_leaves(lambda y, y0: np.where(np.isfinite(y0), y - y0, 0), there, outputs)
        return _dot(weights, rises) / step

    ahead, behind, claimed = slope(_STEP), slope(-_STEP), _dot(gradient, direction)
    slack = _TOLERANCE * (abs(ahead) + _dot(gradient, gradient) ** 0.5) + _STEP
    # The two sides differ at a kink, and one of them is NaN at the edge of the op's domain.
    if np.isnan(ahead - behind) or abs(ahead - behind) > 10 * slack:
        return False
    error = abs((ahead + behind) / 2 - claimed)
    if not error <= slack + abs(ahead - behind):
        # Beside a huge result, a step is lost in the rounding, and the sample can show nothing.
        terms = map_leaves(lambda w, y: w * np.where(np.isfinite(y), y, 0), weights, outputs)
        if error <= _ROUNDINGS * _dot(terms, terms) ** 0.5 / _STEP:
            return False
        raise MismatchError(
            f"{definition.name}: the gradient of {name} gives a slope of {claimed:.8g}, but "
            f"finite differences give {(ahead + behind) / 2:.8g}"
        )
    return True


def _dot(first: Array, second: Array) -> float:
    return float(sum(np.vdot(a, b) for a, b in zip(leaves(first), leaves(second), strict=True)))
