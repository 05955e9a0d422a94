"""Convolution and its transpose, columns, shifts and quantisers."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry

from .conftest import DTYPES, assert_refused, gradient, to_last

pytestmark = pytest.mark.kernels

either_layout = pytest.mark.parametrize("channels_last", [False, True])


def laid_out(channels_last, *arrays):
    return [to_last(a) if channels_last and a.ndim > 2 else a for a in arrays]


def assert_verified(op, rng, *arrays, **options):
    """Hold a call and its gradients to the reference."""
    with registry.verifying():
        y, pullback = op.vjp(*arrays, **options)
        assert all(g.any() for g in pullback(rng.standard_normal(y.shape)) if g is not None)


@st.composite
def layers(draw):
    """The shapes of x and of a weight, and options that fit them."""
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(rank))

    kernel, dilation, padding = (
        each(1, 3),
        each(1, 3),
        tuple(zip(each(0, 3), each(0, 3), strict=True)),
    )
    spatial = [
        max((k - 1) * d + 1 - sum(p), 1) + spare
        for k, d, p, spare in zip(kernel, dilation, padding, each(0, 5), strict=True)
    ]
    inputs, outputs = draw(st.sampled_from([1, 2, 17])), draw(st.sampled_from([1, 3]))
    options = {"stride": each(1, 4), "padding": padding, "dilation": dilation, "groups": groups}
    return (2, groups * inputs, *spatial), (groups * outputs, inputs, *kernel), options


# Values


def test_conv_correlates_without_turning_the_filter(ops):
    x = np.arange(12.0).reshape(1, 1, 3, 4)  # x[r, c] = 4r + c
    y = ops.conv(x, [[[[1, 10], [100, 1000]]]], [0.5])
    assert_array_equal(y[0, 0], 1111 * x[0, 0, :2, :3] + 10 + 400 + 5000 + 0.5)


def test_stride_uneven_padding_and_dilation(ops):
    # Padded, x is 0 0 1 2 3 4 5 0, and the windows take places (0, 3), (2, 5) and (4, 7).
    y = ops.conv([[[1, 2, 3, 4, 5]]], [[[10, 1]]], stride=2, padding=[(2, 1)], dilation=3)
    assert_array_equal(y, [[[2, 14, 30]]])


def test_a_depthwise_multiplier_keeps_each_channels_outputs_together(ops):
    y = ops.conv([[[1], [10]]], [[[2]], [[3]], [[4]], [[5]]], groups=2)
    assert_array_equal(y.ravel(), [2, 3, 40, 50])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "valid"}, [12, 23, 34, 45]),
        ({"padding": "same"}, [12, 23, 34, 45, 50]),
        ({"padding": "same", "stride": 2}, [12, 34, 50]),
        ({"padding": "same", "stride": 3}, [12, 45]),
        ({"padding": "same", "stride": 7}, [12]),
        ({"padding": "same", "dilation": 3}, [3, 14, 25, 30, 40]),
    ],
)
def test_padding_by_name_puts_the_odd_zero_after(ops, options, expected):
    x = [[[1, 2, 3, 4, 5]]]
    assert_array_equal(ops.conv(x, [[[10, 1]]], **options), [[expected]])
    assert_array_equal([10, 1] @ ops.im2col(x, kernel_size=2, **options), [[expected]])


def test_a_dilation_allows_a_larger_output_size_of_the_transpose(ops):
    y, pullback = ops.conv_transpose.vjp([[[1, 2]]], [[[1, 10]]], dilation=2, output_size=5)
    assert_array_equal(y, [[[1, 2, 10, 20, 0]]])
    dx, dweight, _ = pullback([[[1, 2, 3, 4, np.nan]]])
    assert_array_equal(dx, [[[31, 42]]])
    assert_array_equal(dweight, [[[5, 11]]])


def test_a_larger_output_size_of_the_transpose_holds_only_the_bias(ops):
    y = ops.conv_transpose([[[1, 2]]], [[[1, 10]]], [0.5], stride=3, output_size=7)
    assert_array_equal(y.ravel() - 0.5, [1, 10, 0, 2, 20, 0, 0])


def test_no_input_channels_leave_the_bias(ops):
    y = ops.conv(np.ones((1, 0, 3)), np.ones((2, 0, 2)), [5, 7])
    assert_array_equal(y, [[[5, 5], [7, 7]]])


def test_float16_is_summed_in_float32(kernels):
    x, weight = np.ones((1, 5000, 1), np.float16), np.ones((1, 5000, 1), np.float16)
    assert kernels.conv(x, weight).item() == 5000
    _, pullback = kernels.conv.vjp(x.reshape(1, 1, -1), weight[:, :1], weight[0, 0])
    _, dweight, dbias = pullback(x.reshape(1, 1, -1))
    assert dweight.item() == dbias.item() == 5000


def test_the_pullback_gives_what_wrt_names_and_none_for_no_bias(ops):
    x, weight = np.float64([[[1, 2, 4]]]), np.float64([[[10, 1]]])
    dx, dweight, dbias = ops.conv.vjp(x, weight)[1]([[[1, 100]]])
    assert (dx.tolist(), dweight.tolist(), dbias) == ([[[10, 1001, 100]]], [[[201, 402]]], None)
    (dbias,) = ops.conv.vjp(x, weight, [0.0], wrt="bias")[1]([[[1, 100]]])
    assert dbias.tolist() == [101]


def test_a_transposed_view_gives_a_channels_last_result(ops, rng):
    x, weight = rng.standard_normal((2, 3, 5, 6)), rng.standard_normal((4, 3, 2, 3))
    y = ops.conv(np.moveaxis(to_last(x), -1, 1), weight)
    assert np.moveaxis(y, 1, -1).flags.c_contiguous
    assert_allclose(y, ops.conv(x, weight), atol=1e-12)


def test_columns_are_laid_out_as_documented(ops):
    x = np.arange(24.0).reshape(1, 2, 3, 4)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))
    assert_array_equal(ops.im2col(x, kernel_size=(2, 3)), windows.transpose(0, 1, 4, 5, 2, 3))
    last = ops.im2col(to_last(x), kernel_size=(2, 3), channels_last=True)
    assert_array_equal(last, np.moveaxis(windows, 1, -1))


# Identities


@given(layers(), st.booleans())
def test_conv_transpose_is_the_adjoint_of_conv(kernels, layer, channels_last):
    (shape, weight_shape, options), rng = layer, np.random.default_rng(0)
    x, weight = laid_out(channels_last, *map(rng.standard_normal, (shape, weight_shape)))
    with registry.verifying():
        y, pullback = kernels.conv.vjp(x, weight, **options, channels_last=channels_last)
        dy = rng.standard_normal(y.shape)
        back = kernels.conv_transpose(
            dy, weight, **options, output_size=shape[2:], channels_last=channels_last
        )
        dx, dweight, _ = pullback(dy)
    assert_array_equal(back, dx)
    assert_allclose([np.sum(x * back), np.sum(weight * dweight)], np.sum(y * dy), atol=1e-9)


@given(layers(), st.booleans())
def test_col2im_is_the_adjoint_of_im2col(kernels, layer, channels_last):
    (shape, weight_shape, options), rng = layer, np.random.default_rng(0)
    (x,) = laid_out(channels_last, rng.standard_normal((1, 2, *shape[2:])))
    options = {name: options[name] for name in ("stride", "padding", "dilation")}
    options["channels_last"] = channels_last
    with registry.verifying():
        col = kernels.im2col(x, kernel_size=weight_shape[2:], **options)
        other = rng.standard_normal(col.shape)
        back = kernels.col2im(other, output_size=shape[2:], **options)
    assert_allclose(np.sum(col * other), np.sum(x * back), atol=1e-9)


# The CPU kernel's paths, at the sizes that reach them

LARGE = {
    "winograd": ((2, 35, 30, 27), (70, 35, 3, 3), {"padding": ((0, 2), (1, 3))}),
    "winograd, grouped": ((9, 66, 9, 10), (64, 33, 3, 3), {"padding": 1, "groups": 2}),
    "winograd, in slabs": ((1, 32, 5, 14, 13), (33, 32, 1, 3, 3), {"padding": (1, 1, 1)}),
    "winograd, streamed": ((4, 270, 9, 8), (262, 270, 3, 3), {"padding": 1}),
    "winograd, few blocks": ((1, 136, 7, 7), (48, 136, 3, 3), {"padding": 1}),
    "many bricks": ((2, 3, 90, 101), (20, 3, 5, 4), {"stride": (2, 1), "padding": 2}),
    "long rows": ((1, 5, 40_000), (3, 5, 3), {"stride": 2, "dilation": 2}),
    "deep": ((3, 300, 5, 4), (270, 300, 2, 3), {"stride": 2, "padding": 1}),
    "pointwise": ((2, 150, 41, 37), (19, 150, 1, 1), {}),
    "pointwise, whole vectors": ((40, 64, 5, 6), (96, 32, 1, 1), {"groups": 2}),
    "pointwise, strided and shallow": ((2, 20, 33, 37), (88, 20, 1, 1), {"stride": 2}),
    "strided, whole vectors": ((2, 32, 21, 20), (80, 32, 3, 2), {"stride": (2, 3)}),
    "depthwise": ((2, 83, 45, 50), (83, 1, 3, 3), {"groups": 83, "padding": 1}),
    "depthwise, in shares": ((1, 301, 17, 19), (301, 1, 3, 2), {"groups": 301, "padding": 1}),
    "depthwise, strided": ((2, 35, 45, 70), (35, 1, 5, 3), {"groups": 35, "stride": 2}),
    "depthwise, wide": ((2, 3, 60, 261), (3, 1, 7, 4), {"groups": 3, "padding": ((9, 2), (0, 5))}),
    "pointwise, in shares": ((1, 260, 523), (600, 130, 1), {"groups": 2}),
    "long filter": ((2, 4, 5, 300), (2, 2, 2, 140), {"groups": 2, "stride": (2, 1), "padding": 3}),
    "scattered": ((3, 10, 17, 75), (280, 5, 16, 70), {"groups": 2, "padding": ((0, 1), (2, 0))}),
    "in sections": ((1, 600, 12, 13), (9, 600, 11, 11), {"stride": (1, 2), "padding": 1}),
}


@either_layout
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LARGE)
def test_large_layers_match_the_reference(build, rng, name, dtype, channels_last):
    shape, weight_shape, options = LARGE[name]
    arrays = (rng.standard_normal(s).astype(dtype) for s in (shape, weight_shape, weight_shape[0]))
    arrays = laid_out(channels_last, *arrays)
    assert_verified(opdeck.ops.conv, rng, *arrays, **options, channels_last=channels_last)


@pytest.mark.parametrize("name", LARGE)
def test_large_layers_have_the_same_bits_on_any_number_of_threads(build, rng, thread_count, name):
    shape, weight_shape, options = LARGE[name]
    arrays = [rng.standard_normal(s, np.float32) for s in (shape, weight_shape, weight_shape[0])]
    results = set()
    for count in (1, 2, 7):
        opdeck.set_num_threads(count)
        y, pullback = opdeck.ops.conv.vjp(*arrays, **options)
        results.add(b"".join(a.tobytes() for a in (y, *pullback(y))))
    assert len(results) == 1


@pytest.mark.parametrize("channels", [20, 150])
def test_an_images_bits_do_not_depend_on_its_batch(build, rng, channels):
    shapes = (20, channels, 7, 8), (40, channels, 3, 3)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in shapes)
    assert_array_equal(*(opdeck.ops.conv(part, weight, padding=1)[0] for part in (x, x[:1])))


@pytest.mark.parametrize("extreme", [np.nan, np.inf])
def test_winograd_spreads_a_nan_or_an_infinity_no_further_than_its_windows(build, extreme):
    x, weight = np.ones((1, 32, 32, 32), np.float32), np.ones((32, 32, 3, 3), np.float32)
    x[0, 5, 9, 14] = extreme
    expected = np.full((1, 32, 30, 30), 32 * 9, np.float32)
    expected[..., 7:10, 12:15] = extreme
    assert_allclose(opdeck.ops.conv(x, weight), expected, rtol=4e-6)


def exactly(op, *arrays, **options):
    """The reference's result, in float64."""
    return registry.get(op, backend="reference")(*map(np.float64, arrays), **options)


