"""Dropout: which elements it keeps, and what it does to them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck import ops as unpinned
from opdeck.core.plan_cache import recent as plans

from .conftest import DTYPES, assert_refused, gradient, to_last
from .test_elementwise import assert_works_in_place

pytestmark = pytest.mark.kernels

# Philox4x32-10's published answer for a key and a counter of 0.
FIRST_WORDS = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(("index", "word"), list(enumerate(FIRST_WORDS)))
def test_an_element_is_kept_up_to_the_rate_of_its_philox_word(ops, index, word):
    kept, dropped = (ops.dropout(np.ones(4), rate=(word + n) / 2**32, seed=0) for n in (0, 1))
    assert (kept[index], dropped[index]) == (1 / (1 - word / 2**32), 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_and_every_dtype_drop_the_same_elements(ops, dtype):
    x, options = np.arange(1, 300, dtype=dtype), {"rate": 0.75, "seed": 2**63 + 5}
    kept = unpinned.dropout(np.ones(1000), **options)[: x.size] > 0
    assert_array_equal(ops.dropout(x, **options), 4 * x * kept, strict=True)
    assert_array_equal(gradient(ops.dropout, 0 * x, dy=x, **options), 4 * x * kept, strict=True)


def test_the_rates_at_both_ends_keep_all_and_nothing(ops):
    x = np.array([1, np.nan, -np.inf])
    assert_array_equal(ops.dropout(x, rate=0, seed=1), x)
    assert_array_equal(ops.dropout(x, rate=1, seed=1), [0, 0, 0])


def test_the_index_is_in_c_order_whatever_the_memory_order(ops, rng):
    x = rng.standard_normal((2, 3, 4, 5))
    expected = ops.dropout(x.ravel(), rate=0.5, seed=3).reshape(x.shape)
    for view in (np.asfortranarray(x), np.moveaxis(to_last(x), -1, 1)):
        assert_array_equal(ops.dropout(view, rate=0.5, seed=3), expected)


def test_neighbouring_seeds_and_elements_drop_independently_at_the_rate():
    x = np.ones(10**5, np.float32)
    first, *others = (unpinned.dropout(x, rate=0.3, seed=s) == 0 for s in (0, 1, 2**32))
    # Each bound is four standard deviations.
    assert first.mean() == pytest.approx(0.3, abs=0.006)
    for other in (*others, np.roll(first, 1), np.roll(first, 4)):
        assert (first & other).mean() == pytest.approx(0.09, abs=0.0045)


def test_a_new_seed_needs_no_new_plan():
    x = np.ones(64)
    unpinned.dropout(x, rate=0.5, seed=0)
    before = dict(plans)
    assert len({unpinned.dropout(x, rate=0.5, seed=seed).tobytes() for seed in range(5)}) == 5
    assert plans == before


def test_it_works_in_place_with_no_temporary(kernels, rng):
    x = rng.standard_normal(20_003, np.float32)
    assert_works_in_place(kernels.dropout, [x], x, rate=0.5, seed=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rate": 1.5, "seed": 0}, ValueError, "rate is 1.5, but must be from 0 to 1"),
        ({"rate": 0.5, "seed": -1}, ValueError, "seed is -1, but must be at least 0"),
        ({"rate": 0.5, "seed": 2**64}, ValueError, f"seed is {2**64}, but must be at most"),
        ({"rate": 0.5, "seed": 1.0}, TypeError, "seed is 1.0, but must be an integer"),
        ({"rate": 0.5}, TypeError, "the option seed is missing"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    assert_refused(unpinned.dropout, {"x": np.ones((1, 1, 2, 2))} | options, error, message)
