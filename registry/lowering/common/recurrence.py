"""An LSTM layer, as products over many steps at once and a recurrence that each back end supplies.

Time is cut into spans whose gates fit in the scratch memory. The backward pass needs the state at
each span's start and the steps of the last span, for which it runs the layer again unless `vjp` has
kept them. It then takes the spans from the last to the first. All that lies between the arguments
and the results is in the dtype of the arithmetic.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...core.memo import memo
from ..products import NO_EPILOGUE, Epilogue, Products
from .arrays import scratch
from .binding import Lowering, serves
from .contractions import Axis, contraction

_SPAN_BYTES = 32 << 20
_MOST_KEPT = 32 << 20  # Bytes of arguments, beyond which `vjp` keeps no record.


class Span(NamedTuple):
    """The times from `first` up to `stop`, which are taken from the last if `descends`."""

    first: int
    stop: int
    descends: bool
    lengths: Array

    def of(self, array: Array) -> Array:
        """Return its steps of an optional array."""
        return None if array is None else array[self.first : self.stop]


class State(NamedTuple):
    """An `h` and a `c`, or their gradients."""

    h: Array
    c: Array


class _Layer(NamedTuple):
    x: Array
    weight_ih: Array
    weight_hh: Array
    bias: Array


class _Steps(NamedTuple):
    """What the backward pass needs of a span."""

    inputs: Array
    gates: Array
    before: State


class _Record(NamedTuple):
    """A forward pass that `vjp` keeps."""

    arrays: tuple[Array, ...]
    reverse: bool
    starts: list[State]
    last: _Steps


_NOT_KEPT = State(None, None)


class Recurrence(Lowering):
    """The kernels of `lstm`.

    Args:
        products: The same back end's matrix products.
    """

    keeps_records: ClassVar[bool] = False
    """Whether to keep the forward pass for a pullback. It needs NumPy's arrays, and no replay."""

    def __init__(self, products: Products) -> None:
        self._products = products

    @abstractmethod
    def clear_padding(self, x: Array, span: Span, cleared: Array) -> None:
        """Copy a span's `x` to the dtype of the arithmetic, with 0 past each sequence's length."""

    @abstractmethod
    def recur(
        self, gates: Array, weight_hh: Array, span: Span, state: State, y: Array, before: State
    ) -> None:
        """Take `state` through a span, whose `(steps, B, 4 * H)` gates hold all but the part of h.

        `y`, and `before` for the state before each step, are filled unless they are None. The
        gates are left in whatever form `recur_backward` needs.
        """

    @abstractmethod
    def recur_backward(
        self, gates: Array, weight_hh: Array, span: Span, dstate: State, dy: Array, c_before: Array
    ) -> None:
        """Take `dstate` back through a span, and turn the gates into their gradients."""

    @serves("lstm")
    def _lstm(self, *arrays: Array, out: Any, reverse: bool) -> None:
        (*learned, h0, c0, lengths), (y, *last) = arrays, out
        if not last[0].size:
            return
        layer = self._layer(*learned)
        state = self._new_state(layer, h0, c0)
        spans, kept = _spans(layer, lengths, reverse), memo.get()
        # The arrays may be copies, which a record would keep alive.
        is_small = sum(a.size * a.dtype.itemsize for a in arrays if a is not None) <= _MOST_KEPT
        if self.keeps_records and spans and kept is not None and is_small:
            kept["lstm"] = _Record(arrays, reverse, *self._record(layer, spans, state, y))
        else:
            for span in spans:
                self._advance(layer, span, state, span.of(y))
        for part, target in zip(state, last, strict=True):
            self._copy(part, target)

    @serves("lstm_backward")
    def _lstm_backward(
        self, dy: Array, dh: Array, dc: Array, *arrays: Array, out: Any, reverse: bool, **_: Any
    ) -> None:
        (*learned, h0, c0, lengths), (dx, *dlearned, dh0, dc0) = arrays, out
        if not dy.size:
            for source, target in zip((None, None, None, dh, dc), out[1:], strict=True):
                self._copy(source, target)
            return
        layer = self._layer(*learned)
        spans = _spans(layer, lengths, reverse)
        if record := _record_of(arrays, reverse):
            # The pullback can be called again, so the gates must stay as they are.
            starts, steps = record.starts, record.last
            steps = steps._replace(gates=self._real_copy(steps.gates))
        else:
            starts, steps = self._record(layer, spans, self._new_state(layer, h0, c0), None)
        dstate = self._new_state(layer, dh, dc)
        sums = [self._real_form(target) for target in dlearned]
        self._differentiate(layer, spans[-1], steps, dy, dstate, dx, sums, adds=False)
        for span, start in zip(spans[-2::-1], starts[::-1], strict=True):
            del steps  # Before the next are made.
            steps = self._take_steps(layer, span, self._new_state(layer, *start), None)
            self._differentiate(layer, span, steps, dy, dstate, dx, sums, adds=True)
        for source, target in zip((*sums, *dstate), (*dlearned, dh0, dc0), strict=True):
            self._copy(source, target)

    def _advance(self, layer: _Layer, span: Span, state: State, y: Array) -> None:
        """Take `state` through a span, and fill its optional `y`."""
        inputs = self._inputs(layer, span)
        gates = scratch(inputs, (*inputs.shape[:2], len(layer.weight_ih)), inputs.dtype)
        self._fill_gates(layer, inputs, gates)
        del inputs
        self.recur(gates, layer.weight_hh, span, state, y, _NOT_KEPT)

    def _take_steps(self, layer: _Layer, span: Span, state: State, y: Array) -> _Steps:
        """Do as `_advance`, and keep the steps."""
        inputs = self._inputs(layer, span)
        # Taken apart, these would make malloc give its memory back to the system at every call.
        parts = scratch(inputs, (6, len(inputs), *state.h.shape), inputs.dtype)
        gates, before = parts[:4].reshape(*inputs.shape[:2], -1), State(parts[4], parts[5])
        self._fill_gates(layer, inputs, gates)
        self.recur(gates, layer.weight_hh, span, state, y, before)
        return _Steps(inputs, gates, before)

    def _record(
        self, layer: _Layer, spans: list[Span], state: State, y: Array
    ) -> tuple[list[State], _Steps]:
        """Run the layer. Return the state before each span but the last, and that one's steps."""
        starts = []
        for span in spans[:-1]:
            starts.append(self._new_state(layer, *state))
            self._advance(layer, span, state, span.of(y))
        return starts, self._take_steps(layer, spans[-1], state, spans[-1].of(y))

    def _differentiate(
        self,
        layer: _Layer,
        span: Span,
        steps: _Steps,
        dy: Array,
        dstate: State,
        dx: Array,
        sums: list[Array],
        adds: bool,
    ) -> None:
        """Write a span's `dx`, and write or add to the `sums` for the weights and the bias."""
        (inputs, gates, before), dy, dx = steps, span.of(dy), span.of(dx)
        self.recur_backward(
            gates, layer.weight_hh, span._replace(descends=not span.descends), dstate, dy, before.c
        )
        rows, width = len(gates) * gates.shape[1], gates.shape[2]
        if dx is not None:
            wide, columns = self._real_form(dx), dx.shape[2]
            axes = Axis(rows, width, 0), Axis(columns, 0, 1), Axis(width, 1, columns)
            self._multiply(gates, layer.weight_ih, axes, NO_EPILOGUE, wide)
            self._copy(wide, dx)
        for factor, total in zip((inputs, before.h), sums, strict=False):
            if total is not None:
                columns = total.shape[1]
                axes = Axis(width, 1, 0), Axis(columns, 0, 1), Axis(rows, width, columns)
                earlier = self._real_copy(total) if adds else None
                self._multiply(gates, factor, axes, Epilogue(residual=earlier), total)
        if (dbias := sums[2]) is not None:
            both = scratch(dbias, (1 + adds, width), dbias.dtype)
            self._products.sum_rows(gates.reshape(rows, width), both[0])
            if adds:
                self._copy(dbias, both[1])
            self._products.sum_rows(both, dbias)

    def _layer(self, x: Array, *learned: Array) -> _Layer:
        is_real = x.dtype == arithmetic_dtype(x.dtype)
        return _Layer(x, *(a if is_real or a is None else self._real_copy(a) for a in learned))

    def _new_state(self, layer: _Layer, h: Array, c: Array) -> State:
        shape = layer.x.shape[1], layer.weight_hh.shape[1]
        state = State(*(scratch(layer.x, shape, layer.weight_hh.dtype) for _ in range(2)))
        self._copy(h, state.h)
        self._copy(c, state.c)
        return state

    def _inputs(self, layer: _Layer, span: Span) -> Array:
        x, real = span.of(layer.x), layer.weight_ih.dtype
        if span.lengths is None:
            return x if x.dtype == real else self._real_copy(x)
        cleared = scratch(x, x.shape, real)
        self.clear_padding(x, span, cleared)
        return cleared

    def _fill_gates(self, layer: _Layer, inputs: Array, gates: Array) -> None:
        (steps, batch, depth), width = inputs.shape, len(layer.weight_ih)
        axes = Axis(steps * batch, depth, 0), Axis(width, 0, depth), Axis(depth, 1, 1)
        self._multiply(inputs, layer.weight_ih, axes, Epilogue(layer.bias), gates)

    def _multiply(
        self, a: Array, b: Array, axes: tuple[Axis, ...], epilogue: Epilogue, out: Array
    ) -> None:
        rows, columns, depth = axes
        self._products.multiply(a, b, contraction([], rows, columns, [depth]), epilogue, out)

    def _copy(self, source: Array, target: Array) -> None:
        """Fill an optional array from another of any dtype, or with zeros for None."""
        if target is None or target is source or not target.size:
            return
        if source is None:
            target.fill(0)
        else:
            self._products.gather(source.ravel(), [1], target.ravel())

    def _real_copy(self, array: Array) -> Array:
        copy = scratch(array, array.shape, arithmetic_dtype(array.dtype))
        self._copy(array, copy)
        return copy

    @staticmethod
    def _real_form(target: Array) -> Array:
        """Return an optional result itself or, if it has 16 bits, an array to work it out in."""
        if target is None or target.dtype == arithmetic_dtype(target.dtype):
            return target
        return scratch(target, target.shape, arithmetic_dtype(target.dtype))


def _record_of(arrays: tuple[Array, ...], reverse: bool) -> _Record | None:
    """Return what `vjp` has kept, if that is of these very arguments."""
    record: _Record | None = (memo.get() or {}).get("lstm")
    is_same = record and record.reverse == reverse and all(map(_same_bits, record.arrays, arrays))
    return record if is_same else None


def _same_bits(a: Array, b: Array) -> bool:
    """Each pass gets a copy of its own of an argument that has to be converted."""
    if a is b or a is None or b is None:
        return a is b
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def _spans(layer: _Layer, lengths: Array, reverse: bool) -> list[Span]:
    """List the spans in the order of the forward pass."""
    (steps, batch, inputs), units = layer.x.shape, layer.weight_hh.shape[1]
    # A row has four gates and two states for each unit, and copies of its x and its dx.
    most = max(_SPAN_BYTES // (batch * (6 * units + 2 * inputs) * layer.weight_hh.itemsize), 1)
    spans = [Span(t, min(t + most, steps), reverse, lengths) for t in range(0, steps, most)]
    return spans[::-1] if reverse else spans