def made_directly(x, weight, **options):
    """The share of the 4 x 4 blocks that are exact, which on whole numbers Winograd's never are."""
    exact = (opdeck.ops.conv(x, weight, **options) == exactly("conv", x, weight, **options))[0]
    return exact.reshape(len(exact), -1, 4, exact.shape[2] // 4, 4).all(axis=(0, 2, 4)).mean()


def test_winograd_spares_the_windows_beside_a_large_pixel(build):
    x, weight = np.ones((1, 32, 8, 8), np.float32), np.full((32, 32, 3, 3), 1 / 288, np.float32)
    x[0, 0, 2, 2] = 1e8
    assert_allclose(opdeck.ops.conv(x, weight)[0, :, 3:], 1, rtol=1e-5)


def test_windows_of_zeros_give_zero(build):
    x, weight = np.zeros((1, 32, 16, 16), np.float32), np.full((32, 32, 3, 3), 0.1, np.float32)
    x[0, 3, 7, 9] = 1000
    expected = np.zeros_like(x)
    expected[..., 6:9, 8:11] = 100
    assert_array_equal(opdeck.ops.conv(x, weight, padding=1), expected)


@pytest.mark.parametrize("masked", [np.s_[:], np.s_[37]], ids=["every filter", "one filter"])
def test_a_masked_kernel_leaks_nothing(build, rng, masked):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((1, 40, 16, 16), (40, 40, 3, 3)))
    weight[masked, :, 2] = weight[masked, :, 1, 1:] = 0
    future = x.copy()
    future[:, :, 6:] = rng.standard_normal(future[:, :, 6:].shape)
    y, changed = (opdeck.ops.conv(a, weight, padding=1)[0, masked] for a in (x, future))
    assert_array_equal(y[..., :6, :], changed[..., :6, :])


