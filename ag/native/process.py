"""The few words of memory that all kernels of a process share. Each group has a cache line of its own."""

import ctypes
import os
import threading
from collections.abc import Callable

from ag.native.memory import aligned_bytes

LINE = 8  # The words in a cache line.
MOST_JOBS, MOST_THREADS = 16, 1024

GIL_HOLDER, CALLERS = 0, 1  # See `gil`.
NATIVE_SECTIONS, FORKING = 8, 9  # See `critical`.
RESERVED = 16  # See `pool`.
JOB_SLOTS = 24  # A line for each job: see `work_sharing`.
WORKERS = JOB_SLOTS + MOST_JOBS * LINE  # Two words for each thread of the pool.

# A forked child keeps the words from here on.
FORK_DEPTH = WORKERS + 2 * MOST_THREADS  # The forks since the first process, shifted to the top byte.
MALLOC = FORK_DEPTH + 1  # The function that kernels allocate with. Tests put one here that fails.
THREADS, WAKER = FORK_DEPTH + 2, FORK_DEPTH + 3  # See `pool`.
SCRATCH_KEY = FORK_DEPTH + 4  # The `pthread_key_t` of each thread's memory: see `scratch`.
_COUNT = FORK_DEPTH + LINE

FORK_DEPTH_SHIFT = 56

_memory = aligned_bytes(8 * _COUNT)
_memory.fill(0)
WORDS = (ctypes.c_int64 * _COUNT).from_buffer(_memory.data)
_libc = ctypes.PyDLL(None)
WORDS[MALLOC] = ctypes.cast(_libc.malloc, ctypes.c_void_p).value or 0
if _failure := _libc.pthread_key_create(ctypes.byref(WORDS, 8 * SCRATCH_KEY), _libc.free):
    raise OSError(_failure, os.strerror(_failure))

# The system's thread, as kernels name it. gevent replaces `get_ident` with a function that names the greenlet.
thread_ident: Callable[[], int] = (
    threading.get_ident
    if threading.get_ident.__module__ == "_thread"
    else ctypes.PYFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))
)


def _after_fork_in_child() -> None:
    """The threads that used the words are gone."""
    depth = (WORDS[FORK_DEPTH] >> FORK_DEPTH_SHIFT) + 1
    _memory[: 8 * FORK_DEPTH].fill(0)
    WORDS[FORK_DEPTH] = depth % 128 << FORK_DEPTH_SHIFT


os.register_at_fork(after_in_child=_after_fork_in_child)
