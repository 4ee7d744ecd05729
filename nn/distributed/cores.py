"""Ranks on one machine share its cores."""

import math
import os
from collections.abc import Sequence
from fractions import Fraction

import ag
from ag.backend import usable_cores


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_of_cores(own: set[int], on_machine: Sequence[set[int]]) -> int:
    """Each core counts in equal parts for the ranks that may run on it. `on_machine` includes `own`."""
    return max(math.floor(sum(Fraction(1, sum(core in each for each in on_machine)) for core in own)), 1)


def limit_threads(cores: int, ranks_on_machine: int) -> None:
    """Keeps one call within this rank's cores, unless `OMP_NUM_THREADS` says otherwise."""
    if os.environ.get("OMP_NUM_THREADS"):
        return
    if (quota := usable_cores()) < len(allowed_cores()):  # The container's, which its ranks share.
        cores = min(cores, max(quota // ranks_on_machine, 1))
    ag.set_num_threads(min(ag.get_num_threads(), cores))
