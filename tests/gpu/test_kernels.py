"""The CUDA kernels, on the emulator. tests/test_conformance.py puts them through the kit."""

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.core.backend import backends
from opdeck.ops.samples.roi import random_boxes
from opdeck.testing import check
from opdeck.testing.emulator.launcher import counting_loads


def emulated(name):
    return registry.get(name, backend="cuda-emulated")


@pytest.mark.usefixtures("emulator")
class TestEmulated:
    @pytest.mark.usefixtures("widest_types")
    @pytest.mark.parametrize("name", ["max_pool", "max_unpool", "unpool", "roi_max_pool"])
    def test_the_kernels_for_huge_arrays_conform(self, name):
        assert check(name, "cuda-emulated").declined == 0

    def test_the_emulator_is_never_chosen_by_itself(self):
        explanation = registry.explain("max_pool", np.zeros((1, 1, 4)), kernel_size=2)
        assert explanation.backend == "cython"
        assert "only through backend=" in explanation.reasons["cuda-emulated"]

    @pytest.mark.parametrize("name", ["roi_max_align", "roi_average_align", "roi_max_pool"])
    @pytest.mark.parametrize(
        ("shape", "count", "options"),
        [
            ((2, 2, 6, 9), 70, {"output_size": 1}),  # more boxes than a warp has threads
            ((1, 135, 5, 9), 2, {"output_size": 2}),  # more channels than a block owns
            ((1, 1, 9, 11), 2, {"output_size": (130, 3)}),  # more bins than the tables hold
            ((1, 1, 2, 700), 2, {"output_size": (1, 2)}),  # more samples than they hold
        ],
    )
    def test_regions_past_what_shared_memory_holds(self, name, shape, count, options):
        rng = np.random.default_rng(0)
        boxes = random_boxes(rng, count, (shape[3] / 2, shape[3]), shape[2:])
        images = rng.integers(0, shape[0], count)
        with registry.verifying():
            y, pullback = emulated(name).vjp(rng.standard_normal(shape), boxes, images, **options)
            assert pullback(rng.standard_normal(y.shape))[0].any()

    @pytest.mark.parametrize("name", ["roi_max_align", "roi_average_align", "roi_average_pool"])
    def test_a_regions_gradient_has_the_same_bits_with_no_room_for_its_tables(
        self, name, rng, monkeypatch
    ):
        x, boxes = rng.standard_normal((1, 2, 9, 30)), [[1.2, 0.3, 28, 8.5], [3, 2.2, 4.1, 3]]
        dy, backward = rng.standard_normal((2, 2, 2, 3)), emulated(f"{name}_backward")
        expected = backward(dy, x, boxes, output_size=(2, 3))
        monkeypatch.setattr("opdeck.gpu.roi.work._TABLE_BYTES", 2000)  # Only the small box's fit.
        monkeypatch.setattr("opdeck.gpu.roi.work.MOST_BLOCKS", 1)
        np.testing.assert_array_equal(backward(dy, x, boxes, output_size=(2, 3)), expected)

    @pytest.mark.parametrize("name", ["roi_max_align", "roi_average_align"])
    def test_a_volumes_gradient_has_the_same_bits_with_no_room_for_its_tables(
        self, name, rng, monkeypatch
    ):
        x, boxes = rng.standard_normal((1, 2, 3, 4, 9)), [[1.2, 0.3, 0.1, 8, 3.5, 2.7]]
        dy, backward = rng.standard_normal((1, 2, 2, 2, 2)), emulated(f"{name}_backward")
        expected = backward(dy, x, boxes, output_size=2)
        monkeypatch.setattr("opdeck.gpu.roi.work._TABLE_BYTES", 200)
        np.testing.assert_array_equal(backward(dy, x, boxes, output_size=2), expected)

    def test_each_image_finds_its_boxes_among_many(self, rng):
        images = np.array(
            [2] * 3 + [0] * 1030 + [2] * 2
        )  # More than a block looks through at once.
        dy, boxes = rng.integers(1, 9, (len(images), 1, 1, 1)), [[0, 0, 1, 1]] * len(images)
        backward = emulated("roi_average_pool_backward")
        dx = backward(np.float64(dy), np.zeros((3, 1, 1, 1)), boxes, images, output_size=1)
        np.testing.assert_array_equal(dx.ravel(), np.bincount(images, dy.ravel()))

    def test_a_sort_of_three_digits_and_several_tiles_is_stable(self, rng, monkeypatch):
        monkeypatch.setattr("opdeck.gpu.common.sort._MOST_BLOCKS", 2)
        # In float32, each id's 2**30, -2**30 and 1 add up to 1 only if the 1 comes last.
        ids = rng.choice(2**16 + 999, 700, replace=False)
        order = np.concatenate([rng.permutation(ids) for _ in range(3)])
        dy = np.repeat(np.float32([2**30, -(2**30), 1]), len(ids))[:, None]
        dweight = emulated("embedding_backward")(dy, order, np.zeros((2**16 + 999, 1), np.float32))
        np.testing.assert_array_equal(dweight.ravel(), np.bincount(ids, minlength=len(dweight)))

    def test_many_repeats_of_one_index_add_exactly(self):
        values = np.array([1e30, 1.5, -1e30, *[2**70] * 500, -(2**70)] * 2, np.float64)
        indices = np.ones((1, 1, len(values)), int)
        y = emulated("max_unpool")(values[None, None], indices, output_size=2)
        np.testing.assert_array_equal(y, [[[0, 998 * 2.0**70]]])

    @pytest.mark.parametrize("channels_last", [False, True])
    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
            ("average_pool", {"kernel_size": 2}),
            ("unpool", {"kernel_size": 2}),
            ("roi_average_align", {"output_size": 14, "sampling_ratio": 2}),
            ("roi_max_align", {"output_size": 14, "sampling_ratio": 2}),
        ],
    )
    def test_loads_coalesce(self, name, options, channels_last):
        """A stride of 2 takes 8 sectors a load, or 9 if unaligned. Scattered loads take 32."""
        x = np.random.default_rng(0).standard_normal((1, 32, 16, 64), np.float32)
        x = x.transpose(0, 2, 3, 1).copy() if channels_last else x
        boxes = [np.float64([[1.3, 0.4, 16.6, 14.1]])] * name.startswith("roi")
        with counting_loads() as forward:
            y, pullback = emulated(name).vjp(x, *boxes, **options, channels_last=channels_last)
        with counting_loads() as backward:
            pullback(y)
        assert forward.sectors <= 9 * forward.count
        assert backward.sectors <= 9 * backward.count

    @pytest.mark.parametrize(
        "name", ["roi_max_align", "roi_average_pool", "max_unpool", "max_pool"]
    )
    def test_unchecked_values_cannot_take_a_kernel_out_of_its_arrays(self, name, monkeypatch):
        for op in (name, f"{name}_backward"):
            monkeypatch.setattr(registry.get(op)._definition, "check_values", None)
        x, wild = np.ones((2, 3, 4, 5)), np.array([-1, 2**40, -(2**62), 20, 0])
        indices = np.broadcast_to(wild, x.shape)
        if name == "max_pool":
            dx = emulated("max_pool_backward")(x, x, indices, kernel_size=1)
            assert np.isfinite(dx).all()
            return
        if name == "max_unpool":
            y, pullback = emulated(name).vjp(x, indices, output_size=(4, 5))
        else:
            boxes = np.array([[0, 0, 3, 3]] * 4 + [[np.nan, 1e300, -np.inf, 0]])
            y, pullback = emulated(name).vjp(x, boxes, wild, output_size=2)
        valid = 24 if name == "max_unpool" else 0
        assert (y.sum(), pullback(np.ones_like(y))[0].sum()) == (valid, valid)


def test_every_built_in_op_has_a_cuda_kernel():
    names = [n for n in registry.names() if n.removesuffix("_backward") in opdeck.ops.__all__]
    qualified = {registry.get(f"opdeck.{name}")._definition.qualified_name for name in names}
    assert set(backends.find("cupy")._kernels) == qualified
