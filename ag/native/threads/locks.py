"""Locks in one word of memory, which compiled code takes without the GIL. A held lock names its thread.

The name includes the process's fork depth. So a forked child sees that the holder is gone, and takes the lock over.
"""

from ag.native.jit.intrinsics import (
    Pointer,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    this_process,
    thread_id,
)
from ag.native.process import FORK_DEPTH_SHIFT, PROCESS, thread_ident
from ag.native.threads.work_sharing import help_or_pause, pause


def holder_name() -> int:
    """In Python code: what a lock contains while this thread holds it."""
    return thread_ident() | PROCESS.fork_depth


def try_lock(lock: Pointer) -> bool:
    holder, depth = atomic_load(lock), this_process().fork_depth
    free = (holder == 0) | ((holder ^ depth) >> FORK_DEPTH_SHIFT != 0)
    return free and compare_and_swap(lock, holder, thread_id() | depth)


def is_mine(lock: Pointer) -> bool:
    return atomic_load(lock) == thread_id() | this_process().fork_depth


def acquire(lock: Pointer) -> None:
    attempt = 0
    while not try_lock(lock):
        attempt = help_or_pause(attempt)


def release(lock: Pointer) -> None:
    atomic_store(lock, 0)


def enter_critical() -> None:
    """Holds off `fork` until `leave_critical`, as `critical` does for Python code."""
    process = this_process()
    atomic_add(process.ref.native_sections, 1)
    while atomic_load(process.ref.is_forking):
        leave_critical()
        pause(1 << 20)
        atomic_add(process.ref.native_sections, 1)


def leave_critical() -> None:
    atomic_add(this_process().ref.native_sections, -1)
