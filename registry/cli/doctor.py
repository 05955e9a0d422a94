"""Report on the build, the threads, the GPU and the plugins, with a remedy for each fault."""

import argparse
import json
import platform
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from .. import __version__
from ..core.catalogue import backends, ops
from ..core.errors import DispatchError
from ..cpu import builds
from ..cpu.threads import get_num_threads
from ..ops import max_pool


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
    versions = f"opdeck {__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    findings = [Finding("versions", "ok", versions), _build(), _threads(), _gpu(), *_plugins()]
    healthy = all(finding.status != "fault" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": healthy, "findings": [f._asdict() for f in findings]}, indent=2))
        return healthy
    for topic, status, detail, remedy in findings:
        print(f"{status:5}  {topic:8}  {detail}")
        if remedy:
            print(f"{'':17}Remedy: {remedy}")
    return healthy


def _build() -> Finding:
    runnable = builds.runnable_builds()
    try:
        build = builds.current_build()
        max_pool(np.zeros((1, 1, 2), np.float32), kernel_size=2)
    except DispatchError as error:
        detail, _, remedy = str(error).partition(": ")
        return Finding("build", "fault", detail, remedy)
    except ImportError as error:
        return Finding("build", "fault", f"the kernels do not load: {error}", "reinstall opdeck")
    detail = f"{build}; this processor can run {', '.join(runnable)}"
    if build != runnable[-1]:
        return Finding("build", "note", detail, "unset OPDECK_CPU for the fastest")
    return Finding("build", "ok", detail)


def _threads() -> Finding:
    if not builds.machine.HAS_OPENMP:
        remedy = "reinstall with a compiler that has OpenMP, such as CC=gcc"
        return Finding("threads", "note", "1: built without OpenMP", remedy)
    return Finding("threads", "ok", f"{get_num_threads()}, through OpenMP")


def _gpu() -> Finding:
    try:
        import cupy
    except ImportError as error:
        remedy = "install cupy-cuda12x or cupy-cuda13x, to match the driver"
        return Finding("gpu", "note", f"no CuPy: {error}", remedy)
    try:
        cards = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        detail = f"CuPy {cupy.__version__} finds no GPU: {error}"
        return Finding("gpu", "note", detail, "install or upgrade the NVIDIA driver")
    return Finding("gpu", "ok", f"CuPy {cupy.__version__}, {cards} GPU(s)")


def _plugins() -> Iterator[Finding]:
    problems = [*ops.problems(), *backends.problems()]
    for problem in problems:
        yield Finding("plugins", "fault", str(problem), "upgrade or uninstall the package named")
    if not problems:
        origins = {c.origin(name) for c in (ops, backends) for name in c.names()} - {"opdeck"}
        yield Finding("plugins", "ok", ", ".join(sorted(origins)) or "none installed")
