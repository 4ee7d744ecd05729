"""Critical sections: code that neither a signal handler nor a `fork` may catch half done.

Every lock that Python code holds is held inside one. So Ctrl-C cannot leak a lock, a handler can take any lock,
and a forked child finds all locks free and every change whole.
"""

import itertools
import logging  # noqa: F401  # Its fork hook takes a lock that sections need, so it must run after ours.
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ag.native.process import PROCESS, thread_ident
from ag.native.threads.signals import deferred

T = TypeVar("T")

_POLL_SECONDS = 1e-4

_depths: dict[int, int] = {}  # By thread.
_forking: set[int] = set()  # The threads that are about to fork.


class _Critical:
    """`with critical:` excludes no other section, and can be nested."""

    def __enter__(self) -> None:
        me = thread_ident()
        if me in _depths:
            _depths[me] += 1
            return
        if me == deferred.main_thread:
            deferred.set_depth(deferred.depth + 1)
        _depths[me] = 1
        while _forking and me not in _forking:
            del _depths[me]
            time.sleep(_POLL_SECONDS)
            _depths[me] = 1

    def __exit__(self, *exception: object) -> None:
        me = thread_ident()
        if _depths[me] > 1:
            _depths[me] -= 1
            return
        del _depths[me]
        if me == deferred.main_thread and deferred.depth:
            deferred.set_depth(deferred.depth - 1)


critical = _Critical()


def interruptible(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function with the signal handlers running as usual, unless this thread is in a section."""
    if thread_ident() != deferred.main_thread or thread_ident() in _depths or not (depth := deferred.depth):
        return function(*arguments)
    try:
        try:
            deferred.set_depth(0)
            return function(*arguments)
        finally:
            deferred.set_depth(depth)
    finally:
        deferred.set_depth(depth)  # A handler may have raised during the first attempt.


def patience() -> Iterator[float]:
    """For how many seconds a thread that waits for sections to end keeps new ones out, and then lets them in.

    A user's `Store.hold()` may be waiting for the new ones. The times grow, so that any section can be outlasted.
    """
    return (0.1 * 2**attempt for attempt in itertools.count())


def _sections_end(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _depths:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _before_fork() -> None:
    """Waits for the sections of other threads, and then for the optimizer steps that run wholly in native code."""
    deferred.__enter__()
    if thread_ident() in _depths:  # The others might be waiting for a lock that this thread holds.
        return
    for seconds in patience():
        _forking.add(thread_ident())
        if _sections_end(seconds):
            break
        _forking.discard(thread_ident())
        _sections_end(seconds)
    PROCESS.is_forking = 1
    time.sleep(0)  # A system call orders that write before the next read.
    while PROCESS.native_sections:
        time.sleep(_POLL_SECONDS)


def _after_fork_in_parent() -> None:
    _forking.discard(thread_ident())
    PROCESS.is_forking &= bool(_forking)
    deferred.__exit__()


def _after_fork_in_child() -> None:
    _forking.clear()
    for thread in _depths.keys() - {thread_ident()}:
        del _depths[thread]
    deferred.__exit__()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
