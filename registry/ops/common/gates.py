"""The gates of an LSTM cell."""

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
