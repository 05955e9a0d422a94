"""The places where bfloat16 could be taken for float16, or for no float at all.

The conformance kit covers it as every op's data.
"""

import numpy as np
import pytest

import opdeck

BFLOAT16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
LARGEST = (2 - 2**-7) * 2**127


def bfloat16(values):
    return np.array(values, np.float32).astype(BFLOAT16)


def test_boxes_are_read_as_their_own_dtype(ops):
    ramp = np.arange(5, dtype=np.float32).reshape(1, 1, 1, 5)
    y = ops.roi_average_align(ramp, bfloat16([[0, 0, 4, 1]]), output_size=(1, 2), sampling_ratio=2)
    assert y.ravel().tolist() == [1, 3]


def test_nan_scores_rank_first(ops):
    boxes = bfloat16([[2 * i, 0, 2 * i + 1, 1] for i in range(5)])
    scores = bfloat16([1, np.nan, 1e30, -np.nan, 1])
    assert ops.nms(boxes, scores, iou_threshold=0.5).tolist() == [1, 3, 2, 0, 4]


def test_the_floor_of_a_logarithm_is_clamped_to_the_range(ops):
    assert ops.safe_log(bfloat16([0]), floor=-1e300).item() == -LARGEST


def test_padding_is_rounded(ops):
    padded = ops.pad_sequence([bfloat16([2])], length=2, fill=257.5)
    assert (padded.dtype, padded.tolist()) == (BFLOAT16, [[2, 258]])


@pytest.mark.parametrize(
    ("other", "promoted"), [(np.float16, np.float32), (np.int64, np.float64), (bool, np.float32)]
)
def test_sequences_of_mixed_dtypes_lose_nothing(ops, other, promoted):
    padded = ops.pad_sequence([bfloat16([2**100]), np.ones(1, other)])
    assert (padded.dtype, padded.tolist()) == (promoted, [[2**100], [1]])


def test_optimiser_state_is_refused_and_nothing_changes(ops):
    param, state = bfloat16([1]), bfloat16([0])
    with pytest.raises(TypeError, match="has dtype bfloat16, but state must be float32 or float64"):
        ops.momentum_sgd(param, bfloat16([1]), state)
    assert (param.item(), state.item()) == (1, 0)


def test_class_weights_are_summed_without_rounding(ops):
    # A sum in bfloat16 stops growing at 256.
    logits, labels = bfloat16(np.zeros((1000, 2))), np.zeros(1000, int)
    loss = ops.softmax_cross_entropy(logits, labels, bfloat16([1, 1]), reduction="weighted_mean")
    assert loss == bfloat16(np.log(2))


def test_a_huffman_tree_takes_the_counts():
    assert opdeck.huffman_tree(bfloat16([5, 1, 2]))[2].tolist() == [0, 1, 3, 5]


@pytest.mark.usefixtures("emulator", "catalogues")
class TestEmulator:
    def test_a_store_rounds_ties_to_even(self, launch):
        source = """__global__ void k(const float* x, __nv_bfloat16* y) {
            store(y + threadIdx.x, x[threadIdx.x]);
        }"""
        values, stored = np.float32([257, 259, 257.5, -3.4e38, np.nan]), np.empty(5, BFLOAT16)
        launch(source, lambda x, y: (values, stored), threads=5)
        np.testing.assert_array_equal(stored.astype(float), [256, 260, 258, -np.inf, np.nan])

    @pytest.mark.parametrize(
        ("declared", "given"), [("__half", BFLOAT16), ("__nv_bfloat16", np.dtype(np.float16))]
    )
    def test_the_other_16_bit_dtype_is_refused(self, launch, declared, given):
        source = f"__global__ void k(const {declared}* x) {{}}"
        with pytest.raises(opdeck.MismatchError, match=f"is an array of {given}, but the kernel"):
            launch(source, lambda x, y: (x.astype(given),))

    def test_an_item_size_of_two_still_means_float16(self, launch):
        source = """__global__ void k(const void* x, float* y) {
            y[threadIdx.x] = load_float(x, 2, threadIdx.x);
        }"""
        x, y = launch(source, lambda x, y: (x.astype(np.float16), y))
        np.testing.assert_array_equal(y, x.astype(np.float16))
