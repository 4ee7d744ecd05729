"""Ctrl-C reaches the ranks at different moments, so it must not raise in the middle of what they do together."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def noting_interrupts(action: Callable[[], None]) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM only call `action` and go into the list. A program's own handlers are left alone.

    Open MPI passes Ctrl-C on as SIGTERM. A second SIGINT raises at once. A second SIGTERM does nothing, since a
    scheduler and mpiexec may each send one.
    """
    noted: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        noted.append(number)
        action()

    defaults: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number, x in defaults.items() if in_main_thread and signal.getsignal(number) is x]
    try:
        for number in taken:
            signal.signal(number, note)
        yield noted
    finally:
        for number in taken:
            signal.signal(number, defaults[number])
