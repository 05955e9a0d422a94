"""Choosing among the builds of the CPU kernels."""

import pytest

import opdeck
from opdeck.cpu import builds

from .conftest import BUILDS, python

PRINT_KERNELS_LOADED = """
import sys, opdeck
try:
    opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)
except opdeck.DispatchError as error:
    print(error)
print(*(name.split(".")[-1] for name in sys.modules if "._native.pooling" in name))
"""


@pytest.mark.parametrize("setting", ["", *BUILDS])
def test_opdeck_cpu_chooses_the_build_and_the_default_is_the_fastest(setting):
    fastest = max(BUILDS, key=["baseline", "avx2", "avx512"].index)
    loaded = python("-c", PRINT_KERNELS_LOADED, OPDECK_CPU=setting)
    assert loaded == f"pooling_{setting or fastest}_float64"


def test_an_unknown_build_is_refused_with_the_choices():
    message = python("-c", PRINT_KERNELS_LOADED, OPDECK_CPU="sse9")
    assert message.startswith("OPDECK_CPU is 'sse9', which is no build")
    assert message.endswith(", ".join(BUILDS))


@pytest.mark.parametrize("build", ["baseline"], indirect=True)
def test_a_build_that_the_processor_lacks_is_refused(build, monkeypatch):
    monkeypatch.setattr(builds.machine, "supported_builds", lambda: ["baseline"])
    builds.select_build("avx512")
    with pytest.raises(opdeck.DispatchError, match="'avx512', which cannot run on this processor"):
        opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)


def test_selecting_a_build_changes_the_kernels_that_calls_reach(build):
    opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)
    (module,) = opdeck.cpu.pooling._compiled.values()
    assert module.__name__.endswith(f"pooling_{build}_float64")
