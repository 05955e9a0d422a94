"""Pooling and unpooling, on a ResNet's stem and a SegNet's first stage."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.nn import functional

from opdeck import ops

from . import device
from .device import random, tensor
from .harness import Call, Case, Group
from .peers import onnx_operator, pytorch, torch_backward


class Layer(NamedTuple):
    """One pooling layer."""

    name: str
    shape: tuple[int, ...]
    kernel_size: int
    stride: int
    padding: int = 0

    @property
    def window(self) -> dict[str, Any]:
        """The options, which opdeck and PyTorch name alike."""
        return {"kernel_size": self.kernel_size, "stride": self.stride, "padding": self.padding}

    def pytorch(self, name: str, **options: Any) -> Callable[..., Any]:
        """Return PyTorch's pooling as a function of the input."""
        return partial(
            getattr(functional, f"{name}{len(self.shape) - 2}d"), **self.window, **options
        )

    def onnx(self, operator: str, x: Any, **attributes: Any) -> dict[str, Call]:
        """Return the runtimes' pooling of `x`."""
        rank = x.ndim - 2
        return onnx_operator(
            operator,
            x,
            kernel_shape=[self.kernel_size] * rank,
            strides=[self.stride] * rank,
            pads=[self.padding] * 2 * rank,
            **attributes,
        )


LAYERS = [Layer("stem", (8, 64, 112, 112), 3, 2, 1), Layer("SegNet", (2, 64, 360, 480), 2, 2)]
OTHER_SHAPES = [
    Layer("3-D", (2, 32, 16, 56, 56), 2, 2),
    Layer("global", (32, 2048, 7, 7), 7, 7),
    Layer("stride 1, small planes", (8, 477, 14, 14), 3, 1, 1),
    Layer("SPPF", (1, 256, 20, 20), 5, 1, 2),
]
LARGE_WINDOWS = [
    Layer(f"512x512, size {size}", (1, 1, 512, 512), size, 1, size // 2) for size in (15, 51)
]


def _max_with_indices() -> Iterator[Case]:
    for layer in LAYERS:
        x = random(layer.shape)
        peers = pytorch(layer.pytorch("max_pool", return_indices=True), x)
        numbered_otherwise = layer.onnx("MaxPool", x, outputs=2)
        ours = partial(ops.max_pool, x, **layer.window, return_indices=True)
        yield Case(layer.name, ours, peers, [x], stand_ins=numbered_otherwise)


def _scipy(layer: Layer, kind: str, x: Any) -> dict[str, Call]:
    """Return SciPy's filter, if the layer is one: it has a window around each element."""
    if device.on_gpu or layer.stride > 1:
        return {}
    from scipy import ndimage

    function, fill = (
        (ndimage.maximum_filter, -np.inf) if kind == "max" else (ndimage.uniform_filter, 0)
    )
    size = (1, 1, *[layer.kernel_size] * (x.ndim - 2))
    return {"SciPy": partial(function, x, size, mode="constant", cval=fill)}


def _pool(layers: list[Layer], kind: str, channels_last: bool = False) -> Iterator[Case]:
    for layer in layers:
        x = random(layer.shape, channels_last)
        peers = pytorch(layer.pytorch(f"{kind}_pool"), x) | _scipy(layer, kind, x)
        if kind == "max":
            peers |= layer.onnx("MaxPool", x)
        else:
            peers |= layer.onnx("AveragePool", x, count_include_pad=1)
        ours = partial(ops.max_pool if kind == "max" else ops.average_pool, x, **layer.window)
        yield Case(layer.name, ours, peers, [x])


def _backward(kind: str) -> Iterator[Case]:
    for layer in LAYERS:
        x = random(layer.shape)
        y, pullback = (ops.max_pool if kind == "max" else ops.average_pool).vjp(x, **layer.window)
        peer = torch_backward(layer.pytorch(f"{kind}_pool"), [x], y)
        yield Case(layer.name, partial(pullback, y), {"PyTorch": peer}, [y])


def _max_unpool() -> Iterator[Case]:
    for layer in LAYERS:
        y, indices = ops.max_pool(random(layer.shape), **layer.window, return_indices=True)
        size = layer.shape[2:]
        tensors = tensor(y), tensor(indices).long()
        peers: dict[str, Call] = {
            "PyTorch": partial(functional.max_unpool2d, *tensors, **layer.window, output_size=size)
        }
        ours = partial(ops.max_unpool, y, indices, output_size=size)
        # Where windows overlap, an index can repeat: opdeck adds, and PyTorch overwrites.
        exact, stand_ins = (peers, {}) if layer.stride >= layer.kernel_size else ({}, peers)
        yield Case(layer.name, ours, exact, [y, indices], stand_ins)


def _unpool() -> Iterator[Case]:
    for layer in LAYERS:
        y = ops.max_pool(random(layer.shape), **layer.window)
        upsamplers = pytorch(functional.interpolate, y, scale_factor=2, mode="nearest")
        upsamplers |= onnx_operator(
            "Resize",
            y,
            constants=[None, np.float32([1, 1, 2, 2])],
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        yield Case(layer.name, partial(ops.unpool, y, kernel_size=2), upsamplers, [y])


GROUPS = [
    Group("max_pool with indices", _max_with_indices),
    Group("max_pool", partial(_pool, LAYERS, "max")),
    Group("average_pool", partial(_pool, LAYERS, "avg")),
    Group("max_pool, channels-last", partial(_pool, LAYERS, "max", True)),
    Group("average_pool, channels-last", partial(_pool, LAYERS, "avg", True)),
    Group("max_unpool", _max_unpool),
    Group("unpool", _unpool),
    Group("max_pool, backward", partial(_backward, "max"), main=False),
    Group("average_pool, backward", partial(_backward, "avg"), main=False),
    Group("max_pool, other shapes", partial(_pool, OTHER_SHAPES, "max"), main=False),
    Group("average_pool, other shapes", partial(_pool, OTHER_SHAPES, "avg"), main=False),
    Group("max_pool, large windows", partial(_pool, LARGE_WINDOWS, "max"), main=False),
    Group("average_pool, large windows", partial(_pool, LARGE_WINDOWS, "avg"), main=False),
]
