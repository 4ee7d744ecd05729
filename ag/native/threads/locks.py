"""Locks in one word of memory, which compiled code takes without the GIL. A held lock names its thread.

The name includes the process's fork depth. So a forked child sees that the holder is gone, and takes the lock over.
"""

from ag.native.jit.intrinsics import (
    Pointer,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    process_words,
    thread_id,
)
from ag.native.process import FORK_DEPTH, FORK_DEPTH_SHIFT, FORKING, NATIVE_SECTIONS, WORDS, thread_ident
from ag.native.threads.work_sharing import help_or_pause, pause


def holder_name() -> int:
    """In Python code: what a lock contains while this thread holds it."""
    return thread_ident() | WORDS[FORK_DEPTH]


def try_lock(lock: Pointer) -> bool:
    holder, depth = atomic_load(lock), process_words()[FORK_DEPTH]
    free = (holder == 0) | ((holder ^ depth) >> FORK_DEPTH_SHIFT != 0)
    return free and compare_and_swap(lock, holder, thread_id() | depth)


def is_mine(lock: Pointer) -> bool:
    return atomic_load(lock) == thread_id() | process_words()[FORK_DEPTH]


def acquire(lock: Pointer) -> None:
    attempt = 0
    while not try_lock(lock):
        attempt = help_or_pause(attempt)


def release(lock: Pointer) -> None:
    atomic_store(lock, 0)


def enter_critical() -> None:
    """Holds off `fork` until `leave_critical`, as `critical` does for Python code."""
    words = process_words()
    atomic_add(words + NATIVE_SECTIONS, 1)
    while atomic_load(words + FORKING):
        leave_critical()
        pause(1 << 20)
        atomic_add(words + NATIVE_SECTIONS, 1)


def leave_critical() -> None:
    atomic_add(process_words() + NATIVE_SECTIONS, -1)
