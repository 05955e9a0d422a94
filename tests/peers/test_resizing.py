"""Parity of resizing with PyTorch and Pillow, and of adaptive pooling with PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch.nn import functional

from .conftest import assert_parity
from .oracles import by_torch

# The sizes, and what they become. No nearest pixel here is decided by PyTorch's float32.
SIZES = [((19,), (7,)), ((7, 13), (16, 5)), ((23, 9), (5, 31)), ((5, 3, 7), (3, 8, 9))]
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(("spatial", "size"), [*SIZES, ((5, 1), (1, 4))])
def test_linear_and_cubic_are_pytorchs(ops, rng, spatial, size, corners):
    x = rng.standard_normal((2, 3, *spatial))
    coordinates = "align_corners" if corners else "half_pixel"
    modes = {"linear": LINEAR[len(size)]} | ({"cubic": "bicubic"} if len(size) == 2 else {})
    for ours, theirs in modes.items():
        peer = by_torch(functional.interpolate, size, mode=theirs, align_corners=corners)
        assert_parity(ops.resize, peer, x, output_size=size, mode=ours, coordinates=coordinates)


@pytest.mark.parametrize(
    ("coordinates", "mode"), [("asymmetric", "nearest"), ("half_pixel", "nearest-exact")]
)
@pytest.mark.parametrize(("spatial", "size"), SIZES)
def test_nearest_is_pytorchs(ops, rng, spatial, size, coordinates, mode):
    x, peer = (
        rng.standard_normal((2, 3, *spatial)),
        by_torch(functional.interpolate, size, mode=mode),
    )
    assert_parity(ops.resize, peer, x, output_size=size, mode="nearest", coordinates=coordinates)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("scale", [(0.3, 1.7), (2.5, 0.45)])
def test_a_scale_is_pytorchs_scale_factor(ops, rng, scale, mode, antialias):
    x, options = rng.standard_normal((2, 3, 23, 17)), {"antialias": antialias}
    peer = by_torch(functional.interpolate, scale_factor=scale, mode=f"bi{mode}", **options)
    assert_parity(ops.resize, peer, x, scale=scale, mode=mode, **options)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("size", [(7, 11), (1, 3), (50, 13)])
def test_antialiasing_is_pillows_and_pytorchs(ops, rng, size, mode):
    x = rng.standard_normal((1, 1, 37, 101))
    options = {"output_size": size, "mode": mode, "antialias": True}
    peer = by_torch(functional.interpolate, size, mode=f"bi{mode}", antialias=True)
    assert_parity(ops.resize, peer, x, **options)
    image = Image.fromarray(np.float32(x[0, 0]))
    pillows = image.resize(size[::-1], Image.Resampling[f"BI{mode.upper()}"])
    assert_allclose(ops.resize(np.float32(x), **options)[0, 0], pillows, rtol=0, atol=1e-6)


def test_pytorchs_nearest_can_miss_a_pixel_that_a_result_lies_exactly_on(ops):
    x = np.arange(26, dtype=np.float32)[None, None]
    ours = ops.resize(x, output_size=22, mode="nearest", coordinates="asymmetric")
    assert_array_equal(ours[0, 0], np.arange(22) * 26 // 22)
    assert (ours[0, 0, 11], functional.interpolate(torch.from_numpy(x), 22)[0, 0, 11]) == (13, 12)


@pytest.mark.parametrize(("spatial", "size"), [*SIZES, ((7, 9), (1, 1)), ((4, 6, 5), (1, 1, 2))])
def test_adaptive_pooling_has_pytorchs_bins(ops, rng, spatial, size):
    x = rng.standard_normal((2, 3, *spatial))
    peer = by_torch(getattr(functional, f"adaptive_avg_pool{len(size)}d"), size)
    assert_parity(ops.adaptive_average_pool, peer, x, output_size=size)
