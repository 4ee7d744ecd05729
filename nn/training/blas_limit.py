"""Limits BLAS to one thread while workers run. Its own pool would fight them for the cores.

Some libraries keep one limit for the process, and others (OpenMP builds, MKL) one for each thread. So every worker
sets the limit itself, and the last one to finish restores it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from ag.backend import Mutex

_lock = Mutex()
_workers: set[threading.Thread] = set()  # Of all Trainers, since fits in several threads may overlap.
# Each library, and its number of threads before the first worker came.
_originals: list[tuple[Any, int]] = []


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """From version 3.8, threadpoolctl ignores every thread but the first that set OpenBLAS's limit."""
    forget = getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", lambda force: None)
    with _lock:
        forget(force=True)
        try:
            yield
        finally:
            forget(force=True)


def enter() -> None:
    """Called by a worker thread before its first job."""
    with _in_control():
        if not _workers:
            libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
            _originals[:] = [(library, library.num_threads) for library in libraries]
        _workers.add(threading.current_thread())
        for library, _ in _originals:
            library.set_num_threads(1)


def leave() -> None:
    """Called by a worker thread after its last job."""
    with _in_control():
        _workers.discard(threading.current_thread())
        if not _workers:
            for library, threads in _originals:
                library.set_num_threads(threads)
