"""Binds permutations, batches of sequences and the LSTM cell to pyx/sequences.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.common.layout import around_axis
from .builds import Family, backend
from .lookups import pick
from .threads import threads_for

_compiled = Family("sequences")
_ANY = np.dtype(np.float32)  # Every build has the kernels that only move bytes.


@backend.kernel("inverse_permutation")
def _inverse_permutation(indices: Array, *, out: Array) -> None:
    _compiled[_ANY].invert(indices, out)


@backend.kernel("permutate")
def _permutate(x: Array, indices: Array, *, out: Array, axis: int, inverse: bool) -> None:
    sources = indices
    if inverse:
        sources = np.empty_like(indices)
        _inverse_permutation(indices, out=sources)
    shape = around_axis(x.shape, axis)
    pick(x.reshape(shape), sources, out.reshape(shape))


@backend.kernel("permutate_backward")
def _permutate_backward(
    dy: Array, x: Array, indices: Array, *, out: Array, axis: int, inverse: bool
) -> None:
    _permutate(dy, indices, out=out, axis=axis, inverse=not inverse)


@backend.kernel("pad_sequence")
def _pad_sequence(sequences: list[Array], *, out: Array, fill: float, **_: Any) -> None:
    if out.size:
        alike = [sequence.astype(out.dtype, copy=False) for sequence in sequences]
        _compiled[_ANY].pad(alike, out, np.array(fill, out.dtype), threads_for(out.size))


@backend.kernel("pad_sequence_backward")
def _pad_sequence_backward(dy: Array, sequences: list[Array], *, out: Any, **_: Any) -> None:
    if dy.size:
        _compiled[_ANY].pad(out, dy, None, threads_for(dy.size))


@backend.kernel("transpose_sequence")
@backend.kernel("transpose_sequence_backward")
def _transpose_sequence(sources: list[Array], *_: Any, out: list[Array]) -> None:
    if size := sum(target.size for target in out):
        alike = [source.astype(out[0].dtype, copy=False) for source in sources]
        _compiled[_ANY].transpose(alike, out, threads_for(size))


def _step(c_prev: Array, gates: Array, dc: Array, dh: Array, out: Any, gate_order: str) -> None:
    if gates.size:
        interleaved, threads = gate_order == "interleaved", threads_for(2 * gates.size)
        _compiled[gates.dtype].cell(c_prev, gates, dc, dh, *out, interleaved, threads)


@backend.kernel("lstm_cell")
def _lstm_cell(c_prev: Array, gates: Array, *, out: Any, gate_order: str) -> None:
    _step(c_prev, gates, None, None, out, gate_order)
    out[0][len(gates) :] = c_prev[len(gates) :]


@backend.kernel("lstm_cell_backward")
def _lstm_cell_backward(
    dc: Array, dh: Array, c_prev: Array, gates: Array, *, out: Any, gate_order: str, **_: Any
) -> None:
    _step(c_prev, gates, dc, dh, out, gate_order)
    if out[0] is not None:
        out[0][len(gates) :] = dc[len(gates) :]