@either_layout
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("kind", ["no data", "step", "beside a large channel", "overflowing"])
def test_winograds_errors_are_local(build, rng, kind, op, channels_last):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((2, 140, 18, 23), (140, 140, 3, 3)))
    if kind == "no data":
        x[:, :, 5, 7] = x[1, 9, 17, 22] = -99999
    elif kind == "step":
        x[..., 10:] *= 1e-4
    elif kind == "beside a large channel":
        x[:, 0], x[:, 1, 6, 6], weight[0], weight[:, 0] = 1e8, 1e6, 0, 0
    else:
        x, weight = 1 + np.abs(x), np.abs(weight) * np.float32(1e35)
    arrays = laid_out(channels_last, x, weight, rng.standard_normal(140, np.float32))
    options = {"padding": 1, "channels_last": channels_last}
    error = np.abs(registry.get(op)(*arrays, **options) - exactly(op, *arrays, **options))
    assert (error <= 4e-6 * exactly(op, *map(np.abs, arrays), **options)).all()


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, 1e9])
def test_a_spoilt_image_changes_no_other_on_any_number_of_threads(
    build, rng, thread_count, spoiler
):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((9, 33, 14, 15), (70, 33, 3, 3)))
    x[4, 2, 6, 7] = x[8, 0, 0, 0] = spoiler
    alone = np.concatenate([opdeck.ops.conv(image[None], weight, padding=1) for image in x])
    for count in (1, 2, 7):
        opdeck.set_num_threads(count)
        assert_array_equal(opdeck.ops.conv(x, weight, padding=1), alone)


