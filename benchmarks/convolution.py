"""Convolution, on the layers of a ResNet and a MobileNet, and on a whole ResNet-18."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from torch.nn import functional

from opdeck import ops

from . import device
from .device import random, tensor
from .harness import Case, Group
from .peers import torch_backward

TOLERANCE = 1e-4  # Both sides sum up to 100,000 terms in float32.


class Layer(NamedTuple):
    """One square convolution layer."""

    inputs: int
    size: int
    outputs: int
    kernel: int
    stride: int
    groups: int = 1

    @property
    def name(self) -> str:
        """Its row's label."""
        kind = "depthwise" if self.groups > 1 else f"to {self.outputs}"
        window = f"{self.kernel}x{self.kernel}/{self.stride}"
        return f"{self.inputs}x{self.size}x{self.size} {kind}, {window}"

    @property
    def options(self) -> dict[str, Any]:
        """The options, which opdeck and PyTorch name alike."""
        return {"stride": self.stride, "padding": self.kernel // 2, "groups": self.groups}

    def arrays(self, batch: int, channels_last: bool = False) -> list[Any]:
        """Return x and the weight."""
        x = (batch, self.inputs, self.size, self.size)
        weight = (self.outputs, self.inputs // self.groups, self.kernel, self.kernel)
        return [random(x, channels_last), random(weight, channels_last, seed=1)]


LAYERS = [
    Layer(3, 224, 64, 7, 2),
    Layer(64, 56, 64, 3, 1),
    Layer(128, 28, 128, 3, 1),
    Layer(256, 14, 256, 3, 1),
    Layer(512, 7, 512, 3, 1),
    Layer(256, 56, 64, 1, 1),
    Layer(128, 56, 128, 3, 2),
    Layer(144, 56, 144, 3, 1, groups=144),
]


def _forward(batch: int, channels_last: bool = False) -> Iterator[Case]:
    for layer in LAYERS:
        arrays = layer.arrays(batch, channels_last)
        peer = partial(functional.conv2d, *map(tensor, arrays), **layer.options)
        ours = partial(ops.conv, *arrays, **layer.options)
        yield Case(layer.name, ours, {"PyTorch": peer}, arrays, tolerance=TOLERANCE)


def _backward() -> Iterator[Case]:
    for layer in LAYERS:
        arrays = layer.arrays(8)
        y, pullback = ops.conv.vjp(*arrays, **layer.options)
        dy = random(y.shape, seed=2)
        peer = torch_backward(partial(functional.conv2d, **layer.options), arrays, dy)
        yield Case(
            layer.name, partial(pullback, dy), {"PyTorch": peer}, [*arrays, dy], tolerance=TOLERANCE
        )


def _im2col() -> Iterator[Case]:
    x = random((4, 64, 56, 56))

    def peer() -> Any:
        return functional.unfold(tensor(x), 3, padding=1).view(4, 64, 3, 3, 56, 56)

    yield Case(
        "4x64x56x56, 3x3", partial(ops.im2col, x, kernel_size=3, padding=1), {"PyTorch": peer}, [x]
    )


def _col2im() -> Iterator[Case]:
    col = random((4, 64, 3, 3, 56, 56))
    peer = partial(functional.fold, tensor(col).view(4, 576, -1), 56, 3, padding=1)
    yield Case(
        "4x64x56x56, 3x3",
        partial(ops.col2im, col, output_size=56, padding=1),
        {"PyTorch": peer},
        [col],
    )


def _resnet18() -> Iterator[Case]:
    """The example's network, with seeded weights, beside torchvision's in eager mode."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet18.py"))
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    layers = example["fold_batch_norms"]({k: v.numpy() for k, v in model.state_dict().items()})
    layers = {name: tuple(map(device.place, pair)) for name, pair in layers.items()}
    model.to("cuda" if device.on_gpu else "cpu")
    for batch in (1, 8):
        x = random((batch, 3, 224, 224))

        def ours(x: Any = x) -> Any:
            return example["classify"](layers, example["features"](layers, x))

        yield Case(
            f"batch {batch}", ours, {"PyTorch": partial(model, tensor(x))}, [], tolerance=TOLERANCE
        )


GROUPS = [
    Group("conv", partial(_forward, 8), 1, least=0.7),
    Group("conv, channels-last", partial(_forward, 8, True), 0.9),
    Group("conv, backward", _backward, 1),
    Group("conv, batch 1", partial(_forward, 1)),
    Group("im2col", _im2col, 2),
    Group("col2im", _col2im, 2),
    Group("ResNet-18", _resnet18, 1, least=1),
]
