"""The elementwise ops, on a million values, and GELU on a transformer's hidden layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opdeck import ops

from .device import random
from .harness import Case, Group
from .peers import onnx_operator, pytorch, torch_backward
from .steps import training_step

SHAPE = (1000, 1000)
HIDDEN = (1576, 3072)  # ViT-B/16's, for eight images.
IN_ONNX: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name.capitalize(), {}) for name in ("relu", "sigmoid", "tanh", "elu", "softplus")},
    "leaky_relu": ("LeakyRelu", {}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "hardswish": ("HardSwish", {}),
    "erf": ("Erf", {}),
}
OPTIONS = {"eru": {"r": 3}, "oru": {"r": 3}}
POSITIVE = {"safe_log": 0, "power": 0, "divide": 1}  # The argument that keeps away from 0.

Peers = dict[str, Callable[..., Any]]


def _oru(x: torch.Tensor, r: float) -> torch.Tensor:
    # With abs and sign, the slope at 0 would come out as 0.
    sign = torch.ones(()).to(x).copysign(x.detach())
    return sign * ((r * r * sign * x + 1) ** (1 / r) - 1)


def _eru(x: torch.Tensor, r: float) -> torch.Tensor:
    right = x >= 0
    return torch.where(right, (r * r * x.where(right, 0) + 1) ** (1 / r), (r * x).exp()) - 1 / r


# Where PyTorch lacks an op, it is composed from those that it has.
ACTIVATIONS: Peers = {
    "relu": torch.relu,
    "leaky_relu": lambda x, slope=0.01: functional.leaky_relu(x, slope),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "softplus": functional.softplus,
    "eru": _eru,
    "oru": _oru,
    "erf": torch.erf,
    "erfc": torch.erfc,
    "erfcx": torch.special.erfcx,
    "safe_log": lambda x: torch.where(x == 0, -1e10, x.log()),
}
ARITHMETIC: Peers = {
    "divide": torch.div,
    "power": torch.pow,
    "arctan2": torch.atan2,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "lerp": lambda p, a, b: torch.lerp(b, a, p),
}


def _case(title: str, name: str, shapes: list[tuple[int, ...]]) -> Case:
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes, start=2)]
    if name in POSITIVE:
        arrays[POSITIVE[name]] = abs(arrays[POSITIVE[name]]) + 0.1
    options = OPTIONS.get(name, {})
    peer = partial((ACTIVATIONS | ARITHMETIC)[name], **options)
    return training_step(title, getattr(ops, name), arrays, peer, **options)


def _alike(names: Peers) -> Iterator[Case]:
    for name in names:
        count = 3 if name == "lerp" else 2 if name in ARITHMETIC else 1
        yield _case(name, name, [SHAPE] * count)


def _forward() -> Iterator[Case]:
    """The activations that the runtimes have too. They have no gradients."""
    x = random(SHAPE)
    for name, (operator, attributes) in IN_ONNX.items():
        peers = pytorch(ACTIVATIONS[name], x) | onnx_operator(operator, x, **attributes)
        yield Case(name, partial(getattr(ops, name), x), peers, [x])
    yield Case("silu", partial(ops.silu, x), pytorch(functional.silu, x), [x])


def _gelu() -> Iterator[Case]:
    x, dy = random(HIDDEN), random(HIDDEN, seed=1)
    for approximate, title in (("none", "1576x3072"), ("tanh", "1576x3072 by tanh")):
        ours, theirs = (partial(f, approximate=approximate) for f in (ops.gelu, functional.gelu))
        peers = pytorch(theirs, x) | onnx_operator("Gelu", x, opset=20, approximate=approximate)
        yield Case(title, partial(ours, x), peers, [x])
        pullback = ops.gelu.vjp(x, approximate=approximate)[1]
        peers = {"PyTorch": torch_backward(theirs, [x], dy)}
        yield Case(f"{title}, backward", partial(pullback, dy), peers, [x, dy])


def _dropout() -> Iterator[Case]:
    """PyTorch draws other random numbers, so its result cannot be compared."""
    x = random(SHAPE)
    ours = partial(ops.dropout, x, rate=0.1, seed=1)
    yield Case("a tenth", ours, {}, [x], stand_ins=pytorch(functional.dropout, x, p=0.1))


def _broadcast() -> Iterator[Case]:
    yield _case("divide by a row", "divide", [SHAPE, SHAPE[1:]])
    yield _case("maximum with a column", "maximum", [SHAPE, (SHAPE[0], 1)])


GROUPS = [
    Group("elementwise, one argument", partial(_alike, ACTIVATIONS)),
    Group("elementwise, forward", _forward),
    Group("gelu", _gelu),
    Group("dropout", _dropout),
    Group("elementwise, several", partial(_alike, ARITHMETIC)),
    Group("elementwise, broadcast", _broadcast, main=False),
]
