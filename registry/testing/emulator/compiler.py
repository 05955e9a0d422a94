"""Builds the emulator's run-time, and a library for each kernel, with g++ and a cache on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...core.errors import DispatchError

_HERE = Path(__file__).parent
_OLDEST_GCC = 12
_COMMON = ["-std=c++17", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-stack-protector", f"-I{_HERE}"]
_CHECKS = "thread,bounds,alignment,signed-integer-overflow,integer-divide-by-zero,shift"
_KERNEL = ["-O1", "-ffp-contract=off", "-fno-exceptions", "-fno-strict-aliasing", "-D__restrict__="]
_KERNEL += [f"-fsanitize={_CHECKS}", "-fno-sanitize-recover=all"]
_KERNEL += ["--param=tsan-instrument-func-entry-exit=0", "-include", "device.h"]
# Or the loader would give all libraries one copy of the shared memory in an inline function.
_KERNEL += ["-fno-gnu-unique"]


def obstacle() -> str | None:
    """Say why the emulator cannot run on this machine, or return None if it can."""
    if (system := platform.system()) != "Linux":
        name = "macOS" if system == "Darwin" else system
        return f"the CUDA emulator runs only on Linux, and this is {name}"
    machine = platform.machine()
    needs = f"the CUDA emulator needs g++ {_OLDEST_GCC} or later for {machine} on the PATH"
    if not (path := shutil.which("g++")):
        return needs
    version, target = _answer(path, "-dumpfullversion"), _answer(path, "-dumpmachine")
    major = version.partition(".")[0]
    is_foreign = machine in ("x86_64", "aarch64") and not target.startswith(machine)
    if is_foreign or not major.isdecimal() or int(major) < _OLDEST_GCC:
        return f"{needs}, but {path} is {version or 'another compiler'} for {target}"
    return None


@functools.cache
def _answer(program: str, option: str) -> str:
    run = subprocess.run([program, option], capture_output=True, text=True, check=False)
    return run.stdout.strip()


@functools.cache
def _cache() -> Path:
    """Return the folder for this emulator's and this compiler's libraries."""
    if reason := obstacle():
        raise DispatchError(reason)
    version = _answer("g++", "-dumpfullversion")
    sources = [path.read_bytes() for path in sorted(_HERE.glob("*.*")) if path.suffix != ".py"]
    key = hashlib.sha256(repr([version, platform.machine(), _KERNEL, sources]).encode()).hexdigest()
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "opdeck" / "emulator" / key[:16]
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return Path(tempfile.mkdtemp(prefix="opdeck-emulator-"))
    return folder


def _build(label: str, source: str, flags: list[str], libraries: list[Path]) -> Path:
    library = _cache() / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.so"
    if library.exists():
        return library
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        compiled, linked = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        # Linking is a step of its own, without the flags that would pull in the real sanitizers.
        steps: tuple[list[str | Path], ...] = (
            ["g++", *_COMMON, *flags, "-c", "-xc++", "-", "-o", compiled],
            ["g++", "-shared", "-Wl,--no-undefined", compiled, *libraries, "-o", linked],
        )
        for command in steps:
            run = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if run.returncode:
                raise DispatchError(f"g++ cannot compile {label} for the emulator:\n{run.stderr}")
        linked.replace(library)  # Atomic, so that processes can share the cache.
    return library


@functools.cache
def _runtime_path() -> Path:
    return _build("its run-time", '#include "runtime.cpp"\n', ["-O2"], [])


@functools.cache
def runtime() -> ctypes.CDLL:
    """Load the run-time."""
    return ctypes.CDLL(str(_runtime_path()))


@functools.cache
def kernel_library(source: str, name: str) -> ctypes.CDLL:
    """Load one instantiation of one kernel."""
    return ctypes.CDLL(
        str(_build(name, f"{source}\nEMULATE({name})\n", _KERNEL, [_runtime_path()]))
    )
