"""The time that the kernels take to compile, and the wheel's size."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ..harness import MEGABYTE, Cost

_ROOT = Path(__file__).parents[2]
_SLOWEST_FILE = "pyx/pooling/pool.pyx"


def _time_wheel(source: Path, builds: str) -> float:
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "."]
    environment = os.environ | {"OPDECK_BUILDS": builds}
    start = time.perf_counter()
    subprocess.run(command, cwd=source, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def build() -> Iterator[Cost]:
    """Build wheels in a copy of the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        shutil.copytree(_ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        yield Cost("A clean build for this machine alone", _time_wheel(source, "native"), "s")
        (source / _SLOWEST_FILE).touch()
        what = f"That build again, after editing `{_SLOWEST_FILE}`, the slowest file"
        yield Cost(what, _time_wheel(source, "native"), "s")
        shutil.rmtree(source / "build")
        yield Cost("A clean build for every instruction set", _time_wheel(source, ""), "s")
        (wheel,) = source.glob("*.whl")
        yield Cost("The wheel", wheel.stat().st_size / MEGABYTE, "MB")
