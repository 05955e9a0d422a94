"""The CPU's primitives for permutations, batches of sequences and the LSTM cell."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.sequences import Sequences
from .builds import ANY_DTYPE, backend, kernels
from .lookups import lookups
from .threads import threads_for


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


_Sequences().bind(backend)
