"""Deformable attention: values worked out by hand, wild locations, and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck

from .conftest import DTYPES, assert_refused

pytestmark = pytest.mark.kernels

SHAPES = [(1, 2), (1, 1)]
VALUE = np.array([[[[2.0], [20.0]], [[4.0], [40.0]], [[8.0], [80.0]]]])  # Two heads of depth 1.


@pytest.fixture
def attend(ops):
    return ops["opdeck.deformable_attention"]


def both_passes(op, value, locations, weights, shapes=SHAPES):
    y, pullback = op.vjp(value, locations, weights, shapes=shapes)
    return y, *pullback(np.ones_like(y))


def one_query(*points):
    """Return locations with one point for each head and level."""
    return np.reshape(points, (1, 1, 2, 2, 1, 2))


@pytest.mark.parametrize("own_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_each_head_adds_weighted_samples_of_its_own_levels(attend, dtype, own_dtype):
    locations = one_query((0.5, 0.5), (0.75, 0.5), (0.375, 0.75), (5, 5)).astype(own_dtype)
    weights = np.array([1, 2, 4, 8], dtype).reshape(1, 1, 2, 2, 1)
    y, dvalue, dlocations, dweights = both_passes(attend, VALUE.astype(dtype), locations, weights)
    assert (y.dtype, dlocations.dtype) == (dtype, own_dtype)
    assert dweights.ravel().tolist() == [3, 6, 25 * 0.75, 0]
    assert y.ravel().tolist() == [3 + 2 * 6, 75]
    assert dvalue[0, :, :, 0].T.tolist() == [[0.5, 0.5, 1.5], [2.25, 0.75, 0]]
    assert dlocations.reshape(4, 2).tolist() == [[4, -3], [-16, -12], [120, -100], [0, 0]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("depth", [5, 32])
def test_many_queries_have_the_bits_that_they_do_a_few_at_a_time(rng, dtype, depth):
    """With this many, the CPU's kernel packs each head."""
    shapes, each = [(5, 7), (3, 2)], (2, 1100, 3, 2, 8)
    value = rng.standard_normal((2, 41, 3, depth)).astype(dtype)
    locations, weights = rng.uniform(-0.2, 1.2, (*each, 2)), rng.random(each).astype(dtype)
    op = opdeck.ops.deformable_attention
    y, _, dlocations, dweights = both_passes(op, value, locations, weights, shapes)
    for some in (np.s_[:, :550], np.s_[:, 550:]):
        own, _, *gradients = both_passes(op, value, locations[some], weights[some], shapes)
        for found, expected in zip((y, dlocations, dweights), (own, *gradients), strict=True):
            assert_array_equal(found[some], expected)


def test_a_location_that_is_not_finite_spoils_only_its_own_head(attend):
    locations = one_query((np.inf, 0.5), (0.5, 0.5), (0.5, 0.5), (-1.7e308, 1e300))
    y, dvalue, dlocations, dweights = both_passes(
        attend, VALUE, locations, np.ones((1, 1, 2, 2, 1))
    )
    assert_allclose(y.ravel(), [np.nan, 30])
    assert dvalue[0, :, :, 0].T.tolist() == [[0, 0, 1], [0.5, 0.5, 0]]
    assert_allclose(dweights.ravel(), [np.nan, 8, 30, 0])
    assert np.isnan(dlocations).ravel().tolist() == [True] * 2 + [False] * 6


def test_shapes_can_be_an_array(attend):
    locations, weights = np.full((1, 1, 2, 2, 1, 2), 0.5), np.ones((1, 1, 2, 2, 1))
    assert attend(VALUE, locations, weights, shapes=np.array(SHAPES)).tolist() == [[[11, 110]]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"shapes": (1, 3)}, TypeError, r"shapes is \(1, 3\), but must be a sequence of"),
        ({"shapes": []}, ValueError, "shapes is empty"),
        ({"shapes": [(1, 3), (0, 1)]}, ValueError, r"shapes\[1\]\[0\] is 0, but must be at least"),
        ({"shapes": [(1, 2), (1, 2)]}, ValueError, "value has 3 pixels, but shapes add up to 4"),
        ({"shapes": [(1, 3)]}, ValueError, r"locations .*must be \(1, Q, 2, 1, points, 2\)"),
        ({"value": VALUE[0]}, ValueError, r"value has shape .*must be \(N, S, heads, D\)"),
        ({"weights": np.ones((1, 1, 2, 2, 2))}, ValueError, r"weights .*be \(1, 1, 2, 2, 1\)"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    arrays = {"locations": np.ones((1, 1, 2, 2, 1, 2)), "weights": np.ones((1, 1, 2, 2, 1))}
    arguments = {"value": VALUE, **arrays, "shapes": SHAPES} | changes
    assert_refused(opdeck.ops.deformable_attention, arguments, error, message)
