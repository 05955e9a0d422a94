"""Rotated align and align on volumes, against compositions of PyTorch's `grid_sample`."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchvision.ops import roi_align

from benchmarks import composed_align
from opdeck import ops
from opdeck.compat import torch as adapter
from opdeck.ops.samples.roi import random_rotated_boxes, random_volumes


def assert_agree(ours, theirs, x, boxes, rng):
    y, pullback = ours(x, boxes)
    leaf, dy = torch.tensor(x, requires_grad=True), rng.standard_normal(y.shape)
    expected = theirs(leaf, torch.tensor(boxes))
    expected.backward(torch.tensor(dy))
    assert_allclose(y, expected.detach(), atol=1e-12)
    assert_allclose(pullback(dy)[0], leaf.grad, atol=1e-12)


@pytest.mark.parametrize("ratio", [1, 3])
def test_rotated_boxes_on_and_over_the_edges(rng, ratio):
    x = rng.standard_normal((1, 6, 13, 23))
    boxes = np.float64(random_rotated_boxes(rng, 30, (3, 50), (30, 50)))
    ours = partial(
        ops.roi_align_rotated.vjp, output_size=5, spatial_scale=0.5, sampling_ratio=ratio
    )
    theirs = partial(composed_align.rotated, bins=5, scale=0.5, ratio=ratio)
    assert_agree(ours, theirs, x, boxes, rng)


@pytest.mark.parametrize("op", [ops.roi_average_align, ops.roi_max_align])
def test_volumes(rng, op):
    x = rng.standard_normal((1, 5, 7, 13, 9))
    boxes = np.float64(random_volumes(rng, 11, (2, 12), x.shape[2:]))
    ours = partial(op.vjp, output_size=3, sampling_ratio=2, aligned=True)
    theirs = partial(composed_align.volumes, bins=3, ratio=2, maximum=op is ops.roi_max_align)
    assert_agree(ours, theirs, x, boxes, rng)


def test_a_volume_of_one_slice_is_an_image(rng):
    x, boxes = rng.standard_normal((1, 3, 11, 17)), np.array([[-2.0, 1.5, 0, 13.2, 12.9, 1]])
    y = ops.roi_average_align(x[:, :, None], boxes, output_size=(1, 3, 4))
    expected = roi_align(torch.tensor(x), [torch.tensor(boxes[:, [0, 1, 3, 4]])], (3, 4))
    assert_allclose(y[:, :, 0], expected, atol=1e-12)


def test_the_torch_adapter_wraps_volumes_but_torchvisions_form_refuses_them(rng):
    x, boxes = rng.standard_normal((1, 2, 3, 4, 5)), random_volumes(rng, 2, (1, 4), (3, 4, 5))
    options, leaf = {"output_size": 2, "spatial_scale": (1, 0.5, 0.75)}, torch.tensor(x)
    y, pullback = ops.roi_max_align.vjp(x, boxes, **options)
    wrapped = adapter.wrap("roi_max_align")(leaf.requires_grad_(), torch.tensor(boxes), **options)
    wrapped.backward(wrapped.detach())
    assert_allclose(leaf.grad, pullback(y)[0], rtol=0)
    with pytest.raises(ValueError, match=r"^roi_align: input is a volume"):
        adapter.roi_align(leaf, torch.zeros(1, 5), 2)
