"""How many threads the CPU kernels use."""

import math
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from .builds import machine

_MOST_THREADS = 1024  # OpenMP ends the process if it cannot start a thread.
_WORK_PER_THREAD = 1 << 15  # Elements; about the 10 us that waking a thread takes.


def _cgroup_quota(root: Path, membership: Path) -> float:
    """Return the tightest CPU quota, in cores, of this process's cgroups (v1 or v2)."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            own = Path(group.lstrip("/"))
            for folder in (root / controllers / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    quota, period = map(
                        int, " ".join((folder / f).read_text() for f in files).split()
                    )
                    quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def _from_environment() -> int | None:
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else None


class _State(threading.local):
    # OpenMP keeps a limit for each thread. One that differs from what we last saw there is the work
    # of threadpoolctl or the like, and wins.
    expected_limit: int = _from_environment() or machine.processor_count()


_state = _State()
_cores = min(
    machine.processor_count(), _cgroup_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
)
_count: int = _from_environment() or math.ceil(_cores)
_single: bool = not machine.HAS_OPENMP
_forced: ContextVar[int | None] = ContextVar("opdeck.forced_threads", default=None)


def get_num_threads() -> int:
    """Return how many threads a large CPU call from this thread would use."""
    if _single:
        return 1
    limit: int = machine.thread_limit()
    return min(_count if limit == _state.expected_limit else limit, _MOST_THREADS)


def set_num_threads(n: int) -> None:
    """Set how many threads CPU kernels may use, from 1 to 1024. Results do not depend on it.

    The default is `OMP_NUM_THREADS`, or else the cores that the process may use. A build without
    OpenMP, and a forked child, always use one.
    """
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: n is {n!r}, but must be an integer")
    if not 1 <= n <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, but must be from 1 to {_MOST_THREADS}")
    _count = _state.expected_limit = operator.index(n)
    machine.set_thread_limit(_count)


def threads_for(work: int) -> int:
    """Return how many threads to use on about `work` elements."""
    if (forced := _forced.get()) and not _single:
        return forced
    return 1 if work < 2 * _WORK_PER_THREAD else min(get_num_threads(), work // _WORK_PER_THREAD)


@contextmanager
def forcing(count: int) -> Iterator[None]:
    """Set the count for a block, and make built-in kernels use it however small their inputs."""
    global _count
    # set_num_threads could not undo this: it would make threadpoolctl's passing limit last.
    before = _count, _state.expected_limit, machine.thread_limit()
    set_num_threads(count)
    token = _forced.set(count)
    try:
        yield
    finally:
        _forced.reset(token)
        _count, _state.expected_limit, limit = before
        machine.set_thread_limit(limit)


def _stay_single() -> None:
    # A forked child has none of its parent's threads, and libgomp would wait for them for ever.
    global _single
    _single = True


os.register_at_fork(after_in_child=_stay_single)
