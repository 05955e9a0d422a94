"""Softmax, entropy and cross entropy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry

from .conftest import DTYPES, assert_alike, assert_refused, gradient

pytestmark = pytest.mark.kernels

REDUCTIONS = ("none", "sum", "mean", "weighted_mean")


@given(
    shape=st.lists(st.sampled_from([1, 2, 7, 17, 33]), min_size=1, max_size=2),
    axis=st.sampled_from([0, -1]),
    shift=st.sampled_from([0, 1000, -1000]),
)
def test_softmax_is_the_normalised_exponential_whatever_the_shift(ops, shape, axis, shift):
    x = np.random.default_rng(0).integers(-40, 40, shape) / 8
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert_allclose(ops.softmax(x + shift, axis=axis), expected, rtol=1e-13)
    assert_allclose(ops.log_softmax(x + shift, axis=axis), np.log(expected), atol=1e-13)


def test_far_tails_and_masked_scores_are_right(ops):
    x = np.float32([0, -80, -200, -np.inf])
    assert_allclose(ops.softmax(x), [1, math.exp(-80), 0, 0], rtol=1e-6)
    assert_allclose(ops.log_softmax(x), [-math.exp(-80), *x[1:]], rtol=1e-6)


@pytest.mark.parametrize("line", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_an_undefined_line_is_nan_and_spoils_no_other(ops, line):
    x, expected = np.array([line, [3, 3]]), np.array([[np.nan] * 2, [0.5] * 2])
    assert_array_equal(ops.softmax(x), expected)
    assert_array_equal(ops.softmax(x.T.copy(), axis=0), expected.T)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "entropy"])
@pytest.mark.parametrize("shape", [(1, 140_001), (1, 8300, 3)], ids=["along", "across"])
def test_a_line_too_long_for_the_cache_matches_the_reference(kernels, rng, name, shape):
    with registry.verifying():
        y, pullback = kernels[name].vjp(rng.random(shape, np.float32), axis=1)
        assert pullback(rng.standard_normal(y.shape))[0].any()


def test_sums_of_float16_neither_stall_nor_overflow(ops):
    loss = ops.softmax_cross_entropy(np.zeros((1, 70_000), np.float16), [5])
    assert_array_equal(loss, np.float16(math.log(70_000)), strict=True)
    loss = ops.softmax_cross_entropy(np.float16([[60_000, 0]] * 3), [1, 1, 1])
    assert loss == 60_000


def test_entropy_counts_a_probability_of_zero_as_nothing(ops):
    p = np.array([[0.25, 0.75, 0], [0, 1, 0]])
    assert_allclose(ops.entropy(p), [math.log(4) - 0.75 * math.log(3), 0], rtol=1e-15)
    assert_array_equal(gradient(ops.entropy, p)[1], [0, -1, 0])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "entropy"])
def test_an_axis_that_is_not_there_is_refused(ops, name):
    argument = "p" if name == "entropy" else "x"
    message = rf"axis is 1, but {argument} has shape \(3,\)"
    assert_refused(ops[name], {argument: np.ones(3), "axis": 1}, ValueError, message)


# Cross entropy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 3), (1, 700), (1, 3, 5)])
def test_a_near_certainty_keeps_the_digits_of_its_loss_and_gradient(ops, dtype, shape):
    logits, labels = np.full(shape, -43, dtype), np.full((1, *shape[2:]), 2)
    logits[:, 2] = 7
    expected, rtol = (shape[1] - 1) * math.exp(-50), 16 * np.finfo(dtype).eps
    loss, pullback = ops.softmax_cross_entropy.vjp(logits, labels, reduction="none")
    assert_allclose(loss, expected, rtol=rtol)
    assert_allclose(pullback(np.ones_like(loss))[0][:, 2], -expected, rtol=rtol)
    assert_allclose(ops.log_softmax(logits, axis=1)[:, 2], -expected, rtol=rtol)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_ignored_label_may_be_out_of_range(ops, dtype):
    loss = ops.softmax_cross_entropy(np.zeros((2, 4), dtype), [2, 4], ignore_index=4)
    assert_alike(loss, dtype(math.log(4)), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("labels", [[4, 4], []], ids=["all ignored", "empty"])
def test_nothing_to_score_gives_a_loss_and_a_gradient_of_zero(ops, labels, reduction):
    logits, weight = np.full((len(labels), 4), np.nan), np.ones(4)
    options = {"ignore_index": 4, "reduction": reduction}
    loss, pullback = ops.softmax_cross_entropy.vjp(logits, labels, weight, **options)
    assert not loss.any()
    assert_array_equal(pullback(np.ones_like(loss))[0], np.zeros_like(logits))


@pytest.mark.parametrize(("reduction", "divisor"), list(zip(REDUCTIONS, [1, 1, 2, 8], strict=True)))
@pytest.mark.parametrize("as_map", [False, True])
def test_weights_and_reductions_leave_out_an_ignored_nan(ops, reduction, divisor, as_map):
    logits, labels = np.log([[1, 3], [np.nan, np.nan], [1, 1]]), np.array([0, -1, 1])
    losses = np.array([3 * math.log(4), 0, 5 * math.log(2)]) / divisor
    dlogits = np.array([[-2.25, 2.25], [0, 0], [2.5, -2.5]]) / divisor
    if as_map:
        logits, labels, losses, dlogits = (a.T[None] for a in (logits, labels, losses, dlogits))
    loss, pullback = ops.softmax_cross_entropy.vjp(logits, labels, [3, 5], reduction=reduction)
    assert_allclose(loss, losses if reduction == "none" else losses.sum(), rtol=1e-14)
    (got,) = pullback(np.ones_like(loss))
    assert_allclose(got, dlogits, rtol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("labels", "smoothing"), [([[0.75, 0.25]], 0), ([0], 0.5), (np.float16([[1, 0]]), 0.5)]
)
def test_soft_labels_score_a_class_whose_probability_underflows(ops, dtype, labels, smoothing):
    logits = np.array([[900, 0]], dtype)
    loss, pullback = ops.softmax_cross_entropy.vjp(logits, labels, label_smoothing=smoothing)
    assert_array_equal(loss, dtype(225), strict=True)
    assert_array_equal(pullback(1), [[[0.25, -0.25]]])


def test_a_masked_class_with_no_probability_costs_nothing(ops):
    loss, pullback = ops.softmax_cross_entropy.vjp([[0, -np.inf, 0]], [[0.25, 0, 0.75]])
    assert_allclose(loss, math.log(2), rtol=1e-15)
    assert_allclose(pullback(1)[0], [[0.25, 0, -0.25]], rtol=1e-15)


def test_ignore_index_has_no_effect_on_probabilities(ops):
    loss = ops.softmax_cross_entropy(np.zeros((2, 2)), [[1.0, 0], [0, 0]], ignore_index=0)
    assert_allclose(loss, math.log(2) / 2, rtol=1e-15)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (2, 4, 0)])
def test_no_probabilities_give_a_loss_of_zero(ops, shape):
    empty = np.zeros(shape)
    assert ops.softmax_cross_entropy(empty, empty, label_smoothing=0.1) == 0
    losses = ops.softmax_cross_entropy(empty, empty, reduction="none")
    assert_array_equal(losses, empty.sum(1), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": [0, 4]}, IndexError, r"labels\[1\] is 4, but must be a class below 4"),
        ({"labels": [-1, 0], "ignore_index": 3}, IndexError, r"labels\[0\] is -1, but"),
        ({"labels": [-1, 0], "ignore_index": None}, IndexError, r"labels\[0\] is -1, but"),
        ({"labels": [0]}, ValueError, r"labels has shape \(1,\), but must be \(2,\)"),
        ({"logits": np.ones(2)}, ValueError, r"logits has shape \(2,\), but must be \(N, C"),
        ({"class_weight": [1.0]}, ValueError, r"class_weight has shape \(1,\), but must be \(4,\)"),
        ({"labels": [0.0, 1.0]}, TypeError, "labels has dtype float64 .* or probabilities of"),
        ({"labels": np.eye(2, 4, dtype=int)}, ValueError, r"labels has shape \(2, 4\), but"),
        ({"labels": np.eye(2, 4), "reduction": "weighted_mean"}, ValueError, ".*use 'mean'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, but must be from 0 to 1"),
        ({"reduction": "max"}, ValueError, "reduction is 'max', but must be 'none' or"),
    ],
)
def test_a_bad_classification_is_refused(ops, changes, error, message):
    arguments = {"logits": np.zeros((2, 4)), "labels": [0, 1]} | changes
    assert_refused(ops.softmax_cross_entropy, arguments, error, message)


@pytest.mark.parametrize("length", [2, 8, 16, 17, 197, 2049, 4096, 4097])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_rows_of_any_length_match_the_reference_beside_masks_and_nans(build, rng, name, length):
    x = rng.standard_normal((21, length), np.float32) * np.float32(rng.uniform(0, 9, (21, 1)))
    x[1, 1::3], x[2, 1::2], x[3], x[4, -1], x[5, 0], x[6, 0] = (
        -1e9,
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        70,
    )
    op = opdeck.registry.get(name)
    with opdeck.registry.verifying():
        y, pullback = op.vjp(x)
        pullback(rng.standard_normal(x.shape))
    assert np.isnan(y).all(axis=1).nonzero()[0].tolist() == [3, 4, 5]
    assert all(
        op(row).tobytes() == result.tobytes() for row, result in zip(x[6:], y[6:], strict=True)
    )
