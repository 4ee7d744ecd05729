"""How many cores the process may use."""

import contextlib
import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """`OMP_NUM_THREADS` if it is set, and otherwise what the affinity mask and a container's quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # Later numbers are for nested loops.
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # Without a quota, version 2 says "max" and version 1 -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
