"""`compile`: record a function once per shape, and replay it without the GIL."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from ag import callers, recording
from ag.graph import check_seed, stream_key
from ag.host import Pending
from ag.native import reads
from ag.native.layout import aligned_bytes
from ag.node import Node
from ag.parameter import StructureGuard, Trainable, chosen, guard_holders
from ag.program import Program
from ag.spec import BOOL, FLOAT32, FLOAT64, INT64, as_array
from ag.tape import Timer

_MOST_PROGRAMS, _MOST_ROWS = 256, 500_000  # Per function and thread.
_MOST_REPEATS = 10  # After so many recordings in a row that were never replayed, the user is told.
_READY = frozenset((FLOAT32, FLOAT64, INT64, BOOL))

R = TypeVar("R")


class _Workspace:
    """One thread's programs. They run one at a time, so they share their memory."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(0)
        self._repeats = 0
        self.forget()

    def forget(self) -> None:
        self.programs: OrderedDict[tuple[Any, ...], Program] = OrderedDict()
        self._holders: dict[frozenset[Trainable], StructureGuard | None] = {}
        self._latest: StructureGuard | None = None  # The one of those that the last recording used.
        self._newest: Program | None = None  # The last of `programs`.
        self.raggeds: list[frozenset[int]] = []
        self.rows = 0

    def find(self, signature: list[Any]) -> Program | None:
        for ragged in self.raggeds:
            key = _key(signature, ragged) if ragged else tuple(signature)
            if program := self.programs.get(key):
                if not program.holds():
                    self.forget()
                    return None
                for guard in program.read_guards:
                    if not guard.holds():
                        self._drop(key)
                        self._count_repeat(guard)
                        return None
                if program is not self._newest:
                    self.programs.move_to_end(key)
                    self._newest = program
                return program
        return None

    def _drop(self, key: tuple[Any, ...]) -> None:
        self.rows -= len(self.programs.pop(key).tape.plans)

    def _count_repeat(self, failed: recording.ReadGuard) -> None:
        self._repeats = 0 if failed.has_held else self._repeats + 1
        if self._repeats == _MOST_REPEATS:
            callers.warn(
                f"compile: the function is recorded again at every call, which is slow, because what it reads at "
                f"{failed.line} keeps changing. Pass that as an argument, or compute it from the function's nodes"
            )

    def new_dependencies(self) -> recording.Dependencies:
        if self._latest and not self._latest.holds():
            self.forget()
        return recording.Dependencies(self._latest)

    def add(self, signature: list[Any], program: Program, dependencies: recording.Dependencies) -> None:
        trainables = frozenset(program.trainables | dependencies.trainables)
        if program.nbytes > len(self.memory):
            # With room to spare, so that batches that grow do not each cause all shapes to be recorded again.
            room = program.nbytes * 3 // 2 if self.programs else program.nbytes
            self.forget()
            self.memory = aligned_bytes(room)
        elif (known := self._holders.get(trainables)) and not known.holds():
            self.forget()
        program.place(self.memory)
        if trainables not in self._holders:
            if len(self._holders) >= _MOST_PROGRAMS:
                self._holders.clear()
            self._holders[trainables] = guard_holders(trainables)
        if program.ragged not in self.raggeds:
            self.raggeds.append(program.ragged)
        holders = self._latest = self._holders[trainables]
        program.structure_guards = [holders] if holders else []
        # Modules that it called count too: one may hold no Param, or have changed while it was being recorded.
        for guard in dependencies.structures:
            if not (holders and guard.modules.keys() <= holders.modules.keys() and guard.holds()):
                program.structure_guards.append(guard)
        self.programs[_key(signature, program.ragged)] = self._newest = program
        self.rows += len(program.tape.plans)
        while len(self.programs) > _MOST_PROGRAMS or (self.rows > _MOST_ROWS and len(self.programs) > 1):
            self._drop(next(iter(self.programs)))


def _key(signature: list[Any], ragged: frozenset[int]) -> tuple[Any, ...]:
    return tuple([part[1] if k in ragged and len(part[0]) == 1 else part for k, part in enumerate(signature)])


