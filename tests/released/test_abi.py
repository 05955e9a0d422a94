"""A plugin's library that was compiled against version 1 of the interface, and `CpuModule`."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck.cpu import builds, threads

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs cc"
)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Give a function that builds the library, as a version of the interface, and finds it."""
    package = tmp_path / f"plugin_{tmp_path.name}"

    def build(version=1):
        package.mkdir()
        command = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        command += [f"-DCLAIMED_VERSION={version}", Path(__file__).parent / "abi1" / "kernels.c"]
        subprocess.run([*command, "-o", package / "kernels_baseline_float64.so"], check=True)
        monkeypatch.syspath_prepend(tmp_path)
        return opdeck.CpuModule(f"{package.name}.kernels")

    return build


def affine(module, x, name="affine"):
    y = np.empty_like(x)
    module.run(name, x, y, (0, 3), 0.5, dtype=x.dtype, work=x.size)
    return y


def test_it_runs_on_the_pool_whichever_build_opdeck_uses(compiled, build):
    x = np.arange(200.0).reshape(2, 100)
    with threads.forcing(3):
        assert_array_equal(affine(compiled(), x), 3 * x + 0.5 + 2)


def test_a_library_for_a_later_interface_is_refused(compiled):
    later = builds.runtime.ABI_VERSION + 1
    with pytest.raises(opdeck.PluginError, match=f"built for version {later} .* upgrade opdeck"):
        affine(compiled(later), np.ones(2))


def test_what_a_plugin_lacks_is_named(compiled, monkeypatch):
    module = compiled()
    for dtype in ("float32", "int64"):
        with pytest.raises(opdeck.Decline, match=f"was not built for {dtype}"):
            affine(module, np.ones(2, dtype))
    with pytest.raises(opdeck.PluginError, match="no entry point 'afine', but only affine"):
        affine(module, np.ones(2), "afine")
    with pytest.raises(opdeck.PluginError, match="kernels has no libraries: install its package"):
        affine(opdeck.CpuModule("no_such_package.kernels"), np.ones(2))


def test_the_names_that_kernels_may_cimport_are_kept():
    released = (Path(__file__).parent / "abi1" / "names.txt").read_text().split()
    offered = Path(opdeck.get_include(), "opdeck_kernel.pxd").read_text().replace(",", " ").split()
    assert set(released) <= set(offered)
