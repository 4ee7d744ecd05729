"""`compile`: record a function once per shape, and replay it without the GIL."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from ag.compiler import passes
from ag.compiler.guards import Dependencies
from ag.compiler.prefetch import keys_only
from ag.compiler.program import Program
from ag.compiler.trace import Trace, trace
from ag.compiler.workspace import Workspace
from ag.core.dependencies import never_replay
from ag.core.form import Form
from ag.core.node import Node
from ag.core.parameter import chosen
from ag.core.seeds import check_seed, stream_key
from ag.native import reads
from ag.native.critical import critical
from ag.runtime.host import Pending
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, as_array
from ag.runtime.tape import Timer
from ag.runtime.trainable import Keeper

_READY = frozenset((FLOAT32, FLOAT64, INT64, BOOL))

R = TypeVar("R")


class Runner:
    """What a `Compiled` does. A Trainer uses it directly, to choose the random draws and the moment of delivery."""

    def __init__(
        self,
        function: Callable[..., Any],
        training: bool,
        grad: bool,
        params: Any,
        transform: Callable[[Form], Form] = passes.optimized,
    ) -> None:
        self.function, self._training, self._grad, self._transform = function, training, grad, transform
        self._keys_only: Runner | None = None
        members = chosen(params)
        # A module is asked again at each recording, since its Params may have been replaced.
        self._chosen = functools.partial(chosen, params) if hasattr(params, "parameters") else lambda: members
        self._local = threading.local()
        self._timer: Timer | None = None

    def set_timer(self, timer: Timer | None) -> None:
        self._timer = timer

    def run(
        self,
        arguments: Sequence[Any],
        key: Callable[[], int],
        held: Pending | None,
        names: tuple[str, ...] = (),
    ) -> Any:
        """See `Program.run`. The last arguments are passed by their `names`."""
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
        space = idle.pop("space", None) or Workspace(self._transform)
        try:
            if (found := space.find(signature)) is None:
                dependencies = space.new_dependencies()
                found = space.add(signature, self.trace(arrays, names, dependencies), dependencies)
            program, guards = found
            program.tape.timer = self._timer
            readers = guards.keepers and [pair for pair in guards.keepers if pair[0].readonly]
            if reads.state.listener is None:
                if not readers:
                    return program.run(arrays, key, held)
                if not program.must_run_every_time and (
                    results := _run_between_moves(program, arrays, readers)
                ):
                    return results[0]
            else:
                guards.report()
                if program.must_run_every_time:
                    never_replay()
            with critical, contextlib.ExitStack() as stack, reads.listening(None):
                for keeper, for_rows in readers:
                    stack.enter_context(keeper.hold(for_rows))
                return program.run(arrays, key, held)
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, MemoryError):
                space.forget()  # It may have come in the middle of a change to the workspace.
            raise
        finally:
            idle["space"] = space

    def prefetch(self, arguments: Sequence[Any], names: tuple[str, ...] = ()) -> None:
        if self._keys_only is None:
            self._keys_only = Runner(self.function, self._training, False, None, keys_only)
        self._keys_only.run(arguments, int, None, names)

    def trace(self, arrays: Sequence[Any], names: tuple[str, ...], dependencies: Dependencies) -> Trace:
        dependencies.draws.search(self.function)
        dependencies.draws.search_globals()
        function, members = functools.partial(_call_by_name, self.function, names), self._chosen()
        traced = trace(function, arrays, self._training, self._grad, members, dependencies)
        dependencies.draws.warn()
        return traced


def _run_between_moves(program: Program, arrays: list[Any], readers: list[tuple[Keeper, bool]]) -> list[Any]:
    """Runs a program that has no effects without holding its stores, which costs more than a small request.

    Gives a list with its result, or an empty one if a store has moved to another commit meanwhile.
    """
    before = 0
    for keeper, _ in readers:
        before += (moves := keeper.moves)
        if moves & 1:
            return []
    try:
        results = [program.run(arrays, int, None)]
    except Exception:  # A mixture of two commits may be the cause.
        return []
    for keeper, _ in readers:
        before -= keeper.moves
    return [] if before else results


class Compiled(Generic[R]):
    """What `ag.compile` returns. Call it with arrays, from any number of threads."""

    def __init__(
        self, fn: Callable[..., Any], training: bool, grad: bool, params: Any, seed: int | None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile: expected a function, got {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._seed, self._calls = check_seed(seed), itertools.count()
        self._runner = Runner(fn, training, grad, params)

    def __call__(self, *arguments: Any, **named: Any) -> R:
        if named:
            return self._runner.run((*arguments, *named.values()), self._next_key, None, tuple(named))
        return self._runner.run(arguments, self._next_key, None)

    def prefetch(self, *arguments: Any, **named: Any) -> None:
        """Starts to read from the disk the rows that a call with these arguments will look up, and returns at once.

        Call it a few batches ahead, for tables that are not in memory. It never changes a result.
        """
        self._runner.prefetch((*arguments, *named.values()), tuple(named))

    def describe(self, *arguments: Any, **named: Any) -> str:
        """The graph that a call with these arguments runs, after the compiler's passes, as text to print."""
        arrays = list(map(_prepare, (*arguments, *named.values())))
        return str(passes.optimized(self._runner.trace(arrays, tuple(named), Dependencies(None)).form))

    def __repr__(self) -> str:
        function = self._runner.function
        return f"<compiled {getattr(function, '__name__', type(function).__name__)}>"

    def _next_key(self) -> int:
        return stream_key(self._seed, next(self._calls))


def runner_of(compiled: Compiled[Any]) -> Runner:
    return compiled._runner  # noqa: SLF001 (the one way past its public interface)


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
