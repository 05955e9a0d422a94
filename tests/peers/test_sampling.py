"""Grid sampling beside PyTorch, and deformable attention beside the `transformers` package."""

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import opdeck
from opdeck.compat.torch import wrap

from .conftest import assert_parity
from .oracles import by_torch

THEIR_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        *((mode, (5, 7)) for mode in THEIR_MODES),
        ("cubic", (1, 2)),
        ("nearest", (3, 4, 5)),
        ("linear", (3, 4, 5)),
    ],
)
def test_grid_sample(ops, rng, mode, sizes, padding_mode, align_corners):
    x = rng.standard_normal((2, 3, *sizes))
    grid = rng.standard_normal((2, *(2, 3, 11)[-len(sizes) :], len(sizes))) ** 3
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    peer = by_torch(functional.grid_sample, mode=THEIR_MODES[mode], **options)
    assert_parity(ops["opdeck.grid_sample"], peer, x, grid, mode=mode, **options)


def test_a_channels_last_tensor_is_sampled_with_an_ordinary_grid(rng):
    x, grid = rng.standard_normal((2, 3, 5, 7)), rng.uniform(-1, 1, (2, 4, 9, 2))
    x, dy = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1), rng.standard_normal((2, 3, 4, 9))
    ours = by_torch(wrap("opdeck.grid_sample"))(dy, x, grid)
    theirs = by_torch(functional.grid_sample, align_corners=False)(dy, x, grid)
    for got, expected in zip(ours, theirs, strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-12)


def test_deformable_attention(ops, rng):
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    shapes, each = [(7, 9), (3, 5), (1, 2)], (2, 5, 3, 3, 4)
    value, weights = rng.standard_normal((2, 80, 3, 5)), rng.random(each)

    def theirs(value, locations, weights):
        layer = detr.MultiScaleDeformableAttention()
        return layer(value, torch.tensor(shapes), shapes, None, locations, weights, 64)

    arrays = value, rng.uniform(-0.3, 1.3, (*each, 2)), weights
    assert_parity(ops["opdeck.deformable_attention"], by_torch(theirs), *arrays, shapes=shapes)


@pytest.mark.parametrize("lazy", [1, 3])
def test_dask_splits_arrays_of_different_ranks_along_the_batch(rng, lazy):
    arrays = [rng.random(shape) for shape in ((4, 6, 2, 3), (4, 3, 2, 1, 2, 2), (4, 3, 2, 1, 2))]
    chunked = [da.from_array(array, chunks={0: 2}) for array in arrays[:lazy]]
    y = opdeck.ops.deformable_attention(*chunked, *arrays[lazy:], shapes=[(2, 3)])
    assert_array_equal(y.compute(), opdeck.ops.deformable_attention(*arrays, shapes=[(2, 3)]))
