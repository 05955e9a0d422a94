"""Parity with PyTorch and torchvision."""

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_array_equal
from torch.nn import functional

from .conftest import assert_parity, region_arrays
from .oracles import by_torch

REGION = {"output_size": (2, 4), "spatial_scale": 0.5}
WINDOWS = [
    {"kernel_size": 2, "stride": 2, "padding": 0},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 3, "stride": 1, "padding": 0},
    {"kernel_size": 2, "stride": 3, "padding": 1},
]
any_window = pytest.mark.parametrize("window", WINDOWS)
either_rounding = pytest.mark.parametrize("ceil_mode", [False, True])


@pytest.fixture(params=[(14,), (8, 11), (5, 8, 7)], ids=["1-D", "2-D", "3-D"])
def x(request, rng):
    return rng.standard_normal((2, 3, *request.param))


def of_rank(name, x):
    return getattr(functional, f"{name}{x.ndim - 2}d")


def as_rois(boxes, images):
    return torch.from_numpy(np.column_stack([images, boxes]))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [None, 1, 3])
def test_roi_average_align(ops, rng, aligned, ratio):
    x, *boxes = region_arrays(rng, np.float64)
    options = REGION | {"aligned": aligned}
    align = torchvision.ops.roi_align
    peer = by_torch(align, as_rois(*boxes), sampling_ratio=ratio or -1, **options)
    assert_parity(ops.roi_average_align, peer, x, *boxes, sampling_ratio=ratio, **options)


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_max_align_is_the_largest_of_torchvisions_samples(ops, rng, aligned):
    x, *boxes = region_arrays(rng, np.float64)

    def largest(x):
        settings = as_rois(*boxes), (6, 12), 0.5, 1, aligned
        samples, inside = (torchvision.ops.roi_align(a, *settings) for a in (x, torch.ones_like(x)))
        return functional.max_pool2d(samples.masked_fill(inside == 0, -np.inf), 3)

    options = REGION | {"aligned": aligned, "sampling_ratio": 3, "fill": -np.inf}
    assert_parity(ops.roi_max_align, by_torch(largest), x, *boxes, **options)


def test_roi_max_pool(ops, rng):
    x, *boxes = region_arrays(rng, np.float64)
    peer = by_torch(torchvision.ops.roi_pool, as_rois(*boxes), **REGION)
    assert_parity(ops.roi_max_pool, peer, x, *boxes, inclusive=True, **REGION)


@pytest.mark.parametrize(
    ("name", "adaptive"),
    [
        ("roi_average_pool", functional.adaptive_avg_pool2d),
        ("roi_max_pool", functional.adaptive_max_pool2d),
    ],
)
def test_region_pooling_is_adaptive_pooling_of_a_crop(ops, rng, name, adaptive):
    x = rng.standard_normal((1, 3, 15, 40))
    peer = by_torch(lambda x: adaptive(x[..., 2:13, 4:33], (3, 7)))
    assert_parity(ops[name], peer, x, [[4, 2, 33, 13]], output_size=(3, 7))


@any_window
@either_rounding
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pool(ops, x, window, ceil_mode, dilation):
    options, pool = window | {"ceil_mode": ceil_mode, "dilation": dilation}, of_rank("max_pool", x)
    assert_parity(ops.max_pool, by_torch(pool, **options), x, **options)
    tied = x.round()
    _, indices = pool(torch.from_numpy(tied), return_indices=True, **options)
    assert_array_equal(ops.max_pool(tied, return_indices=True, **options)[1], indices.numpy())


@any_window
@either_rounding
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pool(ops, x, window, ceil_mode, count_include_pad):
    options = window | {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    assert_parity(ops.average_pool, by_torch(of_rank("avg_pool", x), **options), x, **options)


def test_max_unpool(ops, x):
    # PyTorch overwrites at a repeated index, so these windows do not overlap.
    y, indices = ops.max_pool(x, kernel_size=2, return_indices=True)
    size = x.shape[2:]
    peer = by_torch(of_rank("max_unpool", x), torch.tensor(indices).long(), 2, output_size=size)
    assert_parity(ops.max_unpool, peer, y, indices, output_size=size)


@any_window
def test_unpool_is_a_transposed_convolution_with_ones(ops, x, window):
    ones = torch.ones(3, 1, *[window["kernel_size"]] * (x.ndim - 2), dtype=torch.float64)
    steps = {"stride": window["stride"], "padding": window["padding"], "groups": 3}
    peer = by_torch(of_rank("conv_transpose", x), ones, **steps)
    assert_parity(ops.unpool, peer, x, **window)


def test_a_tensor_is_taken_through_dlpack(ops):
    y = ops.max_pool(torch.tensor([[[1.0, 9.0, 2.0, 3.0]]]), kernel_size=2)
    assert_array_equal(y, np.float32([[[9, 3]]]), strict=True)
