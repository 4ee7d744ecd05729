"""How many cores the process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """`OMP_NUM_THREADS` if it is set, and otherwise what the affinity mask and the CPU quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # Later numbers are for nested loops.
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


def _own_groups() -> dict[str, str]:
    """The process's control group for each controller. That of version 2 has the empty name."""
    try:
        lines = [line.split(":", 2) for line in OWN_GROUPS.read_text(errors="surrogateescape").splitlines()]
    except OSError:
        return {}
    return {name: group for _, controllers, group in lines for name in controllers.split(",")}


def _quotas() -> Iterator[int]:
    """The limits, in cores, of the process's control group and of the groups above it."""
    groups = _own_groups()
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        # A container may have its own group at the top of the mount. The folders below are missing then.
        own = Path(groups.get(controller, "").lstrip("/"))
        for folder in (CGROUP / controller / group for group in (own, *own.parents)):
            # Without a quota, version 2 says "max" and version 1 -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)
