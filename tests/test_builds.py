"""Choosing among the builds of the CPU kernels."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import opdeck
from opdeck.core.dtypes import FLOAT_TYPES
from opdeck.cpu import builds

from .conftest import BUILDS, python

PRINT_KERNELS_LOADED = """
import sys, opdeck
try:
    opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)
except opdeck.DispatchError as error:
    print(error)
print(*(name.split(".")[-1] for name in sys.modules if "._native.kernels" in name))
"""


@pytest.mark.parametrize("setting", ["", *BUILDS])
def test_opdeck_cpu_chooses_the_build_and_the_default_is_the_fastest(setting):
    fastest = max(BUILDS, key=["baseline", "neon", "avx2", "avx512"].index)
    loaded = python("-c", PRINT_KERNELS_LOADED, OPDECK_CPU=setting)
    assert loaded == f"kernels_{setting or fastest}_float64"


def test_an_unknown_build_is_refused_with_the_choices():
    message = python("-c", PRINT_KERNELS_LOADED, OPDECK_CPU="sse9")
    assert message.startswith("OPDECK_CPU is 'sse9', which is no build")
    assert message.endswith(", ".join(BUILDS))


@pytest.mark.parametrize("build", ["baseline"], indirect=True)
def test_a_build_that_the_processor_lacks_is_refused(build, monkeypatch):
    monkeypatch.setattr(builds.runtime, "supported_builds", lambda: ["baseline"])
    builds.select_build("avx512")
    with pytest.raises(opdeck.DispatchError, match="'avx512', which cannot run on this processor"):
        opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)


def test_selecting_a_build_changes_the_kernels_that_calls_reach(build, monkeypatch):
    opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)
    assert list(builds.kernels) == [np.float64]
    library = importlib.import_module(f"opdeck.cpu._native.kernels_{build}_float64")
    seen = []
    monkeypatch.setattr(builds.runtime, "kernels_of", lambda found: seen.append(found) or {})
    builds.select_build(build)
    builds.kernels[np.dtype(np.float64)]
    assert seen == [library]


@pytest.mark.parametrize("installed", [[], ["avx512"]])
def test_having_no_build_that_can_run_is_explained(build, monkeypatch, installed):
    monkeypatch.setattr(builds.runtime, "supported_builds", lambda: ["baseline"])
    monkeypatch.setattr(builds, "_installed_builds", lambda: installed)
    builds.select_build(None)
    with pytest.raises(
        opdeck.DispatchError, match=f"installed with {''.join(installed) or 'none'}"
    ):
        opdeck.ops.relu([1.0])


def test_a_build_that_was_left_out_is_told_from_one_that_cannot_run(build, monkeypatch):
    monkeypatch.setattr(builds.runtime, "supported_builds", lambda: ["baseline", "avx2"])
    monkeypatch.setattr(builds, "_installed_builds", lambda: ["avx2"])
    builds.select_build("baseline")
    with pytest.raises(opdeck.DispatchError, match="'baseline', which is not installed"):
        opdeck.ops.relu([1.0])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_no_kernel_uses_python(build, dtype):
    """Their modules are never imported, so whatever Cython left to a module would be unset."""
    path = importlib.util.find_spec(f"opdeck.cpu._native.kernels_{build}_{dtype}").origin
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", path], text=True)
    of_the_library = {"PyCapsule_New", "PyModule_AddObjectRef", "PyModule_Create2", "_Py_Dealloc"}
    of_the_library |= {"PyModule_AddIntConstant"}
    assert set(re.findall(r"\b_?Py\w+", needed)) - {"Py_DecRef"} <= of_the_library


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(4)}, TypeError, "x has not been prepared"),
        ({"y": np.ones(8, np.float32)[::2]}, TypeError, "y has not been prepared"),
        ({"x": [1.0]}, TypeError, "list"),
        ({"bits": 1}, TypeError, "quantize takes x, y, steps, threads"),
    ],
)
def test_a_kernel_refuses_arguments_that_do_not_fit_its_signature(change, error, message):
    x = np.ones(4, np.float32)
    with pytest.raises(error, match=message):
        builds.kernels[x.dtype].quantize(
            **{"x": x, "y": x.copy(), "steps": 0, "threads": 1} | change
        )


@pytest.mark.parametrize("compiler", ["cl", "CL.EXE /nologo", r'"C:\Build Tools\clang-cl.exe"'])
def test_a_build_with_msvc_stops_at_once_and_says_what_to_use(compiler):
    done = subprocess.run(
        [sys.executable, "setup.py", "--version"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CC": compiler},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert re.search("MSVC cannot build .*pip install ziglang", done.stderr)


def test_the_wheel_gets_every_package():
    root = Path(__file__).parents[1]
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (path.parent for path in (root / "registry").rglob("__init__.py"))
    found = {".".join(("opdeck", *f.relative_to(root / "registry").parts)) for f in folders}
    assert found <= set(listed)
