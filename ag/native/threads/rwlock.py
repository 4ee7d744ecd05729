"""A reader-writer lock for Python code."""

import contextlib
import threading
from threading import get_ident

from ag.native.threads.critical import critical, patience


class RWLock:
    """Many threads can be inside `with lock.shared:`, or one inside `with lock.exclusive:`.

    Both are critical sections, and both are re-entrant. The exclusive holder may also share, but a sharer that asks
    for more gets a RuntimeError with the text `upgrade_error`. A waiting writer holds off new readers, but
    only for a time: a reader that is inside may be waiting for them.
    """

    def __init__(self, upgrade_error: str = "a thread that shares a lock cannot wait for it") -> None:
        self.shared = _Shared()
        self.exclusive = _Exclusive(self.shared, upgrade_error)


class _Shared:
    def __init__(self) -> None:
        self.entrance = threading.RLock()  # A writer holds it throughout, and a reader only to get in.
        self.depths: dict[int, int] = {}  # By thread.
        self.drained: threading.Lock | None = None  # The last reader to leave releases it for a writer.

    def __enter__(self) -> None:
        critical.__enter__()
        me = get_ident()
        if me in self.depths:
            self.depths[me] += 1
        else:
            with self.entrance:
                self.depths[me] = 1

    def __exit__(self, *exception: object) -> None:
        me = get_ident()
        if self.depths[me] > 1:
            self.depths[me] -= 1
        else:
            del self.depths[me]
            if (drained := self.drained) is not None and not self.depths:
                with contextlib.suppress(RuntimeError):  # Another reader has released it already.
                    drained.release()
        critical.__exit__()

    def drain(self, seconds: float) -> bool:
        """For the one writer: whether the readers have all left within that time."""
        self.drained = drained = threading.Lock()
        while self.depths and drained.acquire(timeout=seconds):
            pass
        self.drained = None
        return not self.depths


class _Exclusive:
    def __init__(self, shared: _Shared, upgrade_error: str) -> None:
        self._shared, self._upgrade_error = shared, upgrade_error
        self._writer = threading.RLock()

    def __enter__(self) -> None:
        shared = self._shared
        if get_ident() in shared.depths:
            raise RuntimeError(self._upgrade_error)
        critical.__enter__()
        self._writer.acquire()
        shared.entrance.acquire()
        if shared.depths:
            for seconds in patience():
                if shared.drain(seconds):
                    break
                shared.entrance.release()
                shared.drain(seconds)
                shared.entrance.acquire()

    def __exit__(self, *exception: object) -> None:
        self._shared.entrance.release()
        self._writer.release()
        critical.__exit__()