def test_only_the_blocks_at_risk_give_up_winograd(build, rng):
    x, weight = (np.float32(rng.integers(-9, 10, s)) for s in ((1, 32, 16, 16), (32, 32, 3, 3)))
    x = np.maximum(x, 0)
    assert made_directly(x, weight, padding=1) == 0
    assert made_directly(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), weight) == 0
    x[0, 0, 5, 5] = 10_000
    assert made_directly(x, weight, padding=1) == 1 / 16


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_the_direct_algorithm_is_exact_on_whole_numbers(kernels, rng, op):
    x, dy = rng.choice(np.float32([-1, 1]), (2, 1, 32, 8, 8))
    weight = rng.choice(np.float32([-1, 1]), (32, 32, 3, 3))
    y, pullback = kernels[op].vjp(x, weight, padding=1, algorithm="direct", wrt="x")
    adjoint = "conv_transpose" if op == "conv" else "conv"
    assert_array_equal(y, exactly(op, x, weight, padding=1))
    assert_array_equal(pullback(dy)[0], exactly(adjoint, dy, weight, padding=1))


def test_winograd_stays_within_its_documented_error(build, rng):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((2, 128, 28, 28), (128, 128, 3, 3)))
    exact = registry.get("conv", backend="reference")(np.float64(x), np.float64(weight))
    assert np.abs(opdeck.ops.conv(x, weight) - exact).max() < 4e-6 * np.abs(exact).max()


