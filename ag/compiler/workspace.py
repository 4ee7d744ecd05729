"""The programs that one thread has made of one function."""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from ag.compiler.guards import Dependencies, Guards, ReadGuard
from ag.compiler.memory import plan_memory
from ag.compiler.program import Program, external_arguments, ragged_arguments
from ag.compiler.trace import Trace
from ag.core import callers
from ag.core.form import Form
from ag.native.memory import aligned_bytes
from ag.runtime.spec import Shape
from ag.runtime.trainable import StructureGuard, Trainable

_MOST_PROGRAMS, _MOST_ROWS = 256, 500_000
_MOST_REPEATS = 10  # After so many recordings in a row that were never replayed, the user is told.

Transform = Callable[[Form], Form]


class Guarded(NamedTuple):
    program: Program
    guards: Guards


class Workspace:
    """Programs by their signature, which has each argument's shape and type.

    They run one at a time, so they share their memory.
    """

    def __init__(self, transform: Transform | None) -> None:
        """Without a `transform`, programs run as they were recorded, and look for anomalies."""
        self._transform = transform
        self._memory = aligned_bytes(0)
        self._repeats = self._growths = 0
        # The shapes of the last recording's results that are larger than an argument.
        self._grown: set[Shape] = set()
        self.forget()

    def forget(self) -> None:
        self._programs: OrderedDict[tuple[Any, ...], Guarded] = OrderedDict()
        self._holders: dict[frozenset[Trainable], StructureGuard | None] = {}
        self._latest: StructureGuard | None = None  # The one of those that the last recording used.
        self._newest: Guarded | None = None  # The last of the programs.
        self._raggeds: list[frozenset[int]] = []
        self._rows = 0

    def find(self, signature: list[Any]) -> Guarded | None:
        for ragged in self._raggeds:
            key = _key(signature, ragged) if ragged else tuple(signature)
            if found := self._programs.get(key):
                if not found.guards.model_is_unchanged():
                    self.forget()
                    return None
                for guard in found.guards.reads:
                    if not guard.holds():
                        self._drop(key)
                        self._count_repeat(guard)
                        return None
                if found is not self._newest:
                    self._programs.move_to_end(key)
                    self._newest = found
                return found
        return None

    def _drop(self, key: tuple[Any, ...]) -> None:
        self._rows -= len(self._programs.pop(key).program.tape.plans)

    def _count_repeat(self, failed: ReadGuard) -> None:
        self._repeats = 0 if failed.has_held else self._repeats + 1
        if self._repeats == _MOST_REPEATS:
            callers.warn(
                f"compile: the function is recorded again at every call, which is slow, because what it reads at "
                f"{failed.line} keeps changing. Pass that as an argument, or compute it from the function's nodes"
            )

    def new_dependencies(self) -> Dependencies:
        if self._latest and not self._latest.holds():
            self.forget()
        return Dependencies(self._latest)

    def add(self, signature: list[Any], traced: Trace, dependencies: Dependencies) -> Guarded:
        """Runs the passes, plans the memory, and lowers."""
        ragged = ragged_arguments(traced.form, traced.measured)  # Even dead code may have shown it a length.
        form = self._transform(traced.form) if self._transform else traced.form
        external = external_arguments(form, ragged)
        plan = plan_memory(form, external, plain=not self._transform)
        if plan.nbytes > len(self._memory):
            # With room to spare, so that batches that grow do not each cause all shapes to be recorded again.
            room = plan.nbytes * 3 // 2 if self._programs else plan.nbytes
            self.forget()
            self._memory = aligned_bytes(room)
        structures = self._structure_guards(
            traced.trainables | dependencies.trainables, dependencies.structures
        )
        guards = Guards(traced.trainables, structures, list(dependencies.reads.values()))
        added = Guarded(Program(form, plan, external, traced.structure, self._memory), guards)
        if not self._transform:
            added.program.tape.checks, added.program.tape.origins = True, traced.origins
        if ragged not in self._raggeds:
            self._raggeds.append(ragged)
        self._programs[_key(signature, ragged)] = self._newest = added
        self._rows += len(form.values)
        while len(self._programs) > _MOST_PROGRAMS or (self._rows > _MOST_ROWS and len(self._programs) > 1):
            self._drop(next(iter(self._programs)))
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

    def _structure_guards(
        self, trainables: frozenset[Trainable], called: list[StructureGuard]
    ) -> list[StructureGuard]:
        """The guard on the modules that hold the Params is shared by the programs that use the same ones."""
        if (known := self._holders.get(trainables)) and not known.holds():
            self.forget()
        if trainables not in self._holders:
            if len(self._holders) >= _MOST_PROGRAMS:
                self._holders.clear()
            self._holders[trainables] = next((each.guard_holders(trainables) for each in trainables), None)
        holders = self._latest = self._holders[trainables]
        if holders is None:
            return called
        # Modules that it called count too: one may hold no Param, or have changed while it was being recorded.
        return [
            holders,
            *(x for x in called if not (x.modules.keys() <= holders.modules.keys() and x.holds())),
        ]


def _extends(shape: Shape, other: Shape) -> bool:
    return len(shape) == len(other) and all(map(operator.ge, shape, other))


def _key(signature: list[Any], ragged: frozenset[int]) -> tuple[Any, ...]:
    return tuple([part[1] if k in ragged and len(part[0]) == 1 else part for k, part in enumerate(signature)])
