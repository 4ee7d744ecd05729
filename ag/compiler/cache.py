"""The programs of one function, which all threads share: it finds the one for a call, or records it."""

import itertools
import random
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from ag.compiler.comparison import changed_constants, have_equal_items, pair_constants
from ag.compiler.family import Family, Pattern, Sizes
from ag.compiler.program import Entry, Program, Transform
from ag.compiler.trace import Symbols, Trace
from ag.compiler.workspace import Workspaces
from ag.core import callers
from ag.guards.guard import Guard, Validity
from ag.guards.observer import Unobserved
from ag.native import reads
from ag.runtime.spec import Shape
from ag.symbolic.scope import Scope

_MOST_ROWS = 500_000  # Of all programs together.
_MOST_SHORTCUTS = 1024  # Entries of symbolic programs, which are quick to make again.
_MOST_SYMBOLIC = 128  # In a family.
_CREDIT_FOR_A_MISS = 1 / 16
_FAILURE = 4  # What a symbolic recording that fails costs its family, in credit.
_MANY_SHAPES = 200  # When so many have been recorded singly, the user is told why.

# The shape and the type of each array. If the call has more than arrays, a last pair holds its `Call`.
Signature = tuple[tuple[Shape, Hashable], ...]


class Tracing(Protocol):
    def __call__(self, symbols: Symbols | None = None) -> Trace: ...


class _Symbolic(NamedTuple):
    """A program that serves all the calls of a family that have its pattern and pass its guards."""

    program: Program
    pattern: Pattern
    guards: Callable[..., Any]
    validity: Validity
    is_outdated: bool = False  # Whether the function has changed in a way that this program cannot follow.


