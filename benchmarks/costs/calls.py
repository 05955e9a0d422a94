"""The time that a call, and the first call, take outside the kernel."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from opdeck import ops

from ..harness import Call, Cost, time_interleaved


def tiny_call() -> Iterator[Cost]:
    """Time a call with next to no work."""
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
    yield Cost("`max_pool` on 4x4", times["ours"] * micro, "us")
    yield Cost("The same in PyTorch", times["theirs"] * micro, "us")


def new_shapes() -> Iterator[Cost]:
    """Time calls that find no plan, as a detector's do when the number of boxes changes."""
    boxes, images = np.ones((32, 4), np.float32), np.zeros(32, np.int64)
    maps = [np.ones((1, 1, 4, width), np.float32) for width in range(4, 260)]
    calls = [(x, boxes[:count], images[:count]) for x in maps for count in range(1, 33)]
    unseen = itertools.cycle(calls)  # Far more than the cache of plans holds.

    def ours() -> None:
        for arrays in itertools.islice(unseen, 128):
            ops.roi_average_align(*arrays, output_size=1, sampling_ratio=1)

    time = time_interleaved({"ours": ours})["ours"] / 128
    yield Cost("`roi_average_align` on tiny arrays of shapes not seen before", time * 1e6, "us")


def start_up() -> Iterator[Cost]:
    """Time a new interpreter."""

    def python(code: str) -> Call:
        # Both sides start from bytecode, as they do once installed.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        return partial(subprocess.run, [sys.executable, "-c", code], check=True, env=environment)

    first_call = "import opdeck; opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)"
    calls = {"bare": python("pass"), "numpy": python("import numpy"), "ours": python(first_call)}
    times = time_interleaved(calls)
    numpy, ours = (1e3 * (times[name] - times["bare"]) for name in ("numpy", "ours"))
    yield Cost("`import opdeck` and a first call, NumPy's import included", ours, "ms")
    yield Cost("`import numpy` alone", numpy, "ms")
