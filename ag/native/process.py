"""The few words of memory that all kernels of a process share. Each group has a cache line of its own."""

import ctypes
import os

from ag.native.memory import aligned_bytes

GIL_HOLDER = 0  # See `gil`.
JOB_SLOT = 8  # See `work_sharing`.
NATIVE_SECTIONS, FORKING = 16, 17  # See `critical`.
FORK_DEPTH = 24  # How many forks lie between the first process and this one, shifted to the top byte.
MALLOC = 25  # The function that kernels allocate with. Tests put one here that fails.

FORK_DEPTH_SHIFT = 56

_memory = aligned_bytes(8 * 32)
_memory.fill(0)
WORDS = (ctypes.c_int64 * 32).from_buffer(_memory.data)
WORDS[MALLOC] = ctypes.cast(ctypes.PyDLL(None).malloc, ctypes.c_void_p).value or 0


def _after_fork_in_child() -> None:
    """The threads that used the words are gone."""
    depth = (WORDS[FORK_DEPTH] >> FORK_DEPTH_SHIFT) + 1
    _memory[: 8 * FORK_DEPTH].fill(0)
    WORDS[FORK_DEPTH] = depth % 128 << FORK_DEPTH_SHIFT


os.register_at_fork(after_in_child=_after_fork_in_child)
