"""The command that builds the run-time and the built-in kernels, here or for a wheel's platform."""

import os
from pathlib import Path

import numpy

from registry.setup_helpers._command import BuildKernels, Library, Module, libraries
from registry.setup_helpers._sources import Source
from registry.setup_helpers._steps import Step
from registry.setup_helpers._toolchain import THIS_MACHINE, Toolchain, windows_toolchain, zig

from .platforms import OLDEST_PYTHON, PLATFORMS

PACKAGE = "opdeck.cpu._native"
PYTHON_FACING = {
    Path("pyx/runtime/opdeck_runtime.pyx"): PACKAGE,
    Path("pyx/runtime/_plain_calls.pyx"): "opdeck.core",
}
"""The files that are modules of their own, each with its package. All the others are kernels."""
SANITIZE = os.environ.get("OPDECK_SANITIZE") == "1"
THREADS = os.environ.get("OPDECK_OPENMP") != "0"
TARGET = PLATFORMS[name] if (name := os.environ.get("OPDECK_WHEEL")) else None
ABI3 = TARGET is not None or os.environ.get("OPDECK_ABI3") == "1"
BUILD_BASE = Path("build", "kernels" + "-sanitized" * SANITIZE)
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * SANITIZE


def extensions() -> list[Module]:
    """Describe every compiled module."""
    root = Path("pyx")
    paths = sorted(root.rglob("*.pyx"))
    kernels = [Source(path, root) for path in paths if path not in PYTHON_FACING]
    own = [Source(path, root, module=f"{home}.{path.stem}") for path, home in PYTHON_FACING.items()]
    machine = TARGET.machine if TARGET else THIS_MACHINE
    modules = [
        *(Module(source.module, [source]) for source in own),
        *libraries(f"{PACKAGE}.kernels", kernels, machine),
    ]
    for module in modules:
        module.py_limited_api = ABI3
        module.extra_link_args += SANITIZERS
    return modules


def command_options() -> dict[str, dict[str, str]]:
    """Return the options of setuptools' own commands."""
    build, wheel = {"build_base": str(BUILD_BASE)}, {}
    if ABI3:
        wheel["py_limited_api"] = "cp{}{}".format(*OLDEST_PYTHON)
    if TARGET:
        build["build_lib"] = str(TARGET.staging / "lib")
        wheel |= {"plat_name": TARGET.tag, "bdist_dir": str(TARGET.staging / "wheel")}
    return {"build": build, "bdist_wheel": wheel}


class BuildOpdeck(BuildKernels):
    """Also compiles the run-time, and can build for another platform."""

    _base = BUILD_BASE
    _keeps_other_builds = True  # The Makefile's environments share them, and it tracks their dates.
    _flags = ("-Icuda", *["-O1", "-g1", "-fno-wrapv", *SANITIZERS] * SANITIZE)
    _python_flags = ("-DPy_LIMITED_API=0x{:02X}{:02X}0000".format(*OLDEST_PYTHON),) * ABI3

    def get_ext_filename(self, fullname: str) -> str:
        """Name a module's file as its platform does."""
        if TARGET and TARGET.is_windows:
            return f"{Path(*fullname.split('.'))}.pyd"
        return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]

    def _tools(self) -> tuple[Toolchain, Path]:
        here, objects = super()._tools()
        if TARGET is None:
            return here, objects
        command, headers = zig(TARGET.triple), TARGET.includes()[0]
        if not TARGET.is_foreign:
            # The kernels were tuned with GCC, so zig only links them, against an old glibc.
            here.link_with(command)
            return here, objects
        if TARGET.is_windows:
            there = windows_toolchain(TARGET.triple, headers, TARGET.python / "libs/python3.lib")
        else:
            there = Toolchain(command, headers)
            there.link_with(command + ["-undefined", "dynamic_lookup"] * ("macos" in TARGET.triple))
        return there, self._base / TARGET.tag

    def _steps(self, module: Module) -> list[Step]:
        if isinstance(module, Library):
            return super()._steps(module)
        headers = TARGET.includes()[1] if TARGET and TARGET.is_foreign else numpy.get_include()
        flags = [f"-I{headers}", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION", "-pthread"]
        flags += [f"-DOPDECK_THREADS={int(THREADS)}", *self._python_flags]
        source = self._translation(module.files[0]).output
        return [self._compilation(source, self._objects / f"{source.stem}.o", *flags)]
