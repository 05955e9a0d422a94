"""`fused_conv`, and what convolution keeps of frozen weights."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck.lowering import convolution

from .conftest import assert_refused
from .test_convolution import LARGE, assert_verified, either_layout, laid_out

pytestmark = pytest.mark.kernels

X, WEIGHT = np.float64([[[1, 2, 4, 8]]]), np.float64([[[-1, 1]]])  # Their convolution is 1, 2, 4.


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(None, [-1.5, 1.5, 7]), ("relu", [0, 1.5, 7]), ("relu6", [0, 1.5, 6])],
)
def test_the_activation_follows_the_bias_and_the_residual(ops, activation, expected):
    y = ops.fused_conv(X, WEIGHT, [0.5], [[[-3, -1, 2.5]]], activation=activation)
    assert_array_equal(y, [[expected]])


def test_no_gradient_passes_where_the_activation_is_flat(ops):
    _, pullback = ops.fused_conv.vjp(X, WEIGHT, [0.5], [[[-3, -1, 0]]], activation="relu")
    dx, dweight, dbias, dresidual = (g.ravel().tolist() for g in pullback([[[1, 10, 100]]]))
    assert (dx, dweight) == ([0, -10, -90, 100], [420, 840])
    assert (dbias, dresidual) == ([110], [0, 10, 100])


def test_no_input_channels_leave_the_epilogue(ops):
    x, weight = np.ones((1, 0, 3)), np.ones((2, 0, 2))
    y = ops.fused_conv(x, weight, [5, 7], [[[1, -6], [-9, 2]]], activation="relu")
    assert_array_equal(y, [[[6, 0], [0, 9]]])


@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((2, 48, 5, 17), (3, 3), {"stride": 2, "padding": 1, "activation": "relu"}),
        ((1, 80, 6, 15), (2, 5), {"padding": ((3, 0), (9, 1)), "dilation": (2, 1)}),
        ((2, 16, 4, 19), (5, 5), {"stride": (3, 2), "padding": 2, "activation": "hardswish"}),
        ((1, 32, 7, 8), (7, 7), {"padding": 3, "activation": "relu6"}),
        ((3, 16, 1, 1), (3, 3), {"padding": 1}),
        ((2, 16, 30), (7,), {}),
    ],
)
@either_layout
def test_depthwise_layers_on_whole_vectors(build, rng, x, kernel, options, channels_last):
    shapes = x, (x[1], 1, *kernel), x[1]
    x, weight, bias = laid_out(channels_last, *(rng.standard_normal(s, np.float32) for s in shapes))
    options = options | {"groups": len(bias), "channels_last": channels_last}
    with opdeck.registry.verifying():
        y = opdeck.ops.fused_conv(x, weight, bias, **options)
        assert opdeck.ops.fused_conv(x, opdeck.freeze(weight), None, y, **options).any()


@pytest.mark.parametrize("channels", [1, 2], ids=["depthwise", "dense"])
def test_float16_is_rounded_only_after_the_residual(kernels, channels):
    x, weight = np.float16([[[2048, 1]]]), np.ones((channels, 1, 2), np.float16)
    y = kernels.fused_conv(x, weight, None, np.full((1, channels, 1), -2048, np.float16))
    assert_array_equal(y, 1)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_float16_batch_is_widened_a_few_images_at_a_time(kernels, rng, monkeypatch, groups):
    monkeypatch.setattr(convolution, "_MOST_WIDENED", 48)
    shapes = (5, 2, 6), (2, 2 // groups, 3), 2, (5, 2, 4)
    arrays = (rng.standard_normal(shape).astype(np.float16) for shape in shapes)
    assert_verified(kernels.fused_conv, rng, *arrays, activation="silu", groups=groups)


def large_layer(rng, name, channels_last, dtype=np.float32):
    shape, weight_shape, options = LARGE[name]
    arrays = (rng.standard_normal(s).astype(dtype) for s in (shape, weight_shape, weight_shape[0]))
    return *laid_out(channels_last, *arrays), options | {"channels_last": channels_last}


@either_layout
@pytest.mark.parametrize("name", LARGE)
def test_fusing_and_freezing_change_no_bit(build, rng, name, channels_last):
    x, weight, bias, options = large_layer(rng, name, channels_last)
    y, pullback = opdeck.ops.conv.vjp(x, weight, bias, wrt="x", **options)
    residual, frozen = rng.standard_normal(y.shape, np.float32), opdeck.freeze(weight)
    for used in (weight, frozen, frozen):
        fused = opdeck.ops.fused_conv(x, used, bias, residual, activation="relu", **options)
        assert_array_equal(fused, np.maximum(y + residual, 0))
    _, frozen_pullback = opdeck.ops.conv.vjp(x, frozen, bias, wrt="x", **options)
    assert_array_equal(frozen_pullback(y), pullback(y))


@either_layout
def test_a_large_float16_layer_matches_the_reference(build, rng, channels_last):
    x, weight, bias, options = large_layer(rng, "winograd, grouped", channels_last, np.float16)
    residual = rng.standard_normal(opdeck.ops.conv(x, weight, **options).shape).astype(np.float16)
    arrays = (x, opdeck.freeze(weight), bias, residual)
    assert_verified(opdeck.ops.fused_conv, rng, *arrays, activation="hardswish", **options)


@pytest.mark.parametrize("masked", [False, True])
def test_one_frozen_weight_serves_every_call(build, rng, masked):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((1, 32, 12, 12), (32, 32, 3, 3)))
    x[0, 3, 5, 5] = 1e8  # Winograd gives up the blocks around it.
    weight[..., 2] *= not masked
    frozen = opdeck.freeze(weight)
    calls = [
        lambda w: opdeck.ops.conv(x, w, padding=1),
        lambda w: opdeck.ops.conv(x[..., :3, :3], w),
        lambda w: opdeck.ops.conv(x, w, algorithm="direct"),
        lambda w: opdeck.ops.conv(x, w, stride=2),
        lambda w: opdeck.ops.conv(np.tile(x, (1, 2, 1, 1)), w, groups=2),
        lambda w: opdeck.ops.conv(x, w[16:]),
        lambda w: opdeck.ops.conv_transpose(x, w),
    ]
    for call in calls * 3:
        assert_array_equal(call(frozen), call(weight))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": X}, r"residual has shape \(1, 1, 4\), but the result has shape \(1, 1, 3\)"),
        ({"activation": "tanh"}, "activation is 'tanh', but must be None or 'relu'"),
        ({"bias": np.ones(3)}, r"bias has shape \(3,\), but .* needs \(1,\)"),
    ],
)
def test_bad_arguments_are_refused(ops, changes, message):
    assert_refused(ops.fused_conv, {"x": X, "weight": WEIGHT} | changes, ValueError, message)
