"""The command that builds the run-time, and a library for each instruction set and dtype."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import OptionError

from .entry_points import describe, library_module
from .sources import FLOAT_TYPES, RUNTIME, Source, Variant, kernel_sources
from .steps import Step, dependency_file, run_steps, run_steps_in_batches, write_if_changed

PACKAGE = "opdeck.cpu._native"
SANITIZE = os.environ.get("OPDECK_SANITIZE") == "1"
THREADS = os.environ.get("OPDECK_OPENMP") != "0"
GENERATED = Path("build", "cython")
BUILD_BASE = Path("build", "kernels" + "-sanitized" * SANITIZE)

BUILDS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
    BUILDS |= {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}

# Contraction is off because box geometry must round as NumPy's does; kernels fuse explicitly.
COMPILE = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
COMPILE += ["-fpeel-loops", "-ftree-vectorize", "-fvisibility=hidden", "-Wno-psabi"]
COMPILE += ["-Ipyx", "-Icuda", f"-I{sysconfig.get_path('include')}"]
LINK = ["-pthread", "-lm"]
if SANITIZE:
    _SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    COMPILE += ["-O1", "-g1", "-fno-wrapv", *_SANITIZERS]
    LINK += _SANITIZERS

DIRECTIVES = "auto_pickle=False,boundscheck=False,cdivision=True,wraparound=False"

_NAME_THE_FASTEST_BUILD = """
#include <stdio.h>
#include "runtime/cpu_features.h"
int main(void) { puts(runs_avx512() ? "avx512" : runs_avx2() ? "avx2" : "baseline"); }
"""


def _compiler() -> list[str]:
    return (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()


def _native_build() -> str:
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe")
        command = [*_compiler(), "-Ipyx", "-xc", "-", "-o", str(probe)]
        subprocess.run(command, input=_NAME_THE_FASTEST_BUILD, text=True, check=True)
        return subprocess.check_output(probe, text=True).strip()


def chosen_builds() -> list[str]:
    """Name the instruction sets that OPDECK_BUILDS asks for, which is all of them by default."""
    names = (os.environ.get("OPDECK_BUILDS") or ",".join(BUILDS)).split(",")
    if unknown := set(names) - {*BUILDS, "native"}:
        raise OptionError(
            f"OPDECK_BUILDS names {unknown.pop()!r}, but the builds are {', '.join(BUILDS)} and "
            "native"
        )
    return list(dict.fromkeys(_native_build() if name == "native" else name for name in names))


def _translation(path: Path) -> Step:
    relative = path.relative_to("pyx")
    output = GENERATED / relative.with_suffix(".c")
    module = ".".join(relative.with_suffix("").parts)
    command = ["cython", "-3", "-Ipyx", "-X", DIRECTIVES, "--depfile"]
    command += ["--module-name", f"{PACKAGE}.{path.stem}" if path == RUNTIME else module]
    return Step(output, [*command, str(path), "-o", str(output)], f"Cython {version('Cython')}")


class Library(Extension):
    """Every family's kernels for one instruction set and one dtype."""

    def __init__(self, build: str, dtype: str) -> None:
        super().__init__(f"{PACKAGE}.kernels_{build}_{dtype}", [], extra_link_args=LINK)
        self.build, self.dtype = build, dtype


def extensions() -> list[Extension]:
    """Describe every compiled module. `BuildKernels` makes their sources."""
    runtime = Extension(f"{PACKAGE}.{RUNTIME.stem}", [], extra_link_args=LINK)
    return [runtime, *(Library(b, dtype) for b in chosen_builds() for dtype in FLOAT_TYPES)]


class BuildKernels(build_ext):
    """Translates each file once, compiles whatever is out of date, and has setuptools link it."""

    def finalize_options(self) -> None:
        """Keep modules in the checkout, where an editable install would use a temporary folder."""
        super().finalize_options()
        if self.editable_mode:
            self.build_lib = str(BUILD_BASE / "editable")

    def build_extensions(self) -> None:
        """Build them all."""
        self._objects = BUILD_BASE / sys.implementation.cache_tag
        self._tool = subprocess.check_output([*_compiler(), "--version"], text=True)
        sources = kernel_sources()
        builds = dict.fromkeys(m.build for m in self.extensions if isinstance(m, Library))
        translations = [_translation(path) for path in (RUNTIME, *(s.path for s in sources))]
        run_steps_in_batches(translations, [sys.executable, "build_support/translate.py"])
        run_steps(map(self._prelude, builds))

        steps: dict[Path, Step] = {}
        for module in self.extensions:
            own = self._library(module, sources) if isinstance(module, Library) else self._runtime()
            steps |= {step.output: step for step in own}
            module.extra_objects = module.depends = [str(step.output) for step in own]
        run_steps(steps.values())
        self._remove_other_modules()
        super().build_extensions()

    def _compilation(self, source: Path, output: Path, *flags: str) -> Step:
        listing = ["-MMD", "-MF", str(dependency_file(output))]
        command = [*self.compiler.compiler_so, *COMPILE, *flags, *listing]
        return Step(output, [*command, "-c", str(source), "-o", str(output)], self._tool)

    def _runtime(self) -> list[Step]:
        flags = [f"-I{numpy.get_include()}", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION"]
        flags += ["-pthread", f"-DOPDECK_THREADS={int(THREADS)}"]
        source = _translation(RUNTIME).output
        return [self._compilation(source, self._objects / "runtime.o", *flags)]

    def _prelude(self, build: str) -> Step:
        """The compiler finds a precompiled header beside the header, so each build has its own."""
        header = self._objects / build / "prelude.h"
        write_if_changed(header, '#include "runtime/prelude.h"\n')
        return self._compilation(header, header.with_suffix(".h.gch"), *BUILDS[build], "-xc-header")

    def _kernels(self, source: Source, build: str, variant: Variant) -> Step:
        translated, prelude = _translation(source.path).output, self._prelude(build).output
        text = f'#include "{translated.name}"\n' + "".join(map(describe, source.entry_points))
        whole = write_if_changed(translated.with_suffix(".entries.c"), text)
        output = self._objects / build / variant.name / source.path.relative_to("pyx")
        flags = [*BUILDS[build], *variant.flags, "-include", str(prelude.with_suffix(""))]
        return self._compilation(whole, output.with_suffix(".o"), *flags)._replace(inputs=[prelude])

    def _library(self, library: Library, sources: list[Source]) -> list[Step]:
        variants = {s: variant for s in sources if (variant := s.variant_for(library.dtype))}
        name = library.name.rpartition(".")[2]
        text = library_module(name, [entry for s in variants for entry in s.entry_points])
        module = write_if_changed(GENERATED / f"{name}.c", text)
        steps = [self._kernels(s, library.build, variant) for s, variant in variants.items()]
        return [*steps, self._compilation(module, self._objects / f"{name}.o")]

    def _remove_other_modules(self) -> None:
        """A wheel takes all that is in the folder, whichever build left it there."""
        wanted = {Path(self.get_ext_fullpath(module.name)) for module in self.extensions}
        if not self.editable_mode:
            for path in set(min(wanted).parent.glob("*.so")) - wanted:
                path.unlink()
