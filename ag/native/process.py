"""The memory that all kernels of a process share. Each group of fields has a cache line of its own."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Annotated

from ag.native.structs import NEW_LINE, Array, Struct

MOST_JOBS, MOST_THREADS = 16, 1024
FORK_DEPTH_SHIFT = 56


class JobSlot(Struct):
    """A job that other threads may help with: see `work_sharing`."""

    is_taken: Annotated[int, NEW_LINE]
    kernel: int
    job: int
    float_mode: int
    open_parts: int  # A range, with its start in the low half and its end in the high half.
    finished: int  # The number of parts that have returned.
    total: int  # The sum of what they have returned.


class Worker(Struct):
    """A thread of the `pool`."""

    state: int
    lock: int  # It sleeps on this, and whoever wakes it releases it.


class Process(Struct):
    gil_holder: int  # See `gil`.
    native_callers: int
    native_sections: Annotated[int, NEW_LINE]  # See `critical`.
    is_forking: int
    reserved_cores: Annotated[int, NEW_LINE]  # See `pool`.
    slots: Annotated[Array[JobSlot], MOST_JOBS, NEW_LINE]
    workers: Annotated[Array[Worker], MOST_THREADS]

    # A forked child keeps the fields from here on.
    fork_depth: Annotated[int, NEW_LINE]  # The forks since the first process, shifted to the top byte.
    malloc: int  # The function that kernels allocate with. Tests put one here that fails.
    threads: int  # See `pool`.
    wake_workers: int  # The routine that does so, or 0 until a job is large enough to need them.
    scratch_key: int  # The `pthread_key_t` of each thread's memory: see `scratch`.


_libc = ctypes.PyDLL(None)
PROCESS = Process.new(malloc=ctypes.cast(_libc.malloc, ctypes.c_void_p).value)
_key = ctypes.c_int64()
if _failure := _libc.pthread_key_create(ctypes.byref(_key), _libc.free):
    raise OSError(_failure, os.strerror(_failure))
PROCESS.scratch_key = _key.value

# The system's thread, as kernels name it. gevent replaces `get_ident` with a function that names the greenlet.
thread_ident: Callable[[], int] = (
    threading.get_ident
    if threading.get_ident.__module__ == "_thread"
    else ctypes.PYFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))
)


def _after_fork_in_child() -> None:
    """The threads that used the memory are gone."""
    depth = (PROCESS.fork_depth >> FORK_DEPTH_SHIFT) + 1
    ctypes.memset(PROCESS.address, 0, Process.offset_of("fork_depth"))
    PROCESS.fork_depth = depth % 128 << FORK_DEPTH_SHIFT


os.register_at_fork(after_in_child=_after_fork_in_child)
