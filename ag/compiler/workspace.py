"""The programs that one thread has made of one function."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from ag.compiler.comparison import changed_constants
from ag.compiler.memory import plan_memory
from ag.compiler.program import Program, external_arguments, ragged_arguments
from ag.compiler.trace import Trace
from ag.core import callers
from ag.core.form import Argument, Form
from ag.guards.guard import Guard, Validity
from ag.guards.snapshot import Snapshot
from ag.native.memory import aligned_bytes
from ag.runtime import layout
from ag.runtime.spec import Shape
from ag.runtime.trainable import Dense, Keeper, Trainable

_MOST_PROGRAMS, _MOST_ROWS = 256, 500_000
_MOST_REPEATS = 10  # After so many recordings in a row that were never replayed, the user is told.

Transform = Callable[[Form], Form]


class Entry:
    """A program and its last trace. The constants `varying` have changed before, and are passed to it."""

    def __init__(self, program: Program, trace: Trace, ragged: frozenset[int], varying: list[int]) -> None:
        self.program, self.trace, self.ragged, self.varying = program, trace, ragged, varying
        self.validity = Validity()
        self.generation = -1  # Of `keepers`.
        self.keepers: list[tuple[Keeper, bool]] = []

    def adopt(self, trace: Trace, validity: Validity) -> None:
        """The trace may differ from the last in its varying constants, and in what its host calls compute."""
        self.validity, values = Validity(), trace.form.values
        if hosts := self.program.tape.hosts:
            pairs = zip(self.trace.form.values, values, strict=True)
            newer = {old.source: new.source for old, new in pairs if old.plan.kind == layout.HOST}
            hosts.update({i: newer.get(call, call) for i, call in hosts.items()})
        self.program.constants = [values[i].source for i in self.varying]
        self.trace, self.validity = trace, validity

    def find_keepers(self) -> None:
        """Lists the stores, each with whether rows are read from it. Every thread holds them in the same order."""
        generation, trainables = Trainable.generation, self.trace.trainables
        with_rows = {each.keeper() for each in trainables if not isinstance(each, Dense)}
        keepers = {keeper for each in trainables if (keeper := each.keeper()) is not None}
        self.keepers = [(keeper, keeper in with_rows) for keeper in sorted(keepers, key=id)]
        self.generation = generation


class Workspace:
    """Programs by their signature, which has each argument's shape and type.

    They run one at a time, so they share their memory.
    """

    def __init__(self, transform: Transform | None) -> None:
        """Without a `transform`, programs run as they were recorded, and look for anomalies."""
        self._transform = transform
        self._memory = aligned_bytes(0)
        self._growths = 0
        # The shapes of the last recording's results that are larger than an argument.
        self._grown: set[Shape] = set()
        self.forget()

    def forget(self) -> None:
        self._entries: OrderedDict[tuple[Any, ...], Entry] = OrderedDict()
        self._newest: Entry | None = None  # The last of the entries.
        self._raggeds: list[frozenset[int]] = []
        self._rows = 0

    def find(self, signature: list[Any]) -> Entry | None:
        """The entry need not be valid."""
        for ragged in self._raggeds:
            key = _key(signature, ragged) if ragged else tuple(signature)
            if found := self._entries.get(key):
                if found is not self._newest:
                    self._entries.move_to_end(key)
                    self._newest = found
                return found
        return None

    def update(
        self, signature: list[Any], count: int, trace: Trace, guard: Guard, within: Snapshot | None
    ) -> Entry:
        """Gives the entry for a new trace of a call with `count` arrays. It keeps the earlier program if it can."""
        entry = self.find(signature)
        changed = changed_constants(entry.trace, trace, entry.ragged) if entry else None
        validity = guard.judge(within, entry.validity if entry else None, changed == [])
        if entry:
            guard.count_call(is_wasted=not changed)
        if entry is None or changed is None or not set(changed).issubset(entry.varying):
            varying = sorted({*changed, *entry.varying}) if entry and changed else []
            if entry:
                self._drop(_key(signature, entry.ragged))
            entry = self._add(signature, count, trace, varying)
        entry.adopt(trace, validity)
        return entry

    def _drop(self, key: tuple[Any, ...]) -> None:
        self._rows -= len(self._entries.pop(key).trace.form.values)

    def _add(self, signature: list[Any], count: int, trace: Trace, varying: list[int]) -> Entry:
        """Runs the passes, plans the memory, and lowers."""
        ragged = ragged_arguments(trace.form, trace.measured)  # Even dead code may have shown it a length.
        form = _with_arguments(trace.form, varying, count)
        form = self._transform(form) if self._transform else form
        external = external_arguments(form, ragged)
        plan = plan_memory(form, external, plain=not self._transform)
        if plan.nbytes > len(self._memory):
            # With room to spare, so that batches that grow do not each cause all shapes to be recorded again.
            room = plan.nbytes * 3 // 2 if self._entries else plan.nbytes
            self.forget()
            self._memory = aligned_bytes(room)
        added = Entry(Program(form, plan, external, trace.structure, self._memory), trace, ragged, varying)
        if not self._transform:
            added.program.tape.checks, added.program.tape.origins = True, trace.origins
        if ragged not in self._raggeds:
            self._raggeds.append(ragged)
        self._entries[_key(signature, ragged)] = self._newest = added
        self._rows += len(trace.form.values)
        while len(self._entries) > _MOST_PROGRAMS or (self._rows > _MOST_ROWS and len(self._entries) > 1):
            self._drop(next(iter(self._entries)))
        self._count_growth(signature, form)
        return added

    def _count_growth(self, signature: list[Any], form: Form) -> None:
        """Notices a result that comes back as an argument, larger each time. Batches of any sizes do not do that."""
        if self._growths == _MOST_REPEATS:
            return
        given = {shape for shape, _ in signature}
        self._growths = self._growths + 1 if given & self._grown else 0
        returned = {form.values[i].plan.spec.shape for i in form.results} - given
        self._grown = {shape for shape in returned if any(_extends(shape, other) for other in given)}
        if self._growths == _MOST_REPEATS:
            callers.warn(
                "compile: the function is recorded again at every call, which is slow, because a result keeps "
                "coming back as an argument larger than before. Keep what grows in an array of fixed size. For a "
                'key-value cache, see "Decoding with a key-value cache" in docs/sequences.md'
            )


def _with_arguments(form: Form, constants: Sequence[int], first: int) -> Form:
    """Makes these constants further arguments, so that no pass relies on their values."""
    values = list(form.values)
    for position, i in enumerate(constants, first):
        values[i] = values[i]._replace(source=Argument(position))
    return form._replace(values=tuple(values))


def _extends(shape: Shape, other: Shape) -> bool:
    return len(shape) == len(other) and all(map(operator.ge, shape, other))


def _key(signature: list[Any], ragged: frozenset[int]) -> tuple[Any, ...]:
    return tuple([part[1] if k in ragged and len(part[0]) == 1 else part for k, part in enumerate(signature)])
