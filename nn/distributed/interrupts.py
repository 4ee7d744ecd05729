"""Ctrl-C reaches the ranks at different moments, so it must not raise in the middle of what they do together."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def noting_ctrl_c(action: Callable[[], None]) -> Iterator[list[int]]:
    """The first Ctrl-C only calls `action` and goes into the list. A program's own handler is left alone."""
    noted: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield noted
        return

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        noted.append(number)
        action()

    signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
