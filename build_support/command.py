"""The command that builds the run-time, and a library for each instruction set and dtype."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import OptionError

from .entry_points import describe, library_module
from .platforms import OLDEST_PYTHON, PLATFORMS
from .sources import FLOAT_TYPES, RUNTIME, Source, Variant, kernel_sources
from .steps import Step, dependency_file, run_steps, run_steps_in_batches, write_if_changed
from .toolchain import Toolchain, builds_of, host_compiler, machine_of, refuse_msvc

PACKAGE = "opdeck.cpu._native"
SANITIZE = os.environ.get("OPDECK_SANITIZE") == "1"
THREADS = os.environ.get("OPDECK_OPENMP") != "0"
TARGET = PLATFORMS[name] if (name := os.environ.get("OPDECK_WHEEL")) else None
ABI3 = TARGET is not None or os.environ.get("OPDECK_ABI3") == "1"
GENERATED = Path("build", "cython")
BUILD_BASE = Path("build", "kernels" + "-sanitized" * SANITIZE)

_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * SANITIZE
COMPILE = ["-O1", "-g1", "-fno-wrapv", *_SANITIZERS] * SANITIZE
LINK = ["-pthread", "-lm", *_SANITIZERS]
# Only what faces Python needs it, so a wheel shares its kernels' objects with any other build.
LIMITED_API = ["-DPy_LIMITED_API=0x{:02X}{:02X}0000".format(*OLDEST_PYTHON)] * ABI3

DIRECTIVES = "auto_pickle=False,boundscheck=False,cdivision=True,wraparound=False"

_PYTHON = sys.implementation.cache_tag + getattr(sys, "abiflags", "")
_NAME_THE_FASTEST_BUILD = """
#include <stdio.h>
#include "runtime/cpu_features.h"
int main(void) { puts(runs_avx512() ? "avx512" : runs_avx2() ? "avx2" : "baseline"); }
"""


def _native_build() -> str:
    if machine_of(TARGET) != "x86_64":
        return list(builds_of(TARGET))[-1]
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(folder, "probe.c"), Path(folder, "probe.exe")
        source.write_text(_NAME_THE_FASTEST_BUILD)
        subprocess.run([*host_compiler(), "-Ipyx", source, "-o", probe], check=True)
        return subprocess.check_output(probe, text=True).strip()


def chosen_builds() -> list[str]:
    """Name the instruction sets that OPDECK_BUILDS asks for, which is all of them by default."""
    builds = builds_of(TARGET)
    names = (os.environ.get("OPDECK_BUILDS") or ",".join(builds)).split(",")
    if unknown := set(names) - {*builds, "native"}:
        raise OptionError(
            f"OPDECK_BUILDS names {unknown.pop()!r}, but the builds are {', '.join(builds)} and "
            "native"
        )
    return list(dict.fromkeys(_native_build() if name == "native" else name for name in names))


def command_options() -> dict[str, dict[str, str]]:
    """Return the options of setuptools' own commands."""
    options = {"build": {"build_base": str(BUILD_BASE)}, "bdist_wheel": {}}
    if ABI3:
        options["bdist_wheel"]["py_limited_api"] = "cp{}{}".format(*OLDEST_PYTHON)
    if TARGET:
        options["build"]["build_lib"] = str(TARGET.staging / "lib")
        options["bdist_wheel"]["plat_name"] = TARGET.tag
        options["bdist_wheel"]["bdist_dir"] = str(TARGET.staging / "wheel")
    return options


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
        name = f"{PACKAGE}.kernels_{build}_{dtype}"
        super().__init__(name, [], extra_link_args=LINK, py_limited_api=ABI3)
        self.build, self.dtype = build, dtype


def extensions() -> list[Extension]:
    """Describe every compiled module. `BuildKernels` makes their sources."""
    refuse_msvc()
    runtime = Extension(f"{PACKAGE}.{RUNTIME.stem}", [], extra_link_args=LINK, py_limited_api=ABI3)
    return [runtime, *(Library(b, dtype) for b in chosen_builds() for dtype in FLOAT_TYPES)]


