"""Lets shared state, such as a table or a gradient, tell the current thread's listener that it is being read."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any


class _State(threading.local):
    listener: Any = None  # It has a method `read`, with the arguments of `report`.


state = _State()


def report(version: Callable[..., Any], *arguments: Hashable) -> None:
    """Call this before a read. What is read must stay the same for as long as `version(*arguments)` does."""
    if state.listener is not None:
        state.listener.read(version, *arguments)


@contextlib.contextmanager
def listening(listener: Any) -> Iterator[None]:
    """Sends this thread's reports to `listener`, or nowhere if it is None."""
    before = state.listener
    try:
        state.listener = listener
        yield
    finally:
        state.listener = before
