"""The CPU's primitives for permutations, batches of sequences and the LSTM."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.common.contractions import Axis
from ..lowering.common.recurrence import Recurrence, Span, State
from ..lowering.sequences import Sequences
from .builds import ANY_DTYPE, backend, kernels
from .lookups import lookups
from .packing import packed_form
from .products import pack_matrix, products
from .threads import threads_for

_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.


class _Sequences(Sequences):
    def invert(self, indices: Array, inverse: Array) -> None:
        kernels[ANY_DTYPE].invert_permutation(indices, inverse)

    def permute(self, source: Array, indices: Array, target: Array, inverse: bool) -> None:
        rows = indices
        if inverse:
            rows = np.empty_like(indices)
            self.invert(indices, rows)
        lookups.pick(source, rows, target)

    def pad(self, sequences: list[Array], padded: Array, fill: Array) -> None:
        kernels[ANY_DTYPE].pad_sequences(sequences, padded, fill, threads_for(padded.size))

    def unpad(self, padded: Array, sequences: list[Array]) -> None:
        kernels[ANY_DTYPE].pad_sequences(sequences, padded, None, threads_for(padded.size))

    def transpose(self, sources: list[Array], targets: list[Array]) -> None:
        threads = threads_for(sum(target.size for target in targets))
        kernels[ANY_DTYPE].transpose_sequences(sources, targets, threads)

    def lstm_cell(self, c_prev: Array, gates: Array, out: Any, interleaved: bool) -> None:
        if gates.size:
            threads = threads_for(2 * gates.size)
            kernels[gates.dtype].lstm_cell(c_prev, gates, None, None, *out, interleaved, threads)
        out[0][len(gates) :] = c_prev[len(gates) :]

    def lstm_cell_backward(
        self, dc: Array, dh: Array, c_prev: Array, gates: Array, out: Any, interleaved: bool
    ) -> None:
        if gates.size:
            threads = threads_for(2 * gates.size)
            kernels[gates.dtype].lstm_cell(c_prev, gates, dc, dh, *out, interleaved, threads)
        if out[0] is not None:
            out[0][len(gates) :] = dc[len(gates) :]


def _packed(weight: Array, columns: Axis, depth: Axis) -> Array:
    kept = packed_form(weight, pack_matrix, columns, depth)
    return pack_matrix(weight, columns, depth) if kept is None else kept


def _take_steps(gates: Array, span: Span, *arrays: Array, y: Array, dy: Array) -> None:
    dtype = next(array.dtype for array in (y, dy, gates) if array is not None)
    threads = threads_for(gates.size * (1 + gates.shape[2] // 4 // _PRODUCTS_PER_ELEMENT))
    kernels[dtype].lstm_steps(
        gates, *arrays, y, dy, span.lengths, span.first, span.descends, threads
    )


class _Recurrence(Recurrence):
    keeps_records = True

    def clear_padding(self, x: Array, span: Span, cleared: Array) -> None:
        cleared[...] = x
        cleared[np.arange(span.first, span.stop)[:, None] >= span.lengths] = 0

    def recur(
        self, gates: Array, weight_hh: Array, span: Span, state: State, y: Array, before: State
    ) -> None:
        width, units = weight_hh.shape
        weights = _packed(weight_hh, Axis(width, 0, units), Axis(units, 0, 1))
        _take_steps(gates, span, weights, *state, *before, y=y, dy=None)

    def recur_backward(
        self, gates: Array, weight_hh: Array, span: Span, dstate: State, dy: Array, c_before: Array
    ) -> None:
        width, units = weight_hh.shape
        weights = _packed(weight_hh, Axis(units, 0, 1), Axis(width, 0, units))
        _take_steps(gates, span, weights, *dstate, None, c_before, y=None, dy=dy)


_Sequences().bind(backend)
_Recurrence(products).bind(backend)
