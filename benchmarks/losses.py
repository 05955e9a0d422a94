"""The losses and the LSTM cell, forward and backward together unless a title says otherwise."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opdeck import huffman_tree, ops

from .device import place, random, tensor
from .harness import Case, Group
from .peers import onnx_operator, pytorch
from .steps import training_step

ROWS, WIDTH, WORDS, NEGATIVES = 4096, 256, 50_000, 5


def _integers(least: int, limit: int, *shape: int) -> Any:
    return place(np.random.default_rng(0).integers(least, limit, shape))


def _torch_ctc(logits: Any, labels: Any) -> Any:
    steps, (batch, length) = len(logits), labels.shape
    logs = logits.log_softmax(2)
    return functional.ctc_loss(logs, labels, [steps] * batch, [length] * batch, reduction="sum")


def _ctc_loss() -> Iterator[Case]:
    for steps, batch, classes, length in [(400, 32, 29, 80), (200, 32, 1024, 40)]:
        arrays = random((steps, batch, classes)), _integers(1, classes, batch, length)
        workload = f"{steps} steps, {classes:,} classes"
        # PyTorch's recursion is in float32, where a loss of 1,000 has a last place of 1e-4.
        yield training_step(workload, ops.ctc_loss, arrays, _torch_ctc, 1e-2, reduction="sum")


def _cross_entropy(workload: str, batch: int, classes: int, *rest: int) -> Iterator[Case]:
    arrays = random((batch, classes, *rest)), _integers(0, classes, batch, *rest)
    yield training_step(workload, ops.softmax_cross_entropy, arrays, functional.cross_entropy)


def _softmax() -> Iterator[Case]:
    arrays = [random((96, 256, 256))]
    for name in ("softmax", "log_softmax"):
        peer = partial(getattr(functional, name), dim=-1)
        yield training_step(f"{name}, 96x256x256", getattr(ops, name), arrays, peer)


def _softmax_forward() -> Iterator[Case]:
    x = random((12, 197, 197))
    for name, operator in (("softmax", "Softmax"), ("log_softmax", "LogSoftmax")):
        peers = pytorch(getattr(functional, name), x, dim=-1) | onnx_operator(operator, x, axis=-1)
        yield Case(f"{name}, 12x197x197", partial(getattr(ops, name), x), peers, [x])


def _factors(rows: int) -> tuple[Any, Any]:
    return random((ROWS, WIDTH)), random((rows, WIDTH), seed=2) / WIDTH**0.5


def _logistic_losses(x: Any, rows: Any, weight: Any, signs: Any) -> Any:
    products = torch.bmm(functional.embedding(rows, weight), x[:, :, None])[:, :, 0]
    return functional.softplus(-signs * products)


def _negative_sampling() -> Iterator[Case]:
    x, weight = _factors(WORDS)
    signs = tensor(place(np.float32([1] + [-1] * NEGATIVES)))
    yield training_step(
        "4,096x256, 5 of 50,000 words",
        ops.negative_sampling,
        (x, _integers(0, WORDS, ROWS, 1 + NEGATIVES), weight),
        lambda *arrays: _logistic_losses(*arrays, signs).sum(),
    )


def _hierarchical_softmax() -> Iterator[Case]:
    x, weight = _factors(WORDS - 1)
    zipf = 1 / np.arange(1, WORDS + 1)
    labels = place(np.random.default_rng(0).choice(WORDS, ROWS, p=zipf / zipf.sum()))
    paths, codes, begins = tree = huffman_tree(zipf)
    # The peer gets its paths padded beforehand, with signs of 0.
    positions = begins[:-1, None] + np.arange(np.diff(begins).max())
    nodes = tensor(place(paths.take(positions, mode="clip").astype(np.int64)))
    signs = np.float32(codes.take(positions, mode="clip") * (positions < begins[1:, None]))
    turns = tensor(place(signs))

    def peer(x: Any, labels: Any, weight: Any, *_: Any) -> Any:
        taken = turns[labels]
        return (_logistic_losses(x, nodes[labels], weight, taken) * taken.abs()).sum()

    arrays = x, labels, weight, *map(place, tree)
    yield training_step("4,096x256, 50,000 words", ops.hierarchical_softmax, arrays, peer)


def _torch_lstm(c_prev: Any, gates: Any) -> Any:
    i, f, g, o = gates.chunk(4, dim=1)
    c = g.tanh() * i.sigmoid() + f.sigmoid() * c_prev
    return c, o.sigmoid() * c.tanh()


def _lstm_cell() -> Iterator[Case]:
    arrays = random((ROWS, WIDTH)), random((ROWS, 4 * WIDTH), seed=2)
    yield training_step("4,096x256", ops.lstm_cell, arrays, _torch_lstm)


GROUPS = [
    Group("ctc_loss", _ctc_loss),
    Group("softmax_cross_entropy", partial(_cross_entropy, "512x32,000", 512, 32000)),
    Group(
        "softmax_cross_entropy, maps",
        partial(_cross_entropy, "4x21x255x255", 4, 21, 255, 255),
        main=False,
    ),
    Group("softmax", _softmax, main=False),
    Group("softmax, forward", _softmax_forward),
    Group("negative_sampling", _negative_sampling),
    Group("hierarchical_softmax", _hierarchical_softmax),
    Group("lstm_cell", _lstm_cell),
]
