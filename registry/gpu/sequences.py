"""Binds permutations, batches of sequences and the LSTM cell to cuda/sequences.cu."""

import itertools
import math
from typing import Any

import numpy as np

from ..core.arrays import Array, array_module, device_of
from ..ops.common.layout import around_axis
from .common import backend, blocks_for
from .lookups import pick
from .module import SOURCES, CudaModule
from .words import word_size

_module = CudaModule(SOURCES / "sequences.cu")


@backend.kernel("inverse_permutation")
def _inverse_permutation(indices: Array, *, out: Array) -> None:
    _module.launch(
        "invert", indices, out, out.size, template=(out.dtype,), blocks=blocks_for(out.size)
    )


@backend.kernel("permutate")
def _permutate(x: Array, indices: Array, *, out: Array, axis: int, inverse: bool) -> None:
    shape = around_axis(x.shape, axis)
    pick(x.reshape(shape), indices, out.reshape(shape), scatters=inverse)


@backend.kernel("permutate_backward")
def _permutate_backward(dy: Array, x: Array, indices: Array, *, inverse: bool, **rest: Any) -> None:
    _permutate(dy, indices, inverse=not inverse, **rest)


def _starts(sequences: list[Array]) -> Array:
    totals = [0, *itertools.accumulate(map(len, sequences))]
    return array_module(device_of(sequences[0])).asarray(totals, np.int64)


def _move(kernel: str, sources: list[Array], targets: list[Array], step: Any, *rest: Any) -> None:
    """Launch a thread for each word of `targets`. `step` is the shape of one step."""
    step_bytes = math.prod(step) * targets[0].itemsize
    size = word_size(step_bytes, *sources, *targets)
    words = sum(target.nbytes for target in targets) // size
    _module.launch(kernel, *rest, (words, step_bytes // size, size), blocks=blocks_for(words))


@backend.kernel("pad_sequence")
def _pad_sequence(sequences: list[Array], *, out: Array, length: int, fill: float) -> None:
    if out.size:
        alike = [sequence.astype(out.dtype, copy=False) for sequence in sequences]
        pattern = np.full(8 // out.itemsize, fill, out.dtype).view(np.int64)[0]
        _move("pad", alike, [out], out.shape[2:], alike, _starts(alike), out, length, pattern)


@backend.kernel("pad_sequence_backward")
def _pad_sequence_backward(dy: Array, sequences: list[Array], *, out: Any, **_: Any) -> None:
    if dy.size:
        _move("unpad", [dy], out, dy.shape[2:], dy, out, _starts(out), *dy.shape[:2])


@backend.kernel("transpose_sequence")
@backend.kernel("transpose_sequence_backward")
def _transpose_sequence(sources: list[Array], *_: Any, out: list[Array]) -> None:
    if any(target.size for target in out):
        alike = [source.astype(out[0].dtype, copy=False) for source in sources]
        _move("transpose", alike, out, out[0].shape[1:], alike, out, _starts(out), len(out))


def _step(kernel: str, arrays: tuple[Array, ...], out: Any, gate_order: str) -> None:
    c_prev, gates = arrays[-2:]
    cells = c_prev.size, gates.size // 4, c_prev.shape[1], gate_order == "interleaved"
    _module.launch(
        kernel, *arrays, *out, cells, template=(gates.dtype,), blocks=blocks_for(c_prev.size)
    )


@backend.kernel("lstm_cell")
def _lstm_cell(*arrays: Array, out: Any, gate_order: str) -> None:
    _step("lstm_cell", arrays, out, gate_order)


@backend.kernel("lstm_cell_backward")
def _lstm_cell_backward(*arrays: Array, out: Any, gate_order: str, **_: Any) -> None:
    _step("lstm_cell_backward", arrays, out, gate_order)
