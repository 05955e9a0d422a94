"""Normalisation, on a ResNet's and AlexNet's first stages and on a transformer's tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.nn import functional

from opdeck import ops

from .device import place, random, tensor
from .harness import Case, Group
from .peers import onnx_operator, pytorch, torch_backward
from .steps import training_step

Layers = dict[str, tuple[tuple[int, ...], bool]]

TOKENS = (1576, 768)  # ViT-B/16's, for eight images.
RESNET: Layers = {"first stage": ((8, 256, 56, 56), False)}
OTHER_SHAPES: Layers = {
    "channels-last": ((8, 256, 56, 56), True),
    "last stage": ((32, 2048, 7, 7), False),
}


def _learned(shape: tuple[int, ...], channels_last: bool) -> list[Any]:
    return [random(shape, channels_last), random(shape[1:2], seed=2), random(shape[1:2], seed=3)]


def _group_norm(layers: Layers) -> Iterator[Case]:
    def peer(x: Any, gamma: Any, beta: Any) -> Any:
        return functional.group_norm(x, 32, gamma, beta)

    for title, layer in layers.items():
        yield training_step(title, ops.group_norm, _learned(*layer), peer, 1e-4, groups=32)


def _batch_norm(layers: Layers) -> Iterator[Case]:
    def peer(mean: Any, variance: Any, x: Any, gamma: Any, beta: Any) -> Any:
        return functional.batch_norm(x, mean, variance, gamma, beta, training=True)

    for title, (shape, channels_last) in layers.items():
        mean, variance, *theirs = place(np.ones((4, shape[1]), np.float32))
        yield training_step(
            *(title, ops.batch_norm, _learned(shape, channels_last)),
            partial(peer, *map(tensor, theirs)),
            tolerance=1e-4,
            running_mean=mean,
            running_var=variance,
            training=True,
        )


def _over_rows(name: str) -> Iterator[Case]:
    x, dy = random(TOKENS), random(TOKENS, seed=1)
    scales = [random(TOKENS[1:], seed=seed) for seed in ((2, 3) if name == "layer_norm" else (2,))]
    op = getattr(ops, name)

    def peer(x: Any, *rest: Any) -> Any:
        return getattr(functional, name)(x, TOKENS[1:], *rest, eps=1e-5)

    peers = pytorch(peer, x, *scales)
    if name == "layer_norm":
        peers |= onnx_operator("LayerNormalization", x, constants=scales)
    else:
        only = ["ONNX Runtime"]
        peers |= onnx_operator("RMSNormalization", x, constants=scales, only=only, opset=23)
    yield Case("1576x768", partial(op, x, *scales, eps=1e-5), peers, [x])
    ours = partial(op.vjp(x, *scales, eps=1e-5)[1], dy)
    peers = {"PyTorch": torch_backward(peer, [x, *scales], dy)}
    yield Case("1576x768, backward", ours, peers, [x, dy], tolerance=1e-4)


def _local_response(channels_last: bool) -> Iterator[Case]:
    peer = partial(functional.local_response_norm, size=5, alpha=5e-4, k=2)
    x = random((16, 96, 55, 55), channels_last)
    yield training_step("AlexNet", ops.local_response_norm, [x], peer)


GROUPS = [
    Group("group_norm", partial(_group_norm, RESNET)),
    Group("batch_norm", partial(_batch_norm, RESNET)),
    Group("layer_norm", partial(_over_rows, "layer_norm")),
    Group("rms_norm", partial(_over_rows, "rms_norm")),
    Group("local_response_norm", partial(_local_response, False)),
    Group("group_norm, other shapes", partial(_group_norm, OTHER_SHAPES), main=False),
    Group("batch_norm, other shapes", partial(_batch_norm, OTHER_SHAPES), main=False),
    Group("local_response_norm, channels-last", partial(_local_response, True), main=False),
]
