"""An LSTM layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import opdeck
from opdeck import ops

from . import device
from .device import random
from .harness import Call, Case, Group
from .peers import onnx_operator, pytorch, torch_backward

STEPS, UNITS = 200, 256


def _arrays(batch: int) -> list[Any]:
    weights = (random((4 * UNITS, UNITS), seed=seed) / 32 for seed in (1, 2))
    return [random((STEPS, batch, UNITS)), *weights, random((4 * UNITS,), seed=3) / 32]


def _torch_lstm(x: Any, weight_ih: Any, weight_hh: Any, bias: Any) -> Any:
    state = [x.new_zeros(1, x.shape[1], UNITS)] * 2
    learned = weight_ih, weight_hh, bias, torch.zeros_like(bias)
    return torch.lstm(x, state, learned, True, 1, 0.0, x.requires_grad, False, False)[0]


def _runtimes(x: Any, *learned: Any) -> dict[str, Call]:
    if device.on_gpu:
        return {}
    # ONNX has the gates in the order i, o, f and g, and two biases.
    *weights, bias = (a.reshape(4, -1)[[0, 3, 1, 2]].reshape(1, *a.shape) for a in learned)
    constants = *weights, np.hstack([bias, np.zeros_like(bias)])
    peers = onnx_operator("LSTM", x, constants=constants, hidden_size=UNITS)
    return {name: lambda call=call: call()[0][:, 0] for name, call in peers.items()}


def _forward(batch: int, frozen: bool) -> Iterator[Case]:
    x, *learned = arrays = _arrays(batch)
    ours = list(map(opdeck.freeze, learned)) if frozen else learned
    peers = pytorch(_torch_lstm, *arrays) | _runtimes(*arrays)
    yield Case(f"{STEPS}x{batch}x{UNITS}", lambda: ops.lstm(x, *ours)[0], peers, arrays)


def _backward() -> Iterator[Case]:
    arrays = _arrays(8)
    (y, *_), pullback = ops.lstm.vjp(*arrays)
    dy = random(y.shape, seed=4)
    peers = {"PyTorch": torch_backward(_torch_lstm, arrays, dy)}
    yield Case(f"{STEPS}x8x{UNITS}", partial(pullback, dy, None, None), peers, [*arrays, dy])


GROUPS = [
    Group("lstm", partial(_forward, 8, frozen=True)),
    Group("lstm, backward", _backward),
    Group("lstm, not frozen", partial(_forward, 8, frozen=False), main=False),
    Group("lstm, one sequence", partial(_forward, 1, frozen=True), main=False),
]