class Cache:
    """Each change to it is one assignment, so it needs no lock, and Ctrl-C cannot leave it half changed."""

    def __init__(self, transform: Transform | None, guard: Guard) -> None:
        """Without a `transform`, programs run as they were recorded, and look for anomalies."""
        self._transform, self._guard = transform, guard
        self.entries: dict[Signature, Entry] = {}  # They need not be valid.
        self.workspaces = Workspaces()
        self._families: dict[Hashable, Family] = {}
        self._symbolic: dict[Family, list[_Symbolic]] = {}
        self._rows = self._shortcuts = 0  # Upper bounds.

    def update(self, signature: Signature, tracing: Tracing, roots: Iterable[Any], is_nested: bool) -> Entry:
        """For a call that has no valid entry. `tracing` runs the function, and reads only what `roots` lead to."""
        sizes: Sizes = tuple(itertools.chain.from_iterable([shape for shape, _ in signature]))
        key = tuple([(len(shape), kind) for shape, kind in signature])
        family = self._families.get(key) or self._families.setdefault(key, Family(sizes))
        symbolic, entry = self._find_symbolic(family, sizes)
        if entry and not is_nested and entry.validity.holds():
            family.earn(1)
        else:
            family.earn(_CREDIT_FOR_A_MISS)
            if (earlier := self.entries.get(signature)) is None:
                family.meet(sizes)
                earlier = entry
            entry = self._record(signature, sizes, family, symbolic, earlier, tracing, roots)
        self._keep(signature, entry)
        return entry

    def _find_symbolic(self, family: Family, sizes: Sizes) -> tuple[_Symbolic | None, Entry | None]:
        for each in self._symbolic.get(family, ()):
            if (symbols := each.pattern.symbols_of(sizes)) and (variables := each.guards(*symbols)):
                return each, each.program.entry(variables, each.validity)
        return None, None

    def _record(
        self, signature: Signature, sizes: Sizes, family: Family, symbolic: _Symbolic | None,
        earlier: Entry | None, tracing: Tracing, roots: Iterable[Any],
    ) -> Entry:  # fmt: skip
        """Traces the call with plain sizes, which gives its errors, and checks a symbolic recording.

        The entry is then of a new symbolic program, or else of the `earlier` entry's program if that can serve the
        trace, or else of a new program for these sizes alone.
        """
        pattern = family.pattern(sizes) if self._transform else None
        wants_symbolic = pattern is not None and (symbolic is None or symbolic.is_outdated)
        trace, snapshot = self._guard.record(tracing, roots, insists=wants_symbolic)
        reused, varying, is_equal = _reuse(earlier, trace) if earlier else (None, set[int](), False)
        validity = self._guard.judge(snapshot, earlier.validity if earlier else None, is_equal)
        if earlier:
            self._guard.count_call(is_wasted=is_equal or not varying)
        if symbolic and not reused:
            self._replace(family, symbolic, symbolic._replace(is_outdated=True))
        if pattern and (wants_symbolic or validity.within):
            family.spend(1)
        # A function that changes what it reads must run only once for each call.
        if pattern and validity.within:
            if newer := self._generalize(signature, family, pattern, trace, varying, tracing, validity):
                self._replace(family, symbolic, newer)
                return newer.program.entry(newer.guards(*[sizes[k] for k in pattern.axes]), newer.validity)
            family.spend(_FAILURE)
        if reused:
            reused.validity = validity
            return reused
        if not earlier:
            self._count_shape(family)
        return self._lower(trace, varying, None).entry((), validity)

    def _generalize(
        self, signature: Signature, family: Family, pattern: Pattern, plain: Trace, varying: Collection[int],
        tracing: Tracing, validity: Validity,
    ) -> _Symbolic | None:  # fmt: skip
        """Records the call again, with symbols. None if that fails, or does something else than with plain sizes."""

        def note_line() -> None:
            family.fixing_line = callers.user_line()

        scope = Scope([pattern.constants[axis] for axis in pattern.axes], note_line)
        axes = iter(pattern.sizes_of(scope.symbols))
        shapes = [tuple(itertools.islice(axes, len(shape))) for shape, _ in signature]
        try:
            with reads.listening(Unobserved()):
                trace = tracing(Symbols(scope, shapes, plain))
            pairs = pair_constants(trace, plain, tuple(scope.values))
            if pairs is None or changed_constants(trace, plain, pairs):
                return None
            program = self._lower(trace, [i for i, j in pairs.items() if j in varying], scope)
            family.strike([pattern.axes[k] for k in scope.fixed])
            # The two traces agree, so this one counts as the second equal recording that the guard asks for.
            confirmed = self._guard.judge(validity.within, earlier=None, is_equal=True)
            return _Symbolic(program, pattern, scope.guards(), confirmed)
        except MemoryError:
            raise
        except Exception:  # The plain recording has succeeded, so the symbols are the cause.
            family.fixing_line = family.fixing_line or "it"  # The warning then blames the function.
            return None
        finally:
            scope.close()

    def _lower(self, trace: Trace, varying: Collection[int], scope: Scope | None) -> Program:
        program = Program(trace, sorted(varying), self._transform, scope)
        self._rows += len(trace.ir.values)
        return program

    def _replace(self, family: Family, old: _Symbolic | None, new: _Symbolic) -> None:
        others = [
            each for each in self._symbolic.get(family, ()) if not old or each.program is not old.program
        ]
        self._symbolic[family] = [new, *others][:_MOST_SYMBOLIC]

    def _count_shape(self, family: Family) -> None:
        family.recorded_singly += 1
        if family.recorded_singly == _MANY_SHAPES and family.fixing_line:
            callers.warn(
                f"compile: the function is recorded again for each shape, which is slow, because {family.fixing_line} "
                'needs a size as a plain number. See "Sizes that vary" in docs/graphs.md'
            )

    def _keep(self, signature: Signature, entry: Entry) -> None:
        self._shortcuts += bool(entry.variables)
        if self._shortcuts > _MOST_SHORTCUTS:
            self.entries = {key: each for key, each in list(self.entries.items()) if not each.variables}
            self._shortcuts = 0
        if self._rows > _MOST_ROWS:
            self._evict(entry.program)
        self.entries[signature] = entry

    def _evict(self, needed: Program) -> None:
        """Drops programs at random. Dropping the oldest would leave no hit at all for a cycle that is too long."""
        entries, symbolic = list(self.entries.items()), list(self._symbolic.items())
        programs = {each.program for _, each in entries} | {x.program for _, each in symbolic for x in each}
        shuffled = random.Random().sample(list(programs - {needed}), len(programs - {needed}))
        kept, rows = {needed}, len(needed.trace.ir.values)
        for program in shuffled:
            if rows + len(program.trace.ir.values) <= _MOST_ROWS * 7 // 8:
                kept.add(program)
                rows += len(program.trace.ir.values)
        self.entries = {key: each for key, each in entries if each.program in kept}
        left = {family: [x for x in each if x.program in kept] for family, each in symbolic}
        self._symbolic = {family: each for family, each in left.items() if each}
        self._families = {key: each for key, each in list(self._families.items()) if each in self._symbolic}
        self._rows = rows


def _reuse(earlier: Entry, trace: Trace) -> tuple[Entry | None, set[int], bool]:
    """The earlier program's entry for a new trace, if it can serve that.

    With it come the trace's constants that have ever changed, and whether all is as it was in `earlier`.
    """
    program = earlier.program
    pairs = pair_constants(program.trace, trace, earlier.variables)
    if pairs is None:
        return None, set(), False
    changed = changed_constants(program.trace, trace, pairs)
    # An unused constant may have no pair.
    varying = {pairs[i] for i in (*changed, *program.varying) if i in pairs}
    if not changed.issubset(program.varying):
        return None, varying, False
    constants = [
        (trace.ir.values[pairs[i]] if i in pairs else program.trace.ir.values[i]).source
        for i in program.varying
    ]
    is_equal = all(map(have_equal_items, constants, earlier.constants))
    return (
        Entry(program, Validity(), earlier.variables, earlier.nbytes, constants, program.hosts_in(trace)),
        varying,
        is_equal,
    )
