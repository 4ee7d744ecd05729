"""Defers Python's signal handlers, which could otherwise raise, or call back into the library, at any line.

Handlers run only in the main thread. While it is inside `with deferred:`, each handler is replaced by one that
notes the signal, and the real one is called when the block ends. Blocking the signals would not do: another thread
would receive them, and Python would still run the handler in the main thread.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost.
import ctypes
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ag.native.process import thread_ident

_NUMBERS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction


class _Proxy:
    """Stands in for a handler. Outside a block it passes signals on, so one that is left installed does no harm."""

    __slots__ = ("action", "handler")

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        # Setting a handler in Python also replaces what C code has chained in front of it, so that is kept here.
        self.action = ctypes.byref(ctypes.create_string_buffer(256))  # More than any `struct sigaction`.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if deferred.depth:
            deferred.pending[number] = self.handler, frame
        else:
            self.handler(number, frame)


_Proxies = list[tuple[int, _Proxy]]


def _restore(proxies: _Proxies) -> None:
    for number, proxy in proxies:
        if _signal.getsignal(number) is proxy:  # The block may have set a handler of its own.
            try:
                _signal.signal(number, proxy.handler)
            finally:
                _sigaction(number, proxy.action, None)


def _main_thread() -> int | None:
    """Under gevent, `ident` names a greenlet."""
    main = threading.main_thread()
    return thread_ident() if threading.get_native_id() == main.native_id else main.ident


class _Deferred:
    """Blocks can be nested, and do nothing in other threads. Assigning `depth` is what begins and ends one."""

    def __init__(self) -> None:
        self.main_thread = _main_thread()
        self.depth = 0
        self.pending: dict[int, tuple[Callable[..., Any], FrameType | None]] = {}
        self._installed: _Proxies = []
        self._known: tuple[list[Any], _Proxies] = [], []  # The handlers last seen, and proxies for them.

    def __enter__(self) -> None:
        if thread_ident() == self.main_thread:
            self.set_depth(self.depth + 1)

    def __exit__(self, *exception: object) -> None:
        if thread_ident() == self.main_thread and self.depth:
            self.set_depth(self.depth - 1)

    def set_depth(self, depth: int) -> None:
        if depth and not self.depth:
            self._begin(depth)
        elif self.depth and not depth:
            self._end()
        else:
            self.depth = depth

    def _begin(self, depth: int) -> None:
        """Until `depth` is set, handlers still run. They may raise, change handlers, or run blocks of their own."""
        handlers, (seen, proxies) = list(map(_signal.getsignal, _NUMBERS)), self._known
        if handlers != seen:
            pairs = zip(_NUMBERS, handlers, strict=True)
            proxies = [(n, _Proxy(x)) for n, x in pairs if callable(x) and type(x) is not _Proxy]
            self._known = handlers, proxies
        try:
            for number, proxy in proxies:
                _sigaction(number, None, proxy.action)
                if (found := _signal.signal(number, proxy)) != proxy.handler:
                    _signal.signal(number, found)
                    _restore(proxies)
                    return self._begin(depth)
            self._installed, self.depth = proxies, depth
        except BaseException:
            _restore(proxies)
            raise

    def _end(self) -> None:
        proxies = self._installed
        try:
            self.depth = 0
            _restore(proxies)
            if self.pending:
                self._run_pending()
        except BaseException:
            _restore(proxies)
            if self.pending:
                self._run_pending()
            raise

    def _run_pending(self) -> None:
        """Calls every handler, also if an earlier one raises."""
        try:
            number = next(iter(self.pending))
            handler, frame = self.pending.pop(number)
            handler(number, frame)
        finally:
            if self.pending:
                self._run_pending()

    def after_fork(self) -> None:
        self.pending.clear()
        if self.main_thread != thread_ident():
            self.main_thread = thread_ident()
            self.set_depth(0)


deferred = _Deferred()
os.register_at_fork(after_in_child=deferred.after_fork)


def check_interrupt() -> None:
    """Raises a deferred Ctrl-C now. Long work calls this where it could also fail without harm."""
    if deferred.pending and thread_ident() == deferred.main_thread:
        for number, (handler, _) in list(deferred.pending.items()):
            if handler is _signal.default_int_handler:
                del deferred.pending[number]
                raise KeyboardInterrupt
