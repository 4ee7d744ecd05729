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
    stack_words,
    this_process,
)
from ag.native.jit.scratch import reserve_scratch
from ag.native.process import MOST_THREADS, PROCESS
from ag.native.threads.cores import usable_cores
from ag.native.threads.work_sharing import help_or_pause

_UNSTARTED, _AWAKE, _ASLEEP = range(3)  # A worker's states.
_PATIENCE = 1500  # Attempts to find a job before a worker sleeps: about a millisecond.

_I32, _I64 = ir.IntType(32), ir.IntType(64)

PROCESS.threads = min(usable_cores(), MOST_THREADS)
_wanted = False  # Whether anything large enough to be split has been planned.
_reservations: dict[object, int] = {}


def get_num_threads() -> int:
    """The number of cores that one call may use."""
    return PROCESS.threads


def set_num_threads(n: int) -> None:
    """Sets the number of cores that one call may use, for the whole process. Results do not depend on it.

    The default is `OMP_NUM_THREADS` if that is set, and otherwise what the process's affinity and its control
    group's quota allow. Threads that compute at the same time, such as a Trainer's, share these cores.
    """
    if not 1 <= operator.index(n) <= MOST_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {MOST_THREADS}, got {n}")
    PROCESS.threads = operator.index(n)
    if _wanted:
        enable()


def enable() -> None:
    """Call this before running a kernel with much work to split. A small program never compiles the pool."""
    global _wanted
    _wanted = True
    if not PROCESS.wake_workers and PROCESS.threads > 1:
        PROCESS.wake_workers = _wake.address()


@contextlib.contextmanager
def reserved(threads: int) -> Iterator[None]:
    """Keeps the pool off the cores of so many threads, even at moments when those are not in native code."""
    key = object()
    try:
        _reservations[key] = threads
        PROCESS.reserved_cores = sum(_reservations.values())
        yield
    finally:
        _reservations.pop(key, None)
        PROCESS.reserved_cores = sum(_reservations.values())


def spare_cores() -> int:
    """In a kernel: how many workers may run just now."""
    process = this_process()
    busy = atomic_load(process.ref.native_callers) + (atomic_load(process.ref.gil_holder) != 0)
    return max(process.threads - max(busy, process.reserved_cores, 1), 0)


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
    worker = this_process().workers[number]
    worker.lock = _new_lock() if reserve_scratch() else 0
    if worker.lock:
        _acquire(worker.lock)
    while worker.lock:
        attempt = 0
        while attempt < _PATIENCE and number < spare_cores():
            attempt = help_or_pause(attempt)
        # It may miss a job that comes just now. The owner then runs all parts, and the next job wakes it.
        atomic_store(worker.ref.state, _ASLEEP)
        _acquire(worker.lock)


_work_address = _work.pointer()


@Linked
def _wake(wanted: int) -> None:
    """A worker that the system refuses to start counts as awake, and is not asked for again."""
    for number in range(min(wanted, spare_cores())):
        worker = this_process().workers[number]
        state = atomic_load(worker.ref.state)
        if state != _AWAKE and compare_and_swap(worker.ref.state, state, _AWAKE):
            if state == _ASLEEP:
                _release(worker.lock)
            else:
                _start_thread(stack_words(), _work_address(), number)
