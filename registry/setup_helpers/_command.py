"""The command that builds a library of kernels for each instruction set and dtype."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from ..core.dtypes import FLOAT_TYPES
from ..core.headers import get_include
from ._entry_points import describe, library_module
from ._sources import Source, Variant
from ._steps import Step, dependency_file, run_steps, run_steps_in_batches, write_if_changed
from ._toolchain import THIS_MACHINE, Toolchain, chosen_builds, refuse_msvc, toolchain_here

_GENERATED = Path("build", "cython")
_DIRECTIVES = "auto_pickle=False,boundscheck=False,cdivision=True,wraparound=False"
_OLDEST_CYTHON = (3, 1)


class Module(Extension):
    """A module that `BuildKernels` compiles from Cython files, and that has no other sources."""

    def __init__(self, name: str, files: Sequence[Source]) -> None:
        super().__init__(name, [], extra_link_args=["-pthread", "-lm"])
        self.files = files


class Library(Module):
    """The kernels of some files, for one instruction set and one dtype."""

    def __init__(self, prefix: str, files: Sequence[Source], build: str, dtype: str) -> None:
        super().__init__(f"{prefix}_{build}_{dtype}", files)
        self.build, self.dtype = build, dtype


def libraries(prefix: str, files: Sequence[Source], machine: str) -> list[Library]:
    """Describe the libraries for a processor, leaving out any that would have no entry point."""
    refuse_msvc()
    entered = [file for file in files if file.entry_points]
    dtypes = [dtype for dtype in FLOAT_TYPES if any(file.variant_for(dtype) for file in entered)]
    if not dtypes:
        raise ValueError(f"{prefix} has no `cdef public void name(Call* call, ...)` to call")
    return [Library(prefix, files, b, dtype) for b in chosen_builds(machine) for dtype in dtypes]


def kernel_extensions(name: str, sources: Iterable[str | os.PathLike[str]]) -> list[Extension]:
    """Return the `ext_modules` for some kernels: a module for each instruction set and dtype.

    `OPDECK_BUILDS` narrows the instruction sets, as it does for opdeck.

    Args:
        name: What `opdeck.CpuModule` is to be given, such as "my_plugin.kernels".
        sources: The `.pyx` files, relative to `setup.py`. Each can cimport the `.pxd` files, and
            include the C headers, that lie beside it.
    """
    if isinstance(sources, (str, os.PathLike)):
        raise TypeError(f"kernel_extensions: sources is {sources!r}, but must be a list of paths")
    paths = [Path(source) for source in sources]
    for path in paths:
        if path.suffix != ".pyx" or path.is_absolute() or ".." in path.parts:
            raise ValueError(
                f"kernel_extensions: {path} must be a .pyx file in the project, by a relative path"
            )
    files = [Source(path, path.parent) for path in paths]
    for file in files:
        file.check()
    return [*libraries(name, files, THIS_MACHINE)]


def _cython_version() -> str:
    try:
        version = importlib.metadata.version("Cython")
    except importlib.metadata.PackageNotFoundError:
        version = "0"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_CYTHON:
        oldest = ".".join(map(str, _OLDEST_CYTHON))
        sys.exit(f'Kernels need Cython to build: run `pip install "cython>={oldest}"`.')
    return version


class BuildKernels(build_ext):
    """The `build_ext` command for `kernel_extensions`. It builds any other extension as usual.

    It works on every core, keeps its files in `build/`, and repeats only what is out of date.
    """

    _base = Path("build", "kernels")
    _flags: Sequence[str] = ()
    _python_flags: Sequence[str] = ()
    """Only for what faces Python."""
    _keeps_other_builds = False

    def finalize_options(self) -> None:
        """Keep modules in the project, where an editable install would use a temporary folder."""
        refuse_msvc(self.compiler)
        if sys.platform == "darwin":  # A precompiled header cannot be universal, as Python can.
            os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
        super().finalize_options()
        if self.editable_mode:
            self.build_lib = str(self._base / "editable")

    def get_source_files(self) -> list[str]:
        """List the files that an sdist needs."""
        ours = {f.path.as_posix() for module in self._modules() for f in module.files}
        return [*super().get_source_files(), *sorted(ours)]

    def build_extensions(self) -> None:
        """Translate each file once, compile it for each library, and link those."""
        self._cython = _cython_version()
        self._toolchain, self._objects = self._tools()
        modules = self._modules()
        files = dict.fromkeys(file for module in modules for file in module.files)
        translator = [sys.executable, str(Path(__file__).with_name("_translate.py"))]
        run_steps_in_batches(map(self._translation, files), translator)
        run_steps(map(self._prelude, {m.build for m in modules if isinstance(m, Library)}))

        steps: dict[Path, Step] = {}
        for module in modules:
            own = self._steps(module)
            steps |= {step.output: step for step in own}
            module.extra_objects = module.depends = [str(step.output) for step in own]
        run_steps(steps.values())
        self._remove_other_libraries()
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        """Link one module."""
        if not (isinstance(ext, Module) and self._toolchain.link):
            super().build_extension(ext)
            return
        module = Path(self.get_ext_fullpath(ext.name))
        linked = self._objects / module.name  # Zig leaves other files beside a DLL.
        subprocess.run([*self._toolchain.link, *ext.extra_objects, "-o", linked], check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(linked, module)

    def copy_extensions_to_source(self) -> None:
        """For an editable install, also remove any library that an earlier one left out of date."""
        super().copy_extensions_to_source()
        if not self._keeps_other_builds:
            self._remove_other_libraries()

    def _modules(self) -> list[Module]:
        return [module for module in self.extensions if isinstance(module, Module)]

    def _tools(self) -> tuple[Toolchain, Path]:
        """Return the toolchain, and the folder for its objects."""
        abi3 = any(module.py_limited_api for module in self._modules())
        python = f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}"
        return toolchain_here(getattr(self.compiler, "compiler_so", []), abi3), self._base / python

    def _translation(self, file: Source) -> Step:
        output = _GENERATED / file.path.with_suffix(".c")
        command = ["cython", "-3", f"-I{file.root}", f"-I{get_include()}", "-X", _DIRECTIVES]
        command += ["--depfile", "--module-name", file.module, str(file.path), "-o", str(output)]
        return Step(output, command, f"Cython {self._cython}")

    def _compilation(self, source: Path, output: Path, *flags: str) -> Step:
        command = [*self._toolchain.compile, *self._flags, *flags]
        command += ["-MMD", "-MF", str(dependency_file(output))]
        command += ["-c", str(source), "-o", str(output)]
        return Step(output, command, self._toolchain.version)

    def _prelude(self, build: str) -> Step:
        """The compiler finds a precompiled header beside the header, so each build has its own."""
        header = self._objects / build / "prelude.h"
        write_if_changed(header, '#include "runtime/prelude.h"\n')
        flags = [*self._toolchain.flags_of(build), "-xc-header"]
        return self._compilation(header, header.with_suffix(".h.gch"), *flags)

    def _kernels(self, file: Source, build: str, variant: Variant) -> Step:
        translated, prelude = self._translation(file).output, self._prelude(build).output
        text = f'#include "{translated.name}"\n' + "".join(map(describe, file.entry_points))
        whole = write_if_changed(translated.with_suffix(".entries.c"), text)
        output = self._objects / build / variant.name / file.path.with_suffix(".o")
        flags = [*self._toolchain.flags_of(build), *variant.flags, f"-I{file.root}"]
        flags += ["-include", str(prelude.with_suffix(""))]
        return self._compilation(whole, output, *flags)._replace(inputs=[prelude])

    def _steps(self, module: Module) -> list[Step]:
        """List the steps that make a module's objects."""
        assert isinstance(module, Library)
        variants = {f: variant for f in module.files if (variant := f.variant_for(module.dtype))}
        entries = [entry for file in variants for entry in file.entry_points]
        text = library_module(module.name.rpartition(".")[2], entries)
        table = write_if_changed(_GENERATED / f"{module.name}.c", text)
        steps = [self._kernels(file, module.build, variant) for file, variant in variants.items()]
        output = self._objects / f"{module.name}.o"
        return [*steps, self._compilation(table, output, *self._python_flags)]

    def _remove_other_libraries(self) -> None:
        """A wheel takes all that is in the folder, whichever build left it there."""
        wanted = {Path(self.get_ext_fullpath(module.name)) for module in self.extensions}
        for module in self._modules():
            path = Path(self.get_ext_fullpath(module.name))
            stem = path.name.partition(".")[0]
            if isinstance(module, Library):
                stem = stem.removesuffix(f"{module.build}_{module.dtype}")
            for other in set(path.parent.glob(f"{stem}*{path.suffix}")) - wanted:
                other.unlink()
