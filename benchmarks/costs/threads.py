"""How the thread pool fares when others want the cores, and how soon it stops."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np
import torch

import opdeck
from opdeck import ops

from ..device import random
from ..harness import Call, Cost, time_interleaved

_SHORT_CALL = (1, 16, 160, 160)  # For `relu`: about 100 us on one thread.
_BUSY_LOOP = "print(flush=True)\nwhile True: pass"
_SECOND_OPDECK = f"""
import numpy, opdeck
x = numpy.ones({_SHORT_CALL}, numpy.float32)
print(flush=True)
while True: opdeck.ops.relu(x)
"""


@contextmanager
def _beside(source: str) -> Iterator[None]:
    """Keep another interpreter running, from the time that it prints a line."""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _slowdown(between: Call = lambda: None) -> float:
    """Return a short call's mean time on two threads over that on one.

    A median would hide the few calls that wait for a whole time slice.
    """
    x, before = random(_SHORT_CALL), opdeck.get_num_threads()
    times: dict[int, list[float]] = {1: [], 2: []}
    for count in [1, 2] * 5:
        opdeck.set_num_threads(count)
        for _ in range(500):
            between()
            start = time.perf_counter()
            ops.relu(x)
            times[count].append(time.perf_counter() - start)
    opdeck.set_num_threads(before)
    return statistics.mean(times[2]) / statistics.mean(times[1])


def busy_cores() -> Iterator[Cost]:
    """Time a short call while something else wants the cores."""
    what = "A short `relu` on two threads over one thread's mean, {}"
    yield Cost(what.format("on an idle machine"), _slowdown(), "x")
    with ExitStack() as loops:
        for _ in range(os.cpu_count() or 1):
            loops.enter_context(_beside(_BUSY_LOOP))
        yield Cost(what.format("with a busy loop on each core"), _slowdown(), "x")
    with _beside(_SECOND_OPDECK):
        yield Cost(what.format("beside a second process that does the same"), _slowdown(), "x")
    matrix = random((256, 256))
    slowdown = _slowdown(lambda: matrix @ matrix)
    yield Cost(what.format("with NumPy's 256x256 `A @ A` between calls"), slowdown, "x")


def taking_turns() -> Iterator[Cost]:
    """Threads that still spin for one library would hold up the other's."""
    x = random((4, 64, 112, 112))
    tensor = torch.from_numpy(x)
    calls = {"ours": partial(ops.max_pool, x, kernel_size=2), "theirs": tensor.sigmoid}
    times = time_interleaved(calls | {"both": lambda: [call() for call in calls.values()]})
    ratio = times["both"] / (times["ours"] + times["theirs"])
    yield Cost("opdeck and PyTorch taking turns, over the sum of their times alone", ratio, "x")


def interruption() -> Iterator[Cost]:
    """Interrupt calls that would take minutes, each a second after it starts."""
    signals = np.ones((1, 1, 4 * 10**6), np.float32)
    spokes = np.linspace([0, 0, 1e6, 1, 0], [0, 0, 1e6, 1, 180], 10**5)  # All cross, and all stay.
    calls = [
        partial(ops.conv, signals, signals[..., : 10**6]),
        partial(ops.max_pool, signals, kernel_size=10**6, stride=1, return_indices=True),
        partial(ops.nms, spokes, spokes[:, 4], iou_threshold=0.99, box_format="cxcywhr"),
        partial(ops.ctc_loss, signals.reshape(-1, 1, 2), np.ones((1, 10**5), int)),
    ]
    waits, before = [], signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in calls:
        signal.alarm(1)
        sent = time.perf_counter() + 1
        with suppress(KeyboardInterrupt):
            call()
            signal.alarm(0)
            raise AssertionError(f"{call.func} finished before it could be interrupted")
        waits.append(time.perf_counter() - sent)
    signal.signal(signal.SIGALRM, before)
    what = "The longest wait after Ctrl-C, in `conv`, `max_pool`, `nms` and `ctc_loss`"
    yield Cost(what, 1e3 * max(waits), "ms")
