"""Parity of the dense products with PyTorch."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from .conftest import assert_parity
from .oracles import by_torch

ACTIVATIONS = {
    None: torch.clone,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
}


@pytest.mark.parametrize(
    "shapes",
    [[(7, 5), (5, 9)], [(5,), (2, 5, 3)], [(2, 4, 5), (5,)], [(2, 1, 4, 5), (3, 5, 2)]],
    ids=str,
)
def test_matmul(ops, rng, shapes):
    assert_parity(ops.matmul, by_torch(torch.matmul), *map(rng.standard_normal, shapes))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(ops, rng, activation):
    def layer(x, weight, bias, residual):
        return ACTIVATIONS[activation](functional.linear(x, weight, bias) + residual)

    arrays = map(rng.standard_normal, [(2, 4, 11), (19, 11), (19,), (2, 4, 19)])
    assert_parity(ops.linear, by_torch(layer), *arrays, activation=activation)
