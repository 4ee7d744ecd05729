"""A mutex for Python code. Its waiters run parts of shared work, without the GIL, before they go to sleep."""

import threading

from ag.native.memory import address, aligned_bytes
from ag.native.threads.barrier import wait_past
from ag.native.threads.critical import critical

_PATIENCE = 2000  # About a millisecond.


class Mutex:
    """`with mutex:` is a critical section, and is not re-entrant.

    The plain lock inside does all the guarding. The count of releases only tells waiters when to try it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.locked = self._lock.locked
        self._releases = aligned_bytes(8).view("i8")
        self._releases[0], self._at = 0, address(self._releases)

    def wait(self) -> None:
        """Returns when the present holder has left, or has kept the lock for long."""
        releases = self._releases.item()
        if self.locked():
            wait_past.call(self._at, releases, _PATIENCE)

    def __enter__(self) -> None:
        self.wait()
        critical.__enter__()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        self._releases[0] += 1
        critical.__exit__()