# Large kernels


@either_layout
@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((7, 4, 2, 9), (4, 3, 20, 48), {"groups": 2, "stride": (3, 2), "padding": (4, 7)}),
        ((2, 3, 2, 2, 3), (3, 2, 4, 5, 8), {"dilation": (1, 2, 3), "padding": 1}),
        ((2, 3, 60), (3, 1, 400), {"groups": 3}),
        ((2, 130, 3, 4), (130, 3, 16, 16), {"stride": (16, 17)}),
    ],
)
def test_a_few_windows_are_scattered(build, rng, shape, weight_shape, options, channels_last):
    shapes = shape, weight_shape, weight_shape[1] * options.get("groups", 1)
    x, *layer = laid_out(channels_last, *(rng.standard_normal(s, np.float32) for s in shapes))
    options = options | {"channels_last": channels_last}
    with registry.verifying():
        y = opdeck.ops.conv_transpose(x, *layer, **options)
    assert_array_equal(opdeck.ops.conv_transpose(x[-1:], *layer, **options), y[-1:])


def test_the_transpose_of_a_large_kernel_multiplies_no_padding(build):
    """Gathering every tap would take 10**12 products, and make a NaN of 0 times infinity."""
    weight = np.ones((1, 1, 1000, 1000), np.float32)
    weight[..., 0, 0] = np.inf
    expected = np.outer(*[np.r_[1, np.full(999, 2.0), 1]] * 2)
    expected[:2, :2] = np.inf
    y = opdeck.ops.conv_transpose(np.ones((1, 1, 2, 2), np.float32), weight)
    assert_array_equal(y[0, 0], expected)


@pytest.mark.parametrize(
    ("shape", "weight_shape", "padding"),
    [((1, 2048, 24, 24), (512, 2048, 3, 3), 1), ((1, 1, 2000, 2000), (1, 1, 2000, 2000), 0)],
    ids=["many channels", "a huge kernel"],
)
def test_scratch_stays_within_64_mb_on_64_threads(thread_count, shape, weight_shape, padding):
    x, weight = np.ones(shape, np.float32), np.ones(weight_shape, np.float32)
    opdeck.set_num_threads(64)
    tracemalloc.start()
    try:
        y, pullback = opdeck.ops.conv.vjp(x, weight, padding=padding)
        forward_peak = tracemalloc.get_traced_memory()[1]
        dx, dweight, _ = pullback(y)
        backward_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(y.max(), weight[0].size, rtol=1e-5)
    assert forward_peak - y.nbytes < 64 << 20
    assert backward_peak - y.nbytes - dx.nbytes - dweight.nbytes < 64 << 20


# Shifts and quantisers


def test_shift_exchanges_the_centre_with_the_last_group_and_leaves_the_rest(ops):
    y = ops.shift(np.broadcast_to(np.arange(1.0, 10).reshape(3, 3), (1, 20, 3, 3)))
    assert_array_equal(y[0, :, 1, 1], np.repeat([9, 8, 7, 6, 1, 4, 3, 2, 5, 5], 2))
    assert_array_equal(y[0, 0], [[5, 6, 0], [8, 9, 0], [0, 0, 0]])


def test_binarize_takes_both_zeros_to_one(ops):
    assert_array_equal(ops.binarize([-0.0, 0, -1e-300, np.inf, -np.inf]), [1, 1, -1, 1, -1])


