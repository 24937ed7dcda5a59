"""How many threads the kernels may use."""

import os
from contextlib import suppress
from pathlib import Path

import numba

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def thread_count() -> int:
    """The user's figure, or else the cores that affinity and quota leave."""
    if "NUMBA_NUM_THREADS" in os.environ:
        return numba.config.NUMBA_NUM_THREADS
    # Rounded down: a thread that the quota stops in mid-task holds up the others.
    return max(int(min([len(os.sched_getaffinity(0)), *_quotas()])), 1)


def _quotas() -> list[float]:
    """In cores, of this process's control groups and their ancestors."""
    quotas = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # Version 2.
                root, files = _CGROUPS, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # Absent, or "max".
                    text = " ".join((root / folder / name).read_text() for name in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        quotas.append(quota / period)
    return quotas
