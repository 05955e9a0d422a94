"""Compiles the kernels with the real NVRTC, which needs no driver."""

import functools
import os
import re

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.core.dtypes import FLOAT_TYPES, dtype_named
from opdeck.gpu.module import OPTIONS, stand_in
from opdeck.gpu.value_checks import Rule, find_faults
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


# For float32 on sm_90: the most registers, and the most FP64 instructions in the code. Those are
# for geometry, statistics, options and rare values, outside the inner loops.
BUDGETS = {
    "roi_forward<float, int, false, true>": (64, 120),
    "roi_backward<float, int, false, true>": (80, 0),
    "rotated_forward<float, int, false, true>": (80, 300),
    "volume_forward<float, int, false, true>": (128, 150),
    "volume_backward<float, int, false, true>": (128, 0),
    "max_pool_strips<float, 3, 2>": (56, 0),
    "sum_strips<float, 3, 2>": (40, 0),
    "sum_windows<float, int, 2>": (48, 0),
    "gather_few_terms<float, float, int, 2, 2>": (40, 0),
    "gather_short_runs<float, float, int, 1, 4>": (48, 0),
    "gather_long_runs<float, float, int>": (40, 0),
    "depthwise_strips<float, 3, 1>": (48, 0),
    "depthwise_gradient_strips<float, 3, 1>": (48, 0),
    "evaluate<float, float, int, 2>": (40, 0),
    "update<float, 5>": (80, 5),
    "softmax<float, 1>": (64, 0),
    "cross_entropy_backward<float, 2>": (64, 4),
    "normalise_groups<float, 2, false>": (104, 420),
    "sum_axes<float, float, int>": (40, 4),
    "sum_rows<float, int, 4>": (56, 0),
    "sample_grid<float, int, 2, 2, false>": (64, 60),
    "grid_gradient<float, int, 2, 2, false>": (80, 70),
    "attend<float, int, true>": (80, 90),
    "attention_gradients<float, int, true>": (64, 100),
    "deformed_im2col<float, int, true>": (64, 40),
    "offset_gradients<float, int, true>": (88, 45),
    "sum_pixels<float, float, int, true, 1>": (56, 0),
    "sum_pixels<float, float, int, false, 4>": (96, 0),
    "narrow_lrn<float, 4>": (48, 70),
    "lstm_cell<float>": (40, 0),
}


@functools.cache
def samples_for(definition):
    return samples_of(definition, np.random.default_rng(0))


@functools.cache
def launched(dtype, wide):
    """Map each file's source to what the samples launch from it, perhaps as if they were huge."""
    found = {}

    def record(_, launch):
        found.setdefault(launch.source, set()).add(launch.name)

    names = [n for n in registry.names() if n.removesuffix("_backward") in opdeck.ops.__all__]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "__call__", record)
        # The host reads a size from this scratch, which no kernel fills here.
        patch.setattr("opdeck.gpu.sampled_loss.scratch", lambda _, *form: np.zeros(*form))
        patch.setattr("opdeck.gpu.common.launching._LARGEST_NARROW", -1 if wide else 2**30)
        patch.setattr("opdeck.gpu.roi.upright._LARGEST_SHORT_SIDE", -1 if wide else 2**10)
        for op in (registry.get(name, backend="cuda-emulated") for name in names):
            for sample in samples_for(op._definition):
                op(**in_dtype(op._definition, sample, dtype))
    token = stand_in.set(functools.partial(record, None))
    find_faults([Rule("BELOW", np.zeros(1, np.int32))], np.zeros(1, np.uint8))
    stand_in.reset(token)
    return found


def compile_kernels(source, names, architecture, *options):
    """Return NVRTC's log, which is empty if all is well, and the PTX."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"module.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    headers = pathfinder.find_nvidia_header_directory("cudart")
    options = [*OPTIONS, *CUPY, *STRICT, f"-arch=sm_{architecture}", f"-I{headers}", *options]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1] or 0)
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return log.rstrip(b"\0").decode() or (status.name if status.value else ""), ptx.decode()


def resources_of(source, name):
    """Return a template kernel's registers on sm_90, and the FP64 instructions in its code."""
    log, ptx = compile_kernels(source, [name], 90, "--ptxas-options=--verbose")
    mangled = rf"_Z\d+{name.partition('<')[0]}I"
    (registers,) = re.findall(rf"(?s)entry function '{mangled}.*?(\d+) registers", log)
    (body,) = re.findall(rf"(?s)\.entry {mangled}.*?\n}}\n", ptx)
    return int(registers), len(re.findall(r"(?m)^\s+(?!ld|st|mov|selp)\w\S*\.f64", body))


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", FILES)
def test_every_kernel_compiles_with_no_spill_and_no_local_memory(file, architecture):
    source = opdeck.CudaModule(SOURCES / file)._source
    dtypes = DTYPES if architecture == 75 else [np.dtype(np.float32)]
    kinds = [(dtype, wide) for dtype in dtypes for wide in (False, True)]
    names = {name for kind in kinds for name in launched(*kind).get(source, ())}
    declared = re.findall(r"__global__ void(?: __launch_bounds__\(.*\))?\s+(\w+)\(", source)
    assert {name.partition("<")[0] for name in names} == set(declared)
    log, _ = compile_kernels(source, sorted(names), architecture)
    assert not log, log


@pytest.mark.parametrize("name", BUDGETS)
def test_a_main_kernel_keeps_to_its_registers_and_fp64_instructions(name):
    (source,) = (s for s, names in launched(np.dtype(np.float32), False).items() if name in names)
    registers, fp64 = resources_of(source, name)
    assert registers <= BUDGETS[name][0]
    assert fp64 <= BUDGETS[name][1]


def test_the_resource_check_refuses_local_memory():
    source = """__global__ void k(float* y, int n) {
        float a[200];
        for (int i = 0; i < n; i++) a[i] = y[i];
        y[0] = a[int(y[1])];
    }"""
    assert "local memory" in compile_kernels(source, ["k"], 80)[0].lower()
