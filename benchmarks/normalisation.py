"""Normalisation, forward and backward together, on a ResNet's and AlexNet's first stages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.nn import functional

from opdeck import ops

from .device import place, random, tensor
from .harness import Case, Group
from .steps import training_step

Layers = dict[str, tuple[tuple[int, ...], bool]]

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


def _local_response(channels_last: bool) -> Iterator[Case]:
    peer = partial(functional.local_response_norm, size=5, alpha=5e-4, k=2)
    x = random((16, 96, 55, 55), channels_last)
    yield training_step("AlexNet", ops.local_response_norm, [x], peer)


GROUPS = [
    Group("group_norm", partial(_group_norm, RESNET)),
    Group("batch_norm", partial(_batch_norm, RESNET)),
    Group("local_response_norm", partial(_local_response, False)),
    Group("group_norm, other shapes", partial(_group_norm, OTHER_SHAPES), main=False),
    Group("batch_norm, other shapes", partial(_batch_norm, OTHER_SHAPES), main=False),
    Group("local_response_norm, channels-last", partial(_local_response, True), main=False),
]
