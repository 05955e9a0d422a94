"""The commands that compile and link kernels, and the instruction sets that they are built for.

Unix builds with Python's own compiler, or with CC. Windows builds with the clang in PyPI's ziglang.
MinGW's GCC would not do: it keeps AVX's vectors on a stack that it does not align for them.
"""

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from setuptools.errors import OptionError, PlatformError

from ..core.headers import get_include

_MACHINES = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}
THIS_MACHINE = _MACHINES.get(platform.machine(), platform.machine())
_BUILDS = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon"]}
_FLAGS = {
    "baseline": [],
    "neon": ["-DOPDECK_NEON"],
    "avx2": ["-march=x86-64-v3"],
    "avx512": ["-march=x86-64-v4"],
}

# Contraction is off because box geometry must round as NumPy's does; kernels fuse explicitly.
_COMPILE = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
_COMPILE += ["-fvisibility=hidden", "-Wno-psabi"]
_GCC = ["-fpeel-loops", "-ftree-vectorize"]
# A loop is unrolled where inlining has made its count a constant, and is rightly left elsewhere.
_CLANG = ["-Wno-pass-failed", "-Wno-unreachable-code", "-Xclang", "-fno-pch-timestamp"]
# A Python can pass on the flags of its own link-time optimisation, which another compiler refuses.
_LTO = ("-flto", "-ffat-lto-objects", "-fuse-linker-plugin")

_NO_MSVC = (
    "MSVC cannot build opdeck's kernels, which use the vector extensions of GCC and clang. Install "
    "a wheel instead. Or unset CC and run `pip install ziglang`, and its clang builds them."
)

_NAME_THE_FASTEST_BUILD = """
#include <stdio.h>
#include "runtime/cpu_features.h"
int main(void) { puts(runs_avx512() ? "avx512" : runs_avx2() ? "avx2" : "baseline"); }
"""


def refuse_msvc(compiler: object = None) -> None:
    """Exit with a message if the build would use MSVC. `compiler` is setuptools' option."""
    words = shlex.split(os.environ.get("CC", ""), posix=False)
    programs = {PureWindowsPath(word.strip('"')).stem.lower() for word in words}
    is_default = sys.platform == "win32" and not importlib.util.find_spec("ziglang")
    if compiler == "msvc" or programs & {"cl", "clang-cl"} or is_default:
        sys.exit(_NO_MSVC)


def zig(triple: str) -> list[str]:
    """Return the command of zig's clang for a platform."""
    # Its own `python -m ziglang` would start an interpreter for every file.
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise PlatformError(f"building for {triple} needs zig: run `pip install ziglang`")
    return [str(Path(package.origin).with_name("zig")), "cc", "-target", triple]


def _compiler_here() -> list[str]:
    if sys.platform == "win32":
        return zig(f"{THIS_MACHINE}-windows-gnu")
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))


def _fastest_x86_build() -> str:
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(folder, "probe.c"), Path(folder, "probe.exe")
        source.write_text(_NAME_THE_FASTEST_BUILD)
        subprocess.run([*_compiler_here(), f"-I{get_include()}", source, "-o", probe], check=True)
        return subprocess.check_output(probe, text=True).strip()


def chosen_builds(machine: str) -> list[str]:
    """Name a processor's builds that OPDECK_BUILDS asks for, which is all of them by default."""
    builds = ["baseline", *_BUILDS.get(machine, [])]
    names = (os.environ.get("OPDECK_BUILDS") or ",".join(builds)).split(",")
    if unknown := set(names) - {*builds, "native"}:
        raise OptionError(
            f"OPDECK_BUILDS names {unknown.pop()!r}, but the builds are {', '.join(builds)} and "
            "native"
        )
    fastest = _fastest_x86_build() if "native" in names and machine == "x86_64" else builds[-1]
    return list(dict.fromkeys(fastest if name == "native" else name for name in names))


class Toolchain:
    """A compiler with the flags that kernels need, and a linker.

    Args:
        compiler: Its command.
        python_headers: The folder of Python.h.

    Attributes:
        compile: The start of every command that compiles.
        link: The start of every command that links, if setuptools does not.
        version: Tells compilers apart.
    """

    def __init__(self, compiler: Sequence[str], python_headers: Path) -> None:
        self._is_zig = Path(compiler[0]).stem == "zig"
        with tempfile.TemporaryDirectory() as folder:  # zig leaves an empty a.o where it is asked.
            self.version = subprocess.check_output(
                [*compiler, "--version"], text=True, cwd=folder if self._is_zig else None
            )
        self._is_clang = "clang" in self.version
        self.compile = [*compiler, *_COMPILE, *(_CLANG if self._is_clang else _GCC)]
        self.compile += ["-DNDEBUG", "-fwrapv", "-fPIC"] * self._is_zig  # As Python's own has.
        self.compile += [f"-I{get_include()}", f"-I{python_headers}"]
        self.link: list[str] = []

    def link_with(self, command: Sequence[str]) -> None:
        """Link with a command of zig's, and any libraries in it, in place of setuptools."""
        self.link = [*command, "-shared", "-O2", "-s"]

    def flags_of(self, build: str) -> list[str]:
        """Return the flags that select an instruction set."""
        flags = [f.replace("x86-64-", "x86_64_") if self._is_zig else f for f in _FLAGS[build]]
        if self._is_clang:  # Or it would split each vector in two.
            return flags + ["-mprefer-vector-width=512"] * (build == "avx512")
        # Or GCC would move so many loads ahead that the GEMM's sums spill.
        return flags + ["-fno-schedule-insns"] * (build == "neon")


def windows_toolchain(triple: str, python_headers: Path, python_library: Path) -> Toolchain:
    """Return the toolchain for Windows, where a module is linked to Python's DLL."""
    toolchain = Toolchain([*zig(triple), "-DMS_WIN64"], python_headers)
    toolchain.link_with([*zig(triple), str(python_library)])
    return toolchain


def toolchain_here(compiler: Sequence[str], abi3: bool) -> Toolchain:
    """Return this machine's toolchain. `compiler` is the command that setuptools would use."""
    headers = Path(sysconfig.get_path("include"))
    if sys.platform != "win32":
        return Toolchain([word for word in compiler if not word.startswith(_LTO)], headers)
    version = "3" if abi3 else sysconfig.get_config_var("py_version_nodot")
    threading = "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    library = Path(sys.base_prefix, "libs", f"python{version}{threading}.lib")
    toolchain = windows_toolchain(f"{THIS_MACHINE}-windows-gnu", headers, library)
    toolchain.compile += ["-DPy_GIL_DISABLED=1"] * bool(threading)  # Its pyconfig.h does not say.
    return toolchain
