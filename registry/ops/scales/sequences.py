"""Error scales of the LSTM."""

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from ..common.gates import activations, first_state, split_gates, time_steps
from .rounded import Rounded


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


_ZERO = Rounded.exact(np.zeros(()))


class _Step(NamedTuple):
    time: int
    live: Array
    x: Rounded
    h_prev: Rounded
    c_prev: Rounded
    gates: tuple[Rounded, ...]
    squashed: Rounded


def _recur(
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    reverse: bool,
    **_others: Any,
) -> tuple[list[_Step], Rounded, Rounded]:
    """Return every step, and the last `h` and `c`."""
    h, c = (Rounded.exact(first_state(given, x, weight_hh)) for given in (h0, c0))
    from_x, from_h = Rounded.exact(weight_ih.T), Rounded.exact(weight_hh.T)
    offset, steps = _ZERO if bias is None else Rounded.exact(bias), []
    for time, live in time_steps(x, lengths, reverse):
        inputs = Rounded.exact(np.where(live, x[time], 0))
        sums = inputs @ from_x + offset + h @ from_h
        i, f, g, o = (sums[:, part] for part in np.split(np.arange(len(weight_hh)), 4))
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cell = g * i + f * c
        steps.append(_Step(time, live, inputs, h, c, (i, f, g, o), cell.tanh()))
        h, c = (o * cell.tanh()).where(live, h), cell.where(live, c)
    return steps, h, c


def lstm(**arguments: Any) -> tuple[Array, Array, Array]:
    """Each step's roundings, and what is left of the earlier ones."""
    steps, h, c = _recur(**arguments)
    y = np.zeros((len(steps), *h.value.shape))
    for step in steps:
        y[step.time] = (step.gates[3] * step.squashed).where(step.live, _ZERO).scale
    return y, h.scale, c.scale


def lstm_backward(dy: Array, dh: Array, dc: Array, **arguments: Any) -> tuple[Array, ...]:
    """Likewise, and those of the forward pass too."""
    to_x, to_h = Rounded.exact(arguments["weight_ih"]), Rounded.exact(arguments["weight_hh"])
    later_h, later_c, ones = map(Rounded.exact, (dh, dc, np.ones(len(dh))))
    dx, dweight_ih, dweight_hh, dbias = np.zeros(arguments["x"].shape), _ZERO, _ZERO, _ZERO
    for time, live, x, h_prev, c_prev, (i, f, g, o), squashed in _recur(**arguments)[0][::-1]:
        hidden = later_h + Rounded.exact(dy[time])
        cell = later_c + hidden * o * (squashed * squashed).complement()
        parts = [
            cell * g * i * i.complement(),
            cell * c_prev * f * f.complement(),
            cell * i * (g * g).complement(),
            hidden * squashed * o * o.complement(),
        ]
        dgates = Rounded.joined(parts).where(live, _ZERO)
        dx[time] = (dgates @ to_x).scale
        dweight_ih += dgates.transpose() @ x
        dweight_hh += dgates.transpose() @ h_prev
        dbias += ones @ dgates
        later_h, later_c = (dgates @ to_h).where(live, later_h), (cell * f).where(live, later_c)
    return dx, *(part.scale for part in (dweight_ih, dweight_hh, dbias, later_h, later_c))
