"""Report on the build, the threads, the GPU and the plugins, with a remedy for each fault."""

import argparse
import json
import platform
import re
import sysconfig
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from .. import __version__
from ..core.arrays import array_module, require_gpu
from ..core.audit import flaws_of
from ..core.backend import backends
from ..core.dispatch import loadable_backends
from ..core.errors import DispatchError
from ..core.names import BACKWARD, BUILT_IN
from ..core.op import ops
from ..cpu import builds
from ..cpu.threads import get_num_threads
from ..ops import max_pool
from ..testing.emulator import compiler


class Finding(NamedTuple):
    """One line of the report. Only a "fault" makes the command fail."""

    topic: str
    status: Literal["ok", "note", "fault"]
    detail: str
    remedy: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> bool:
    """Print the report."""
    findings = [_versions(), _build(), _threads(), _gpu(), _emulator()]
    findings += _plugins()
    healthy = all(finding.status != "fault" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": healthy, "findings": [f._asdict() for f in findings]}, indent=2))
        return healthy
    for topic, status, detail, remedy in findings:
        print(f"{status:5}  {topic:8}  {detail}")
        if remedy:
            print(f"{'':17}Remedy: {remedy}")
    return healthy


def _versions() -> Finding:
    kind = " free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    detail = f"opdeck {__version__}, Python {platform.python_version()}{kind}"
    detail += f", NumPy {np.__version__}, on {platform.system()} {platform.machine()}"
    return Finding("versions", "ok", detail)


def _build() -> Finding:
    runnable = builds.runnable_builds()
    try:
        build = builds.current_build()
        max_pool(np.zeros((1, 1, 2), np.float32), kernel_size=2)
    except DispatchError as error:
        return _explained("build", "fault", error)
    except ImportError as error:
        return Finding("build", "fault", f"the kernels do not load: {error}", "reinstall opdeck")
    supported = builds.runtime.supported_builds()
    detail = f"{build}; this processor can run {', '.join(supported)}"
    if build != runnable[-1]:
        return Finding("build", "note", detail, "unset OPDECK_CPU for the fastest")
    if build != supported[-1]:
        return Finding("build", "note", detail, "reinstall with OPDECK_BUILDS unset")
    return Finding("build", "ok", detail)


def _threads() -> Finding:
    if not builds.runtime.HAS_THREADS:
        remedy = "reinstall with OPDECK_OPENMP unset"
        return Finding("threads", "note", "1: built without threads", remedy)
    return Finding("threads", "ok", str(get_num_threads()))


def _gpu() -> Finding:
    if platform.system() == "Darwin":
        return Finding("gpu", "note", "none: macOS has no CUDA")
    try:
        require_gpu()
    except DispatchError as error:
        return _explained("gpu", "note", error)
    cupy = array_module("cuda")
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    try:
        max_pool(cupy.zeros((1, 1, 2), np.float32), kernel_size=2).get()
    except Exception as error:  # CuPy's errors have no base class of their own.
        remedy = "install opdeck's extra cuda12 or cuda13, which brings NVRTC and its headers"
        return Finding("gpu", "fault", f"a kernel does not run on the {card}: {error}", remedy)
    detail = f"{card}, through CuPy {cupy.__version__}"
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2])) < (14, 2):
        detail += ", which compiles opdeck's kernels anew in every process"
        return Finding("gpu", "note", detail, "upgrade CuPy to 14.2 or later")
    return Finding("gpu", "ok", detail)


def _emulator() -> Finding:
    if reason := compiler.obstacle():
        remedy = "install g++ to check CUDA kernels with no GPU"
        return Finding("emulator", "note", reason, remedy if platform.system() == "Linux" else None)
    return Finding("emulator", "ok", "g++ is there to run CUDA kernels on the CPU")


def _explained(topic: str, status: Literal["note", "fault"], error: DispatchError) -> Finding:
    """Split a message of the form "fault: remedy"."""
    detail, _, remedy = str(error).rpartition(": ")
    return Finding(topic, status, detail, remedy)


def _plugins() -> Iterator[Finding]:
    problems = [*ops.problems(), *backends.problems()]
    for problem in problems:
        yield Finding("plugins", "fault", str(problem), "mend, upgrade or uninstall its package")
    flaws = [flaw for backend in loadable_backends() for flaw in flaws_of(backend)]
    for flaw in flaws:
        yield Finding("plugins", "fault" if flaw.has_op else "note", flaw.detail, flaw.remedy)
    if not problems and not any(flaw.has_op for flaw in flaws):
        origins = {c.origin(name) for c in (ops, backends) for name in c.names()} - {"opdeck"}
        yield Finding("plugins", "ok", ", ".join(sorted(origins)) or "none installed")
    for name in ops.shadowed():
        if not name.endswith(BACKWARD):
            detail = f"{name} is the op from {ops.origin(name)}, and not the built-in one"
            remedy = f'for that, use opdeck.ops.{name} or registry.get("{BUILT_IN}{name}")'
            yield Finding("plugins", "note", detail, remedy)
