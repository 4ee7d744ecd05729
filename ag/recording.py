"""What a recording depends on besides its operators, and the guards that check that it still holds.

The recorded code can reach a Param, a table or a module without touching the graph. They report that through
`ag.native.reads`, whose listener is a `Dependencies` while this thread records.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ag import callers
from ag.draws import Draws
from ag.native import reads
from ag.parameter import StructureGuard, Trainable, version_of

REPLAYED = "compile: the function is recorded once and replayed, so it cannot read"


class ReadGuard:
    """Holds while something that the recorded code read has the version that it had then."""

    def __init__(self, version: Callable[..., Any], arguments: tuple[Hashable, ...]) -> None:
        self._version, self._arguments = version, arguments
        self.line = callers.user_line()
        self.has_held = False
        with reads.listening(None):  # A version may be the very read that reports.
            self._seen = version(*arguments)

    def holds(self) -> bool:
        try:
            if self._version(*self._arguments) != self._seen:
                return False
        except Exception as error:  # The table's store has been closed, for example.
            callers.warn(
                f"compile: the function keeps what it read at {self.line}, which cannot be read again ({error}). "
                "Read it outside the function, and pass it as an argument"
            )
        self.has_held = True
        return True


class Dependencies:
    """Collects them during one recording.

    Args:
        earlier: A guard from an earlier recording that still holds. It saves a new look at its modules.
    """

    def __init__(self, earlier: StructureGuard | None) -> None:
        self.reads: dict[Hashable, ReadGuard] = {}
        self.trainables: set[Trainable] = set()  # Those whose values were read outside the recorded graph.
        self.draws = Draws()
        self.structures: list[StructureGuard] = []  # They cover every module that was called.
        self._earlier = earlier
        self._called: StructureGuard | None = None

    def read(self, version: Callable[..., Any], *arguments: Hashable) -> None:
        if (key := (version, *arguments)) not in self.reads:
            self.reads[key] = ReadGuard(version, arguments)

    def call(self, module: Any, new_guard: Callable[[], StructureGuard]) -> None:
        """A module is about to be called."""
        self.draws.search(module.forward)
        if self._earlier and id(module) in self._earlier.modules:
            guard = self._earlier
        else:
            guard = self._called = self._called or new_guard()
            guard.add(module)
        if guard not in self.structures:
            self.structures.append(guard)


@contextlib.contextmanager
def repeated_by_replay() -> Iterator[None]:
    """For NumPy operators. Their code runs again at each replay, so it may read Params and draw numbers."""
    dependencies = reads.state.listener
    with reads.listening(None), dependencies.draws.ignored() if dependencies else contextlib.nullcontext():
        yield


def depend_on(trainable: Trainable) -> None:
    """Another graph or compiled function uses its value, and the result may become a constant of the recording."""
    if (dependencies := reads.state.listener) is not None:
        dependencies.trainables.add(trainable)
        dependencies.read(version_of, trainable)


def require(holds: Callable[[], bool]) -> None:
    """Adds another recording's guard to this one."""
    reads.report(_version_while, holds)


def _version_while(holds: Callable[[], bool]) -> object:
    return holds() or object()


def never_replay() -> None:
    """Another graph or compiled function does what must happen in every call, such as dropout or backward."""
    reads.report(object)  # Each new object differs from the last.
