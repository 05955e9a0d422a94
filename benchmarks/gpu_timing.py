"""Times a case on a GPU: as its caller sees it, and in its kernels alone."""

import re
import statistics
import time
import warnings
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from .harness import Call, Case, Timing, sides

_ROUNDS = 3
_BURST = 15
_LONGEST_BURST = 0.05  # Seconds.
_PROFILED_CALLS = 5


def _duration(call: Call) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _warmed(calls: dict[str, Call]) -> dict[str, Call]:
    for call in [*calls.values()] * 3:
        _duration(call)
    return calls


def time_calls(case: Case) -> Timing:
    """Return the median times from the start of a call until an idle card has finished it."""
    calls = _warmed(sides(case))
    seen: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * _ROUNDS:
        burst: list[float] = []
        while len(burst) < _BURST and sum(burst) < _LONGEST_BURST:
            burst.append(_duration(call))
        seen[name] += burst
    return Timing.of(case, {name: statistics.median(times) for name, times in seen.items()})


def _kernels_of(call: Call) -> Counter[str]:
    """Return the mean seconds that a call spends in each kernel, copies and fills included."""
    with warnings.catch_warnings(action="ignore"):
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(_PROFILED_CALLS):
                call()
            torch.cuda.synchronize()
        events = profiler.events()
    seconds: Counter[str] = Counter()
    for event in events:
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = re.sub(r"^void |\(anonymous namespace\)|[\w]*::", "", event.name)
            seconds[re.split(r"\W", name)[0][:32]] += event.device_time / 1e6 / _PROFILED_CALLS
    return seconds


def time_kernels(case: Case) -> tuple[Timing, Counter[str]]:
    """Return the times in the kernels, and how opdeck's divides among its own.

    The profiler slows later launches, so a process must have timed its calls before.
    """
    kernels = {name: _kernels_of(call) for name, call in _warmed(sides(case)).items()}
    return Timing.of(case, {name: each.total() for name, each in kernels.items()}), kernels["ours"]
