"""Rotated align: values worked by hand, errors, and huge boxes."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu.threads import forcing
from opdeck.ops.samples.roi import random_boxes, random_rotated_boxes

from .conftest import assert_refused, gradient

pytestmark = pytest.mark.kernels

GRID = (10.0 * np.arange(8)[:, None] + np.arange(9))[None, None]  # x[r, c] = 10r + c


@pytest.mark.parametrize("quarters", [-1, 0, 1, 2, 4 * 10**9 + 3])
def test_a_box_turned_anticlockwise_by_right_angles_crops_exactly(ops, quarters):
    y = ops.roi_align_rotated(GRID, [[4.5, 3.5, 3, 3, 90 * quarters]], output_size=3)
    assert_array_equal(y[0, 0], np.rot90(GRID[0, 0, 2:5, 3:6], -quarters))


def test_a_bin_of_a_ramp_is_the_value_at_its_centre(ops):
    degrees = np.degrees(np.arctan2(3, 4))  # The cosine is 0.8, and the sine 0.6.
    y = ops.roi_align_rotated(GRID, [[9, 7, 8, 4, degrees]], output_size=2, spatial_scale=0.5)
    # From 34 at the centre, u adds 0.8 - 6 for each pixel, and v adds 0.6 + 8.
    assert_allclose(y[0, 0], 34 + np.array([5.2, -5.2]) + np.array([[-4.3], [4.3]]))


@pytest.mark.parametrize("ratio", [None, (3, 2)])
def test_at_0_degrees_it_is_aligned_average_align(ops, rng, ratio):
    x, corners = rng.standard_normal((1, 2, 7, 10)), random_boxes(rng, 5, (1, 12), (13, 16)) - 3.0
    starts, ends = np.split(np.float64(corners), 2, axis=1)
    boxes = np.column_stack([(starts + ends) / 2, ends - starts, np.zeros(5)])
    options = {"output_size": (2, 3), "sampling_ratio": ratio}
    upright = registry.get("roi_average_align", backend="reference")
    expected, pullback = upright.vjp(x, corners, aligned=True, **options)
    assert_allclose(ops.roi_align_rotated(x, boxes, **options), expected, atol=1e-13)
    dx = gradient(ops.roi_align_rotated, x, boxes, dy=expected, **options)
    assert_allclose(dx, pullback(expected)[0], atol=1e-13)


@pytest.mark.parametrize("ratio", [None, 1])
def test_a_pixel_whose_weight_is_0_is_not_touched(ops, ratio):
    x, box = np.array([[[[1, nan], [inf, nan]]]]), [[0.5, 0.5, 1, 1, 25]]
    options = {"output_size": 1, "sampling_ratio": ratio}
    assert ops.roi_align_rotated(x, box, **options).item() == 1
    dx = gradient(ops.roi_align_rotated, x, box, dy=np.full((1, 1, 1, 1), inf), **options)
    assert_array_equal(dx[0, 0], [[inf, 0], [0, 0]])


def test_a_huge_box_costs_only_its_part_on_the_map(ops):
    # Its 10^14 samples are a pixel apart, so about 61 x 41 of them are on the map.
    x, box = np.ones((1, 1, 40, 60), np.float32), [[3, 4, 1e7, 1e7, 37]]
    y, pullback = ops.roi_align_rotated.vjp(x, box, output_size=1)
    assert y.item() * 1e14 == pytest.approx(61 * 41, rel=0.01)
    assert pullback(np.ones_like(y))[0].sum() == pytest.approx(y.item(), rel=1e-5)


def test_a_million_samples_in_one_pixel_add_up(build):
    x, box = np.full((1, 1, 3, 3), 0.1, np.float32), [[1.5, 1.5, 0, 0, 12]]
    y, pullback = opdeck.ops.roi_align_rotated.vjp(x, box, output_size=1, sampling_ratio=1000)
    assert y.item() == pytest.approx(0.1, rel=1e-5)
    assert pullback(y)[0][0, 0, 1, 1] == pytest.approx(0.1, rel=1e-5)


def test_a_tall_map_goes_through_rings_and_bands_to_the_same_bits(build, rng):
    x = rng.standard_normal((2, 5, 90, 13), np.float32)
    regions = random_rotated_boxes(rng, 24, (2, 9), (90, 13)), rng.integers(0, 2, 24)
    results = []
    for threads in (1, 7):
        with forcing(threads), registry.verifying():
            y, pullback = opdeck.ops.roi_align_rotated.vjp(x, *regions, output_size=2)
            results.append(np.append(y, pullback(y)[0]))
    assert_array_equal(*results)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": [[1, 1, 2, 2]]}, ValueError, r"boxes has shape \(1, 4\), but must be \(K, 5\)"),
        ({"boxes": [[0, 1, 1, 2, 2, 0]]}, ValueError, "boxes .* pass the first column as batch_"),
        ({"boxes": [[1, 1, 2, 2, inf]]}, ValueError, r"boxes\[0, 4\] is inf, but must be finite"),
        ({"boxes": [[1, 1, 2, 2, nan]]}, ValueError, r"boxes\[0, 4\] is nan"),
        ({"boxes": [[1, 1, 2e7, 2, 0]]}, ValueError, r"boxes\[0, 2\] is 20000000.0"),
        ({"batch_indices": [1]}, IndexError, r"batch_indices\[0\] is 1, but x holds 1 image"),
        ({"x": GRID[None]}, ValueError, r"x has shape .*, but must be \(N, C, H, W\)"),
    ],
)
def test_bad_input_is_refused(ops, change, error, message):
    arguments = {"x": GRID, "boxes": [[1, 1, 2, 2, 0]], "output_size": 2} | change
    assert_refused(ops.roi_align_rotated, arguments, error, message)


@pytest.mark.parametrize("degrees", [0, 20, 90, -130])
def test_the_gradient_of_a_large_crop_is_the_adjoint_across_bands(build, rng, degrees):
    x, box = rng.random((1, 3, 500, 300)), [[150, 240, 280, 410, degrees]]
    y, pullback = opdeck.ops.roi_align_rotated.vjp(x, box, output_size=(90, 200), sampling_ratio=1)
    dy = rng.random(y.shape)
    assert np.vdot(*pullback(dy), x) == pytest.approx(np.vdot(dy, y), rel=1e-12)
