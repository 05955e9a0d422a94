"""Attention beside PyTorch."""

from functools import partial

import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from .oracles import by_torch

attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)


@pytest.mark.parametrize("kind", ["plain", "scaled", "floating", "boolean", "causal"])
@pytest.mark.parametrize("queries", [1, 7])
def test_attention(ops, rng, kind, queries):
    shapes = (2, 4, queries, 5), (2, 2, 11, 5), (2, 2, 11, 3)
    arrays, mask = [rng.standard_normal(s) for s in shapes], rng.standard_normal((4, queries, 11))
    ours, theirs = {
        "scaled": ({"scale": 0.7}, {"scale": 0.7}),
        "boolean": ({"mask": mask > 0}, {"attn_mask": torch.from_numpy(mask > 0)}),
        "causal": ({"causal": True}, {"attn_mask": torch.ones(queries, 11).tril(11 - queries) > 0}),
    }.get(kind, ({}, {}))
    arrays += [mask] * (kind == "floating")
    y, pullback = ops["opdeck.attention"].vjp(*arrays, **ours)
    dy = rng.standard_normal(y.shape)
    results = y, *pullback(dy)[: len(arrays)]
    for got, expected in zip(results, by_torch(attend, **theirs)(dy, *arrays), strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-12, strict=True)
