"""The pyramid pooler and non-maximum suppression."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu.threads import forcing
from opdeck.ops.samples.roi import random_boxes

from .conftest import assert_refused

pytestmark = pytest.mark.kernels

SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


def numbered_levels(scales):
    """Maps of a 1024 x 1024 image, each filled with its level."""
    return [np.full((1, 1, int(1024 * s), int(1024 * s)), -np.log2(s)) for s in scales]


def levels_of(ops, boxes, scales=SCALES, **options):
    options |= {"output_size": 1, "spatial_scales": scales, "sampling_ratio": 1}
    return ops.multiscale_roi_align(numbered_levels(scales), boxes, **options).ravel().tolist()


def squares(*sides):
    return [[8, 8, 8 + side, 8 + side] for side in sides]


def test_a_level_starts_at_its_own_size_and_the_ends_are_clamped(ops):
    assert levels_of(ops, squares(224, 223.9, 1000, 112, 448, 111.9, 1)) == [4, 3, 5, 3, 5, 2, 2]


def test_the_level_follows_the_area(ops):
    assert levels_of(ops, [[0, 0, 896, 56], [9, 9, 9, 900], [900, 0, 0, 900]]) == [4, 2, 2]


def test_the_canonical_size_and_level_move_the_boundaries(ops):
    assert levels_of(ops, squares(49, 50, 100), canonical_size=50, canonical_level=3) == [2, 3, 4]


def test_a_box_whose_level_is_missing_takes_the_finer_map(ops):
    assert levels_of(ops, squares(112, 224), scales=(1 / 4, 1 / 16)) == [2, 4]


@pytest.mark.parametrize(
    ("strides", "served"),
    [((32, 32), [0, 0, 0]), ((8, 16, 16), [0, 1, 1]), ((8, 8, 16, 16, 32), [0, 2, 4])],
)
def test_the_first_of_maps_with_one_scale_serves(ops, strides, served):
    maps = [np.full((1, 1, 512 // s, 512 // s), float(n)) for n, s in enumerate(strides)]
    y, pullback = ops.multiscale_roi_align.vjp(
        maps, squares(112, 224, 448), output_size=1, spatial_scales=[1 / s for s in strides]
    )
    assert list(y.ravel()) == pytest.approx(served)
    totals = [dx.sum() for dx in pullback(np.ones_like(y))[0]]
    assert totals == pytest.approx([served.count(n) for n in range(len(strides))])


@pytest.mark.parametrize("mode", ["average", "max"])
def test_each_level_has_the_result_and_gradient_of_its_own_align(ops, rng, mode):
    levels = [rng.standard_normal((2, 3, size, size)) for size in (16, 8, 4)]
    boxes, images = np.float64(squares(30, 10, 31, 12)), np.array([1, 0, 0, 1])
    y, pullback = ops.multiscale_roi_align.vjp(
        levels,
        boxes,
        images,
        output_size=2,
        spatial_scales=SCALES[:3],
        canonical_size=50,
        mode=mode,
    )
    (gradients,) = pullback(y)
    for number, chosen in enumerate(([1, 3], [0, 2], [])):
        part, back = ops[f"roi_{mode}_align"].vjp(
            levels[number],
            boxes[chosen],
            images[chosen],
            output_size=2,
            spatial_scale=SCALES[number],
        )
        assert_array_equal(y[chosen], part)
        assert_array_equal(gradients[number], back(part)[0])


def test_a_large_result_keeps_what_earlier_levels_wrote(build):
    maps = [np.ones((1, 256, size, size), np.float32) for size in (64, 32)]
    y = registry.get("multiscale_roi_align")(
        maps, squares(16) * 300 + squares(128), output_size=8, spatial_scales=SCALES[:2]
    )
    assert y.min() == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"levels": [], "spatial_scales": []}, ValueError, "levels is empty"),
        ({"levels": np.ones((2, 1, 1, 4, 4))}, TypeError, "levels must be a list"),
        (
            {"levels": [np.ones((1, 1, 4, 4)), np.ones((1, 2, 2, 2))]},
            ValueError,
            r"levels\[1\] has",
        ),
        ({"spatial_scales": 0.5}, ValueError, "spatial_scales is 0.5, but levels holds 2 maps"),
        ({"spatial_scales": (0.25, 0.5)}, ValueError, "spatial_scales .* at most half the last"),
        ({"spatial_scales": (0.25, 0.24)}, ValueError, "spatial_scales .* or equal to it"),
        ({"spatial_scales": (1, 0)}, ValueError, r"spatial_scales\[1\] is 0"),
        ({"mode": "avg"}, ValueError, "mode is 'avg'"),
        ({"batch_indices": [1]}, IndexError, r"batch_indices\[0\] is 1, but levels\[0\] holds 1"),
        ({"boxes": [[0, np.nan, 1, 1]]}, ValueError, r"boxes\[0, 1\] is nan"),
    ],
)
def test_a_bad_pyramid_is_refused(ops, changes, error, message):
    arguments = {"levels": numbered_levels(SCALES[2:]), "boxes": squares(9), "output_size": 2}
    arguments |= {"spatial_scales": SCALES[2:]} | changes
    assert_refused(ops.multiscale_roi_align, arguments, error, message)


def test_a_dropped_box_drops_no_other(ops):
    chain = [[0, 0, 10, 1], [3, 0, 13, 1], [6, 0, 16, 1]]
    assert ops.nms(chain, [3, 2, 1], iou_threshold=0.5).tolist() == [0, 2]
    assert ops.nms(chain, [2, 3, 1], iou_threshold=0.5).tolist() == [1]


def test_an_overlap_at_the_threshold_is_not_above_it(ops):
    boxes = [[0, 0, 100, 1], [0, 0, 57, 1]]  # 0.57 * 100 is less than 57
    assert ops.nms(boxes, [2, 1], iou_threshold=0.57).tolist() == [0, 1]
    assert ops.nms(boxes, [2, 1], iou_threshold=0.5699999).tolist() == [0]


def test_boxes_that_only_touch_or_have_no_area_are_kept(ops):
    boxes = [[0, 0, 2, 2], [2, 0, 4, 2], [1, 1, 1, 1], [1, 1, 1, 1], [2, 2, 0, 0]]
    assert ops.nms(boxes, [5, 4, 3, 2, 1], iou_threshold=0).tolist() == [0, 1, 2, 3, 4]


def test_nan_ranks_first_and_ties_go_by_index(ops):
    scores = [0.0, np.inf, np.nan, -0.0, np.inf, np.nan]
    kept = ops.nms(squares(*[5] * 6), scores, np.arange(6), iou_threshold=0.5)
    assert_array_equal(kept, np.int64([2, 5, 1, 4, 0, 3]), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_nan_ranks_first_whatever_its_sign(ops, dtype):
    scores = np.copysign([1, np.nan, np.inf, np.nan, np.inf], [1, -1, 1, 1, -1]).astype(dtype)
    kept = ops.nms(squares(*[5] * 5), scores, np.arange(5), iou_threshold=0.5)
    assert kept.tolist() == [1, 3, 2, 0, 4]


@pytest.mark.parametrize(
    ("unit", "origin"), [(2.0**-200, 0), (2.0**-70, 0), (2.0**70, 0), (2.0**200, 0), (1, 2.0**40)]
)
def test_overlaps_hold_beyond_what_float32_can_tell(ops, unit, origin):
    boxes = origin + unit * np.array([[0, 0, 100, 1], [0, 0, 57, 1], [0, 0, 58, 1.0]])
    assert ops.nms(boxes, [3, 2, 1], iou_threshold=0.57).tolist() == [0, 1]


def test_groups_do_not_suppress_each_other(ops):
    kept = ops.nms(squares(5, 5, 5, 5), [1, 2, 3, 4], [-7, 2**40, -7, 2**40], iou_threshold=0.5)
    assert kept.tolist() == [3, 2]


def test_no_boxes_give_no_indices(ops):
    assert_array_equal(ops.nms([], [], iou_threshold=0.5), np.zeros(0, np.int64), strict=True)


def test_more_boxes_than_the_gpu_settles_at_once(kernels, rng, monkeypatch):
    monkeypatch.setattr("opdeck.gpu.detection._LARGEST_SLAB", 1100)
    boxes, groups = random_boxes(rng, 1300, (20, 60), (100, 100)), rng.integers(0, 40, 1300)
    with registry.verifying():
        assert 40 < len(kernels.nms(boxes, rng.random(1300), groups, iou_threshold=0.3)) < 1200


def test_max_output_counts_the_kept_boxes_of_all_groups(ops):
    boxes, scores, groups = squares(5, 5, 5, 5), [4, 3, 2, 1], [0, 0, 1, 2]
    for most, kept in [(0, []), (2, [0, 2]), (9, [0, 2, 3])]:
        assert ops.nms(boxes, scores, groups, iou_threshold=0.5, max_output=most).tolist() == kept


def test_max_output_looks_past_a_crowd_of_duplicates(ops):
    boxes = squares(5) * 150 + squares(50, 500)
    assert ops.nms(boxes, np.ones(152), iou_threshold=0.5, max_output=2).tolist() == [0, 150]


def test_volumes_and_rotated_boxes_are_suppressed_by_their_own_overlap(ops):
    volumes = [[0, 0, 0, 2, 2, 4], [0, 0, 1, 2, 2, 4], [0, 0, 3, 2, 2, 7]]
    assert ops.nms(volumes, [3, 2, 1], iou_threshold=0.5).tolist() == [0, 2]
    bars = [[0, 0, 9, 1, 45], [0, 0, 9, 1, -45], [0, 0, 1, 8, 135]]
    assert ops.nms(bars, [3, 2, 1], iou_threshold=0.5, box_format="cxcywhr").tolist() == [0, 1]


@pytest.mark.parametrize("columns", [4, 5, 6])
def test_the_tree_finds_rivals_of_every_size_on_any_threads(build, rng, columns):
    axes, count = 2 + (columns == 6), 300
    points = rng.uniform(0, 30, (count, axes)) + 1e9 * rng.integers(-1, 2, (count, 1))
    sides = np.exp(rng.uniform(1, 4, (count, 1))) * rng.uniform(1, 2, (count, axes))
    boxes = np.c_[points, sides, rng.uniform(0, 180, count)]
    boxes = boxes if columns == 5 else np.c_[points, points + sides]
    options = {"iou_threshold": 0.25, "box_format": "cxcywhr" if columns == 5 else "xyxy"}
    overlaps = opdeck.ops.box_iou(boxes, boxes, box_format=options["box_format"])
    kept = []
    for box in range(count):
        kept += [box] * bool((overlaps[box, kept] <= 0.25).all())
    with forcing(3):
        assert opdeck.ops.nms(boxes, -np.arange(count), **options).tolist() == kept


MANY = 400_000  # Trying every pair of so many takes minutes.


def twins(layout):
    """Return boxes and groups in which box 2k + 1 is the only one that is much like box 2k."""
    pairs, groups = np.arange(MANY) // 2, None
    x, y, width = pairs % 500 * 5.0, pairs // 500 * 5.0, 4
    if layout == "far-apart clusters":
        x += 1e12 * (pairs % 7) + 1e7 * (pairs % 11)
    elif layout == "long lines":
        x, y, width = pairs % 997 * 1e3, pairs * 5.0, 1e7
    elif layout == "groups":
        x, y, groups = 0 * x, 0 * y, pairs * 2**33
    boxes = np.stack([x, y, x + width, y + 4 + np.arange(MANY) % 2 / 2], axis=1)
    if layout == "some huge":
        boxes[:20] = np.repeat(3.0 ** np.arange(5, 15), 2)[:, None] * [-1, -1, 1, 1]
    return boxes, groups


@pytest.mark.parametrize("layout", ["some huge", "far-apart clusters", "long lines", "groups"])
def test_many_boxes_are_not_compared_pair_by_pair(layout):
    boxes, groups = twins(layout)
    scores = np.resize([1, 0.5], MANY)
    kept = opdeck.ops.nms(boxes, scores, groups, iou_threshold=0.5)
    assert_array_equal(kept, np.arange(0, MANY, 2))
    kept, _ = opdeck.ops.soft_nms(boxes, scores, groups, method="linear", score_threshold=0.2)
    assert_array_equal(kept, np.arange(0, MANY, 2))


def test_a_long_chain_and_a_heap_of_copies_are_not_compared_pair_by_pair():
    scores = np.arange(MANY)
    chain = opdeck.ops.nms(scores[:, None] * [1, 0, 1, 0] + [0, 0, 4, 1], scores, iou_threshold=0.5)
    assert_array_equal(chain, scores[::-2])
    heap = np.tile([0, 0, 1, 1], (MANY, 1))
    assert opdeck.ops.nms(heap, scores, iou_threshold=0.5).tolist() == [MANY - 1]
    assert len(opdeck.ops.nms(heap, scores, iou_threshold=1)) == MANY
    assert len(opdeck.ops.nms(0 * heap, scores, iou_threshold=0)) == MANY


def test_soft_nms_decays_by_each_kept_box_and_ranks_again(ops):
    boxes, scores = [[0, 0, 4, 1], [0, 0, 2, 1], [0, 0, 1, 1], [9, 9, 10, 10]], [1, 0.9, 0.8, 0.6]
    kept, decayed = ops.soft_nms(boxes, scores)
    assert kept.tolist() == [0, 2, 3, 1]
    assert_allclose(decayed, [1, 0.8 * np.exp(-1 / 8), 0.6, 0.9 * np.exp(-1)], rtol=1e-14)
    kept, decayed = ops.soft_nms(boxes, scores, method="linear", iou_threshold=0.25)
    assert (kept.tolist(), decayed.tolist()) == ([0, 2, 3, 1], [1, 0.8, 0.6, 0.9 / 4])


def test_soft_nms_drops_only_scores_below_the_threshold(ops):
    boxes = [[0, 0, 4, 1], [0, 0, 2, 1], [2, 0, 4, 1], [9, 9, 10, 10]]
    options = {"method": "linear", "score_threshold": 0.25}
    assert ops.soft_nms(boxes, [1, 0.5, 0.49, 0.24], **options)[0].tolist() == [0, 1]
    assert ops.soft_nms(boxes, [1, 0.5, 0.49, 0.24], [0, 0, 1, 0], **options)[0].tolist() == [
        0,
        2,
        1,
    ]
    assert ops.soft_nms(boxes, [1, 0.5, 0.49, 0.24], max_output=1)[0].tolist() == [0]
    assert [len(part) for part in ops.soft_nms(boxes, [0, 0, 0, 0])] == [0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "hard"}, "method is 'hard'"),
        ({"sigma": 0}, "sigma is 0.0, but must be positive"),
        ({"score_threshold": np.nan}, "score_threshold is nan"),
        ({"boxes": [[0, np.nan, 1, 1]]}, r"boxes\[0, 1\] is nan, but must be finite"),
    ],
)
def test_bad_options_of_soft_nms_are_refused(ops, changes, message):
    assert_refused(
        ops.soft_nms, {"boxes": squares(1), "scores": [1]} | changes, ValueError, message
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": [[0, 0, 1, 1], [0, 0, np.inf, 1]]}, r"boxes\[1, 2\] is inf, but must be finite"),
        ({"boxes": np.ones((2, 3))}, r"boxes has shape \(2, 3\)"),
        ({"scores": [1]}, r"scores has shape \(1,\), but must be \(2,\)"),
        ({"groups": [[0, 1]]}, r"groups has shape \(1, 2\)"),
        ({"iou_threshold": 50}, "iou_threshold is 50.0, but must be from 0 to 1"),
        ({"iou_threshold": np.nan}, "iou_threshold is nan"),
        ({"max_output": -1}, "max_output is -1, but must be at least 0"),
        ({"box_format": "yxyx"}, "box_format is 'yxyx'"),
        ({"box_format": "cxcywhr"}, r"boxes has shape \(2, 4\), but must be \(K, 5\)"),
    ],
)
def test_bad_detections_are_refused(ops, changes, message):
    with pytest.raises(ValueError, match=f"^nms: {message}"):
        ops.nms(**{"boxes": squares(1, 2), "scores": [1, 2], "iou_threshold": 0.5} | changes)


def test_an_infinite_score_that_decays_to_nan_ranks_highest(ops):
    boxes = [[0, 0, 1, 1], [5, 5, 6, 6], [0, 0, 1, 1]]
    kept, _ = ops["opdeck.soft_nms"](boxes, [np.inf] * 3, method="linear")
    assert kept.tolist() == [0, 2, 1]


@pytest.mark.parametrize("side", [1e-161, 3e-162, 1e-162])
def test_nms_ends_on_rotated_boxes_whose_areas_underflow(build, rng, side):
    for _ in range(40):
        boxes = rng.random((300, 5)) * [4 * side, 4 * side, 3 * side, 3 * side, 180]
        scores = rng.random(300)
        kept = opdeck.ops.nms(boxes, scores, iou_threshold=0.3, box_format="cxcywhr")
        assert kept[0] == scores.argmax()
