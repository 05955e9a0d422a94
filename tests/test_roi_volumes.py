"""Align on volumes: values worked by hand, errors, and older kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.compat import chainer
from opdeck.ops.samples.roi import random_volumes

from .conftest import ALIGNS, assert_refused, gradient

pytestmark = pytest.mark.kernels

RAMP = np.tensordot([100.0, 10, 1], np.indices((5, 7, 9)), 1)[None, None]  # 100z + 10y + x
BOX = [[1, 2, 0, 5, 4, 4]]


@pytest.mark.parametrize(
    ("box", "options"),
    [
        (BOX, {}),
        ([[0, 2, 1, 4, 4, 5]], {"box_format": "yxyx"}),
        ([[4, 4, 0, 20, 8, 2]], {"spatial_scale": (2, 0.5, 0.25)}),
        ([[0, 4, 4, 2, 8, 20]], {"spatial_scale": (2, 0.5, 0.25), "box_format": "yxyx"}),
    ],
)
def test_a_ramp_gives_each_bins_centre_or_its_last_sample(ops, box, options):
    centres = np.array([[[132, 134]], [[332, 334]]])
    assert_allclose(ops.roi_average_align(RAMP, box, output_size=(2, 1, 2), **options), [[centres]])
    y = ops.roi_max_align(RAMP, box, output_size=(2, 1, 2), **options)
    assert_allclose(y, [[centres + 55.5]])


@pytest.mark.parametrize("name", ALIGNS)
def test_an_image_can_have_a_scale_for_each_axis(ops, name):
    y = ops[name](RAMP[0], [[4, 1, 20, 2]], output_size=2, spatial_scale=(2, 0.25))
    assert_array_equal(y, ops[name](RAMP[0], [[1, 2, 5, 4]], output_size=2))


def test_the_first_sample_of_a_flat_volume_wins(ops):
    dx = gradient(ops.roi_max_align, np.full(RAMP.shape, 0.3), BOX, output_size=1)
    expected = np.zeros(RAMP.shape)
    expected[..., 0:2, 2:4, 1:3] = 1 / 8
    assert_array_equal(dx, expected)


def test_a_bin_off_the_volume_gets_the_fill(ops):
    y = ops.roi_max_align(RAMP, [[0, 0, 3, 1, 1, 11]], output_size=(2, 1, 1), fill=-7)
    assert_array_equal(y.ravel(), [405.5, -7])


def test_a_huge_box_costs_only_its_part_of_the_volume(ops):
    # Its samples are at the halves, of which 6 x 8 x 10 are on the map.
    box, x = [[-5e6] * 3 + [5e6] * 3], np.ones(RAMP.shape, np.float32)
    assert ops.roi_average_align(x, box, output_size=1).item() == pytest.approx(480e-21, 1e-5, 0)
    assert gradient(ops.roi_max_align, x, box, output_size=1).sum() == 1


@pytest.mark.parametrize("name", ALIGNS)
def test_a_deep_volume_goes_round_the_ring(build, rng, name):
    x, boxes = rng.standard_normal((1, 3, 40, 5, 6)), random_volumes(rng, 12, (1, 5), (40, 5, 6))
    with registry.verifying():
        assert gradient(registry.get(name), x, boxes, output_size=(3, 2, 2)).any()


@pytest.mark.parametrize("name", ALIGNS)
def test_the_gradient_does_not_drift_where_many_boxes_meet(build, name):
    x, boxes = np.ones((1, 1, 1, 1, 1), np.float32), np.tile([0, 0, 0, 1, 1, 1], (500, 1))
    dy = np.full((500, 1, 6, 6, 6), 0.1, np.float32)
    dx = gradient(registry.get(name), x, boxes, dy=dy, output_size=6)
    assert dx.item() == pytest.approx(0.1 * dy.size, rel=1e-5)


@pytest.mark.parametrize("name", ALIGNS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, 1, 1]]}, r"boxes has shape \(1, 4\), but must be \(K, 6\)"),
        ({"output_size": (2, 2)}, "output_size is .* one for each of 3 spatial axes"),
        ({"spatial_scale": (1, 0, 1)}, r"spatial_scale\[1\] is 0.0, but must be positive"),
        ({"spatial_scale": (1e7, 1, 1)}, r"boxes\[0, 5\] is 4.*at most 2\*\*24"),
        ({"x": RAMP[None]}, r"x has shape .* \(N, C, H, W\) or \(N, C, D, H, W\)"),
    ],
)
def test_bad_input_is_refused(name, change, message):
    arguments = {"x": RAMP, "boxes": BOX, "output_size": 2} | change
    assert_refused(registry.get(name), arguments, ValueError, message)


@pytest.mark.parametrize("name", ALIGNS)
def test_chainers_functions_refuse_a_volume(name):
    with pytest.raises(ValueError, match=f"^{name}_2d: x has shape .* must be"):
        getattr(chainer, f"{name}_2d")(RAMP, BOX, [0], 2, 1.0)


@pytest.mark.parametrize("name", ALIGNS)
@pytest.mark.parametrize(
    ("x", "box", "scale", "words"),
    [
        (RAMP, BOX, 1, "a volume"),
        (RAMP[0], [[0, 0, 1, 1]], (1, 1), "a spatial_scale for each axis"),
    ],
)
def test_an_older_kernel_is_passed_over(catalogues, name, x, box, scale, words):
    opdeck.Backend("old", device="cpu", api=2).kernel(name)(lambda *_, **__: pytest.fail("it ran"))
    with pytest.raises(opdeck.DispatchError, match=f"{words} came with API 3"):
        registry.get(name, backend="old")(x, box, output_size=1, spatial_scale=scale)
