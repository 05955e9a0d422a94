"""An LSTM layer, as products over many steps at once and a recurrence that each back end supplies.

Time is cut into spans whose gates fit in the scratch memory. The backward pass runs the layer
again, keeping the state at each span's start, and then takes the spans from the last to the first.
All that lies between the arguments and the results is in the dtype of the arithmetic.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ..products import NO_EPILOGUE, Epilogue, Products
from .arrays import scratch
from .binding import Lowering, serves
from .contractions import Axis, contraction

_SPAN_BYTES = 32 << 20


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


_NOT_KEPT = State(None, None)


class Recurrence(Lowering):
    """The kernels of `lstm`.

    Args:
        products: The same back end's matrix products.
    """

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
        for span in _spans(layer, lengths, reverse):
            gates = self._gates(layer, self._inputs(layer, span))
            self.recur(gates, layer.weight_hh, span, state, span.of(y), _NOT_KEPT)
            del gates  # Before the next are made.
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
        spans, starts = _spans(layer, lengths, reverse), [self._new_state(layer, h0, c0)]
        for span in spans[:-1]:
            starts.append(self._new_state(layer, *starts[-1]))
            gates = self._gates(layer, self._inputs(layer, span))
            self.recur(gates, layer.weight_hh, span, starts[-1], None, _NOT_KEPT)
            del gates
        dstate = self._new_state(layer, dh, dc)
        sums = [self._real_form(target) for target in dlearned]
        for span, start in zip(spans[::-1], starts[::-1], strict=True):
            gradients = span.of(dy), dstate, span.of(dx), sums
            self._differentiate(layer, span, start, *gradients, adds=span is not spans[-1])
        for source, target in zip((*sums, *dstate), (*dlearned, dh0, dc0), strict=True):
            self._copy(source, target)

    def _differentiate(
        self,
        layer: _Layer,
        span: Span,
        state: State,
        dy: Array,
        dstate: State,
        dx: Array,
        sums: list[Array],
        adds: bool,
    ) -> None:
        """Write a span's `dx`, and write or add to the `sums` for the weights and the bias."""
        inputs = self._inputs(layer, span)
        # Taken apart, these would make malloc give its memory back to the system at every call.
        parts = scratch(dy, (6, *dy.shape), inputs.dtype)
        gates, before = parts[:4].reshape(*dy.shape[:2], -1), State(parts[4], parts[5])
        self._fill_gates(layer, inputs, gates)
        self.recur(gates, layer.weight_hh, span, state, None, before)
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

    def _gates(self, layer: _Layer, inputs: Array) -> Array:
        gates = scratch(inputs, (*inputs.shape[:2], len(layer.weight_ih)), inputs.dtype)
        self._fill_gates(layer, inputs, gates)
        return gates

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


def _spans(layer: _Layer, lengths: Array, reverse: bool) -> list[Span]:
    """List the spans in the order of the forward pass."""
    (steps, batch, inputs), units = layer.x.shape, layer.weight_hh.shape[1]
    # A row has four gates and two states for each unit, and copies of its x and its dx.
    most = max(_SPAN_BYTES // (batch * (6 * units + 2 * inputs) * layer.weight_hh.itemsize), 1)
    spans = [Span(t, min(t + most, steps), reverse, lengths) for t in range(0, steps, most)]
    return spans[::-1] if reverse else spans
