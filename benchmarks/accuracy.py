"""Prints the elementwise ops' largest errors over the float32 range, in units of the last place."""

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from opdeck import Op, registry
from opdeck.ops.common.pointwise import ARGUMENTS

_CHUNK = 2**16
_ROOT = np.sqrt(8 / np.pi)
_NEAR_LARGEST = 3e38  # The largest float32 itself has no next one to measure a unit by.


class Trial(NamedTuple):
    """An op, and its value in float64 by NumPy and SciPy.

    Where terms cancel, `terms` gives the largest, and errors are measured against that.
    `slope_terms` does the same for the derivative.
    """

    name: str
    options: dict[str, float | str]
    exact: Callable[..., Any]
    terms: Callable[..., Any] = lambda *_: 0
    slope_terms: Callable[..., Any] = lambda *_: 0


def _gated(name: str, options: dict[str, float | str], share: Callable[..., Any]) -> Trial:
    """Describe `x * share(x)`. At its minimum, `share(x)` cancels the derivative's other term."""
    return Trial(
        name, options, lambda x: np.where(x == -np.inf, 0, x * share(x)), slope_terms=share
    )


TRIALS = [
    Trial("relu", {}, lambda x: np.maximum(x, 0)),
    Trial("leaky_relu", {"slope": 0.01}, lambda x: np.where(x >= 0, x, 0.01 * x)),
    _gated("gelu", {"approximate": "tanh"}, lambda x: special.expit(_ROOT * (x + 0.044715 * x**3))),
    _gated("gelu", {}, special.ndtr),
    _gated("silu", {}, special.expit),
    Trial("hardsigmoid", {}, lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: 0.5),
    Trial("hardswish", {}, lambda x: np.where(x <= -3, 0, x * np.minimum(x + 3, 6) / 6)),
    Trial("sigmoid", {}, special.expit),
    Trial("tanh", {}, np.tanh),
    Trial("elu", {"alpha": 1.3}, lambda x: np.where(x >= 0, x, 1.3 * np.expm1(x))),
    Trial("softplus", {"beta": 1.3}, lambda x: np.logaddexp(0, 1.3 * x) / 1.3),
    Trial(
        "eru",
        {"r": 3},
        lambda x: np.where(x >= 0, np.cbrt(9 * x + 1), np.exp(3 * x)) - 1 / 3,
        lambda x: np.where(x >= 0, np.cbrt(9 * x + 1), np.maximum(np.exp(3 * x), 1 / 3)),
    ),
    Trial("oru", {"r": 3}, lambda x: np.sign(x) * np.expm1(np.log1p(9 * np.abs(x)) / 3)),
    Trial("erf", {}, special.erf),
    Trial("erfc", {}, special.erfc),
    Trial("erfcx", {}, special.erfcx),
    Trial("safe_log", {}, lambda x: np.where(x == 0, -1e10, np.log(x))),
    Trial("divide", {}, np.divide),
    Trial("power", {}, np.power),
    Trial("arctan2", {}, np.arctan2),
    Trial("minimum", {}, np.minimum),
    Trial("maximum", {}, np.maximum),
    Trial(
        "lerp",
        {},
        lambda p, a, b: p * a + (1 - p) * b,
        lambda p, a, b: np.maximum(np.abs(p * a), np.abs((1 - p) * b)),
    ),
]


def _operands(name: str, stride: int) -> Iterator[list[Any]]:
    """Yield every `stride`th float32, a chunk at a time, with partners for the other arguments."""
    rng, count = np.random.default_rng(0), len(ARGUMENTS[name])
    for start in range(0, 2**32, stride * _CHUNK):
        patterns = np.arange(start, min(start + stride * _CHUNK, 2**32), stride)
        # Adding quietens the signalling NaNs, which NumPy and C treat differently.
        x = patterns.astype(np.uint32).view(np.float32) + np.float32(0)
        anything = rng.integers(0, 2**32, x.size, np.uint32).view(np.float32) + np.float32(0)
        if name == "lerp":
            yield [rng.random(x.size, np.float32), x, anything]
            yield [rng.random(x.size, np.float32), x, x * rng.standard_normal(x.size, np.float32)]
            continue
        yield [x, anything][:count]
        if count > 1:
            # With these, the result is seldom 0, infinite or on an axis.
            reach = 104 / np.log(np.abs(x)) if name == "power" else 3 * x
            yield [x, np.float32(rng.uniform(-1, 1, x.size) * reach)]


def _units(got: Any, exact: Any, terms: Any = 0) -> float:
    """Return the largest error. A wrong NaN or infinity is an infinite one."""
    unit = np.spacing(np.float32(np.minimum(np.maximum(np.abs(exact), terms), _NEAR_LARGEST)))
    errors = np.nan_to_num(np.abs(got - exact) / unit, nan=np.inf, posinf=np.inf)
    same = np.isinf(got) & (got == np.float32(exact)) | np.isnan(got) & np.isnan(exact)
    return float(errors.max(where=~same, initial=0))


@np.errstate(all="ignore")
def value_error(trial: Trial, op: Op[..., Any], stride: int) -> float:
    """Compare an op's float32 results with NumPy's and SciPy's in float64."""
    errors = []
    for arrays in _operands(trial.name, stride):
        wide = [array.astype(np.float64) for array in arrays]
        errors.append(_units(op(*arrays, **trial.options), trial.exact(*wide), trial.terms(*wide)))
    return max(errors)


@np.errstate(all="ignore")
def slope_error(trial: Trial, op: Op[..., Any], stride: int) -> float:
    """Compare the float32 derivative of an op of one argument with its reference's in float64."""
    reference = registry.get(f"opdeck.{trial.name}_backward", backend="reference")
    errors = []
    for (x,) in _operands(trial.name, stride):
        (slope,) = op.vjp(x, **trial.options)[1](np.ones_like(x))
        exact = reference(np.ones(x.size), np.float64(x), **trial.options)
        errors.append(_units(slope, exact, trial.slope_terms(np.float64(x))))
    return max(errors)


def main() -> None:
    """Print a table row for each op."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default, all")
    parser.add_argument("--stride", type=int, default=251, help="try every STRIDEth float32")
    arguments = parser.parse_args()
    for trial in (t for t in TRIALS if t.name in arguments.ops or not arguments.ops):
        measured = (trial, registry.get(f"opdeck.{trial.name}"), arguments.stride)
        slope = f"{slope_error(*measured):.1f}" if len(ARGUMENTS[trial.name]) == 1 else ""
        options = "".join(
            f", `{name}={json.dumps(value)}`" for name, value in trial.options.items()
        )
        print(f"| `{trial.name}`{options} | {value_error(*measured):.1f} | {slope} |", flush=True)


if __name__ == "__main__":
    main()
