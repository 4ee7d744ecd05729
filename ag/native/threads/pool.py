"""The threads that run parts of large operators, and the number of cores that they may fill.

Workers are native threads that never touch Python. Each starts when a job first has use for it, which is also how a
forked child gets its own. A worker works only on a core that the process's own threads leave free.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    atomic_load,
    atomic_store,
    call_c,
    compare_and_swap,
    instruction,
    process_words,
    stack_words,
)
from ag.native.jit.scratch import reserve_scratch
from ag.native.process import CALLERS, GIL_HOLDER, MOST_THREADS, RESERVED, THREADS, WAKER, WORDS, WORKERS
from ag.native.threads.cores import usable_cores
from ag.native.threads.work_sharing import help_or_pause

# A worker's first word is its state. Its second is the lock that it sleeps on, which whoever wakes it releases.
_UNSTARTED, _AWAKE, _ASLEEP = range(3)
_PATIENCE = 1500  # Attempts to find a job before a worker sleeps: about a millisecond.

_I32, _I64 = ir.IntType(32), ir.IntType(64)

WORDS[THREADS] = min(usable_cores(), MOST_THREADS)
_wanted = False  # Whether anything large enough to be split has been planned.
_reservations: dict[object, int] = {}


def get_num_threads() -> int:
    """The number of cores that one call may use."""
    return WORDS[THREADS]


def set_num_threads(n: int) -> None:
    """Sets the number of cores that one call may use, for the whole process. Results do not depend on it.

    The default is `OMP_NUM_THREADS` if that is set, and otherwise what the process's affinity and its control
    group's quota allow. Threads that compute at the same time, such as a Trainer's, share these cores.
    """
    if not 1 <= operator.index(n) <= MOST_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {MOST_THREADS}, got {n}")
    WORDS[THREADS] = operator.index(n)
    if _wanted:
        enable()


def enable() -> None:
    """Call this before running a kernel with much work to split. A small program never compiles the pool."""
    global _wanted
    _wanted = True
    if not WORDS[WAKER] and WORDS[THREADS] > 1:
        WORDS[WAKER] = _wake.address()


@contextlib.contextmanager
def reserved(threads: int) -> Iterator[None]:
    """Keeps the pool off the cores of so many threads, even at moments when those are not in native code."""
    key = object()
    try:
        _reservations[key] = threads
        WORDS[RESERVED] = sum(_reservations.values())
        yield
    finally:
        _reservations.pop(key, None)
        WORDS[RESERVED] = sum(_reservations.values())


def spare_cores() -> int:
    """In a kernel: how many workers may run just now."""
    words = process_words()
    busy = atomic_load(words + CALLERS) + (atomic_load(words + GIL_HOLDER) != 0)
    return max(words[THREADS] - max(busy, words[RESERVED], 1), 0)


# Python's plain locks need no GIL, may be released by any thread, and exist on every system.


@instruction(types.int64)
def _new_lock(builder: Any) -> Any:
    return call_c(builder, "PyThread_allocate_lock", _I64)


@instruction(types.none)
def _acquire(builder: Any, lock: Any) -> None:
    call_c(builder, "PyThread_acquire_lock", _I32, lock, _I32(1))


@instruction(types.none)
def _release(builder: Any, lock: Any) -> None:
    call_c(builder, "PyThread_release_lock", ir.VoidType(), lock)


@instruction(types.none)
def _start_thread(builder: Any, handle: Any, function: Any, argument: Any) -> None:
    call_c(builder, "pthread_create", _I32, handle, _I64(0), function, argument)


@Linked
def _work(number: int) -> None:
    worker = process_words() + (WORKERS + 2 * number)
    worker[1] = _new_lock() if reserve_scratch() else 0
    if worker[1]:
        _acquire(worker[1])
    while worker[1]:
        attempt = 0
        while attempt < _PATIENCE and number < spare_cores():
            attempt = help_or_pause(attempt)
        # It may miss a job that comes just now. The owner then runs all parts, and the next job wakes it.
        atomic_store(worker, _ASLEEP)
        _acquire(worker[1])


_work_address = _work.pointer()


@Linked
def _wake(wanted: int) -> None:
    """A worker that the system refuses to start counts as awake, and is not asked for again."""
    for number in range(min(wanted, spare_cores())):
        worker = process_words() + (WORKERS + 2 * number)
        state = atomic_load(worker)
        if state != _AWAKE and compare_and_swap(worker, state, _AWAKE):
            if state == _ASLEEP:
                _release(worker[1])
            else:
                _start_thread(stack_words(), _work_address(), number)
