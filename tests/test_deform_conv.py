"""Deformable convolution: values worked out by hand, bad offsets, freezing and scratch memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu import threads

from .conftest import assert_refused, peak_of

pytestmark = pytest.mark.kernels

SQUARE = np.array([[[[1.0, 2.0], [4.0, 8.0]]]])
TEN = np.full((1, 1, 1, 1), 10.0)


@pytest.fixture
def deform_conv(ops):
    return ops["opdeck.deform_conv"]


def one_tap(down, right):
    return np.reshape([down, right], (1, 2, 1, 1))


def test_a_tap_is_interpolated_and_scaled_by_its_mask(deform_conv):
    # The two rows give 1.25 and 5, and halfway between them is 3.125.
    y, pullback = deform_conv.vjp(SQUARE, TEN, one_tap(0.5, 0.25), [[[[2.0]]]], [1.0], stride=2)
    dx, dweight, doffset, dmask, dbias = pullback([[[[1.0]]]])
    assert y.item() == 10 * 2 * 3.125 + 1
    assert dx.tolist() == [[[[7.5, 2.5], [7.5, 2.5]]]]
    assert doffset.ravel().tolist() == [20 * (5 - 1.25), 20 * (5 - 2.5)]
    assert (dweight.item(), dmask.item(), dbias.item()) == (6.25, 31.25, 1)


def test_whole_offsets_move_a_plain_convolution(deform_conv, rng):
    x, weight = (rng.integers(-4, 5, s).astype(float) for s in [(1, 4, 4, 5), (6, 2, 2, 3)])
    offset = np.tile(one_tap(1.0, 0.0), (1, 6, 3, 3))
    expected = opdeck.ops.conv(x[:, :, 1:], weight, padding=[(0, 1), 0], groups=2)
    assert_array_equal(deform_conv(x, weight, offset, groups=2), expected)


def test_a_tiny_offset_chooses_the_slope_however_far_along_its_tap_is(deform_conv):
    x, offset = np.float32([[[[0, 1, 3, 7]]]]), np.zeros((1, 2, 1, 4), np.float32)
    offset[0, 1, 0, 1:3] = 0, -1e-9
    y, pullback = deform_conv.vjp(x, np.float32(TEN), offset, wrt="offset")
    assert pullback(np.ones_like(y))[0][0, 1, 0].tolist() == [10, 20, 20, -70]


@pytest.mark.parametrize("far", [2.0**31, -(2.0**32), 2.0**63, 1e300, np.inf, -np.inf, np.nan])
def test_a_huge_offset_reads_zero_and_one_that_is_not_finite_reads_nan(deform_conv, far):
    offset = np.zeros((1, 2, 2, 2))
    offset[0, 0, 0, 0] = offset[0, 1, 1, 1] = far
    y, pullback = deform_conv.vjp(np.float32(SQUARE), np.float32(TEN), offset)
    dx, _, doffset, _, _ = pullback(np.ones_like(y))
    read = 0 if np.isfinite(far) else np.nan
    assert_array_equal(y, np.float32([[[[read, 20], [40, read]]]]), strict=True)
    assert dx.tolist() == [[[[0, 10], [10, 0]]]]
    assert_array_equal(doffset[0, :, 0, 0], np.full(2, read, float), strict=True)


@pytest.mark.parametrize("data", [np.float16, np.float64])
def test_offsets_keep_their_own_dtype(deform_conv, data):
    offset = np.float16(one_tap(0.5, 0.25))
    y, pullback = deform_conv.vjp(data(SQUARE), data(TEN), offset, stride=2, wrt="offset")
    assert_array_equal(y, data([[[[31.25]]]]), strict=True)
    assert_array_equal(pullback(np.ones_like(y))[0], np.float16(one_tap(37.5, 25)), strict=True)


def test_a_batch_that_is_taken_in_runs_gives_each_image_its_own_result():
    x = np.arange(3.0).reshape(3, 1, 1, 1) + np.zeros((700, 700))
    mask, offset = x[:, :, :1, :1] + 1, np.multiply.outer([0, 0, -0.5], one_tap(1, 0)[0])
    y = opdeck.ops.deform_conv(x, TEN, offset, mask, stride=700)
    assert y.ravel().tolist() == [0, 10 * 2 * 1, 10 * 3 * 2 / 2]


def test_every_tap_sent_to_one_pixel_sums_accurately():
    side = 300
    x, weight = np.ones((1, 1, side, side), np.float32), np.float32([[[[1]]]])
    y, pullback = opdeck.ops.deform_conv.vjp(x, weight, -np.indices((side, side), float)[None])
    dx, dweight, *_ = pullback(np.full_like(y, 0.1))
    assert np.count_nonzero(dx) == 1
    assert_allclose([dx.flat[0], dweight.item()], 0.1 * side**2, rtol=4e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("channels_last", [False, True])
def test_freezing_changes_no_bit(build, rng, dtype, channels_last):
    shapes = (1, 40, 4, 5), (14, 20, 3, 3), (1, 18, 2, 3)
    x, weight, offset = (
        np.moveaxis(rng.standard_normal(shape), 1, 3 if channels_last else 1).astype(dtype, "C")
        for shape in shapes
    )
    results = []
    for filters in (weight, *[opdeck.freeze(weight)] * 2):
        options = {"groups": 2, "channels_last": channels_last}
        y, pullback = opdeck.ops.deform_conv.vjp(x, filters, offset, **options)
        results.append([array.tobytes() for array in (y, *pullback(y)[:3])])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("x", "weight", "groups"),
    [
        ((1, 40, 4, 7), (530, 40, 2, 5), 1),
        ((2, 66, 3, 3), (594, 3, 1, 2), 22),
        ((1, 2, 66, 65), (3, 2, 2, 1), 1),
    ],
    ids=["many outputs", "many groups", "many windows"],
)
def test_neither_the_threads_nor_wrt_change_a_bit(build, rng, x, weight, groups):
    taps, counts = weight[2] * weight[3], (x[2] - weight[2] + 1, x[3] - weight[3] + 1)
    shapes = x, weight, (x[0], 2 * taps, *counts), (x[0], taps, *counts)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    with threads.forcing(1), registry.verifying():
        y, pullback = opdeck.ops.deform_conv.vjp(*arrays, groups=groups)
        gradients = pullback(y)
    with threads.forcing(5):
        assert_array_equal(pullback(y)[2], gradients[2])
        for name, expected in zip(("x", "weight", "offset", "mask"), gradients, strict=False):
            again, alone = opdeck.ops.deform_conv.vjp(*arrays, groups=groups, wrt=name)
            assert_array_equal(again, y)
            assert_array_equal(alone(y)[0], expected)


def test_an_images_columns_are_never_held():
    x, weight = np.ones((1, 64, 64, 64), np.float32), np.ones((1, 64, 7, 7), np.float32)
    offset, columns = np.zeros((1, 98, 64, 64), np.float32), 49 * x.nbytes
    with registry.prefer("cython"):
        y, pullback = opdeck.ops.deform_conv.vjp(x, weight, offset, padding=3)
        assert peak_of(lambda: opdeck.ops.deform_conv(x, weight, offset, padding=3)) < columns / 4
        assert peak_of(lambda: pullback(y)) < columns / 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (1, 3, 3)}, r"x has shape \(1, 3, 3\), but must be \(N, C, H, W\)"),
        ({"weight": (1, 2, 2, 2)}, "x has shape .* x has 3 channels, but with groups=1 weight"),
        ({"offset": (1, 8, 3, 3)}, r"offset .* must be \(1, 8 \* offset groups, 2, 2\)"),
        ({"offset": (1, 12, 2, 2)}, "offset .* 4 taps .* must be a positive multiple of 8"),
        ({"offset": (1, 0, 2, 2)}, "offset .* must be a positive multiple of 8"),
        ({"offset": (1, 16, 2, 2)}, "offset .* 2 offset groups, .* divide the 3 channels of x"),
        ({"mask": (1, 8, 2, 2)}, r"mask has shape \(1, 8, 2, 2\), but must be \(1, 4, 2, 2\)"),
        ({"bias": (2,)}, r"bias has shape \(2,\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    shapes = {"x": (1, 3, 3, 3), "weight": (1, 3, 2, 2), "offset": (1, 8, 2, 2)} | shapes
    arguments = {name: np.zeros(shape) for name, shape in shapes.items()}
    assert_refused(opdeck.ops.deform_conv, arguments, ValueError, message)
