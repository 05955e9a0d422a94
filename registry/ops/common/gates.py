"""An LSTM's gates and steps, for its references and its error scales."""

import numpy as np

from ...core.arrays import Array


def split_gates(gates: Array, gate_order: str) -> tuple[Array, ...]:
    """Return views of the gates i, f, g and o."""
    if gate_order == "ifgo":
        return tuple(np.split(gates, 4, axis=1))
    return gates[:, 1::4], gates[:, 2::4], gates[:, 0::4], gates[:, 3::4]


def activations(gates: Array, gate_order: str) -> tuple[Array, ...]:
    """Return the gates i, f, g and o, each through its activation."""
    i, f, g, o = split_gates(gates, gate_order)
    return 1 / (1 + np.exp(-i)), 1 / (1 + np.exp(-f)), np.tanh(g), 1 / (1 + np.exp(-o))


def time_steps(x: Array, lengths: Array | None, reverse: bool) -> list[tuple[int, Array]]:
    """List an LSTM's times in turn, each with a column that says which sequences reach it."""
    ends = np.full(x.shape[1], len(x)) if lengths is None else lengths
    return [(t, t < ends[:, None]) for t in range(len(x))][:: -1 if reverse else 1]


def first_state(given: Array | None, x: Array, weight_hh: Array) -> Array:
    """Return `h0` or `c0`, which is 0 by default."""
    return np.zeros((x.shape[1], weight_hh.shape[1]), x.dtype) if given is None else given
