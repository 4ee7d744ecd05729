"""Watches a function while it is recorded: which lines run, and which shared state reports that it is read."""

import contextlib
import enum
import functools
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ag.core import callers
from ag.guards.checks import PLAIN
from ag.native import reads
from ag.runtime.trainable import Trainable


class Owner(enum.Enum):
    """Whose code a module is."""

    ENGINE = enum.auto()  # Its changing state reports itself through `ag.native.reads`.
    LAYERS = enum.auto()  # It reads its users' settings from attributes, and has no globals that change.
    NUMERICS = enum.auto()  # Its results depend on its arguments alone, but for the random generators.
    PYTHON = enum.auto()
    USER = enum.auto()  # Any other package counts as the user's.


_OWNERS = {
    **dict.fromkeys(sys.stdlib_module_names, Owner.PYTHON),
    **dict.fromkeys(("numpy", "scipy", "numba", "llvmlite"), Owner.NUMERICS),
    "ag": Owner.ENGINE,
    "storage": Owner.ENGINE,
    "nn": Owner.LAYERS,
}


@functools.cache
def owner_of(module: str | None) -> Owner:
    if (module or "").startswith("namedtuple_"):
        # Python generates these constructors, and they read nothing.
        return Owner.ENGINE
    return _OWNERS.get((module or "").partition(".")[0], Owner.USER)


class Ran(NamedTuple):
    """The lines of one function that have run."""

    code: CodeType
    scope: dict[str, Any]  # Its globals.
    lines: set[int | None]


class Condition(NamedTuple):
    holds: Callable[[], bool]
    line: str  # Where the user's code made the read that it stands for.


class Observation:
    """What one or more recordings have read. It is the listener of `ag.native.reads` during `watching`."""

    def __init__(self) -> None:
        self.ran: dict[tuple[int, int], Ran] = {}  # By the ids of the code and of its globals.
        self.conditions: dict[Hashable, Condition] = {}
        self.roots: dict[int, Any] = {}  # The objects from which the code has found all others, by id.
        self.trainables: set[Trainable] = set()
        self.seconds = 0.0  # How long the longest of the recordings took.
        self.is_complete = False

    def add_roots(self, *roots: Any) -> None:
        self.roots.update({id(root): root for root in roots if type(root) not in PLAIN})

    def require(self, key: Hashable, make: Callable[[], Callable[[], bool]]) -> None:
        """`make` gives a function that says whether what is about to be read is still the same."""
        if key not in self.conditions:
            with reads.listening(None):  # Making it may involve the very read that reports.
                self.conditions[key] = Condition(make(), callers.user_line())

    def covers(self, other: "Observation") -> bool:
        return (
            other.conditions.keys() <= self.conditions.keys()
            and other.roots.keys() <= self.roots.keys()
            and other.trainables <= self.trainables
            and all(key in self.ran and ran.lines <= self.ran[key].lines for key, ran in other.ran.items())
        )

    def include(self, other: "Observation") -> None:
        for key, ran in other.ran.items():
            self.ran.setdefault(key, ran._replace(lines=set())).lines.update(ran.lines)
        self.conditions |= other.conditions
        self.roots |= other.roots
        self.trainables |= other.trainables
        self.seconds = max(self.seconds, other.seconds)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the place of a debugger's or a coverage tool's hook during the block."""
        previous, hook, began = sys.gettrace(), self._new_hook(), time.perf_counter()
        try:
            with reads.listening(self):
                sys.settrace(hook)
                yield
            # At a debugger's prompt no hook is called, and `breakpoint()` installs another.
            self.is_complete &= sys.gettrace() is hook
        finally:
            if sys.gettrace() in (hook, None):
                sys.settrace(previous)
        self.seconds = time.perf_counter() - began

    def _new_hook(self) -> Callable[..., Any]:
        skipped: dict[int, object] = {}  # The globals of the modules that are not watched, by their ids.

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            if id(frame.f_globals) in skipped:  # Most calls end here.
                return None
            self.is_complete = True
            if (owner := owner_of(frame.f_globals.get("__name__"))) in (Owner.ENGINE, Owner.NUMERICS):
                skipped[id(frame.f_globals)] = frame.f_globals
                return None
            if reads.state.listener is not self:
                return None
            if owner is Owner.PYTHON and not self._is_users(frame.f_back):
                return None
            key = id(frame.f_code), id(frame.f_globals)
            if key not in self.ran:
                self.ran[key] = Ran(frame.f_code, frame.f_globals, {None})
            lines = self.ran[key].lines

            def on_line(frame: FrameType, event: str, argument: Any) -> Any:
                lines.add(frame.f_lineno)
                return on_line

            return on_line(frame, event, argument)

        return on_call

    def _is_users(self, frame: FrameType | None) -> bool:
        """The standard library is watched only where it works for the user's code."""
        if frame is None or (id(frame.f_code), id(frame.f_globals)) not in self.ran:
            return False
        return owner_of(frame.f_globals.get("__name__")) is not Owner.LAYERS


class Unobserved:
    """The listener while a function is recorded for one call only."""

    def __init__(self) -> None:
        self.trainables: set[Trainable] = set()

    def require(self, key: Hashable, make: Callable[[], Callable[[], bool]]) -> None:
        pass


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For code that runs again at each replay, or that compiles kernels, which a hook would slow down."""
    if not isinstance(reads.state.listener, Observation):
        with reads.listening(None):
            yield
        return
    hook = sys.gettrace()
    try:
        sys.settrace(None)
        with reads.listening(None):
            yield
    finally:
        sys.settrace(hook)
