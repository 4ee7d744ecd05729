"""What a recording depends on besides its operators, and the guards that check that it still holds.

The recorded code can reach a Param, a table or a module without touching the graph. They report that through
`ag.native.reads`, whose listener is a `Dependencies` while this thread records.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from ag.compiler.draws import Draws
from ag.core import callers
from ag.core.dependencies import depend_on, require
from ag.native import reads
from ag.runtime.trainable import Dense, Keeper, StructureGuard, Trainable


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
    """Collects what the code reads and calls during one recording.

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


class Guards:
    """All that must hold for one program to be replayed."""

    def __init__(
        self,
        trainables: Collection[Trainable],
        structures: list[StructureGuard],
        read_guards: list[ReadGuard],
    ) -> None:
        self._structures, self.reads = structures, read_guards
        self._generation = Trainable.generation
        self._trained = {trainable: trainable.requires_grad for trainable in trainables}
        self._tables = [trainable for trainable in trainables if not isinstance(trainable, Dense)]
        self._find_keepers()

    def model_is_unchanged(self) -> bool:
        """Whether its modules have the same parts, and nothing was frozen or unfrozen."""
        for guard in self._structures:
            if not guard.holds():
                return False
        if (generation := Trainable.generation) != self._generation:
            if any(trainable.requires_grad != before for trainable, before in self._trained.items()):
                return False
            self._find_keepers()
            self._generation = generation
        return True

    def _find_keepers(self) -> None:
        """Lists the stores, each with whether rows are read from it. Every thread holds them in the same order."""
        with_rows = {table.keeper() for table in self._tables}
        keepers = {keeper for trainable in self._trained if (keeper := trainable.keeper()) is not None}
        self.keepers: list[tuple[Keeper, bool]] = [(k, k in with_rows) for k in sorted(keepers, key=id)]

    def report(self) -> None:
        """Makes the function that is being recorded, and that calls this one, depend on all that this one does."""
        require(self.model_is_unchanged)
        for guard in self.reads:
            require(guard.holds)
        for trainable in self._trained:
            depend_on(trainable)
