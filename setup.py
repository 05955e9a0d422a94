"""Builds the CPU kernels. Metadata and tool settings are in pyproject.toml.

Cython turns each family in pyx/ into one C file, which is compiled once for each instruction set
and dtype, into opdeck.cpu._native.<family>_<build>_<dtype>.

OPDECK_SANITIZE=1 builds with AddressSanitizer and UBSan, OPDECK_OPENMP=0 without threads, and
OPDECK_BUILDS=avx2,avx512 only for the instruction sets named.
"""

import os
import platform
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

PACKAGE = "opdeck.cpu._native"
SANITIZE = os.environ.get("OPDECK_SANITIZE") == "1"
OPENMP = os.environ.get("OPDECK_OPENMP") != "0"
GENERATED = Path("build", "cython")
# Each set of switches keeps its own objects, so that one is never mistaken for another.
BUILD_BASE = Path("build", "kernels" + "-sanitized" * SANITIZE + "-serial" * (not OPENMP))

BUILDS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
    BUILDS |= {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}
if only := os.environ.get("OPDECK_BUILDS"):
    BUILDS = {name: BUILDS[name] for name in only.split(",")}

# Contraction is off because box geometry must round as NumPy's does; kernels fuse explicitly.
COMPILE = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
COMPILE += ["-fpeel-loops", "-ftree-vectorize", "-fvisibility=hidden", "-Wno-psabi"]
LINK = []
if SANITIZE:
    LINK = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    COMPILE += ["-O1", "-g1", "-fno-wrapv", *LINK]

# Each module has a copy of Cython's own helpers, whose shortcuts only slow the build down.
SHORTCUTS = ["FAST_PYCALL", "FAST_THREAD_STATE", "UNPACK_METHODS"]
SHORTCUTS += [f"USE_{kind}_INTERNALS" for kind in ("PYLIST", "PYLONG", "UNICODE")]
COMPILE += [f"-DCYTHON_{shortcut}=0" for shortcut in SHORTCUTS]

DIRECTIVES = {
    "always_allow_keywords": False,
    "language_level": 3,
    "binding": False,
    "boundscheck": False,
    "cdivision": True,
    "wraparound": False,
    "auto_pickle": False,
}


def extension(name: str, source: Path, flags: list[str], depends: list[str]) -> Extension:
    """Describe one compiled module."""
    return Extension(
        f"{PACKAGE}.{name}",
        [str(source)],
        include_dirs=["pyx", "cuda", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=COMPILE + flags,
        extra_link_args=list(LINK),
        depends=["setup.py", *depends],
    )


def variant_source(family: str, name: str, bits: int) -> Path:
    """Write the few lines that compile a family's C file for one dtype, under another name."""
    path = GENERATED / f"{name}.c"
    text = (
        f"#define OPDECK_BITS {bits}\n"
        f"#define PyInit_{family} PyInit_{name}\n"
        # Inner loops are specialised by constant arguments, which needs them inlined.
        # A sanitized build has no use for that, and would take twice as long.
        "#ifndef __SANITIZE_ADDRESS__\n"
        "#define CYTHON_INLINE inline __attribute__((always_inline))\n"
        "#endif\n"
        f'#include "pyx/{family}.c"\n'
    )
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def translated(source: Path) -> str:
    """Return a family's C file, translating it if any of its own sources has changed.

    Cython would also go by the dates of NumPy's declarations, which are new in each environment.
    """
    target = GENERATED / source.with_suffix(".c")
    listing = target.with_suffix(".c.dep")
    if target.exists() and listing.exists():
        own = [Path(word) for word in listing.read_text().split() if word.startswith("pyx/")]
        made = target.stat().st_mtime
        if all(path.exists() and path.stat().st_mtime <= made for path in (*own, Path("setup.py"))):
            return str(target)
    cythonize(
        Extension(source.stem, [str(source)]),
        build_dir=str(GENERATED),
        include_path=["pyx"],
        compiler_directives=DIRECTIVES,
        depfile=True,
        force=True,
    )
    return str(target)


def extensions() -> list[Extension]:
    """Translate whatever has changed in pyx/, and describe every compiled module."""
    headers = sorted(str(path) for folder in ("pyx", "cuda") for path in Path(folder).glob("*.h"))
    modules = []
    for path in sorted(Path("pyx").glob("*.pyx")):
        family, source = path.stem, translated(path)
        if family == "machine":
            modules.append(extension(family, Path(source), [], []))
            continue
        for build, flags in BUILDS.items():
            for bits in (16, 32, 64):
                name = f"{family}_{build}_float{bits}"
                wrapper = variant_source(family, name, bits)
                modules.append(extension(name, wrapper, flags, [source, *headers]))
    return modules


class BuildKernels(build_ext):
    """Compiles on every core, with OpenMP if the compiler has it."""

    def finalize_options(self) -> None:
        """Keep objects in the checkout, where an editable install would use a temporary folder."""
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()
        if self.editable_mode:
            self.build_lib = str(BUILD_BASE / "editable")

    def build_extensions(self) -> None:
        """Add OpenMP's flags, then build."""
        if OPENMP and self._has_openmp():
            for module in self.extensions:
                module.extra_compile_args.append("-fopenmp")
                module.extra_link_args.append("-fopenmp")
        else:
            print("opdeck: building without OpenMP, so kernels use one thread", file=sys.stderr)
        super().build_extensions()

    def _has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return !omp_get_num_procs(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildKernels},
    options={"build": {"build_base": str(BUILD_BASE)}},
)
