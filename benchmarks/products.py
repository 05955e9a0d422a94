"""Dense layers and matrix products, at a transformer's sizes."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opdeck import freeze, ops

from . import device
from .device import random
from .harness import Case, Group
from .peers import onnx_operator, pytorch, torch_backward

SIZES = [(197, 768, 3072), (512, 384, 384), (2048, 2048, 2048), (1, 768, 3072)]
"""Rows, inputs and outputs."""

SHAPES = [((rows, inputs), (inputs, outputs)) for rows, inputs, outputs in SIZES]
SHAPES += [((96, 197, 64), (96, 64, 197))]


def _array_library() -> str:
    return "CuPy" if device.on_gpu else "NumPy"


def _layers() -> Iterator[tuple[str, list[Any]]]:
    for rows, inputs, outputs in SIZES:
        arrays = [random((rows, inputs)), random((outputs, inputs), seed=1), random((outputs,))]
        yield f"{rows}x{inputs} to {outputs}", arrays


def _operands() -> Iterator[tuple[str, Any, Any]]:
    for a, b in SHAPES:
        yield " by ".join("x".join(map(str, s)) for s in (a, b)), random(a), random(b, seed=1)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    y = x @ weight.T
    y += bias
    return y


def _linear(frozen: bool) -> Iterator[Case]:
    for workload, arrays in _layers():
        x, weight, bias = arrays
        peers = pytorch(functional.linear, *arrays) | {_array_library(): partial(_affine, *arrays)}
        # The runtimes pack a constant weight beforehand, but not one that is an input.
        inputs, constants = ([x], [weight, bias]) if frozen else (arrays, [])
        peers |= onnx_operator("Gemm", *inputs, constants=constants, transB=1)
        ours = partial(ops.linear, x, freeze(weight) if frozen else weight, bias)
        yield Case(workload, ours, peers, arrays)


def _linear_backward() -> Iterator[Case]:
    for workload, arrays in _layers():
        y, pullback = ops.linear.vjp(*arrays, wrt=("x", "weight", "bias"))
        dy, (x, weight, _) = random(y.shape, seed=2), arrays
        peers = {
            "PyTorch": torch_backward(functional.linear, arrays, dy),
            _array_library(): lambda dy=dy, x=x, weight=weight: (dy @ weight, dy.T @ x, dy.sum(0)),
        }
        yield Case(workload, partial(pullback, dy), peers, [dy, x, weight])


def _matmul() -> Iterator[Case]:
    for workload, a, b in _operands():
        peers = pytorch(torch.matmul, a, b) | {_array_library(): partial(operator.matmul, a, b)}
        yield Case(
            workload, partial(ops.matmul, a, b), peers | onnx_operator("MatMul", a, b), [a, b]
        )


def _both_gradients(dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return dy @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ dy


def _matmul_backward() -> Iterator[Case]:
    for workload, a, b in _operands():
        y, pullback = ops.matmul.vjp(a, b)
        dy = random(y.shape, seed=2)
        peers = {
            "PyTorch": torch_backward(torch.matmul, [a, b], dy),
            _array_library(): partial(_both_gradients, dy, a, b),
        }
        yield Case(workload, partial(pullback, dy), peers, [dy, a, b])


GROUPS = [
    Group("linear, frozen", partial(_linear, True)),
    Group("linear, not frozen", partial(_linear, False), main=False),
    Group("linear, backward", _linear_backward),
    Group("matmul", _matmul),
    Group("matmul, backward", _matmul_backward),
]
