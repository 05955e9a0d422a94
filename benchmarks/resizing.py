"""Resizing and adaptive pooling: a feature pyramid, a segmentation's logits and a photograph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.nn import functional

from opdeck import ops

from .device import random
from .harness import Call, Case, Group
from .peers import onnx_operator, openvino_model, pytorch, torch_backward, viewing

_TOLERANCE = 1e-3  # The peers work out where a result lies in float32.


def _like_pillow(x: Any, size: tuple[int, int]) -> dict[str, Call]:
    """Return OpenVINO's antialiased cubic, on the memory of `x` as it lies."""
    import openvino
    from openvino import opset11

    channels_last = not x.flags.c_contiguous
    memory, axes = (np.moveaxis(x, 1, -1), [1, 2]) if channels_last else (x, [2, 3])
    image = opset11.parameter(memory.shape, np.float32)
    resized = opset11.interpolate(
        image, np.int64(size), "bicubic_pillow", "sizes", cube_coeff=-0.5, axes=np.int64(axes)
    )
    peer = {"OpenVINO": openvino_model(openvino.Model([resized], [image]), [memory])}
    return viewing(peer, lambda y: np.moveaxis(y, -1, 1)) if channels_last else peer


class Resize(NamedTuple):
    """One resizing of images."""

    name: str
    shape: tuple[int, ...]
    size: tuple[int, int]
    mode: str = "linear"
    antialias: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """Ours. Nearest is the kind that PyTorch has by default, and that all peers do fastest."""
        coordinates = "asymmetric" if self.mode == "nearest" else "half_pixel"
        settings = {"mode": self.mode, "coordinates": coordinates, "antialias": self.antialias}
        return {"output_size": self.size, **settings}

    @property
    def pytorch(self) -> Callable[..., Any]:
        """PyTorch's, as a function of the input."""
        mode = self.mode if self.mode == "nearest" else f"bi{self.mode}"
        return partial(functional.interpolate, size=self.size, mode=mode, antialias=self.antialias)

    def runtimes(self, x: Any) -> dict[str, Call]:
        """Return the runtimes' resizing of `x`. OpenVINO antialiases only in its own format."""
        smoothing = {"antialias": 1, "exclude_outside": 1} if self.antialias else {}
        peers = onnx_operator(
            "Resize",
            x,
            constants=[None, None, np.int64([*self.shape[:2], *self.size])],
            only=["ONNX Runtime"] if self.antialias else [],
            mode=self.mode,
            coordinate_transformation_mode=self.options["coordinates"],
            nearest_mode="floor",
            cubic_coeff_a=-0.5,
            **smoothing,
        )
        return peers | _like_pillow(x, self.size) if peers and self.antialias else peers


RESIZES = [
    Resize("pyramid, doubled", (2, 256, 50, 68), (100, 136)),
    Resize("logits, 65 to 513", (1, 21, 65, 65), (513, 513)),
    Resize("1080p to 224, antialiased", (1, 3, 1080, 1920), (224, 224), "cubic", True),
]
NEAREST = [
    Resize("pyramid, doubled", (2, 256, 50, 68), (100, 136), "nearest"),
    Resize("logits, 65 to 513", (1, 21, 65, 65), (513, 513), "nearest"),
]
POOLS = [
    ("global", (32, 2048, 7, 7), 1),
    ("PSPNet, 65 to 6", (2, 512, 65, 65), 6),
    ("VGG, 10x13 to 7", (8, 512, 10, 13), 7),
]


def _resize(resizes: list[Resize], channels_last: bool = False) -> Iterator[Case]:
    for resize in resizes:
        x = random(resize.shape, channels_last)
        peers = pytorch(resize.pytorch, x) | resize.runtimes(x)
        ours = partial(ops.resize, x, **resize.options)
        yield Case(resize.name, ours, peers, [x], tolerance=_TOLERANCE)


def _resize_backward() -> Iterator[Case]:
    for resize in RESIZES:
        x = random(resize.shape)
        y, pullback = ops.resize.vjp(x, **resize.options)
        peers = {"PyTorch": torch_backward(resize.pytorch, [x], y)}
        yield Case(resize.name, partial(pullback, y), peers, [y], tolerance=_TOLERANCE)


def _pool(channels_last: bool = False) -> Iterator[Case]:
    for name, shape, size in POOLS:
        x = random(shape, channels_last)
        peers = pytorch(functional.adaptive_avg_pool2d, x, output_size=size)
        if size == 1:  # ONNX has no other adaptive pooling.
            peers |= onnx_operator("GlobalAveragePool", x)
        yield Case(name, partial(ops.adaptive_average_pool, x, output_size=size), peers, [x])


def _pool_backward() -> Iterator[Case]:
    for name, shape, size in POOLS:
        x = random(shape)
        y, pullback = ops.adaptive_average_pool.vjp(x, output_size=size)
        peer = torch_backward(partial(functional.adaptive_avg_pool2d, output_size=size), [x], y)
        yield Case(name, partial(pullback, y), {"PyTorch": peer}, [y])


GROUPS = [
    Group("resize", partial(_resize, RESIZES)),
    Group("resize, channels-last", partial(_resize, RESIZES, True)),
    Group("resize, nearest", partial(_resize, NEAREST)),
    Group("adaptive_average_pool", _pool),
    Group("adaptive_average_pool, channels-last", partial(_pool, True)),
    Group("resize, backward", _resize_backward, main=False),
    Group("adaptive_average_pool, backward", _pool_backward, main=False),
]
