"""Keeping threads, and signal handlers, out of each other's way."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any


class Gate:
    """A lock that many threads share (`with gate:`) or one has alone (`with gate.alone:`).

    Both forms are re-entrant, and the thread that is alone may also share. A thread that waits to be
    alone holds off new sharers, so it cannot starve. `used` is set by every sharer.
    """

    def __init__(self, upgrade_error: str = "a thread that shares a lock cannot wait for it") -> None:
        self._upgrade_error = upgrade_error
        self.reset()

    def reset(self) -> None:
        """Forgets all holders, who do not exist in a forked child."""
        self._turn = threading.RLock()
        self._depths: dict[int, int] = {}
        self.alone = _Alone(self._turn, self._depths, self._upgrade_error)
        self.used = False

    def __enter__(self) -> None:
        me = get_ident()
        if me in self._depths:
            self._depths[me] += 1
        else:
            with self._turn:
                self._depths[me] = 1
                self.used = True

    def __exit__(self, *exception: object) -> None:
        me = get_ident()
        depth = self._depths.get(me, 0)
        if depth > 1:
            self._depths[me] = depth - 1
        elif depth:
            del self._depths[me]
            bell = self.alone.bell
            if bell is not None and not self._depths:
                try:
                    bell.release()
                except RuntimeError:  # another sharer rang first
                    return


class _Alone:
    def __init__(self, turn: threading.RLock, depths: dict[int, int], upgrade_error: str) -> None:
        self._turn, self._depths, self._upgrade_error = turn, depths, upgrade_error
        self.bell: threading.Lock | None = None

    def __enter__(self) -> None:
        if get_ident() in self._depths:
            raise RuntimeError(self._upgrade_error)
        try:
            self._turn.acquire()
            if self._depths:
                self.bell = bell = threading.Lock()
                while self._depths:
                    bell.acquire()
                self.bell = None
        except BaseException:
            if self._turn._is_owned():  # type: ignore[attr-defined]
                self.bell = None
                self._turn.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self._turn.release()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays Python's handlers of Ctrl-C and SIGTERM, whose exceptions would leave a change half made."""
    handlers: dict[int, Any] = {}
    caught: list[tuple[int, Any]] = []
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda number, frame: caught.append((number, frame)))
        yield
    finally:
        for restored, handler in handlers.items():
            signal.signal(restored, handler)
        for received, frame in caught[:1]:
            handlers[received](received, frame)
