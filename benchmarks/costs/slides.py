"""One large image on a Dask cluster."""

import json
import subprocess
import sys
from collections.abc import Iterator

from ..harness import Cost


def slides() -> Iterator[Cost]:
    """Run `benchmarks.cluster` in a process of its own, so that no worker imports PyTorch."""
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.cluster"], text=True)
    yield from (Cost(*json.loads(line)) for line in printed.splitlines())
