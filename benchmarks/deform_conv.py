"""Deformable convolution, in a detector's neck and in a few other kinds of layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torchvision.ops import deform_conv2d

import opdeck
from opdeck import ops

from . import device
from .device import random
from .harness import Call, Case, Group
from .peers import runtimes, torch_backward

_TOLERANCE = 1e-4  # The peers add an offset to its tap's position in float32.


class Layer(NamedTuple):
    """A modulated 3 x 3 layer on one image, with as many outputs as inputs."""

    channels: int
    height: int
    width: int
    groups: int = 1
    offset_groups: int = 1

    def arrays(self) -> list[Any]:
        """Return x, weight, offset, mask and bias. Offsets are of about two pixels."""
        channels, *size = self[:3]
        taps = 9 * self.offset_groups
        return [
            random((1, channels, *size)),
            random((channels, channels // self.groups, 3, 3), seed=1),
            2 * random((1, 2 * taps, *size), seed=2),
            1 / (1 + random((1, taps, *size), seed=3) ** 2),
            random((channels,), seed=4),
        ]


LAYERS = {
    "1x128x100x136 to 128": Layer(128, 100, 136),
    "1x256x50x68 to 256": Layer(256, 50, 68),
}
GROUPED = {
    "1x64x90x160, 8 offset groups": Layer(64, 90, 160, offset_groups=8),
    "1x256x50x68, 32 groups": Layer(256, 50, 68, groups=32),
    "1x128x56x56, depthwise": Layer(128, 56, 56, groups=128),
}


def _torchvision(x: Any, weight: Any, offset: Any, mask: Any, bias: Any) -> Any:
    return deform_conv2d(x, offset, weight, bias, padding=(1, 1), mask=mask)


def _runtimes(layer: Layer, arrays: list[Any]) -> dict[str, Call]:
    if device.on_gpu:
        return {}
    from onnx import TensorProto, helper, numpy_helper

    x, weight, offset, mask, bias = arrays
    inputs = {"x": x, "offset": offset, "mask": mask}
    node = helper.make_node(
        *("DeformConv", ["x", "weight", "offset", "bias", "mask"], ["y"]),
        group=layer.groups,
        offset_group=layer.offset_groups,
        kernel_shape=[3, 3],
        pads=[1] * 4,
    )
    graph = helper.make_graph(
        [node],
        "DeformConv",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in inputs.items()],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return runtimes(model.SerializeToString(), list(inputs.values()))


def _forward(layers: dict[str, Layer], frozen: bool = True) -> Iterator[Case]:
    for title, layer in layers.items():
        x, weight, *rest = arrays = layer.arrays()
        vision = torch.inference_mode()(partial(_torchvision, *map(device.tensor, arrays)))
        weight = opdeck.freeze(weight) if frozen else weight
        ours = partial(ops.deform_conv, x, weight, *rest, padding=1, groups=layer.groups)
        peers = {"torchvision": vision} | _runtimes(layer, arrays)
        yield Case(title, ours, peers, arrays, tolerance=_TOLERANCE)


def _backward() -> Iterator[Case]:
    for title, layer in LAYERS.items():
        arrays = layer.arrays()
        # On a pixel's edge the slope jumps, and torchvision's rounding could cross it.
        arrays[2] = ((arrays[2] * 1024).round() + 0.5) / 1024
        y, pullback = ops.deform_conv.vjp(*arrays, padding=1)
        dy = random(y.shape, seed=5)
        peers = {"torchvision": torch_backward(_torchvision, arrays, dy)}
        yield Case(title, partial(pullback, dy), peers, [*arrays, dy], tolerance=_TOLERANCE)


GROUPS = [
    Group("deform_conv", partial(_forward, LAYERS)),
    Group("deform_conv, backward", _backward),
    Group("deform_conv, weights not frozen", partial(_forward, LAYERS, frozen=False), main=False),
    Group("deform_conv, in groups", partial(_forward, GROUPED), main=False),
]
