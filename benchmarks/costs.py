"""What opdeck costs apart from its kernels' time: calls, start-up, size, building and memory."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from opdeck import ops

from . import pooling, roi
from .device import random
from .families import FAMILIES
from .harness import Call, as_arrays, time_interleaved

ROOT = Path(__file__).parent.parent
MEGABYTE = 1e6


class Cost(NamedTuple):
    """A figure, and the most that it should be."""

    what: str
    value: float
    limit: float
    unit: str


def _tiny_call() -> Iterator[Cost]:
    x = np.ones((1, 1, 4, 4), np.float32)
    tensor, repeats = torch.from_numpy(x), 1000

    def ours() -> None:
        for _ in range(repeats):
            ops.max_pool(x, kernel_size=2)

    def theirs() -> None:
        for _ in range(repeats):
            torch.nn.functional.max_pool2d(tensor, 2)

    times = time_interleaved({"ours": ours, "theirs": theirs})
    micro = 1e6 / repeats
    what = "`max_pool` on 4x4; the limit is twice PyTorch's time"
    yield Cost(what, times["ours"] * micro, 2 * times["theirs"] * micro, "us")


def _start_up() -> Iterator[Cost]:
    def python(code: str) -> Call:
        # Both sides start from bytecode, as they do once installed.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        return partial(subprocess.run, [sys.executable, "-c", code], check=True, env=environment)

    first_call = "import opdeck; opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)"
    calls = {"bare": python("pass"), "numpy": python("import numpy"), "ours": python(first_call)}
    times = time_interleaved(calls)
    numpy, ours = (1e3 * (times[name] - times["bare"]) for name in ("numpy", "ours"))
    yield Cost(
        "`import opdeck` and a first call; the limit is twice NumPy's import", ours, 2 * numpy, "ms"
    )


def _taking_turns() -> Iterator[Cost]:
    """Threads that still spin for one library would hold up the other's."""
    x = random((4, 64, 112, 112))
    tensor = torch.from_numpy(x)
    calls = {"ours": partial(ops.max_pool, x, kernel_size=2), "theirs": tensor.sigmoid}
    times = time_interleaved(calls | {"both": lambda: [call() for call in calls.values()]})
    ratio = times["both"] / (times["ours"] + times["theirs"])
    yield Cost(
        "opdeck and PyTorch taking turns, over the sum of their times alone", ratio, 1.5, "x"
    )


def _build() -> Iterator[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
        start = time.perf_counter()
        subprocess.run([*command, "-w", folder, source], check=True, capture_output=True)
        yield Cost("A clean build", time.perf_counter() - start, 240, "s")
        (wheel,) = Path(folder).glob("*.whl")
        yield Cost("The wheel", wheel.stat().st_size / MEGABYTE, 10, "MB")


def _scratch() -> Iterator[Cost]:
    """Kernels take their scratch from NumPy, so tracemalloc sees all of it."""
    most = 0
    for group in (group for groups in FAMILIES.values() for group in groups if group.target):
        for case in group.cases():
            tracemalloc.start()
            results = as_arrays(case.ours())
            most = max(most, tracemalloc.get_traced_memory()[1] - sum(r.nbytes for r in results))
            tracemalloc.stop()
    yield Cost("The most memory beyond inputs and outputs", most / MEGABYTE, 64, "MB")


def _scaling() -> Iterator[Cost]:
    def align(count: int) -> Call:
        head = replace(roi.HEADS[0], count=count)
        return partial(ops.roi_average_align, *head.arrays, **head.options, sampling_ratio=2)

    def pool(batch: int) -> Call:
        layer = pooling.LAYERS[1]
        x = random((batch, *layer.shape[1:]))
        return partial(ops.max_pool, x, **layer.window, return_indices=True)

    for what, call, size in [("box head's boxes", align, 1000), ("SegNet's batch", pool, 2)]:
        times = time_interleaved({"once": call(size), "tenfold": call(10 * size)})
        yield Cost(f"Time for ten times the {what}", times["tenfold"] / times["once"], 12, "x")


def measure_costs() -> Iterator[Cost]:
    """Measure every cost."""
    for measure in (_tiny_call, _start_up, _scratch, _scaling, _taking_turns, _build):
        yield from measure()
