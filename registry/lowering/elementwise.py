"""The elementwise ops and their gradients, as the formulas of cuda/formulas/elementwise.h."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ..core.arrays import Array
from ..core.backend import Kernel
from ..core.definition import Arguments
from ..core.dtypes import arithmetic_dtype
from ..ops.common.pointwise import ARGUMENTS
from .common.arrays import module_of, scratch
from .common.binding import Lowering, serves

Walk: TypeAlias = tuple[tuple[int, int], ...]
"""How an operand lies under the result: a size and a step for each axis, the innermost first."""

Options: TypeAlias = tuple[float, ...]
"""A formula's two options, with 0.0 for those that it lacks."""

MOST_AXES = 6  # As in the kernels.


class Elementwise(Lowering):
    """The kernels of dropout and of each op declared with `@elementwise`, forward and backward."""

    in_place = tuple(op + suffix for op in (*ARGUMENTS, "dropout") for suffix in ("", "_backward"))

    @abstractmethod
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], options: Options, out: Array
    ) -> None:
        """Fill `out`, which has the operands' dtype or else their arithmetic one.

        It may be one of the operands, so an element must be read before its place is written.
        """

    @abstractmethod
    def sum_into(self, terms: Array, out: Array) -> None:
        """Fill `out` with the sums over the axes on which it has size 1. Either may be empty."""

    @abstractmethod
    def drop(
        self, x: Array, out: Array, key: tuple[int, int], threshold: int, share: float
    ) -> None:
        """Fill `out` with `x / share` where an element's word is at least `threshold`, or else 0.

        `key` is Philox's, with its low word first, and `threshold` is below 2^32. `out` may be `x`.
        """

    @serves("dropout", "dropout_backward")
    def _dropout(self, values: Array, *_: Array, out: Array, rate: float, seed: int) -> None:
        threshold = math.ceil(rate * 2**32)
        if out.size and threshold < 2**32:
            self.drop(values, out, (seed % 2**32, seed >> 32), threshold, 1 - rate)
        else:
            out.fill(0)

    def kernels(self) -> Iterator[tuple[str, Kernel]]:
        """Yield each op's name with its kernel."""
        yield from super().kernels()
        for op, arguments in ARGUMENTS.items():
            yield op, self._forward(f"{op}_value")
            yield f"{op}_backward", self._backward([f"{op}_d{name}" for name in arguments])

    def _forward(self, formula: str) -> Kernel:
        def kernel(*arrays: Array, out: Array, **options: Any) -> None:
            self._fill(formula, arrays, options, out)

        return kernel

    def _backward(self, formulas: Sequence[str]) -> Kernel:
        def kernel(dy: Array, *arrays: Array, out: Any, wrt: Any = None, **options: Any) -> None:
            for formula, target in zip(formulas, out if len(arrays) > 1 else [out], strict=True):
                if target is not None:
                    self._fill_gradient(formula, (*arrays, dy), options, target)

        return kernel

    def _fill(
        self, formula: str, operands: Sequence[Array], options: Arguments, out: Array
    ) -> None:
        if out.size:
            laid = [_laid_under(out, array) for array in operands]
            name, numbers = _variant(formula, *options.values())
            self.evaluate(name, laid, numbers, out)

    def _fill_gradient(
        self, formula: str, operands: Sequence[Array], options: Arguments, out: Array
    ) -> None:
        """Work a gradient out in the shape of dy, the last operand, and sum it into `out`."""
        dy = operands[-1]
        if out.size == dy.size:
            self._fill(formula, operands, options, out.reshape(dy.shape))
            return
        # The terms of a 16-bit sum need float32's digits and range.
        terms = scratch(dy, dy.shape, arithmetic_dtype(dy.dtype))
        self._fill(formula, operands, options, terms)
        self.sum_into(terms, out.reshape((1,) * (dy.ndim - out.ndim) + out.shape))


def _variant(formula: str, first: float | str = 0.0, second: float = 0.0) -> tuple[str, Options]:
    """Return a formula's full name and its numbers, given the op's options in their order."""
    if isinstance(first, str):
        return f"{formula}_{first}", (0.0, 0.0)
    return formula, (first, second)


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
    spread = module_of(array).broadcast_to(array, out.shape)
    return spread.copy(order="C"), ((out.size, 1),)
