"""A barrier that waits without the GIL and without sleeping, which would take longer than a small step."""

import sys
import threading
import time
from collections.abc import Callable

from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import atomic_add, atomic_load, words
from ag.native.memory import address, aligned_bytes
from ag.native.process import thread_ident
from ag.native.threads.work_sharing import help_or_pause


@Native
def wait_past(counter: int, value: int, patience: int) -> None:
    """Until the counter changes, or `patience` attempts in a row have found nothing to help with."""
    attempt = 0
    while atomic_load(words(counter)) == value and attempt < patience:
        attempt = help_or_pause(attempt)


@holding_the_gil
def _advance(counter: int) -> None:
    atomic_add(words(counter), 1)


class Barrier:
    def __init__(self, parties: int) -> None:
        self._parties, self._arrived, self._rounds = parties, 0, 0
        self._lock = threading.Lock()
        self._counter = aligned_bytes(8).view("i8")
        self._counter[:] = 0
        self._at, self._wait_past, self._advance = address(self._counter), wait_past.call, _advance.call

    def wait(self, action: Callable[[], None]) -> None:
        """Returns once all have called it, and the last of them has run `action`."""
        with self._lock:
            rounds = self._rounds
            self._arrived += 1
            last = self._arrived == self._parties
        if not last:
            # Greenlets share a thread, so the others can arrive only if this one gives way.
            while threading.get_ident() != thread_ident() and self._counter.item() == rounds:
                time.sleep(0)
            return self._wait_past(self._at, rounds, sys.maxsize)
        self._arrived, self._rounds = 0, rounds + 1
        try:
            action()
        finally:
            self._advance(self._at)
