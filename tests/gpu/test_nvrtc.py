"""Compiles every instantiation with the real NVRTC, which needs no driver."""

import itertools
import os
import re

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.core.dtypes import FLOAT_TYPES, dtype_named
from opdeck.gpu.module import OPTIONS
from opdeck.lowering.common.declarations import SOURCES
from opdeck.testing.cases import in_dtype, samples_of
from opdeck.testing.emulator.launcher import Launcher

if not os.environ.get("CI"):
    pytest.importorskip("cuda.bindings", reason="`make test-nvrtc` installs NVRTC")

from cuda.bindings import nvrtc

from cuda import pathfinder

FILES = sorted(path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.cu"))
DTYPES = [dtype_named(name) for name in FLOAT_TYPES]

# What CuPy adds to a module's options, and then the resource check.
CUPY = ["-ftz=true", "--device-as-default-execution-space"]
STRICT = [
    f"--ptxas-options={option}"
    for option in ("--warn-on-spills", "--warn-on-local-memory-usage", "-Werror")
]


@pytest.fixture(scope="module")
def launched():
    """Map each file's source to what the samples launch from it."""
    found = {}

    def record(_, launch):
        found.setdefault(launch.source, set()).add(launch.name)

    names = [n for n in registry.names() if n.removesuffix("_backward") in opdeck.ops.__all__]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "__call__", record)
        # The host reads a size from this scratch, which no kernel fills here.
        patch.setattr("opdeck.gpu.sampled_loss.scratch", lambda _, *form: np.zeros(*form))
        for op in (registry.get(name, backend="cuda-emulated") for name in names):
            samples = samples_of(op._definition, np.random.default_rng(0))
            for sample, dtype, wide in itertools.product(samples, DTYPES, (False, True)):
                patch.setattr("opdeck.gpu.common.launching._LARGEST_NARROW", -1 if wide else 2**30)
                patch.setattr("opdeck.gpu.roi._LARGEST_SHORT_SIDE", -1 if wide else 2**10)
                op(**in_dtype(op._definition, sample, dtype))
    return found


def compile_kernels(source, names, architecture):
    """Return NVRTC's log, which is empty if all is well."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"module.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    headers = pathfinder.find_nvidia_header_directory("cudart")
    options = [*OPTIONS, *CUPY, *STRICT, f"-arch=sm_{architecture}", f"-I{headers}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.rstrip(b"\0").decode() or (status.name if status.value else "")


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", FILES)
def test_every_kernel_compiles_with_no_spill_and_no_local_memory(launched, file, architecture):
    source = opdeck.CudaModule(SOURCES / file)._source
    names = launched[source]
    declared = re.findall(r"__global__ void(?: __launch_bounds__\(.*\))?\s+(\w+)\(", source)
    assert {name.partition("<")[0] for name in names} == set(declared)
    log = compile_kernels(source, sorted(names), architecture)
    assert not log, log


def test_the_resource_check_refuses_local_memory():
    source = """__global__ void k(float* y, int n) {
        float a[200];
        for (int i = 0; i < n; i++) a[i] = y[i];
        y[0] = a[int(y[1])];
    }"""
    assert "local memory" in compile_kernels(source, ["k"], 80).lower()
