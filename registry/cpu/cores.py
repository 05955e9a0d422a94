"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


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


def usable_cores() -> int:
    """Count the cores in the affinity mask or, if that is fewer, in the cgroups' quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return math.ceil(min(allowed or 1, quota))
