"""Lets shared state, such as a table or a gradient, tell the current thread's listener that it is being read."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any


class _State(threading.local):
    listener: Any = None  # See `ag.guards.observer.Observation`.


state = _State()


def report(version: Callable[..., Any], *arguments: Hashable) -> None:
    """Call this before a read. What is read must stay the same for as long as `version(*arguments)` does."""
    if state.listener is not None:
        state.listener.require((version, *arguments), functools.partial(_unchanged, version, arguments))


def _unchanged(version: Callable[..., Any], arguments: tuple[Hashable, ...]) -> Callable[[], bool]:
    seen = version(*arguments)
    return lambda: version(*arguments) == seen


@contextlib.contextmanager
def listening(listener: Any) -> Iterator[None]:
    """Sends this thread's reports to `listener`, or nowhere if it is None."""
    before = state.listener
    try:
        state.listener = listener
        yield
    finally:
        state.listener = before
