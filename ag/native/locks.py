"""Locks in one word of memory, which compiled code takes without the GIL. A held lock names its thread."""

from ag.native.intrinsics import (
    Pointer,
    atomic_load,
    atomic_store,
    compare_and_swap,
    sleep,
    spin,
    thread_id,
    yield_core,
)


def back_off(attempt: int) -> None:
    """Most waits last microseconds, less than it takes to wake a sleeper. Longer ones give up the core."""
    if attempt < 200:
        spin()
    elif attempt < 4000:
        yield_core()
    else:
        sleep(100)


def try_lock(lock: Pointer) -> bool:
    return atomic_load(lock) == 0 and compare_and_swap(lock, 0, thread_id())


def is_mine(lock: Pointer) -> bool:
    return atomic_load(lock) == thread_id()


def acquire(lock: Pointer) -> None:
    attempt = 0
    while not try_lock(lock):
        back_off(attempt)
        attempt += 1


def release(lock: Pointer) -> None:
    atomic_store(lock, 0)
