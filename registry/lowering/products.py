"""`matmul`, `linear` and their gradients, each as products that read their operands in place."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..ops.common.activations import activation_number
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.contractions import Axis, Contraction, Layout, contraction, layout_of, steps_of


class Epilogue(NamedTuple):
    """What is done to a product as it is stored.

    Attributes:
        bias: Has a value for each column, and is added first.
        residual: Is like the result, and is added next.
        activation: The activation's number.
        dy: If given, the result is this times the activation's derivative, in arithmetic's dtype.
    """

    bias: Array = None
    residual: Array = None
    activation: int = 0
    dy: Array = None


NO_EPILOGUE = Epilogue()


class Products(Lowering):
    """The family's kernels."""

    @abstractmethod
    def multiply(
        self, a: Array, b: Array, axes: Contraction, epilogue: Epilogue, out: Array
    ) -> None:
        """Fill `out`. The operands may be strided, and `a` may have the arithmetic dtype of `b`.

        Their axes are ones that `can_multiply` accepts, and the depth may be 0.
        """

    @abstractmethod
    def gather(self, source: Array, steps: Sequence[int], out: Array) -> None:
        """Fill `out`, of any dtype, from a source that has these steps along its axes."""

    @abstractmethod
    def sum_rows(self, terms: Array, out: Array) -> None:
        """Fill `out` with the sum of a matrix's rows, of which there may be none."""

    def can_multiply(self, axes: Contraction) -> bool:
        """Tell whether `multiply` can read operands that lie so."""
        return len(axes.depth) == 1

    @serves("matmul")
    def _matmul(self, a: Array, b: Array, *, out: Array) -> None:
        self._contract(a, b, _matmul_axes(layout_of(a), layout_of(b)).forward, out)

    @serves("matmul_backward")
    def _matmul_backward(self, dy: Array, a: Array, b: Array, *, out: Any, **_: Any) -> None:
        axes, (da, db) = _matmul_axes(layout_of(a), layout_of(b)), out
        self._contract(dy, b, axes.da, da)
        self._contract(a, dy, axes.db, db)

    @serves("linear")
    def _linear(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        residual: Array,
        *,
        out: Array,
        activation: str | None,
    ) -> None:
        axes = _linear_axes(layout_of(x), layout_of(weight))
        epilogue = Epilogue(bias, residual, activation_number(activation))
        self._contract(x, weight, axes.forward, out, epilogue)

    @serves("linear_backward")
    def _linear_backward(
        self,
        dy: Array,
        x: Array,
        weight: Array,
        bias: Array,
        residual: Array,
        *,
        out: Any,
        activation: str | None,
        **_: Any,
    ) -> None:
        self.dense_gradients(dy, x, weight, bias, residual, activation, out)

    def dense_gradients(
        self,
        dy: Array,
        x: Array,
        weight: Array,
        bias: Array,
        residual: Array,
        activation: str | None,
        out: Sequence[Array],
    ) -> None:
        """Fill those of `linear`'s four gradients that are not None."""
        axes = _linear_axes(layout_of(x), layout_of(weight))
        dx, dweight, dbias, dresidual = out
        dsums = dy
        if activation:
            # The sums are worked out again. Their gradient is summed, so it needs all its digits.
            real = arithmetic_dtype(dy.dtype)
            is_result = dresidual is not None and dy.dtype == real
            dsums = dresidual if is_result else scratch(dy, dy.shape, real)
            epilogue = Epilogue(bias, residual, activation_number(activation), dy)
            self._contract(x, weight, axes.forward, dsums, epilogue)
        self._contract(dsums, weight, axes.da, dx)
        self._contract(dsums, x, axes.db, dweight)
        if dbias is not None and dbias.size:
            self.sum_rows(dsums.reshape(dy.size // dbias.size, dbias.size), dbias)
        if dresidual is not None and dresidual is not dsums and dy.size:
            self.gather(dsums, [1], dresidual.ravel())

    def _contract(
        self, a: Array, b: Array, axes: Contraction, out: Array, epilogue: Epilogue = NO_EPILOGUE
    ) -> None:
        if out is None or not out.size:
            return
        if not (a.size and b.size):
            rows, columns = out.size // axes.columns.size, axes.columns.size
            axes = Contraction((), Axis(rows, 0, 0), Axis(columns, 0, 0), (Axis(0, 1, 1),))
        elif not self.can_multiply(axes):
            a, b, axes = self._made_dense(a, b, axes)
        self.multiply(a, b, axes, epilogue, out)

    def _made_dense(
        self, a: Array, b: Array, axes: Contraction
    ) -> tuple[Array, Array, Contraction]:
        """Copy the operands into stacks of matrices, in which the axes of the depth are one."""
        batch, rows, columns, depth = axes
        length = math.prod(axis.size for axis in depth)
        left = self._stacked(a, [(x.size, x.a) for x in (*batch, rows, *depth)], len(batch))
        right = self._stacked(b, [(x.size, x.b) for x in (*batch, *depth, columns)], len(batch))
        steps = zip(batch, steps_of(layout_of(left)), steps_of(layout_of(right)), strict=False)
        dense = contraction(
            [Axis(axis.size, *pair) for axis, *pair in steps],
            Axis(rows.size, length, 0),
            Axis(columns.size, 0, 1),
            [Axis(length, 1, columns.size)],
        )
        return left, right, dense

    def _stacked(self, source: Array, walk: list[tuple[int, int]], batch_rank: int) -> Array:
        """Copy an operand, given each axis's size and step. A shared matrix is copied once."""
        shape = [size if step or i >= batch_rank else 1 for i, (size, step) in enumerate(walk)]
        copy = scratch(source, tuple(shape), source.dtype)
        self.gather(source, [step for _, step in walk], copy)
        return copy


# Each product's axes


class _Axes(NamedTuple):
    """The product of two arrays, and those that give their gradients from a C-contiguous `dy`."""

    forward: Contraction
    da: Contraction
    db: Contraction


@functools.lru_cache(maxsize=512)
def _linear_axes(x: Layout, weight: Layout) -> _Axes:
    *leading, inputs = x[0]
    outputs = weight[0][0]
    *x_steps, x_in = steps_of(x)
    weight_out, weight_in = steps_of(weight)
    *dy_steps, dy_out = steps_of(((*leading, outputs), None))
    rows = list(zip(leading, x_steps, dy_steps, strict=True))
    return _Axes(
        forward=contraction(
            [Axis(size, in_x, 0) for size, in_x, _ in rows],
            Axis(1, 0, 0),
            Axis(outputs, 0, weight_out),
            [Axis(inputs, x_in, weight_in)],
        ),
        da=contraction(
            [],
            Axis(math.prod(leading), outputs, 0),
            Axis(inputs, 0, weight_in),
            [Axis(outputs, dy_out, weight_out)],
        ),
        db=contraction(
            [],
            Axis(outputs, dy_out, 0),
            Axis(inputs, 0, x_in),
            [Axis(size, in_dy, in_x) for size, in_x, in_dy in rows],
        ),
    )


def _as_stack(layout: Layout, rank: int, is_column: bool) -> tuple[list[int], list[int]]:
    """Return an operand's shape and steps with `rank` axes, a vector being a row or a column."""
    shape, steps = list(layout[0]), steps_of(layout)
    if len(shape) == 1 and is_column:
        shape, steps = [*shape, 1], [*steps, 0]
    return [1] * (rank - len(shape)) + shape, [0] * (rank - len(shape)) + steps


@functools.lru_cache(maxsize=512)
def _matmul_axes(a: Layout, b: Layout) -> _Axes:
    rank = max(len(a[0]), len(b[0]), 2)
    (*a_batch, rows, depth), (*a_steps, a_row, a_k) = _as_stack(a, rank, is_column=False)
    (*b_batch, _, columns), (*b_steps, b_k, b_column) = _as_stack(b, rank, is_column=True)
    batch = [size if other == 1 else other for size, other in zip(a_batch, b_batch, strict=True)]
    *dy_steps, dy_row, dy_column = steps_of(((*batch, rows, columns), None))

    def split(own: list[int], *steps: list[int]) -> tuple[list[Axis], list[Axis]]:
        """List the batch's axes that an operand has, and those that its gradient sums over."""
        axes = list(zip(map(Axis, batch, *steps), own, strict=True))
        return [x for x, size in axes if size != 1], [x for x, size in axes if size == 1]

    a_own, a_summed = split(a_batch, dy_steps, b_steps)
    b_own, b_summed = split(b_batch, a_steps, dy_steps)
    return _Axes(
        forward=contraction(
            list(map(Axis, batch, a_steps, b_steps)),
            Axis(rows, a_row, 0),
            Axis(columns, 0, b_column),
            [Axis(depth, a_k, b_k)],
        ),
        da=contraction(
            a_own,
            Axis(rows, dy_row, 0),
            Axis(depth, 0, b_k),
            [*a_summed, Axis(columns, dy_column, b_column)],
        ),
        db=contraction(
            b_own,
            Axis(depth, a_k, 0),
            Axis(columns, 0, dy_column),
            [*b_summed, Axis(rows, a_row, dy_row)],
        ),
    )
