"""Locks in one word of memory, which compiled code takes without the GIL. A held lock names its thread."""

from ag.native.intrinsics import Pointer, atomic_load, atomic_store, compare_and_swap, thread_id
from ag.native.waiting import help_or_pause


def try_lock(lock: Pointer) -> bool:
    return atomic_load(lock) == 0 and compare_and_swap(lock, 0, thread_id())


def is_mine(lock: Pointer) -> bool:
    return atomic_load(lock) == thread_id()


def acquire(lock: Pointer) -> None:
    attempt = 0
    while not try_lock(lock):
        attempt = help_or_pause(attempt)


def release(lock: Pointer) -> None:
    atomic_store(lock, 0)
