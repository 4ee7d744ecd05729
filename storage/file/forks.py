"""Notices that this process is a forked child, also after a fork from C, which runs none of Python's hooks."""

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from ag.native.threads.critical import critical

_MADV_WIPEONFORK = 18  # This is Linux's own number, which `mmap` lacks.
_page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
if sys.platform == "linux":
    with contextlib.suppress(OSError):  # Linux has it from 4.14 on.
        _page.madvise(_MADV_WIPEONFORK)

# Kernels cannot afford to ask for the process's id. This word is 0 in a child, until the handlers have run.
NOTICED = np.frombuffer(_page, np.int64, 1)
NOTICED[0] = 1

_handlers: list[Callable[[], None]] = []
_process = os.getpid()
_lock, _running = threading.RLock(), False


def in_child(handler: Callable[[], None]) -> None:
    _handlers.append(handler)


def _is_noticed() -> bool:
    """A child in a new container may have its parent's id, and only Linux clears the word."""
    return NOTICED.item() == 1 and _process == os.getpid()


def notice() -> None:
    """Runs the handlers, if this is a child in which they have not run. The caller holds no lock of a store."""
    global _process, _running
    if _is_noticed():
        return
    with critical, _lock:
        # A handler may drop a store, whose finalizer comes here.
        if _running or _is_noticed():
            return
        _running = True
        try:
            for handler in _handlers:
                handler()
        finally:
            _process, _running, NOTICED[0] = os.getpid(), False, 1


os.register_at_fork(after_in_child=notice)
