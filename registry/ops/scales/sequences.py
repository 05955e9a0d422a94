"""Error scales of the LSTM cell."""

import numpy as np

from ...core.arrays import Array
from ..common.gates import activations, split_gates


def _cell(c_prev: Array, i: Array, f: Array, g: Array) -> tuple[Array, Array, Array]:
    """Return the scale of the new `c`, its `tanh`, and that one's scale."""
    kept = f * c_prev[: len(f)]
    terms, squashed = np.abs(g * i) + np.abs(kept), np.tanh(g * i + kept)
    return terms, squashed, np.abs(squashed) + (1 - squashed**2) * terms


def lstm_cell(c_prev: Array, gates: Array, gate_order: str) -> tuple[Array, Array]:
    """What is written can cancel what is kept."""
    i, f, g, o = activations(gates, gate_order)
    c, _, squashed = _cell(c_prev, i, f, g)
    return np.concatenate([c, c_prev[len(gates) :]]), o * squashed


def lstm_cell_backward(
    dc: Array, dh: Array, c_prev: Array, gates: Array, gate_order: str
) -> tuple[Array, Array]:
    """The slopes are differences from 1, which cancel as a gate saturates."""
    i, f, g, o = activations(gates, gate_order)
    rows = len(gates)
    _, squashed, squashed_scale = _cell(c_prev, i, f, g)
    total = np.abs(dc[:rows]) + np.abs(dh) * o * (1 + np.abs(squashed) * squashed_scale)
    dgates = np.empty_like(gates)
    di, df, dg, do = split_gates(dgates, gate_order)
    di[:] = total * g * i
    df[:] = total * c_prev[:rows] * f
    dg[:] = total * i
    do[:] = dh * squashed_scale * o
    return np.concatenate([total * f, dc[rows:]]), dgates
