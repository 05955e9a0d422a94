"""How many threads the CPU kernels use. The pool itself is pyx/runtime/thread_pool.h."""

import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..core.backend import backends
from .builds import runtime
from .cores import usable_cores

_MOST_THREADS = 1024
_WORK_PER_THREAD = 1 << 15  # Elements; about the 10 us that waking a thread takes.


def _from_environment() -> int | None:
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else None


class _ThisThread(threading.local):
    limit: int | None = None
    """What threadpoolctl has set. Like OpenMP's, it holds for the thread that set it."""


_count = _from_environment() or usable_cores()
_this_thread = _ThisThread()
_forced: ContextVar[int | None] = ContextVar("opdeck.forced_threads", default=None)


def get_num_threads() -> int:
    """Return how many threads a large CPU call from this thread would use."""
    return min(_this_thread.limit or _count, _MOST_THREADS) if runtime.HAS_THREADS else 1


def set_num_threads(n: int) -> None:
    """Set how many threads CPU kernels may use, from 1 to 1024. Results do not depend on it.

    The default is `OMP_NUM_THREADS`, or else the cores that the process may use. A build without
    threads always uses one.
    """
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: n is {n!r}, but must be an integer")
    if not 1 <= n <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, but must be from 1 to {_MOST_THREADS}")
    _count, _this_thread.limit = operator.index(n), None


def limit_this_thread(n: int) -> None:
    """Override the count for calls from this thread. The count itself lifts the limit."""
    _this_thread.limit = None if n == _count else max(operator.index(n), 1)


def threads_for(work: int) -> int:
    """Return how many threads to use on about `work` elements."""
    if forced := _forced.get():
        return forced
    return 1 if work < 2 * _WORK_PER_THREAD else min(get_num_threads(), work // _WORK_PER_THREAD)


@contextmanager
def unlimited() -> Iterator[None]:
    """Let `threads_for` give, for a block, as many threads as the work could use."""
    before, _this_thread.limit = _this_thread.limit, _MOST_THREADS
    try:
        yield
    finally:
        _this_thread.limit = before


@contextmanager
def forcing(count: int) -> Iterator[None]:
    """Set the count for a block, and make built-in kernels use it however small their inputs."""
    global _count
    before = _count, _this_thread.limit
    set_num_threads(count)
    token = _forced.set(count)
    backends.changed()  # A plan for a small call can have one thread built in.
    try:
        yield
    finally:
        _forced.reset(token)
        _count, _this_thread.limit = before
        backends.changed()
