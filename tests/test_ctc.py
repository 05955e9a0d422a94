"""The CTC loss and decoder."""

import itertools
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import registry

from .conftest import DTYPES, assert_alike, assert_refused

pytestmark = pytest.mark.kernels


def loss_and_gradient(op, *arrays, **options):
    loss, pullback = op.vjp(*arrays, **options)
    return loss, pullback(np.ones_like(loss))[0]


def spelling(alignment, blank):
    return [symbol for symbol, _ in itertools.groupby(alignment) if symbol != blank]


def by_brute_force(logits, target, blank):
    """Return the loss and gradient of `(T, V)` logits, from every alignment in turn."""
    softmax = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    steps, through, total = np.arange(len(logits)), np.zeros_like(logits), 0
    for alignment in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        if spelling(alignment, blank) == target:
            probability = softmax[steps, list(alignment)].prod()
            through[steps, list(alignment)] += probability
            total += probability
    return (-math.log(total), softmax - through / total) if total else (math.inf, through)


@pytest.mark.parametrize(
    ("logits", "target", "expected"),
    [
        (np.zeros((3, 2)), [1, 1], math.log(8)),
        (np.zeros((2, 3)), [], 2.197225),
        (np.array([[200, 0, 0]]), [1], 200),
        (np.array([[30_000, 0, 0]] * 2), [1, 2], 60_000),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_losses_that_can_be_worked_out_by_hand(ops, logits, target, expected, dtype):
    loss = ops.ctc_loss(logits[:, None].astype(dtype), [target])
    assert_alike(loss, dtype(expected), rtol=1e-6)


@pytest.mark.parametrize(("zero_infinity", "expected"), [(False, np.inf), (True, 0)])
def test_an_impossible_target_has_no_gradient(ops, zero_infinity, expected):
    arrays = np.zeros((2, 1, 2)), [[1, 1]]
    loss, dlogits = loss_and_gradient(ops.ctc_loss, *arrays, zero_infinity=zero_infinity)
    assert loss == expected
    assert not dlogits.any()


def test_an_unused_class_at_minus_infinity_changes_nothing(ops, rng):
    logits = rng.standard_normal((4, 1, 3))
    logits[..., 2] = -np.inf
    loss, dlogits = loss_and_gradient(ops.ctc_loss, logits, [[1]])
    expected, dexpected = by_brute_force(logits[:, 0, :2], [1], 0)
    assert loss == pytest.approx(expected, rel=1e-13)
    assert_allclose(dlogits[:, 0], np.pad(dexpected, ((0, 0), (0, 1))), atol=1e-14)


@pytest.mark.parametrize("target", [[1, 2], [2, 1, 2], [2, 2]], ids=str)
@pytest.mark.parametrize("masked", [np.s_[:, 2], np.s_[1:, 2], np.s_[:, 0]], ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16])
def test_a_masked_class_that_the_target_needs_is_used_least(ops, dtype, masked, target, rng):
    logits, limits = rng.standard_normal((5, 3)).astype(dtype), ml_dtypes.finfo(dtype)
    logits[masked] = limits.min
    dlogits = np.float64(loss_and_gradient(ops.ctc_loss, logits[:, None], [target])[1][:, 0])
    # Already at -60, alignments that use the class once more count for nothing.
    _, expected = by_brute_force(np.maximum(np.float64(logits), -60), target, 0)
    assert_allclose(dlogits, expected, atol=max(2 * float(limits.eps), 1e-13))
    assert np.abs(dlogits).max() <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loss_is_finite_if_a_target_needs_the_least_logit_only_once(ops, dtype, rng):
    logits, limits = rng.standard_normal((5, 7, 3)).astype(dtype), np.finfo(dtype)
    logits[..., 2] = limits.min
    op = ops.ctc_loss
    assert_allclose(op(logits, [[1, 2]] * 7), limits.max, rtol=1e-15)
    each = op(logits, [[2, 1]] * 7, reduction="none", zero_infinity=True)
    # The GPU's change of base can cost a float64 its last place.
    assert_allclose(each, limits.max, rtol=2**-52 if ops.backend == "cuda-emulated" else 0)
    assert_array_equal(op(logits, [[2, 2]] * 7, reduction="none"), np.inf)


@pytest.mark.parametrize("target", [[1, 2], [2, 1, 2]], ids=str)
@pytest.mark.parametrize("mask", [-1e3, -1e6, -1e9, -4e9])
def test_a_large_finite_mask_costs_float64_no_digits(ops, mask, target, rng):
    logits = rng.standard_normal((5, 3))
    logits[:, 2] += mask
    op = ops.ctc_loss
    with registry.verifying():
        _, dlogits = loss_and_gradient(op, logits[:, None], [target])
    logits[:, 2] -= mask + 60  # This is exact, and keeps the ratios of the alignments that count.
    assert_allclose(dlogits[:, 0], by_brute_force(logits, target, 0)[1], rtol=0, atol=1e-14)


@pytest.mark.parametrize("scale", [1e12, 1e20, 1e37])
def test_huge_logits_have_gradients_of_at_most_1_that_sum_to_0(ops, scale, rng):
    logits = np.float32(scale * rng.standard_normal((30, 4, 5)))
    _, dlogits = loss_and_gradient(
        ops.ctc_loss, logits, rng.integers(1, 5, (4, 6)), reduction="sum"
    )
    assert np.abs(dlogits).max() == pytest.approx(1, abs=1e-6)
    assert_allclose(dlogits.sum(axis=2), 0, atol=1e-6)


def test_joined_labels_are_cut_by_their_lengths(ops, rng):
    logits, lengths = rng.standard_normal((4, 4, 3)), [2, 0, 6, 1]
    padded = [[1, 2, 0, 0, 0, 0], [0] * 6, [1, 2] * 3, [2, 0, 0, 0, 0, 0]]
    joined, expected = (
        loss_and_gradient(ops.ctc_loss, logits, labels, None, lengths, reduction="none")
        for labels in ([1, 2, *[1, 2] * 3, 2], padded)
    )
    assert np.isinf(joined[0]).tolist() == [False, False, True, False]
    for got, wanted in zip(joined, expected, strict=True):
        assert_array_equal(got, wanted)


@given(
    items=st.lists(
        st.tuples(st.integers(0, 5), st.lists(st.integers(1, 2), max_size=3)),
        min_size=1,
        max_size=3,
    ),
    blank=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_the_loss_sums_over_all_alignments_and_reads_no_padding(ops, items, blank, seed):
    rng = np.random.default_rng(seed)
    logits, labels = np.full((5, len(items), 3), np.nan), np.full((len(items), 3), 99)
    losses, dlogits = np.zeros(len(items)), np.zeros(logits.shape)
    for item, (steps, offsets) in enumerate(items):
        target = [(blank + offset) % 3 for offset in offsets]
        logits[:steps, item], labels[item, : len(target)] = rng.normal(0, 3, (steps, 3)), target
        losses[item], dlogits[:steps, item] = by_brute_force(logits[:steps, item], target, blank)
    arrays = logits, labels, [steps for steps, _ in items], [len(target) for _, target in items]
    got = loss_and_gradient(ops.ctc_loss, *arrays, blank=blank, reduction="none")
    assert_allclose(got[0], losses, atol=1e-12)
    assert_allclose(got[1], dlogits, atol=1e-12)
    assert_allclose(ops.ctc_loss(*arrays, blank=blank), losses.mean(), atol=1e-12)


def test_5000_steps_of_float32_keep_their_precision(kernels, rng):
    logits, labels = rng.standard_normal((5000, 1, 6), np.float32), rng.integers(1, 6, (1, 15))
    loss, dlogits = loss_and_gradient(kernels.ctc_loss, logits, labels)
    reference = registry.get("ctc_loss", backend="reference")
    expected, dexpected = loss_and_gradient(reference, np.float64(logits), labels)
    assert_allclose(loss, expected, rtol=1e-6)
    assert_allclose(dlogits, dexpected, atol=1e-5)


def test_5000_uniform_steps_count_their_alignments(ops):
    """A target of L labels with no neighbours alike has `(T + L) choose 2L` alignments."""
    loss = ops.ctc_loss(np.zeros((5000, 1, 3)), [[1, 2] * 7])
    assert loss == pytest.approx(5000 * math.log(3) - math.log(math.comb(5014, 28)), rel=1e-13)


def test_a_target_longer_than_1024_matches_the_reference(kernels, rng):
    """Its tables are also too large to be held at once."""
    logits, labels = rng.standard_normal((1100, 1, 40)), rng.integers(1, 40, (1, 1030))
    reference = registry.get("ctc_loss", backend="reference")
    expected = loss_and_gradient(reference, logits, labels)
    assert np.isfinite(expected[0])
    for got, wanted in zip(
        loss_and_gradient(kernels.ctc_loss, logits, labels), expected, strict=True
    ):
        assert_allclose(got, wanted, rtol=1e-13, atol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_from_checkpoints_matches_the_reference(build, dtype, rng):
    """So much padding leaves the CPU's table room for only four steps at a time."""
    logits, labels = rng.standard_normal((17, 5, 4)).astype(dtype), np.ones((5, 70_000), int)
    logits[:, 2, 3] = -1e30
    labels[:, :3] = 3, 2, 2
    lengths = [17, 16, 13, 5, 4], [3, 5, 2, 3, 1]
    backward = registry.get("ctc_loss_backward", backend="cython")
    with registry.verifying():
        dlogits = backward(1.0, logits, labels, *lengths)
    assert_array_equal(dlogits, backward(1.0, logits, labels[:, :5], *lengths))


def test_scratch_memory_does_not_grow_with_steps_times_labels():
    logits, labels = np.zeros((6000, 1, 3), np.float32), np.tile([1, 2], (1, 1000))
    tracemalloc.start()
    try:
        registry.get("ctc_loss_backward")(1.0, logits, labels)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20  # A whole table of doubles would take 192 MB.


def test_an_empty_batch_has_a_loss_of_zero(ops):
    assert ops.ctc_loss(np.zeros((3, 0, 2)), np.zeros((0, 1), int)) == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": [[1, 0]]}, ValueError, r"labels\[0, 1\] is 0, but that is the blank"),
        ({"labels": [[3, 1]]}, IndexError, r"labels\[0, 0\] is 3, but must be a class below 3"),
        ({"labels": [[1, -1]]}, IndexError, r"labels\[0, 1\] is -1, but"),
        ({"input_lengths": [5]}, ValueError, r"input_lengths\[0\] is 5, but logits has 4 steps"),
        ({"input_lengths": [-1]}, ValueError, r"input_lengths\[0\] is -1, but"),
        ({"label_lengths": [3]}, ValueError, r"label_lengths\[0\] is 3, but labels has 2 columns"),
        ({"label_lengths": [1, 1]}, ValueError, r"label_lengths has shape \(2,\), but"),
        ({"labels": [1, 2]}, ValueError, r"labels has shape \(2,\), but must be \(1, L\)"),
        (
            {"labels": [1, 2], "label_lengths": [1]},
            ValueError,
            "the sum of label_lengths is 1, but labels has 2 elements",
        ),
        (
            {"labels": [1], "label_lengths": [2]},
            ValueError,
            r"label_lengths\[0\] is 2, but .* 1 el",
        ),
        (
            {"labels": [1, 0], "label_lengths": [2]},
            ValueError,
            r"labels\[1\] is 0, but that is the",
        ),
        ({"blank": 3}, ValueError, "blank is 3, but must be a class below 3"),
        ({"reduction": "weighted_mean"}, ValueError, "reduction is 'weighted_mean', but"),
    ],
)
def test_a_bad_transcription_is_refused(ops, changes, error, message):
    arguments = {"logits": np.zeros((4, 1, 3)), "labels": [[1, 2]]} | changes
    assert_refused(ops.ctc_loss, arguments, error, message)


# The decoder


@given(alignment=st.lists(st.integers(0, 2), max_size=70), blank=st.integers(0, 2))
def test_decoding_merges_repeats_and_drops_blanks(ops, alignment, blank):
    logits = np.eye(3)[alignment][:, None].repeat(2, axis=1)
    steps = [len(alignment), len(alignment) // 2]
    labels, lengths = ops.ctc_greedy_decode(logits, steps, blank=blank)
    for row, length, count in zip(labels, lengths, steps, strict=True):
        spelled = spelling(alignment[:count], blank)
        assert (row.tolist(), length) == (spelled + [-1] * (len(row) - len(spelled)), len(spelled))


def test_the_first_of_equal_logits_wins_and_so_does_the_first_nan(ops):
    logits = np.zeros((2, 1, 600))
    logits[0, 0, [300, 41, 599]] = 1
    logits[1, 0, [7, 520, 130]] = np.inf, np.nan, np.nan
    assert_array_equal(ops.ctc_greedy_decode(logits)[0], [[41, 130]])


def test_the_decoder_checks_its_lengths(ops):
    arguments = {"logits": np.zeros((4, 1, 3)), "input_lengths": [5]}
    assert_refused(ops.ctc_greedy_decode, arguments, ValueError, r"input_lengths\[0\] is 5")
