"""Convolution beside PyTorch's, and a real ResNet-18."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose
from torch.nn import functional

from ..conftest import python
from .conftest import assert_parity
from .oracles import by_torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet18.py"
# No two axes agree in anything.
SPATIAL, KERNEL = (13, 10, 9), (2, 4, 3)
STRIDE, PADDING, DILATION = (3, 1, 2), (1, 0, 2), (3, 2, 1)
any_rank = pytest.mark.parametrize("rank", [1, 2, 3])
any_groups = pytest.mark.parametrize("groups", [1, 2, 4])


def window(rank):
    return STRIDE[-rank:], PADDING[-rank:], DILATION[-rank:]


def options(rank, **more):
    return dict(zip(("stride", "padding", "dilation"), window(rank), strict=True)) | more


def layer(rng, rank, groups, transposed=False):
    weight = (4, 8 // groups) if transposed else (8, 4 // groups)
    shapes = (2, 4, *SPATIAL[-rank:]), (*weight, *KERNEL[-rank:]), 8
    return [rng.standard_normal(shape) for shape in shapes]


@any_rank
@any_groups
def test_conv(ops, rng, rank, groups):
    stride, padding, dilation = window(rank)
    peer = by_torch(getattr(functional, f"conv{rank}d"), stride, padding, dilation, groups)
    assert_parity(ops.conv, peer, *layer(rng, rank, groups), **options(rank, groups=groups))


@any_rank
@any_groups
def test_conv_transpose(ops, rng, rank, groups):
    stride, padding, dilation = window(rank)
    arrays, ours = layer(rng, rank, groups, transposed=True), options(rank, groups=groups)
    extra = [step - 1 for step in stride]
    size = tuple(np.add(ops.conv_transpose(*arrays, **ours).shape[2:], extra).tolist())
    function = getattr(functional, f"conv_transpose{rank}d")
    peer = by_torch(function, stride, padding, extra, groups, dilation)
    assert_parity(ops.conv_transpose, peer, *arrays, **ours, output_size=size)


@any_rank
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(("stride", "padding", "extra"), [(1, 0, 1), (2, 2, 4)])
def test_conv_transpose_past_its_stride(ops, rng, rank, groups, kernel, stride, padding, extra):
    shapes = (2, 4, *(5, 4, 6)[-rank:]), (4, 4 // groups, *[kernel] * rank), 4
    arrays = [rng.standard_normal(shape) for shape in shapes]
    ours = {"stride": stride, "padding": padding, "dilation": 5, "groups": groups}
    size = tuple(np.add(ops.conv_transpose(*arrays, **ours).shape[2:], extra).tolist())
    peer = by_torch(getattr(functional, f"conv_transpose{rank}d"), output_padding=extra, **ours)
    assert_parity(ops.conv_transpose, peer, *arrays, **ours, output_size=size)


@any_rank
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_padding_by_name(ops, rng, rank, padding):
    window = {"padding": padding, "dilation": DILATION[-rank:]}
    peer = by_torch(getattr(functional, f"conv{rank}d"), **window)
    assert_parity(ops.conv, peer, *layer(rng, rank, 1), **window)


def test_same_padding_at_a_stride(ops, rng):
    def padded(function, value=0.0):
        return by_torch(
            lambda x, *rest: function(functional.pad(x, (1, 1, 1, 2), value=value), *rest)
        )

    x, weight, bias = layer(rng, 2, 1)  # Windows of 4 x 3 on 10 x 9 give 4 x 5.
    window, kernel = {"stride": (3, 2), "padding": "same"}, KERNEL[-2:]
    conv = padded(lambda *arrays: functional.conv2d(*arrays, (3, 2)))
    assert_parity(ops.conv, conv, x, weight, bias, **window)
    unfold = padded(lambda x: functional.unfold(x, kernel, stride=(3, 2)).view(2, 4, 4, 3, 4, 5))
    assert_parity(ops.im2col, unfold, x, kernel_size=kernel, **window)
    largest = padded(lambda x: functional.max_pool2d(x, kernel, (3, 2)), -np.inf)
    mean = padded(lambda x: functional.avg_pool2d(x, kernel, (3, 2)))
    for ceil_mode in (False, True):
        assert_parity(ops.max_pool, largest, x, kernel_size=kernel, ceil_mode=ceil_mode, **window)
        assert_parity(ops.average_pool, mean, x, kernel_size=kernel, ceil_mode=ceil_mode, **window)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (None, lambda sums: sums),
        ("relu", functional.relu),
        ("relu6", functional.relu6),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda sums: functional.gelu(sums, approximate="tanh")),
        ("silu", functional.silu),
        ("hardswish", functional.hardswish),
    ],
)
def test_fused_conv(ops, rng, activation, function):
    arrays, ours = layer(rng, 2, 2), options(2, groups=2)
    residual = rng.standard_normal(ops.conv(*arrays, **ours).shape)
    peer = by_torch(lambda x, w, b, r: function(functional.conv2d(x, w, b, *window(2), 2) + r))
    assert_parity(ops.fused_conv, peer, *arrays, residual, **ours, activation=activation)


def test_uneven_padding(ops, rng):
    peer = by_torch(lambda x, *rest: functional.conv2d(functional.pad(x, (2, 3, 0, 1)), *rest))
    assert_parity(ops.conv, peer, *layer(rng, 2, 1), padding=((0, 1), (2, 3)))


def test_columns(ops, rng):
    (stride, padding, dilation), kernel = window(2), KERNEL[-2:]
    x = rng.standard_normal((2, 3, *SPATIAL[-2:]))
    col = rng.standard_normal(ops.im2col(x, kernel_size=kernel, **options(2)).shape)
    unfold = by_torch(
        lambda x: functional.unfold(x, kernel, dilation, padding, stride).view(col.shape)
    )
    assert_parity(ops.im2col, unfold, x, kernel_size=kernel, **options(2))
    fold = by_torch(
        lambda c: functional.fold(
            c.flatten(4).flatten(1, 3), x.shape[2:], kernel, dilation, padding, stride
        )
    )
    assert_parity(ops.col2im, fold, col, output_size=x.shape[2:], **options(2))


@pytest.mark.parametrize("kind", ["binary", "low-bit", "masked"])
def test_convolution_on_a_transformed_weight(ops, rng, kind):
    x, weight, _ = layer(rng, 2, 1)
    mask = rng.random(weight.shape) < 0.5
    used, to_weight = {
        "binary": lambda: ops.binarize.vjp(weight),
        "low-bit": lambda: ops.quantize.vjp(weight, bits=3),
        "masked": lambda: (weight * mask, lambda d: (d * mask,)),
    }[kind]()
    y, pullback = ops.conv.vjp(x, used, wrt=("x", "weight"))
    dx, dused = pullback(y)

    def transformed(w):
        if kind == "masked":
            return w * torch.from_numpy(mask)
        levels = 2 * (7 * (w / 2 + 0.5).clip(0, 1)).round() / 7 - 1
        return w + ((w.sign() if kind == "binary" else levels) - w).detach()

    theirs = by_torch(lambda x, w: functional.conv2d(x, transformed(w)))(y, x, weight)
    for ours, expected in zip((y, dx, *to_weight(dused)), theirs, strict=True):
        assert_allclose(ours, expected, rtol=0, atol=1e-10)


def test_resnet18_has_pytorchs_logits():
    example = runpy.run_path(str(EXAMPLE))
    tensors, photo = example["load_tensors"](), example["load_photo"](None)
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    model.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    layers = example["fold_batch_norms"](tensors)
    # Alone, and in a batch large enough for Winograd at every stage.
    for images in (photo, np.concatenate([np.roll(photo, 9 * n, axis=3) for n in range(8)])):
        logits = example["classify"](layers, example["features"](layers, images))
        assert_allclose(logits, model(torch.from_numpy(images)), rtol=0, atol=1e-4)


def test_the_resnet_example_sees_grace_hoppers_uniform():
    assert "middle: military uniform" in python(EXAMPLE)
