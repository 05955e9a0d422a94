"""The commands that compile and link, for this machine or for a wheel's platform.

Unix builds with Python's own compiler, or with CC. Windows and the other platforms' wheels build
with the clang in PyPI's ziglang, which has every platform's C library. MinGW's GCC would not do: it
keeps AVX's vectors on a stack that it does not align for them.
"""

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path, PureWindowsPath

import numpy
from setuptools.errors import PlatformError

from .platforms import PLATFORMS, Platform

_BUILDS = {
    "x86_64": {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]},
    "aarch64": {"neon": ["-DOPDECK_NEON"]},
}
_MACHINES = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}

# Contraction is off because box geometry must round as NumPy's does; kernels fuse explicitly.
_COMPILE = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
_GCC = ["-fpeel-loops", "-ftree-vectorize", "-fvisibility=hidden", "-Wno-psabi"]
# A loop is unrolled where inlining has made its count a constant, and is rightly left elsewhere.
_CLANG = ["-fvisibility=hidden", "-Wno-psabi", "-Wno-pass-failed", "-Wno-unreachable-code"]
_CLANG += ["-Xclang", "-fno-pch-timestamp"]

_NO_MSVC = (
    "MSVC cannot build opdeck, whose kernels use the vector extensions of GCC and clang. Install "
    "a wheel instead. Or unset CC and run `pip install ziglang`, and its clang builds the kernels."
)


def machine_of(target: Platform | None) -> str:
    """Name the processor of a platform, or of this machine, as zig does."""
    return target.machine if target else _MACHINES.get(platform.machine(), platform.machine())


def builds_of(target: Platform | None) -> dict[str, list[str]]:
    """Return the flags of each build that a platform has, the fastest last."""
    return {"baseline": [], **_BUILDS.get(machine_of(target), {})}


def refuse_msvc(compiler: str | None = None) -> None:
    """Exit with a message if the build would use MSVC. `compiler` is setuptools' option."""
    words = shlex.split(os.environ.get("CC", ""), posix=False)
    programs = {PureWindowsPath(word.strip('"')).stem.lower() for word in words}
    is_default = sys.platform == "win32" and not importlib.util.find_spec("ziglang")
    if compiler == "msvc" or programs & {"cl", "clang-cl"} or is_default:
        sys.exit(_NO_MSVC)


def host_compiler() -> list[str]:
    """Return the command that builds a program for this machine."""
    if sys.platform == "win32":
        return _zig(f"{machine_of(None)}-windows-gnu")
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))


def _zig(triple: str) -> list[str]:
    # Its own `python -m ziglang` would start an interpreter for every file.
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise PlatformError("a wheel for another platform needs zig: run `pip install ziglang`")
    return [str(Path(package.origin).with_name("zig")), "cc", "-target", triple]


class Toolchain:
    """A compiler, with the flags and the headers that it needs.

    Args:
        target: The platform of a wheel, or None for this machine.
        own: The command with which setuptools would compile for this machine.

    Attributes:
        compile: The start of every command that compiles.
        version: Tells compilers apart.
        numpy_headers: Which only the run-time needs.
    """

    def __init__(self, target: Platform | None, own: list[str]) -> None:
        self._target = target
        self._for_windows = target.is_windows if target else sys.platform == "win32"
        self._zig = _zig(target.triple) if target else host_compiler() * self._for_windows
        # The kernels were tuned with GCC, so zig only links this wheel, against an old glibc.
        is_ours = not target.is_foreign if target else not self._zig
        compiler = own if is_ours else [*self._zig, "-DNDEBUG", "-fwrapv", "-fPIC"]
        self._compiles_with_zig = not is_ours
        self.version = subprocess.check_output([*compiler, "--version"], text=True)
        self._is_clang = "clang" in self.version
        here = sysconfig.get_path("include"), numpy.get_include()
        python_headers, self.numpy_headers = target.includes() if target and not is_ours else here
        self.compile = [*compiler, *_COMPILE, *(_CLANG if self._is_clang else _GCC)]
        self.compile += ["-Ipyx", "-Icuda", f"-I{python_headers}"]
        self.compile += ["-DMS_WIN64"] * self._for_windows

    def flags_of(self, build: str) -> list[str]:
        """Return the flags that select an instruction set."""
        flags = builds_of(self._target)[build]
        if self._compiles_with_zig:
            flags = [flag.replace("x86-64-", "x86_64_") for flag in flags]
        # Or clang would split each vector in two.
        return flags + ["-mprefer-vector-width=512"] * (self._is_clang and build == "avx512")

    def link(self, objects: list[str], module: Path, abi3: bool) -> list[str] | None:
        """Return the command that links a module, or None if that is left to setuptools."""
        if not self._zig:
            return None
        command = [*self._zig, "-shared", "-O2", "-s", *objects, "-o", str(module)]
        if not self._for_windows:
            is_macos = self._target == PLATFORMS["macos"]
            return command + ["-undefined", "dynamic_lookup"] * is_macos
        prefix = self._target.python if self._target else Path(sys.base_prefix)
        version = "3" if abi3 else sysconfig.get_config_var("py_version_nodot")
        threading = "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
        return [*command, str(prefix / "libs" / f"python{version}{threading}.lib")]
