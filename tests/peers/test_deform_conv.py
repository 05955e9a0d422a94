"""Deformable convolution beside torchvision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from torchvision.ops import deform_conv2d

from .oracles import by_torch


@pytest.mark.parametrize("whole", [False, True], ids=["fractions", "whole offsets"])
@pytest.mark.parametrize(
    ("groups", "offset_groups", "window", "counts"),
    [
        (1, 1, {"padding": 1}, (5, 8)),
        (2, 3, {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)}, (2, 8)),
        (6, 2, {"stride": 2}, (2, 3)),
    ],
)
def test_deform_conv(ops, rng, groups, offset_groups, window, counts, whole):
    taps = 6 * offset_groups
    shapes = (2, 6, 5, 7), (12, 6 // groups, 3, 2), (2, 2 * taps, *counts), (2, taps, *counts), 12
    arrays = [2 * rng.standard_normal(shape) for shape in shapes]
    arrays[2] = np.round(arrays[2]) if whole else arrays[2]

    def theirs(x, weight, offset, mask, bias):
        return deform_conv2d(x, offset, weight, bias, mask=mask, **window)

    y, pullback = ops["opdeck.deform_conv"].vjp(*arrays, groups=groups, **window)
    dy = rng.standard_normal(y.shape)
    for got, expected in zip((y, *pullback(dy)), by_torch(theirs)(dy, *arrays), strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-11, strict=True)