class BuildKernels(build_ext):
    """Translates each file once, compiles whatever is out of date, and links it."""

    def finalize_options(self) -> None:
        """Keep modules in the checkout, where an editable install would use a temporary folder."""
        refuse_msvc(self.compiler)
        if sys.platform == "darwin":  # A precompiled header cannot be universal, as Python can.
            os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
        super().finalize_options()
        if self.editable_mode:
            self.build_lib = str(BUILD_BASE / "editable")

    def build_extensions(self) -> None:
        """Build them all."""
        self._toolchain = Toolchain(TARGET, getattr(self.compiler, "compiler_so", []))
        self._objects = BUILD_BASE / (TARGET.tag if TARGET and TARGET.is_foreign else _PYTHON)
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

    def build_extension(self, ext: Extension) -> None:
        """Link one module."""
        module = Path(self.get_ext_fullpath(ext.name))
        linked = self._objects / module.name  # Zig leaves other files beside a DLL.
        command = self._toolchain.link(ext.extra_objects, linked, ABI3)
        if command is None:
            super().build_extension(ext)
            return
        subprocess.run(command, check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(linked, module)

    def get_ext_filename(self, fullname: str) -> str:
        """Name a module's file as its platform does."""
        if TARGET and TARGET.is_windows:
            return f"{Path(*fullname.split('.'))}.pyd"
        return super().get_ext_filename(fullname)

    def _compilation(self, source: Path, output: Path, *flags: str) -> Step:
        listing = ["-MMD", "-MF", str(dependency_file(output))]
        command = [*self._toolchain.compile, *COMPILE, *flags, *listing]
        command += ["-c", str(source), "-o", str(output)]
        return Step(output, command, self._toolchain.version)

    def _runtime(self) -> list[Step]:
        flags = [
            f"-I{self._toolchain.numpy_headers}",
            "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION",
        ]
        flags += ["-pthread", f"-DOPDECK_THREADS={int(THREADS)}", *LIMITED_API]
        source = _translation(RUNTIME).output
        return [self._compilation(source, self._objects / "runtime.o", *flags)]

    def _prelude(self, build: str) -> Step:
        """The compiler finds a precompiled header beside the header, so each build has its own."""
        header = self._objects / build / "prelude.h"
        write_if_changed(header, '#include "runtime/prelude.h"\n')
        flags = [*self._toolchain.flags_of(build), "-xc-header"]
        return self._compilation(header, header.with_suffix(".h.gch"), *flags)

    def _kernels(self, source: Source, build: str, variant: Variant) -> Step:
        translated, prelude = _translation(source.path).output, self._prelude(build).output
        text = f'#include "{translated.name}"\n' + "".join(map(describe, source.entry_points))
        whole = write_if_changed(translated.with_suffix(".entries.c"), text)
        output = self._objects / build / variant.name / source.path.relative_to("pyx")
        flags = [*self._toolchain.flags_of(build), *variant.flags]
        flags += ["-include", str(prelude.with_suffix(""))]
        return self._compilation(whole, output.with_suffix(".o"), *flags)._replace(inputs=[prelude])

    def _library(self, library: Library, sources: list[Source]) -> list[Step]:
        variants = {s: variant for s in sources if (variant := s.variant_for(library.dtype))}
        name = library.name.rpartition(".")[2]
        text = library_module(name, [entry for s in variants for entry in s.entry_points])
        module = write_if_changed(GENERATED / f"{name}.c", text)
        steps = [self._kernels(s, library.build, variant) for s, variant in variants.items()]
        return [*steps, self._compilation(module, self._objects / f"{name}.o", *LIMITED_API)]

    def _remove_other_modules(self) -> None:
        """A wheel takes all that is in the folder, whichever build left it there."""
        wanted = {Path(self.get_ext_fullpath(module.name)) for module in self.extensions}
        if not self.editable_mode:
            for path in set(min(wanted).parent.glob("*")) - wanted:
                if path.suffix in (".so", ".pyd"):
                    path.unlink()
