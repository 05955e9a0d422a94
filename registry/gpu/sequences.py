"""The GPU's primitives for permutations, batches of sequences and the LSTM."""

import itertools
import math
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.common.recurrence import Recurrence, Span, State
from ..lowering.sequences import Sequences
from .common.launching import backend, blocks_for, is_wide
from .common.products import Matrices, Product, multiply
from .common.vectors import word_size
from .lookups import move_rows
from .module import CudaModule, table_of
from .products import products

_batching = CudaModule(SOURCES / "sequences/batching.cu")
_lstm = CudaModule(SOURCES / "sequences/lstm.cu")
_WORDS = Struct("sequences/batching.cu", "Words")
_CELLS = Struct("sequences/lstm.cu", "Cells")
_STEP = Struct("sequences/lstm.cu", "Step")
_INPUTS = Struct("sequences/lstm.cu", "Inputs")


def _starts(sequences: list[Array]) -> Array:
    return table_of([0, *itertools.accumulate(map(len, sequences))], sequences[0])


def _move(kernel: str, sources: list[Array], targets: list[Array], step: Any, *rest: Any) -> None:
    """Launch a thread for each word of `targets`. `step` is the shape of one step."""
    step_bytes = math.prod(step) * targets[0].itemsize
    size = word_size(step_bytes, *sources, *targets)
    count = sum(target.nbytes for target in targets) // size
    words = _WORDS(count=count, step_words=step_bytes // size, size=size)
    _batching.launch(kernel, *rest, words, blocks=blocks_for(count))


def _step(kernel: str, c_prev: Array, gates: Array, interleaved: bool, *arrays: Array) -> None:
    cells = _CELLS(
        count=c_prev.size, gated=gates.size // 4, units=c_prev.shape[1], interleaved=interleaved
    )
    _lstm.launch(kernel, *arrays, cells, template=(gates.dtype,), blocks=blocks_for(c_prev.size))


class _Sequences(Sequences):
    def invert(self, indices: Array, inverse: Array) -> None:
        count, dtype = inverse.size, inverse.dtype
        _batching.launch(
            "invert", indices, inverse, count, template=(dtype,), blocks=blocks_for(count)
        )

    def permute(self, source: Array, indices: Array, target: Array, inverse: bool) -> None:
        move_rows(source, indices, target, ignored=-1, scatters=inverse)

    def pad(self, sequences: list[Array], padded: Array, fill: Array) -> None:
        pattern = np.frombuffer(fill.tobytes() * (8 // fill.itemsize), np.int64)[0]
        arguments = sequences, _starts(sequences), padded, padded.shape[1], pattern
        _move("pad", sequences, [padded], padded.shape[2:], *arguments)

    def unpad(self, padded: Array, sequences: list[Array]) -> None:
        arguments = padded, sequences, _starts(sequences), *padded.shape[:2]
        _move("unpad", [padded], sequences, padded.shape[2:], *arguments)

    def transpose(self, sources: list[Array], targets: list[Array]) -> None:
        arguments = sources, targets, _starts(targets), len(targets)
        _move("transpose", sources, targets, targets[0].shape[1:], *arguments)

    def lstm_cell(self, c_prev: Array, gates: Array, out: Any, interleaved: bool) -> None:
        _step("lstm_cell", c_prev, gates, interleaved, c_prev, gates, *out)

    def lstm_cell_backward(
        self, dc: Array, dh: Array, c_prev: Array, gates: Array, out: Any, interleaved: bool
    ) -> None:
        _step("lstm_cell_backward", c_prev, gates, interleaved, dc, dh, c_prev, gates, *out)


def _steps(span: Span, state: State) -> list[tuple[int, Any]]:
    """List a span's steps in turn, each as its number and its `Step`."""
    count, units = state.h.size, state.h.shape[1]
    cells = _CELLS(count=count, gated=count, units=units, interleaved=False)
    steps = [
        (time - span.first, _STEP(cells=cells, time=time, wide_lengths=is_wide(span.lengths)))
        for time in range(span.first, span.stop)
    ]
    return steps[::-1] if span.descends else steps


class _Recurrence(Recurrence):
    def clear_padding(self, x: Array, span: Span, cleared: Array) -> None:
        inputs = _INPUTS(
            count=x.size,
            batch=x.shape[1],
            width=x.shape[2],
            first_time=span.first,
            wide_lengths=is_wide(span.lengths),
        )
        arguments = x, span.lengths, cleared, inputs
        _lstm.launch("clear_padding", *arguments, template=(x.dtype,), blocks=blocks_for(x.size))

    def recur(
        self, gates: Array, weight_hh: Array, span: Span, state: State, y: Array, before: State
    ) -> None:
        (batch, units), width = state.h.shape, len(weight_hh)
        operands = Matrices(units), Matrices(units, transposed=True), Matrices(width)
        product = Product(1, batch, width, units, *operands, accumulates=True)
        template, blocks = (gates.dtype if y is None else y.dtype,), blocks_for(state.h.size)
        for number, step in _steps(span, state):
            multiply(product, state.h, weight_hh, gates[number])
            filled = (None if array is None else array[number] for array in (y, *before))
            arguments = gates[number], span.lengths, *state, *filled, step
            _lstm.launch("lstm_step", *arguments, template=template, blocks=blocks)

    def recur_backward(
        self, gates: Array, weight_hh: Array, span: Span, dstate: State, dy: Array, c_before: Array
    ) -> None:
        (batch, units), width = dstate.h.shape, len(weight_hh)
        operands = Matrices(width), Matrices(units), Matrices(units)
        product = Product(1, batch, units, width, *operands, accumulates=True)
        blocks = blocks_for(dstate.h.size)
        for number, step in _steps(span, dstate):
            arguments = gates[number], span.lengths, *dstate, dy[number], c_before[number], step
            _lstm.launch("lstm_step_backward", *arguments, template=(dy.dtype,), blocks=blocks)
            multiply(product, gates[number], weight_hh, dstate.h)


_Sequences().bind(backend)
_Recurrence(products).bind(backend)
