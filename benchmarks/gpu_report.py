"""Runs the conformance kit and the benchmarks on a GPU, into one Markdown file."""

import argparse
import contextlib
import dataclasses
import io
import multiprocessing
import queue
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import opdeck
from opdeck import cli, testing
from opdeck.core.arrays import require_gpu

Step = tuple[str, Callable[[], str]]

_TOTAL_SECONDS = 400  # Leaves time, of eight minutes, to build opdeck first.
_STEP_SECONDS = 90
_MOST_WORKERS = 8


def _doctor() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        cli.main(["doctor"])
    return f"# opdeck on a GPU\n\n```text\n{text.getvalue()}```\n\n## Conformance\n"


def _check(name: str) -> str:
    return f"- {name}: {testing.check(name, 'cupy').passed} cases pass"


def _benchmark(family: str, number: int) -> str:
    from . import device, report
    from .families import FAMILIES
    from .harness import measure

    device.use_gpu()
    group = FAMILIES[family][number]
    # PyTorch checks no index on the host either.
    with opdeck.registry.unchecked():
        return "\n".join(report.timing_rows(group, [measure(case) for case in group.cases()]))


def _backward_memory() -> str:
    """Compare the box head's backward pass with torchvision's deterministic one."""
    import cupy
    import torch
    from torchvision.ops import roi_align

    from . import device
    from .peers import torch_backward
    from .roi import HEADS

    device.use_gpu()
    head = dataclasses.replace(HEADS[0])
    y, pullback = opdeck.ops.roi_average_align.vjp(*head.arrays, **head.options, sampling_ratio=2)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        pullback(y)
    torch.use_deterministic_algorithms(True)
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch_backward(head.torchvision(roi_align, sampling_ratio=2), [head.arrays[0]], y)()
    finally:
        torch.use_deterministic_algorithms(False)
    ours, theirs = pool.total_bytes() + y.nbytes, torch.cuda.max_memory_allocated() - before
    return (
        f"\nThe box head, forward and backward, takes {ours / 1e6:.0f} MB, and torchvision's "
        f"deterministic version {theirs / 1e6:.0f} MB."
    )


def _conformance() -> Iterator[Step]:
    yield "opdeck doctor", _doctor
    yield from ((name, partial(_check, name)) for name in opdeck.ops.__all__)


def _timings() -> Iterator[Step]:
    """Yield the groups of the usual work first, in case time runs out."""
    from .families import FAMILIES
    from .report import TIMING_HEADER

    yield "the table", partial(str, f"\n## Speed\n\nTimes are in ms.\n\n{TIMING_HEADER}")
    numbered = [(g, family, n) for family, groups in FAMILIES.items() for n, g in enumerate(groups)]
    for group, family, number in sorted(numbered, key=lambda entry: not entry[0].main):
        yield group.title, partial(_benchmark, family, number)
    yield "the memory of a repeatable backward pass", _backward_memory


def run_steps(steps: Iterable[Step], file: TextIO, workers: int, seconds: float) -> int:
    """Write each step's text to `file` as it comes, and return how many steps failed.

    They run in processes, each replaced after a failure, since a CUDA error spoils its process.
    """
    deadline = time.monotonic() + seconds
    new_worker = partial(multiprocessing.get_context("spawn").Pool, 1)
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(new_worker())

    def attempt(step: Step) -> tuple[str, bool]:
        allowed = min(deadline - time.monotonic(), _STEP_SECONDS)
        if allowed <= 0:
            return f"- **{step[0]} was not run**: the report's time is up", True
        worker = idle.get()
        try:
            return worker.apply_async(step[1]).get(allowed), False
        except Exception as error:
            worker.terminate()
            worker = new_worker()
            return f"- **{step[0]} failed**: {type(error).__name__}: {error}", True
        finally:
            idle.put(worker)

    failures = 0
    with ThreadPoolExecutor(workers) as threads:
        for text, failed in threads.map(attempt, steps):
            failures += failed
            print(text, file=file, flush=True)
            print(text, flush=True)
    while not idle.empty():
        idle.get().terminate()
    return failures


def main() -> None:
    """Write the report, and exit with 1 if any part of it failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("gpu-report.md"))
    path = parser.parse_args().path
    try:
        require_gpu()
    except opdeck.DispatchError as error:
        sys.exit(str(error))
    start = time.monotonic()
    with path.open("w") as file:
        # The kit's time goes on compiling, which the host's cores can share. Timings run alone.
        workers = min(opdeck.get_num_threads(), _MOST_WORKERS)
        failures = run_steps(_conformance(), file, workers, _TOTAL_SECONDS / 2)
        failures += run_steps(_timings(), file, 1, start + _TOTAL_SECONDS - time.monotonic())
    print(f"\nWrote {path}; {failures} steps failed.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
