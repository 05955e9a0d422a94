"""Convolution, on the layers of a ResNet and a MobileNet, and on a whole ResNet-18."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse
from torch.nn import functional

from opdeck import freeze, ops

from . import device
from .device import random, tensor
from .harness import Case, Group
from .peers import exported, image_model, onnx_operator, pytorch, runtimes, torch_backward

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
    def padding(self) -> int:
        """Half the kernel, unless the windows are patches that tile the image."""
        return 0 if self.kernel == self.stride else self.kernel // 2

    @property
    def name(self) -> str:
        """Its row's label."""
        kind = "depthwise" if self.groups > 1 else f"to {self.outputs}"
        window = f"{self.kernel}x{self.kernel}/{self.stride}"
        return f"{self.inputs}x{self.size}x{self.size} {kind}, {window}"

    @property
    def options(self) -> dict[str, Any]:
        """The options, which opdeck and PyTorch name alike."""
        return {"stride": self.stride, "padding": self.padding, "groups": self.groups}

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
# A ResNet-50's bottleneck, a vision transformer's patches and a ConvNeXt's depthwise layer.
MORE_LAYERS = [
    Layer(1024, 14, 256, 1, 1),
    Layer(3, 224, 768, 16, 16),
    Layer(384, 14, 384, 7, 1, groups=384),
]


def _forward(batch: int, channels_last: bool = False, frozen: bool = False) -> Iterator[Case]:
    for layer in LAYERS + MORE_LAYERS * frozen:
        x, weight = arrays = layer.arrays(batch, channels_last)
        peers = pytorch(functional.conv2d, x, weight, **layer.options) | onnx_operator(
            "Conv",
            x,
            constants=[weight],
            strides=[layer.stride] * 2,
            pads=[layer.padding] * 4,
            group=layer.groups,
        )
        ours = partial(ops.conv, x, freeze(weight) if frozen else weight, **layer.options)
        yield Case(layer.name, ours, peers, arrays, tolerance=TOLERANCE)


class _BlockEnd(torch.nn.Module):
    """The last layer of a residual block, with its sum and ReLU."""

    def __init__(self, weight: Any, bias: Any) -> None:
        super().__init__()
        self.weight, self.bias = tensor(weight), tensor(bias)

    def forward(self, x: Any, residual: Any) -> Any:
        return functional.conv2d(x, self.weight, self.bias, padding=1).add_(residual).relu_()


def _fused() -> Iterator[Case]:
    for layer in LAYERS[1:5]:
        x, weight = layer.arrays(8)
        bias, residual = random((layer.outputs,), seed=2), random(x.shape, seed=3)
        model, arrays = _BlockEnd(weight, bias), [x, weight, bias, residual]
        peers = pytorch(model, x, residual)
        if not device.on_gpu:
            peers |= runtimes(exported(model, x, residual), [x, residual])
        ours = partial(ops.fused_conv, x, freeze(weight), *arrays[2:], activation="relu", padding=1)
        yield Case(layer.name, ours, peers, arrays, tolerance=TOLERANCE)


def _long_kernels() -> Iterator[Case]:
    x, taps = random((1, 1, 48_000)), random((1, 1, 4096), seed=1)
    peers = pytorch(functional.conv1d, x, taps) | onnx_operator("Conv", x, constants=[taps])
    if not device.on_gpu:
        peers["NumPy"] = lambda: np.correlate(x.ravel(), taps.ravel())[None, None]
    ours = partial(ops.conv, x, taps)
    yield Case("48,000 samples, 4,096 taps", ours, peers, [x], tolerance=TOLERANCE)


def _large_kernels() -> Iterator[Case]:
    """Adjoints of convolutions that have few windows."""
    x, weight = random((8, 64, 28, 28)), random((256, 64, 28, 28), seed=1)
    y, pullback = ops.conv.vjp(x, weight, wrt="x")
    dy = random(y.shape, seed=2)
    peer = torch_backward(partial(functional.conv2d, weight=tensor(weight)), [x], dy)
    name = "gradient of 8x64x28x28 by 256x64x28x28"
    yield Case(name, partial(pullback, dy), {"PyTorch": peer}, [weight, dy], tolerance=TOLERANCE)

    x, weight = random((1, 1, 8, 8)), random((1, 1, 256, 256), seed=1)
    peers = pytorch(functional.conv_transpose2d, x, weight)
    peers |= onnx_operator("ConvTranspose", x, constants=[weight])
    ours = partial(ops.conv_transpose, x, weight)
    yield Case("transpose of 8x8 by 256x256", ours, peers, [x, weight], tolerance=TOLERANCE)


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
    matrices, sizes = col.reshape(4, 576, -1), [np.int64([56, 56]), np.int64([3, 3])]
    peers = pytorch(functional.fold, matrices, output_size=56, kernel_size=3, padding=1)
    peers |= onnx_operator("Col2Im", matrices, constants=sizes, pads=[1] * 4)
    yield Case("4x64x56x56, 3x3", partial(ops.col2im, col, output_size=56, padding=1), peers, [col])


def _resnet18() -> Iterator[Case]:
    """The example's network, with seeded weights, beside torchvision's."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet18.py"))
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    layers = example["fold_batch_norms"]({k: v.numpy() for k, v in model.state_dict().items()})
    layers = {name: tuple(map(device.place, pair)) for name, pair in layers.items()}
    model = fuse(model).to("cuda" if device.on_gpu else "cpu")
    for batch in (1, 8):
        x = random((batch, 3, 224, 224))

        def ours(x: Any = x) -> Any:
            return example["classify"](layers, example["features"](layers, x))

        yield Case(f"batch {batch}", ours, image_model(model, x), [], tolerance=TOLERANCE)


GROUPS = [
    Group("conv", partial(_forward, 8)),
    Group("conv, channels-last", partial(_forward, 8, True)),
    Group("conv, backward", _backward),
    Group("conv, batch 1", partial(_forward, 1), main=False),
    Group("conv, frozen", partial(_forward, 8, frozen=True), main=False),
    Group("conv, frozen, batch 1", partial(_forward, 1, frozen=True), main=False),
    Group("conv, long kernel", _long_kernels, main=False),
    Group("conv, adjoint of a large kernel", _large_kernels, main=False),
    Group("fused_conv, frozen", _fused),
    Group("im2col", _im2col),
    Group("col2im", _col2im),
    Group("ResNet-18", _resnet18),
]