def test_quantize_rounds_halves_up(ops):
    assert_array_equal(ops.quantize([0.0, -0.01, 5, -5], bits=1), [1, -1, 1, -1])
    assert_allclose(ops.quantize([0, -0.7, 0.66, np.nan], bits=2), [1 / 3, -1, 1 / 3, np.nan])


@pytest.mark.parametrize(("name", "options"), [("binarize", {}), ("quantize", {"bits": 3})])
def test_the_quantisers_pass_gradients_through_even_out_of_range(ops, name, options):
    assert_array_equal(gradient(ops[name], [-9, 0.1, 9], dy=[1, 2, 3], **options), [1, 2, 3])


# Errors

X, WEIGHT = np.ones((2, 3, 5, 6)), np.ones((4, 3, 2, 2))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "conv",
            {"weight": WEIGHT[:, :2]},
            r"x has shape \(2, 3, 5, 6\) and weight has shape \(4, 2, 2, 2\): "
            "x has 3 channels, but with groups=1 weight takes 2$",
        ),
        ("conv", {"x": to_last(X), "weight": to_last(WEIGHT)}, ".*would fit channels_last=True"),
        ("conv", {"channels_last": True}, ".*would fit channels_last=False"),
        ("conv", {"weight": WEIGHT[0]}, ".*the same number of axes"),
        ("conv", {"x": X[0, 0]}, r"x has shape \(5, 6\), but must be \(N, C, \*spatial\)"),
        ("conv", {"weight": WEIGHT[:, :1], "groups": 3}, ".*groups=3 must divide"),
        ("conv", {"weight": WEIGHT[:, :, :0]}, ".*must be at least 1"),
        ("conv", {"groups": 0}, "groups is 0, but must be at least 1"),
        ("conv", {"bias": np.ones(3)}, r"bias has shape \(3,\), but .* needs \(4,\)"),
        ("conv", {"dilation": 5}, r"weight \(4, 3, 2, 2\) spans 6 on spatial axis 0, but x"),
        ("conv", {"stride": (1, 0)}, r"stride\[1\] is 0"),
        ("conv", {"algorithm": "fft"}, "algorithm is 'fft', but must be 'auto' or 'direct'"),
        ("conv", {"padding": -1}, "padding is -1"),
        ("conv", {"padding": "full"}, "padding is 'full', but must be 'valid' or 'same'"),
        (
            "conv_transpose",
            {"weight": WEIGHT[:3, :, :1, :1], "dilation": 3, "output_size": 8},
            "output_size is 8 on spatial axis 0, .* from 5 to 7",
        ),
        ("conv_transpose", {}, ".*x has 3 channels, but with groups=1 weight takes 4"),
        ("conv_transpose", {"weight": WEIGHT[:3], "padding": 3}, ".*give a size of 0"),
        (
            "conv_transpose",
            {"weight": WEIGHT[:3], "stride": 2, "output_size": 12},
            "output_size is 12 on spatial axis 0, .* from 10 to 11",
        ),
    ],
)
def test_bad_layers_are_refused(ops, name, changes, message):
    assert_refused(ops[name], {"x": X, "weight": WEIGHT} | changes, ValueError, message)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("im2col", {"x": X, "kernel_size": 6}, "kernel_size spans 6 on spatial axis 0"),
        ("col2im", {"col": X[0], "output_size": 3}, r"col has shape \(3, 5, 6\), but must be"),
        ("col2im", {"col": X, "output_size": 9}, r"output_size \(9,\) has \(5,\) windows"),
        ("shift", {"x": X, "kernel_size": (3, 2)}, r"kernel_size is \(3, 2\), but must be odd"),
        ("shift", {"x": X[0]}, r"x has shape \(3, 5, 6\), but must be \(N, C, H, W\)"),
        ("quantize", {"x": X, "bits": 0}, "bits is 0, but must be at least 1"),
    ],
)
def test_other_bad_arguments_are_refused(ops, name, arguments, message):
    assert_refused(ops[name], arguments, ValueError, message)


@pytest.mark.parametrize("options", [{"padding": 2**40}, {"padding": 2**48, "dilation": 2**47}])
def test_a_result_too_large_to_allocate_is_refused(kernels, options):
    with pytest.raises((MemoryError, ValueError), match=r"^conv: "):
        kernels.conv(X, WEIGHT, **options)
