"""Negative sampling, the hierarchical softmax and its Huffman tree."""

import doctest
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import huffman_tree

from .conftest import assert_refused

pytestmark = pytest.mark.kernels

TREE = {"paths": [0, 0, 1, 0, 1], "codes": [1, -1, 1, -1, -1], "begins": [0, 1, 3, 5]}
any_counts = st.lists(st.integers(0, 50), min_size=1, max_size=6)


@pytest.mark.parametrize(("reduction", "divisor"), [("none", 1), ("sum", 1), ("mean", 2)])
def test_negative_sampling_skips_an_ignored_row_without_reading_it(ops, reduction, divisor):
    x, weight = [[1.0], [np.nan], [0.0]], np.log([[3.0], [1.0]])
    samples = [[0, 1, 0], [-1, 99, 0], [1, 1, 1]]
    loss, pullback = ops.negative_sampling.vjp(x, samples, weight, reduction=reduction)
    losses = np.log([4 / 3 * 2 * 4, 1, 8]) / divisor
    assert_allclose(loss, losses if reduction == "none" else losses.sum(), rtol=1e-14)
    dx, dweight = pullback(np.ones_like(loss))
    assert_allclose(dx * divisor, [[math.log(3) / 2], [0], [0]], rtol=1e-14)
    assert_allclose(dweight * divisor, [[0.5], [0.5]], rtol=1e-14)


def test_extreme_products_neither_overflow_nor_vanish(ops):
    x = np.float32([[-1000], [1000], [50]])
    losses = ops.negative_sampling(x, [[0]] * 3, np.float32([[1]]), reduction="none")
    assert_allclose(losses, [1000, 0, math.exp(-50)], rtol=1e-6)


def test_a_row_that_all_items_share_gets_their_whole_gradient_in_float16(ops):
    x, weight = np.full((2500, 1), 4, np.float16), np.zeros((1, 1), np.float16)
    _, pullback = ops.negative_sampling.vjp(x, np.zeros((2500, 1), int), weight, wrt="weight")
    assert pullback(1)[0].item() == -5000


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([[0, 2]], IndexError, r"samples\[0, 1\] is 2, but weight has 2 rows"),
        ([[0, -1]], IndexError, r"samples\[0, 1\] is -1, but"),
        ([[]], ValueError, r"samples has shape \(1, 0\), but needs a column of true ids"),
        ([0], ValueError, r"samples has shape \(1,\), but must be \(1, 1 \+ k\)"),
    ],
)
def test_bad_samples_are_refused(ops, samples, error, message):
    arguments = {"x": np.ones((1, 3)), "samples": samples, "weight": np.ones((2, 3))}
    assert_refused(ops.negative_sampling, arguments, error, message)


def test_a_label_pays_for_each_turn_on_its_path(ops):
    x, weight = np.ones((3, 1)), np.log([[3.0], [4.0]])
    losses = ops.hierarchical_softmax(x, [0, 1, 2], weight, **TREE, reduction="none")
    assert_allclose(np.exp(-losses), [3 / 4, 1 / 4 * 4 / 5, 1 / 4 * 1 / 5], rtol=1e-14)


@given(counts=any_counts)
def test_the_probabilities_of_a_trees_leaves_sum_to_one(ops, counts):
    rng, classes = np.random.default_rng(0), len(counts)
    x, weight = (
        rng.standard_normal((1, 5)).repeat(classes, 0),
        rng.standard_normal((classes - 1, 5)),
    )
    arrays = x, np.arange(classes), weight, *huffman_tree(counts)
    losses, pullback = ops.hierarchical_softmax.vjp(*arrays, reduction="none")
    assert np.exp(-losses).sum() == pytest.approx(1, rel=1e-13)
    # So that sum has no slope.
    assert_allclose(pullback(np.exp(-losses))[1], np.zeros_like(weight), atol=1e-14)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": [3]}, IndexError, r"labels\[0\] is 3, but must be a class below 3"),
        ({"labels": [-1]}, IndexError, r"labels\[0\] is -1, but"),
        ({"paths": [0, 0, 2, 0, 1]}, IndexError, r"paths\[2\] is 2, but weight has 2 rows"),
        ({"codes": [1, 0, 1, -1, -1]}, ValueError, r"codes\[1\] is 0, but must be \+1 or -1"),
        ({"codes": [1]}, ValueError, r"codes has shape \(1,\), but must be \(5,\)"),
        ({"begins": [0, 1, 3, 6]}, IndexError, r"begins\[3\] is 6, but paths has 5 nodes"),
        ({"begins": [0, 3, 1, 5]}, ValueError, r"begins\[2\] is 1, but must not be less"),
        ({"begins": []}, ValueError, r"begins has shape \(0,\), but"),
        ({"weight": np.ones((2, 4))}, ValueError, r"weight has shape \(2, 4\), but must be \(V, 3"),
    ],
)
def test_a_bad_tree_is_refused(ops, changes, error, message):
    arguments = {"x": np.ones((1, 3)), "labels": [0], "weight": np.ones((2, 3))} | TREE | changes
    assert_refused(ops.hierarchical_softmax, arguments, error, message)


@given(counts=any_counts)
def test_no_tree_has_shorter_paths_than_huffmans(counts):
    """By Kraft's inequality, a tree can have any depths whose powers of 1/2 sum to at most 1."""
    depths = np.array(list(itertools.product(range(len(counts)), repeat=len(counts))))
    cheapest = (depths[(0.5**depths).sum(axis=1) <= 1] @ counts).min()
    assert np.diff(huffman_tree(counts)[2]) @ counts == cheapest


def test_no_classes_give_an_empty_tree():
    assert_array_equal(np.concatenate(huffman_tree([])), [0])


@pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ([1, -1], ValueError, r"counts\[1\] is -1, but must be finite and at least 0"),
        ([np.nan], ValueError, r"counts\[0\] is nan, but"),
        ([[1]], ValueError, r"counts has shape \(1, 1\), but must be \(classes,\)"),
        ({0: 1}, TypeError, "counts has dtype object"),
    ],
)
def test_bad_counts_are_refused(counts, error, message):
    with pytest.raises(error, match=f"^huffman_tree: {message}"):
        huffman_tree(counts)


def test_the_trees_docstring_example_holds():
    (example,) = doctest.DocTestFinder().find(huffman_tree)
    assert doctest.DocTestRunner().run(example) == (0, 1)
