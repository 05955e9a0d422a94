"""The region ops: values worked by hand, errors, and random geometry."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import registry
from opdeck.cpu.threads import forcing

from .conftest import (
    ALIGNS,
    DTYPES,
    REGIONS,
    ROI_POOLS,
    assert_adjoint,
    assert_alike,
    assert_refused,
    gradient,
    to_last,
)

pytestmark = pytest.mark.kernels

GRID = (10.0 * np.arange(8)[:, None] + np.arange(8))[None, None]  # x[r, c] = 10r + c
RAMP = [10, 11, 12, 13, 14, 15, 16, 17]


def row(values):
    return np.array(values, float).reshape(1, 1, 1, -1)


def along_a_row(name, start, end, bins=1, **options):
    """Return arguments but `x` for a box from column `start` to `end` of a map of one row."""
    if "sampling_ratio" in options:
        options["sampling_ratio"] = (1, options["sampling_ratio"])
    bottom = 0 if name in ROI_POOLS else 1
    return {"boxes": [[start, 0, end, bottom]], "output_size": (1, bins), **options}


# Boxes


@pytest.mark.parametrize("name", REGIONS)
def test_each_box_reads_its_own_image_and_keeps_its_place(ops, name):
    x = np.arange(6.0).reshape(3, 2, 1, 1) * np.ones((8, 8))
    boxes = [[1, 5, 3, 7], [0, 0, 6, 6], [2, 1, 4, 3]]
    y = ops[name](x, boxes, [2, 0, 2], output_size=(4, 5))
    assert_alike(y, np.reshape([4, 5, 0, 1, 4, 5], (3, 2, 1, 1)) * np.ones((4, 5)))


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize(
    ("box", "options"),
    [([2, 1, 7, 4], {"box_format": "yxyx"}), ([4, 8, 16, 28], {"spatial_scale": 0.25})],
)
def test_a_box_can_be_given_in_another_order_or_scale(ops, name, box, options):
    plain = ops[name](GRID, [[1, 2, 4, 7]], output_size=(2, 3))
    assert_array_equal(ops[name](GRID, [box], output_size=(2, 3), **options), plain)


@pytest.mark.parametrize("name", ALIGNS)
def test_a_float16_map_leaves_the_geometry_in_full_precision(ops, name):
    x = row(np.arange(3008) % 2).astype(np.float16)
    y = ops[name](x, np.float32([[3001, 0, 3002, 1]]), output_size=1)
    assert (y.item(), y.dtype) == (0.5, np.float16)


def test_a_float32_map_leaves_the_geometry_in_float64(ops):
    x = row(np.arange(4100) % 2).astype(np.float32)
    start = 4095.5 + 2**-20
    assert ops.roi_average_align(x, [[start, 0, start + 1, 1]], output_size=1).item() == 2**-20


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("box", [[20, 20, 30, 30], [-30, -30, -20, -20], [0, 20, 5, 30]])
def test_a_box_outside_the_map_reads_nothing_and_has_no_gradient(ops, name, box):
    x = np.full((1, 1, 8, 8), nan)
    assert_array_equal(ops[name](x, [box], output_size=2), 0)
    assert_array_equal(gradient(ops[name], x, [box], output_size=2), 0)


@pytest.mark.parametrize("name", ["roi_max_align", "roi_max_pool"])
@pytest.mark.parametrize("fill", [-inf, 99, nan])
def test_fill_goes_only_to_bins_with_nothing_on_the_map(ops, name, fill):
    y = ops[name](row([-3] * 4), **along_a_row(name, 0, 16, 2, fill=fill))
    assert_array_equal(y.ravel(), [-3, fill])


@pytest.mark.parametrize(
    ("name", "value", "total_gradient"),
    [
        ("roi_average_align", 64 / 1e14, 64 / 1e14),  # 8 x 8 of its 1e7 x 1e7 samples are inside.
        ("roi_max_align", 1, 1),
        ("roi_average_pool", 1, 1),
        ("roi_max_pool", 1, 1),
    ],
)
def test_a_huge_box_visits_only_the_map(ops, name, value, total_gradient):
    y, pullback = ops[name].vjp(np.ones((1, 1, 8, 8)), [[0, 0, 1e7, 1e7]], output_size=1)
    assert_allclose([y.item(), pullback(np.ones_like(y))[0].sum()], [value, total_gradient])


def test_the_largest_coordinate_and_ratio_are_allowed(ops):
    # Across the box, only the middle one of the 1023 samples is on the map.
    x, reach = np.ones((1, 1, 8, 8)), 2**24
    y = ops.roi_max_align(x, [[-reach, 0, reach, 4]], output_size=1, sampling_ratio=(1024, 1023))
    assert y.item() == 1


# Align


def test_max_align_of_ones_is_one(ops):
    y = ops.roi_max_align(np.ones((1, 2, 8, 8)), [[0.3, 1.2, 6.1, 5.9]], output_size=3)
    assert_array_equal(y, 1)


@pytest.mark.parametrize(
    ("aligned", "expected"), [(True, [11, 12, 21, 22]), (False, [16.5, 17.5, 26.5, 27.5])]
)
def test_aligned_moves_the_box_by_half_a_pixel(ops, aligned, expected):
    y = ops.roi_average_align(GRID, [[1, 1, 3, 3]], output_size=2, aligned=aligned)
    assert_array_equal(y.ravel(), expected)


@pytest.mark.parametrize(
    ("ratio", "last_row", "last_column"),
    [(1, 2, 3), (2, 3, 4.5), ((1, 2), 2, 4.5), (None, 3.5, 5.5), ((None, 1), 3.5, 3)],
)
def test_samples_lie_at_the_centres_of_equal_cells(ops, ratio, last_row, last_column):
    y = ops.roi_max_align(GRID, [[0, 0, 6, 4]], output_size=1, sampling_ratio=ratio)
    assert y.item() == 10 * last_row + last_column


ONE = {"sampling_ratio": 1}
ALIGN_CASES = {  # The map is RAMP, so that a sample at p is 10 + p.
    "adaptive rounds up": (0, 2.4, {}, 11.2, 12),
    "a side is raised to 1": (2, 2.2, {}, 12.5, 12.5),
    "a negative side is raised to 1": (2, 0, {}, 12.5, 12.5),
    "an aligned side is not raised": (2, 2.2, {"aligned": True}, 11.6, 11.6),
    "scaling comes before aligning": (
        1,
        2,
        {"aligned": True, "spatial_scale": 2} | ONE,
        12.5,
        12.5,
    ),
    "-1 is inside": (-2, 0, ONE, 10, 10),
    "below -1 is outside": (-2.01, 0, ONE, 0, 0),
    "the size is inside": (7, 9, ONE, 17, 17),
    "above the size is outside": (7, 9.01, ONE, 0, 0),
    "samples outside count in an average": (6, 10, {}, (16.5 + 17) / 4, 17),
    "an aligned side of 0 has no adaptive samples": (3, 3, {"aligned": True}, 0, 0),
    "a negative one has none": (5, 1, {"aligned": True}, 0, 0),
    "a fixed ratio samples a side of 0": (3, 3, {"aligned": True} | ONE, 12.5, 12.5),
    "and a negative one": (5, 1, {"aligned": True, "sampling_ratio": 2}, 12.5, 13.5),
}


@pytest.mark.parametrize("case", ALIGN_CASES)
def test_align_samples(ops, case):
    start, end, options, *expected = ALIGN_CASES[case]
    got = [ops[name](row(RAMP), **along_a_row(name, start, end, **options)) for name in ALIGNS]
    assert_allclose(np.ravel(got), expected, rtol=1e-12)


@pytest.mark.parametrize("name", ALIGNS)
@pytest.mark.parametrize("poison", [nan, inf])
def test_a_pixel_of_weight_zero_is_never_touched(ops, name, poison):
    x = np.full((1, 1, 3, 3), poison)
    x[0, 0, 1, 1] = 5
    y, pullback = ops[name].vjp(x, [[0, 0, 2, 2]], output_size=1, sampling_ratio=1)
    assert y.item() == 5
    assert_array_equal(pullback(np.full_like(y, poison))[0], np.where(x == 5, poison, 0))


@pytest.mark.parametrize(
    ("name", "values", "ends", "value", "dx"),
    [
        # Samples at 0.75 and 1.75.
        ("roi_average_align", [0, 8, 4, 9], (0.25, 2.25), 5.5, [0.125, 0.5, 0.375, 0]),
        ("roi_max_align", [0, 8, 4, 9], (0.25, 2.25), 6, [0.25, 0.75, 0, 0]),
        ("roi_max_align", [3, 3, 3, 9], (0.25, 2.25), 3, [0.25, 0.75, 0, 0]),
        ("roi_max_align", [9, 9, nan, 9], (0.25, 2.25), nan, [0, 0.25, 0.75, 0]),
        ("roi_max_align", [0, nan, 0, 9], (0.25, 2.25), nan, [0.25, 0.75, 0, 0]),
        ("roi_max_align", [-inf] * 4, (-3, 1), -inf, [1, 0, 0, 0]),
        ("roi_average_pool", [1, 2, 6, 9], (1, 3), 4, [0, 0.5, 0.5, 0]),
        ("roi_max_pool", [1, 6, 6, 9], (0, 3), 6, [0, 1, 0, 0]),
        ("roi_max_pool", [inf, nan, nan, 9], (0, 4), nan, [0, 1, 0, 0]),
        ("roi_max_pool", [-inf] * 4, (-3, 3), -inf, [1, 0, 0, 0]),
    ],
)
def test_the_gradient_goes_to_the_pixels_that_made_the_value(ops, name, values, ends, value, dx):
    y, pullback = ops[name].vjp(row(values), **along_a_row(name, *ends))
    assert_array_equal(y.ravel(), [value])
    assert_array_equal(pullback(np.ones_like(y))[0].ravel(), dx)


def test_a_tie_goes_to_the_first_pixel_in_row_major_order(ops):
    dx = gradient(ops.roi_max_pool, [[[[0.0, 1.0], [1.0, 0.0]]]], [[0, 0, 2, 2]], output_size=1)
    assert_array_equal(dx[0, 0], [[0, 1], [0, 0]])


# Pool

POOL_CASES = {  # The first and last column of each bin, or None for an empty one.
    "halves round up": (0.5, 2.5, {}, [(1, 2)]),
    "negative halves round down": (-0.5, 3, {}, [(0, 0), (1, 2)]),
    "just under a half rounds down": (0.49999999999999994, 2.49, {}, [(0, 1)]),
    "scaling comes before rounding": (3, 9, {"spatial_scale": 0.5}, [(2, 4)]),
    "inclusive adds one": (1, 3, {"inclusive": True}, [(1, 3)]),
    "a side is at least 1": (3, 3, {}, [(3, 3)]),
    "so is a negative one": (3, 0, {"inclusive": True}, [(3, 3)]),
    "uneven bins overlap": (0, 5, {}, [(0, 1), (1, 3), (3, 4)]),
    "more bins than pixels": (2, 4, {}, [(2, 2), (2, 3), (3, 3)]),
    "bins are clipped": (-6, 14, {}, [None, (0, 3), (4, 7), None]),
}


@pytest.mark.parametrize("case", POOL_CASES)
def test_pool_bins(ops, case):
    start, end, options, bins = POOL_CASES[case]
    for name, reduce in zip(ROI_POOLS, (np.mean, np.max), strict=True):
        y = ops[name](row(RAMP), **along_a_row(name, start, end, len(bins), **options))
        assert_allclose(y.ravel(), [10 + reduce(ends) if ends else 0 for ends in bins])


@pytest.mark.parametrize("width", [29, 57])
def test_the_last_bin_ends_where_the_box_does(ops, width):
    y = ops.roi_max_pool(row(range(64)), [[0, 0, width, 1]], output_size=(1, 7))
    assert y[0, 0, 0, -1] == width - 1


@pytest.mark.parametrize("name", REGIONS)
def test_verifying_accepts_a_gradient_that_piles_up_on_one_pixel(kernels, name):
    x, dy = np.ones((1, 1, 1, 1), np.float32), np.full((1, 1, 20, 20), 0.1, np.float32)
    with registry.verifying():
        dx = gradient(kernels[name], x, [[0, 0, 1, 1]], output_size=20, dy=dy)
    assert dx.item() == pytest.approx(40, rel=1e-4)


@pytest.mark.parametrize("name", ["roi_average_align", "roi_average_pool"])
def test_verifying_accepts_the_average_of_a_large_flat_bin(kernels, name):
    x = np.full((1, 1, 224, 224), 0.1, np.float32)
    with registry.verifying():
        assert kernels[name](x, [[0, 0, 224, 224]], output_size=1).item() == pytest.approx(
            0.1, 1e-5
        )


# Long sums

TENTH = np.float32(0.1)
AVERAGES = ["roi_average_align", "roi_average_pool"]


def test_the_gradient_of_many_samples_on_one_pixel_is_exact(kernels):
    x, dy = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 7, 7), np.float32)
    backward = kernels["roi_average_align_backward"]
    assert backward(dy, x, [[0, 0, 1, 1]], output_size=7, sampling_ratio=1024).item() == 49


def test_the_average_of_many_samples_does_not_drift(kernels):
    x = np.full((1, 1, 3, 3), TENTH)
    y = kernels.roi_average_align(x, [[0.2, 0.1, 1.9, 2]], output_size=1, sampling_ratio=1000)
    assert_allclose(y, TENTH, rtol=1e-6)


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize(("height", "width"), [(1, 10**5), (10**5, 1), (300, 300)])
def test_the_average_of_many_pixels_does_not_drift(kernels, name, height, width):
    x = np.full((1, 1, height, width), TENTH)
    assert_allclose(kernels[name](x, [[0, 0, width, height]], output_size=1), TENTH, rtol=2e-6)


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize(("count", "bins"), [(1, (150, 150)), (1, (1, 9000)), (500, (4, 4))])
def test_the_gradient_of_many_bins_on_one_pixel_does_not_drift(kernels, name, count, bins):
    x, dy = np.ones((1, 3, 1, 1), np.float32), np.full((count, 3, *bins), TENTH)
    dx = kernels[f"{name}_backward"](dy, x, [[0, 0, 1, 1]] * count, output_size=bins)
    assert_allclose(dx, float(TENTH) * dy[:, 0].size, rtol=1e-5)


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("channels", [3, 37])
def test_crowded_boxes_down_a_tall_map_have_the_gradient_of_float64(build, rng, name, channels):
    # Whole numbers and samples on halves, so that no rounding can change a maximum's winner.
    x = rng.integers(0, 99, (2, channels, 40, 13)).astype(np.float32)
    corners = rng.integers(0, (11, 38), (1500, 2))
    regions = np.hstack([corners, corners + 3]), rng.integers(0, 2, 1500)
    dy = rng.random((1500, channels, 3, 3), np.float32)
    dy[0, 0] = inf
    backward = registry.get(f"{name}_backward")
    parts = (
        backward(np.float64(dy[part]), np.float64(x), *(a[part] for a in regions), output_size=3)
        for part in np.split(np.arange(1500), 60)  # Each is too small to be crowded.
    )
    with forcing(1):
        dx = backward(dy, x, *regions, output_size=3)
    assert_allclose(dx, sum(parts), rtol=1e-5)
    with forcing(5):
        assert_array_equal(backward(dy, x, *regions, output_size=3), dx)


@pytest.mark.parametrize("name", ALIGNS)
@pytest.mark.parametrize("backward", [False, True])
def test_scratch_does_not_grow_with_bins_times_samples(name, backward):
    x, dy = np.ones((1, 1, 8, 8), np.float32), np.ones((1, 1, 1, 10**4), np.float32)
    op = registry.get(f"{name}_backward" if backward else name, backend="cython")
    arrays = (dy, x) if backward else (x,)
    tracemalloc.start()
    try:
        with forcing(64):
            result = op(*arrays, [[0, 0, 8, 8]], output_size=(1, 10**4), sampling_ratio=(1, 1024))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64e6
    assert result.sum() == pytest.approx(10**4, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "channels", "dtype"),
    [
        ("roi_average_align_backward", 1, np.float32),
        ("roi_average_pool_backward", 3, np.float16),
        ("roi_max_align_backward", 3, np.float32),
        ("roi_average_align", 9, np.float16),
    ],
)
def test_scratch_is_bounded_for_crowded_boxes_and_one_as_tall_as_a_huge_map(
    rng, name, channels, dtype
):
    height, width = 300, 32_000 // channels
    narrow = rng.standard_normal((1, channels, height, 24)).astype(dtype)
    x = np.zeros((1, channels, height, width), dtype)
    x[..., :24] = narrow
    tops = rng.uniform(-5, height, 200)
    boxes = [[1, 0, 20, height], *([2.5, top, 11, top + 9] for top in tops)]
    dy = [rng.standard_normal((201, channels, 7, 7)).astype(dtype)] if "backward" in name else []
    op = registry.get(name, backend="cython")
    tracemalloc.start()
    try:
        with forcing(3):
            result = op(*dy, x, boxes, output_size=7)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < max(64 << 20, x.nbytes + result.nbytes)
    assert_array_equal(result[..., :24], op(*dy, narrow, boxes, output_size=7))
    assert not result[..., 24:].any()


# Errors

GOOD = {"x": np.ones((2, 1, 8, 8)), "boxes": [[0, 0, 4, 4]], "batch_indices": [0], "output_size": 2}
BAD = [
    ({"batch_indices": [2]}, IndexError, r"batch_indices\[0\] is 2, but x holds 2 images"),
    (
        {"boxes": [[0, 0, 4, 4]] * 2, "batch_indices": [0, -1]},
        IndexError,
        r"batch_indices\[1\] is -1",
    ),
    ({"batch_indices": None}, ValueError, "batch_indices is left out, but x holds 2"),
    ({"batch_indices": [0, 1]}, ValueError, r"batch_indices has shape \(2,\)"),
    ({"batch_indices": [0.0]}, TypeError, "batch_indices has dtype float64"),
    ({"boxes": [[0, 0, nan, 4]]}, ValueError, r"boxes\[0, 2\] is nan"),
    (
        {"boxes": [[0, 0, 4, 4], [0, -inf, 4, 4]], "batch_indices": [0, 0]},
        ValueError,
        r"boxes\[1, 1\]",
    ),
    ({"boxes": [[0, 0, 4, 2**24 + 1]]}, ValueError, r"boxes\[0, 3\] .* 2\*\*24"),
    ({"spatial_scale": 1e308}, ValueError, r"boxes\[0, 2\] .* once scaled"),
    ({"boxes": [0, 0, 4, 4]}, ValueError, r"boxes has shape \(4,\)"),
    ({"boxes": [[0, 0, 0, 4, 4]]}, ValueError, "boxes has shape .* first column as batch_indices"),
    ({"x": np.ones((1, 8, 8))}, ValueError, r"x has shape \(1, 8, 8\)"),
    ({"output_size": 0}, ValueError, "output_size is 0"),
    ({"output_size": (2, 2, 2)}, ValueError, "output_size is"),
    ({"output_size": 2.0}, TypeError, "output_size is 2.0"),
    *(({"spatial_scale": s}, ValueError, "spatial_scale is") for s in (0, -1, nan, inf)),
    ({"box_format": "xywh"}, ValueError, "box_format is 'xywh'"),
    ({"channels_last": "yes"}, TypeError, "channels_last is 'yes'"),
]


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_bad_arguments_are_named(name, change, error, message):
    assert_refused(registry.get(name), GOOD | change, error, message)


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        ("roi_max_align", "sampling_ratio", 1025, ValueError),
        ("roi_average_align", "sampling_ratio", (None, 1025), ValueError),
        ("roi_average_align", "sampling_ratio", 0, ValueError),
        ("roi_average_align", "sampling_ratio", 1.5, TypeError),
        ("roi_average_align", "aligned", None, TypeError),
        ("roi_max_pool", "inclusive", 2, TypeError),
        ("roi_max_pool", "fill", "0", TypeError),
    ],
)
def test_bad_options_of_one_op_are_named(name, option, value, error):
    assert_refused(registry.get(name), GOOD | {option: value}, error, option)


@pytest.mark.parametrize("name", REGIONS)
def test_values_are_checked_on_every_call_forward_and_backward(ops, name):
    images = np.array([0])
    y, pullback = ops[name].vjp(GOOD["x"], np.ones((1, 4)), images, output_size=2)
    pullback(y)
    images[0] = 2
    with pytest.raises(IndexError, match=f"^{name}: batch_indices"):
        ops[name](GOOD["x"], np.ones((1, 4)), images, output_size=2)
    with pytest.raises(IndexError, match=f"^{name}_backward: batch_indices"):
        pullback(y)


# Random geometry

FORMS = {  # The least, then the most: rows, columns, bins on each axis, and boxes.
    "small": ((1, 1, 1, 1), (14, 14, 5, 6)),
    "tall": ((60, 2, 1, 8), (150, 6, 3, 14)),  # Many laps of the kernels' ring of rows.
    "wide": ((1, 1025, 1, 1), (3, 1100, 3, 3)),
    "fine": ((4, 4, 17, 1), (30, 30, 19, 1)),  # More than 256 bins.
}


@st.composite
def region_calls(draw, name, form, dtypes=DTYPES):
    """Draw the arrays and options of a call, with boxes on, across and off the map."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, columns, bins, boxes = map(st.integers, *FORMS[form])
    size, count, images = (
        np.array([draw(columns), draw(rows)]),
        draw(boxes),
        draw(st.integers(1, 3)),
    )
    channels = draw(st.sampled_from([1, 2, 3, 7, 8, 15, 16, 17, 33, 64, 65, 83]))
    x = rng.standard_normal((images, channels, *size[::-1])).astype(draw(st.sampled_from(dtypes)))
    corners = rng.uniform(-0.2, 1.1, (count, 2)) * size
    sides = rng.uniform(-0.1, 1, (count, 2)) * size * draw(st.sampled_from([0.2, 1.3]))
    boxes = np.hstack([corners, corners + sides])
    if draw(st.booleans()):
        boxes = np.round(2 * boxes) / 2
    options = {"output_size": (draw(bins), draw(bins)), "channels_last": draw(st.booleans())}
    options["spatial_scale"] = draw(st.sampled_from([1, 1 / 16, 0.3]))
    options["aligned" if name in ALIGNS else "inclusive"] = draw(st.booleans())
    if name in ALIGNS:
        options["sampling_ratio"] = draw(st.tuples(*[st.sampled_from([None, 1, 2, 3])] * 2))
    x = to_last(x) if options["channels_last"] else x
    return (x, boxes / options["spatial_scale"], rng.integers(0, images, count)), options


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=8)
@given(data=st.data(), threads=st.sampled_from([1, 3]))
def test_kernels_match_the_reference(kernels, name, form, data, threads):
    (x, *boxes), options = data.draw(region_calls(name, form))
    with registry.verifying(), forcing(threads):
        y = kernels[name](x, *boxes, **options)
        # Below float64, samples within a rounding of each other can swap, moving the gradient.
        exact = x.astype(np.float64) if name == "roi_max_align" else x
        dy = np.random.default_rng(0).standard_normal(y.shape).astype(exact.dtype)
        dx = kernels[f"{name}_backward"](dy, exact, *boxes, **options)
    assert (y.dtype, dx.shape) == (x.dtype, x.shape)


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("channels", [8, 120, 272])
@pytest.mark.parametrize("bins", [(5, 4), (2, 300)])
def test_both_layouts_give_the_same_bits(build, rng, name, channels, bins):
    x = rng.standard_normal((2, channels, 12, 15), np.float32)
    regions = [[-3.5, -4, 9.2, 7.7], [2.1, 3, 19, 14.5], [4, 4, 6, 5], [30, 0, 40, 9]], [1, 0, 1, 1]
    first = registry.get(name)(x, *regions, output_size=bins)
    last = registry.get(name)(to_last(x), *regions, output_size=bins, channels_last=True)
    assert_array_equal(last, to_last(first))
    expected = registry.get(name, backend="reference")(x[:, -1:], *regions, output_size=bins)
    assert_allclose(first[:, -1:], expected, atol=1e-5)