class Compiled(Generic[R]):
    """What `ag.compile` returns. Call it with arrays, from any number of threads."""

    def __init__(
        self, fn: Callable[..., Any], training: bool, grad: bool, params: Any, seed: int | None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile: expected a function, got {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._function, self._training, self._grad = fn, training, grad
        self._seed, members = check_seed(seed), chosen(params)
        # A module is asked again at each recording, since its Params may have been replaced.
        self._params = params if hasattr(params, "parameters") else members
        self._calls = itertools.count()
        self._local = threading.local()
        self._timer: Timer | None = None

    def __call__(self, *arguments: Any, **named: Any) -> R:
        if named:
            return self._run((*arguments, *named.values()), self._next_key, None, tuple(named))
        return self._run(arguments, self._next_key, None)

    def __repr__(self) -> str:
        return f"<compiled {getattr(self._function, '__name__', type(self._function).__name__)}>"

    def _set_timer(self, timer: Timer | None) -> None:
        self._timer = timer

    def _next_key(self) -> int:
        return stream_key(self._seed, next(self._calls))

    def _run(
        self,
        arguments: Sequence[Any],
        key: Callable[[], int],
        held: Pending | None,
        names: tuple[str, ...] = (),
    ) -> Any:
        """See `Program.run`. A trainer calls this to choose the random draws and the moment of delivery.

        The last arguments are passed by their `names`.
        """
        arrays: list[Any] = []
        signature: list[Any] = []
        for x in arguments:  # One loop is quicker than two comprehensions, which shows in a small step.
            if type(x) is not np.ndarray or x.dtype not in _READY:
                x = _prepare(x)
            arrays.append(x)
            signature.append((x.shape, x.dtype) if type(x) is np.ndarray else ((), type(x)))
        if names:
            signature.append(((), names))
        # A workspace is taken while in use, since a NumPy operator may call the function again.
        idle = self._local.__dict__
        space = idle.pop("space", None) or _Workspace()
        try:
            program = space.find(signature) or self._record(space, signature, arrays, names)
            program.tape.timer = self._timer
            if reads.state.listener is None:
                return program.run(arrays, key, held)
            program.report_dependencies()
            with reads.listening(None):
                return program.run(arrays, key, held)
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, MemoryError):
                space.forget()  # It may have come in the middle of a change to the workspace.
            raise
        finally:
            idle["space"] = space

    def _record(
        self, space: _Workspace, signature: list[Any], arrays: list[Any], names: tuple[str, ...]
    ) -> Program:
        dependencies = space.new_dependencies()
        dependencies.draws.search(self._function)
        if not space.programs:  # Reading their states would slow down the recording of each further shape.
            dependencies.draws.search_globals()
        function = functools.partial(_call_by_name, self._function, names)
        program = Program(function, arrays, self._training, self._grad, chosen(self._params), dependencies)
        dependencies.draws.warn()
        space.add(signature, program, dependencies)
        return program


def _call_by_name(function: Callable[..., Any], names: tuple[str, ...], *nodes: Node | None) -> Any:
    first = len(nodes) - len(names)
    return function(*nodes[:first], **dict(zip(names, nodes[first:], strict=True)))


def _prepare(argument: Any) -> Any:
    if argument is None or type(argument) is float:
        return argument
    try:
        return as_array(argument)
    except (TypeError, ValueError) as error:
        raise type(error)(f"compile: in an argument, {error}") from None


@overload
def compile(
    fn: Callable[..., Node],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
) -> Compiled[np.ndarray]: ...
@overload
def compile(
    fn: Callable[..., Sequence[Node]],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
) -> Compiled[tuple[np.ndarray, ...]]: ...
def compile(
    fn: Callable[..., Any],
    *,
    training: bool = True,
    grad: bool = True,
    params: Any = None,
    seed: int | None = None,
) -> Compiled[Any]:
    """Records `fn` once for each shape of its arguments, and replays it as native code without the GIL.

    `fn` takes one node per argument, and returns a node or a tuple of nodes. The result takes arrays and returns
    arrays. It sees later changes to Params: new values, freezing, and a module's Param or submodule being
    replaced. It is recorded again when a gradient, a table or another compiled function that it read has changed.
    Other Python values are fixed at recording, and reading a node's value there is an error.

    Args:
        training: As for `Graph`.
        grad: Each call also runs backward from the first result, which must be one number.
        params: A module or Params. No other Param or table gets a gradient.
        seed: Fixes the sequence of random draws. The first call draws what `Graph(seed=seed)` does.
    """
    return Compiled(fn, training, grad, params, seed)
