"""What the commands share: choosing ops, timing, progress and tables."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from ..core.backend import backends
from ..core.dispatch import loadable_backends, obstacle
from ..core.errors import PluginError
from ..core.op import Op, ops


def backends_of(op: Op[..., Any]) -> list[str]:
    """Name the back ends that have a kernel for an op."""
    return [b.name for b in loadable_backends() if not obstacle(b, op._definition, b.device)]


def chosen_ops(names: Sequence[str], backend: str | None) -> list[str]:
    """Return the ops named, or else all that `backend` has, a backward op going with its op."""
    if backend:
        backends.find(backend)
    if names:
        return list(names)

    def is_wanted(name: str) -> bool:
        try:
            op = ops.find(name)
        except PluginError:
            return backend is None  # So that its failure is reported.
        return backend is None or backend in backends_of(op)

    wanted = [name for name in ops.names() if is_wanted(name)]
    if not wanted:
        raise ValueError(f"{backend} has no kernel for any op")
    return [name for name in wanted if name not in (f"{other}_backward" for other in wanted)]


def with_progress(names: Sequence[str]) -> Iterator[str]:
    """Yield each name while a bar shows it, if standard error is a terminal."""
    with tqdm(names, unit="op", leave=False, disable=None) as bar:
        for name in bar:
            bar.set_description(name)
            yield name


def median_time(call: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    """Return a call's median time in seconds, after a warm-up. `wait` lets a GPU finish."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.1:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def timing_row(label: str, kernel: float, reference: float) -> list[str]:
    """Return the cells that compare a kernel's time with its reference's."""
    return [
        label,
        f"{kernel * 1e3:.3f} ms",
        f"{reference * 1e3:.1f} ms",
        f"{reference / kernel:.1f}x",
    ]


def print_table(rows: Sequence[Sequence[str]], align: str = "<") -> None:
    """Print rows in columns. The first column is flush left, and the others follow `align`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (f"{cell:{align}{width}}" for cell, width in zip(rest, widths[1:], strict=True))
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())
