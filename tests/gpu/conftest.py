import os

import numpy as np
import pytest

import opdeck
from opdeck.gpu.common import launching
from opdeck.gpu.module import stand_in
from opdeck.gpu.roi import upright
from opdeck.testing.emulator import compiler
from opdeck.testing.emulator.launcher import Launcher


@pytest.fixture
def widest_types(monkeypatch):
    """Make small calls use the instantiations that are meant for huge arrays."""
    monkeypatch.setattr(launching, "_LARGEST_NARROW", -1)
    monkeypatch.setattr(upright, "_LARGEST_SHORT_SIDE", -1)


@pytest.fixture
def launch(tmp_path):
    """Return a function that runs the kernel `k` of some CUDA source on the emulator."""

    def run(source, arguments=lambda x, out: (x, out), *, blocks=1, threads=64, size=64):
        path = tmp_path / "planted.cu"
        path.write_text(f'#include "opdeck.cuh"\n{source}')

        @opdeck.op(outputs=lambda x: x)
        def planted(x):
            raise NotImplementedError

        @opdeck.Backend("planted", device="cuda", api=1).kernel("planted")
        def kernel(x, *, out):
            out.fill(0)
            opdeck.CudaModule(path).launch("k", *arguments(x, out), blocks=blocks, threads=threads)

        x = np.random.default_rng(0).standard_normal(size, np.float32)
        return x, opdeck.registry.get("planted", backend="cuda-emulated")(x)

    return run


@pytest.fixture
def emulator():
    if (reason := compiler.obstacle()) and not os.environ.get("CI"):
        pytest.skip(reason)


@pytest.fixture
def emulating(emulator):
    """Run launches on the emulator, outside any op."""
    token = stand_in.set(Launcher("shuffled"))
    yield
    stand_in.reset(token)
