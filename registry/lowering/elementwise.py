"""Turns each elementwise op, and each of its gradients, into a formula of cuda/formulas/elementwise.h."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..core.arrays import Array, array_module, device_of
from ..core.backend import Backend
from ..ops.common.pointwise import ARGUMENTS

Walk: TypeAlias = tuple[tuple[int, int], ...]
"""How an operand lies under the result: a size and a step for each axis, the innermost first."""

Evaluate: TypeAlias = Callable[[str, list[tuple[Array, Walk]], float, Array], None]
"""Takes a formula's name, its operands, its option and the array to fill. That is not empty, and
has the operands' dtype, or else float32 for their float16."""

MOST_AXES = 6  # As in the kernels.


@functools.lru_cache(maxsize=512)
def _walk(shape: tuple[int, ...], whole: tuple[int, ...]) -> Walk:
    """Describe `shape` broadcast to `whole`, merging neighbouring axes that act as one."""
    axes: list[tuple[int, int]] = []
    step = 1
    for own, size in zip((*reversed(shape), *[1] * len(whole)), reversed(whole), strict=False):
        if size == 1:
            continue
        if axes and (axes[-1][1] == 0) == (own == 1):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, 0 if own == 1 else step))
        step *= own
    return tuple(axes) or ((1, 1),)


def _laid_under(out: Array, array: Array) -> tuple[Array, Walk]:
    walk = _walk(array.shape, out.shape)
    if len(walk) <= MOST_AXES:
        return array, walk
    spread = array_module(device_of(array)).broadcast_to(array, out.shape)
    return spread.copy(order="C"), ((out.size, 1),)


def _fill(
    evaluate: Evaluate, formula: str, operands: Sequence[Array], option: float, out: Array
) -> None:
    if out.size:
        evaluate(formula, [_laid_under(out, array) for array in operands], option, out)


def _fill_gradient(
    evaluate: Evaluate, formula: str, operands: Sequence[Array], option: float, out: Array
) -> None:
    """Work a gradient out in the shape of dy, which is the last operand, and sum it into `out`."""
    dy = operands[-1]
    if out.size == dy.size:
        _fill(evaluate, formula, operands, option, out.reshape(dy.shape))
        return
    # The terms of a float16 sum need float32's digits and range.
    terms = array_module(device_of(dy)).empty(dy.shape, np.promote_types(dy.dtype, np.float32))
    _fill(evaluate, formula, operands, option, terms)
    shape = (1,) * (dy.ndim - out.ndim) + out.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    with np.errstate(all="ignore"):
        out[...] = terms.sum(axis=axes, dtype=np.float64).reshape(out.shape)


def _only(option: dict[str, float]) -> float:
    return next(iter(option.values()), 0.0)


def _forward(evaluate: Evaluate, name: str) -> Callable[..., None]:
    formula = f"{name}_value"

    def kernel(*arrays: Array, out: Array, **option: float) -> None:
        _fill(evaluate, formula, arrays, _only(option), out)

    return kernel


def _backward(evaluate: Evaluate, name: str, arguments: Sequence[str]) -> Callable[..., None]:
    formulas = [f"{name}_d{argument}" for argument in arguments]

    def kernel(dy: Array, *arrays: Array, out: Any, wrt: Any = None, **option: float) -> None:
        for formula, target in zip(formulas, out if len(arrays) > 1 else [out], strict=True):
            if target is not None:
                _fill_gradient(evaluate, formula, (*arrays, dy), _only(option), target)

    return kernel


def bind(backend: Backend, evaluate: Evaluate) -> None:
    """Give `backend` a kernel for each elementwise op and for its backward op."""
    for name, arguments in ARGUMENTS.items():
        backend.kernel(name)(_forward(evaluate, name))
        backend.kernel(f"{name}_backward")(_backward(evaluate, name, arguments))
