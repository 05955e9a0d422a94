"""Python threads that plan calls and declare ops at once, with or without the GIL."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import registry
from opdeck.core import plan_cache
from opdeck.cpu import builds

from .conftest import BUILDS, python


@pytest.fixture
def threads():
    """Give a pool of threads which, where there is a GIL, pass it on as often as they can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(before)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL anyway")
def test_no_module_turns_the_gil_back_on():
    source = """
import sys, numpy as np, opdeck
for dtype in "efd":
    opdeck.ops.relu(np.ones(2**20, dtype))
print(sys._is_gil_enabled())
"""
    assert python("-c", source) == "False"


def test_a_library_that_another_thread_is_loading_counts_as_installed(monkeypatch):
    name = f"opdeck.cpu._native.kernels_{BUILDS[0]}_float32"
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert builds.runnable_builds() == BUILDS


def test_threads_can_fill_and_turn_over_the_plan_cache_at_once(threads, monkeypatch):
    monkeypatch.setattr(plan_cache, "GENERATION", 8)

    def pool(number):
        x = np.arange(2 * (1 + number % 37), dtype=np.float32)[None, None]
        assert_array_equal(opdeck.ops.max_pool(x, kernel_size=2), x[..., 1::2])

    list(threads.map(pool, range(1000)))


def test_threads_can_declare_and_list_ops_at_once(threads, catalogues):
    def declare(number):
        def reference(x):
            return x + number

        reference.__name__ = f"add_{number}"
        opdeck.op(outputs=lambda x: x)(reference)
        assert reference.__name__ in registry.names()
        return registry.get(reference.__name__)(np.zeros(1))[0]

    assert list(threads.map(declare, range(100))) == list(range(100))


def test_a_plan_made_while_a_kernel_is_registered_does_not_outlive_that(catalogues, monkeypatch):
    backend = opdeck.Backend("late", device="cpu", api=1)
    backend.kernel("relu")(lambda x, *, out: out.fill(1))
    relu, x, remember = registry.get("relu", backend="late"), np.zeros(2), plan_cache.remember

    def overtaken(*arguments, **keywords):
        backend.kernel("relu")(lambda x, *, out: out.fill(2))
        remember(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(plan_cache, "remember", overtaken)
        assert_array_equal(relu(x), 1)
    assert_array_equal(relu(x), 2)
