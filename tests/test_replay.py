"""Small calls that are repeated, and then skip the Python between plan and entry point."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.core import plan_cache
from opdeck.cpu import builds, threads
from opdeck.testing.cases import in_dtype, map_arrays, samples_of

from .conftest import DTYPES

pytestmark = pytest.mark.kernels

REPLAYED = [name for name, offer in builds.backend._kernels.items() if offer.specialise]


def has_shortcut():
    return any(plan.shortcut for plan in plan_cache.recent.values())


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replayed_call_gives_the_bits_of_a_first_call_on_new_values(name, build, rng):
    op = registry.get(name)
    definition, replayed = op._definition, 0
    for sample in samples_of(definition, rng):
        for dtype in DTYPES:
            first = in_dtype(definition, sample, dtype)
            other = map_arrays(definition, first, lambda _, array: np.flip(array).copy())
            plan_cache._forget()
            expected = op(**other)
            op(**first)
            replayed += has_shortcut()
            assert np.asarray(op(**other)).tobytes() == np.asarray(expected).tobytes()
    assert replayed


def test_each_replayed_call_has_a_result_of_its_own():
    results = [opdeck.ops.relu(np.full(3, float(value))) for value in range(5)]
    assert_array_equal(results, np.arange(5.0)[:, None].repeat(3, axis=1))


def test_a_call_that_could_use_threads_is_not_replayed_with_one(thread_count):
    opdeck.set_num_threads(1)
    plan_cache._forget()
    for _ in range(3):
        opdeck.ops.relu(np.ones(10**6))
    assert has_shortcut() != builds.runtime.HAS_THREADS


def test_forcing_threads_reaches_a_call_that_was_replayed():
    for _ in range(3):
        opdeck.ops.relu(np.ones(3))
    assert has_shortcut()
    with threads.forcing(2):
        for _ in range(3):
            opdeck.ops.relu(np.ones(3))
        assert not has_shortcut()


def test_a_replay_finds_each_weights_own_packed_form(rng):
    x = rng.standard_normal((3, 8))
    for _ in range(20):  # A new weight is likely to get the address of the last.
        plain = rng.standard_normal((32, 8))
        frozen = opdeck.freeze(plain)
        for weight in (frozen, frozen, frozen[...], plain, frozen):
            assert_allclose(opdeck.ops.linear(x, weight), x @ plain.T, atol=1e-12)
        gone = weakref.ref(frozen.base.base)
        del frozen, weight
        assert gone() is None


def test_a_preferred_kernel_gets_every_call(catalogues):
    calls = []

    @opdeck.Backend("counting", device="cpu", api=1).kernel("relu")
    def declining(x, *, out):
        calls.append(x)
        raise opdeck.Decline("only counting")

    with registry.prefer("counting"):
        results = [opdeck.ops.relu(np.array([-1.0, 2])) for _ in range(4)]
    assert len(calls) == 4
    assert_array_equal(results, [[0, 2]] * 4)