@pytest.mark.parametrize("name", ALIGNS)
def test_a_boxs_bits_do_not_depend_on_how_many_others_there_are(build, rng, name):
    # So many boxes' taps are more than the kernels keep, so the last ones are traced as they come.
    x = rng.standard_normal((1, 136, 9, 9), np.float32)
    boxes = np.tile([[0.2, 0.4, 7.7, 8.1], [1.1, 3.2, 6.3, 7.4]], (12000, 1))
    y = registry.get(name)(x, boxes, output_size=1, sampling_ratio=6)
    pair = registry.get(name)(x, boxes[:2], output_size=1, sampling_ratio=6)
    assert_array_equal(y, np.tile(pair, (12000, 1, 1, 1)))


@pytest.mark.parametrize("ratio", [None, 1, 2, (5, 3)])
@pytest.mark.parametrize("name", ALIGNS)
def test_a_channels_bits_do_not_depend_on_the_others(build, rng, name, ratio):
    # With 64 channels the box is too long for a line, and with 16 it is not.
    x = rng.standard_normal((1, 64, 9, 320), np.float32)
    x[0, 3, 4, 30] = inf
    options = {"output_size": (3, 160), "sampling_ratio": ratio}
    many, few = (
        registry.get(name)(part, [[1.3, 0.7, 317.1, 7.9]], **options) for part in (x, x[:, :16])
    )
    assert_array_equal(many[:, :16], few)


@pytest.mark.parametrize("name", REGIONS)
@settings(max_examples=15)
@given(data=st.data())
def test_the_backward_pass_is_the_adjoint(ops, name, data):
    arrays, options = data.draw(region_calls(name, "small", [np.float64]))
    assert_adjoint(ops[name], *arrays, **options)
