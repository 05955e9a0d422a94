"""How a comparison is described and timed."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from opdeck.core.arrays import to_host

from . import device

Call = Callable[[], Any]

MEGABYTE = 1e6

_ROUNDS = 5
_BURST_SECONDS = 0.05
# Up to here a turn has three calls, so that its median is not the first, whose memory is cold.
_LONGEST_BURST = 0.4
# Longer than the peers' threads spin after a call.
_IDLE_SECONDS = 0.1


@dataclass
class Case:
    """One workload, as opdeck and each peer run it.

    Attributes:
        workload: Its name.
        ours: Calls opdeck.
        peers: Calls each peer. Their results must match ours.
        reads: The arrays that any implementation has to read, for the floor.
        stand_ins: Peers that are timed on the nearest op they have, and so give other results.
        tolerance: How far results may differ, as a share of the largest value.
    """

    workload: str
    ours: Call
    peers: dict[str, Call]
    reads: Sequence[Any]
    stand_ins: dict[str, Call] = field(default_factory=dict)
    tolerance: float = 1e-5


@dataclass
class Group:
    """Workloads of one op, which the geometric mean of their ratios sums up.

    Attributes:
        title: Its name.
        cases: Makes its workloads.
        main: Whether it is an op's usual work, and not one of its odd shapes.
    """

    title: str
    cases: Callable[[], Iterable[Case]]
    main: bool = True


@dataclass
class Timing:
    """A case's median times, in seconds."""

    workload: str
    ours: float
    peers: dict[str, float]
    floor: float | None = None
    stand_ins: Sequence[str] = ()

    @classmethod
    def of(cls, case: Case, times: dict[str, float]) -> "Timing":
        """Return the timing of a case, given the time of each of its `sides`."""
        peers = {name: times[name] for name in case.peers | case.stand_ins}
        return cls(case.workload, times["ours"], peers, times["floor"], list(case.stand_ins))

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.ours


class Cost(NamedTuple):
    """A figure that is no op's time."""

    what: str
    value: float
    unit: str


def _parts(result: Any) -> list[Any]:
    if isinstance(result, (tuple, list)):
        return [array for part in result if part is not None for array in _parts(part)]
    return [result]


def as_arrays(result: Any) -> list[Any]:
    """Flatten a result into NumPy arrays."""
    parts = _parts(result)
    return [to_host(a.detach().cpu() if isinstance(a, torch.Tensor) else a) for a in parts]


def time_interleaved(calls: dict[str, Call]) -> dict[str, float]:
    """Return each call's median time, over rounds in which each takes a turn on an idle machine."""
    seen: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_IDLE_SECONDS)
            burst: list[float] = []
            while sum(burst) < (_BURST_SECONDS if len(burst) >= 3 else _LONGEST_BURST):
                start = time.perf_counter()
                call()
                burst.append(time.perf_counter() - start)
            seen[name].append(statistics.median(burst))
    return {name: statistics.median(times) for name, times in seen.items()}


def compare(case: Case) -> None:
    """Require the peers' results to match ours. This also warms every side up."""
    results = as_arrays(case.ours())
    for name, peer in case.peers.items():
        for ours, theirs in zip(results, as_arrays(peer()), strict=True):
            allowed = case.tolerance * np.abs(ours).max() if ours.dtype.kind == "f" else 0
            if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= allowed:
                raise AssertionError(f"{case.workload}: opdeck and {name} give different results")
    for stand_in in case.stand_ins.values():
        stand_in()


def sides(case: Case) -> dict[str, Call]:
    """Return all that is timed: "ours", the "floor", and each peer."""
    floor = device.floor(case.reads, _parts(case.ours()))
    return {"ours": case.ours, "floor": floor} | case.peers | case.stand_ins


def measure(case: Case) -> Timing:
    """Compare the results, and then time the case on the CPU."""
    compare(case)
    return Timing.of(case, time_interleaved(sides(case)))
