"""Pooling and unpooling, on a ResNet's stem and a SegNet's first stage."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.nn import functional

from opdeck import ops

from .device import random, tensor
from .harness import Call, Case, Group
from .peers import onnx_runtime, torch_backward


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
        """Return ONNX Runtime's pooling of `x`."""
        rank = x.ndim - 2
        return onnx_runtime(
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
]


def _max_with_indices() -> Iterator[Case]:
    for layer in LAYERS:
        x = random(layer.shape)
        peer = partial(layer.pytorch("max_pool", return_indices=True), tensor(x))
        ours = partial(ops.max_pool, x, **layer.window, return_indices=True)
        yield Case(layer.name, ours, {"PyTorch": peer}, [x])


def _pool(layers: list[Layer], kind: str, channels_last: bool = False) -> Iterator[Case]:
    for layer in layers:
        x = random(layer.shape, channels_last)
        peers: dict[str, Call] = {"PyTorch": partial(layer.pytorch(f"{kind}_pool"), tensor(x))}
        if not channels_last and kind == "max":
            peers |= layer.onnx("MaxPool", x)
        elif not channels_last:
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
        peer = partial(functional.interpolate, tensor(y), scale_factor=2, mode="nearest")
        yield Case(layer.name, partial(ops.unpool, y, kernel_size=2), {"PyTorch": peer}, [y])


GROUPS = [
    Group("max_pool with indices", _max_with_indices, 5),
    Group("max_pool", partial(_pool, LAYERS, "max"), 1),
    Group("average_pool", partial(_pool, LAYERS, "avg"), 3),
    Group("max_pool, channels-last", partial(_pool, LAYERS, "max", True), 1),
    Group("average_pool, channels-last", partial(_pool, LAYERS, "avg", True), 1),
    Group("max_unpool", _max_unpool, 1.5),
    Group("unpool", _unpool, 1.5),
    Group("max_pool, backward", partial(_backward, "max")),
    Group("average_pool, backward", partial(_backward, "avg")),
    Group("max_pool, other shapes", partial(_pool, OTHER_SHAPES, "max")),
    Group("average_pool, other shapes", partial(_pool, OTHER_SHAPES, "avg")),
]
