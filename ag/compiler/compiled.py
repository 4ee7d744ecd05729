"""`compile`: record a function once per shape, and replay it without the GIL."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, TypeAlias, TypeVar, overload

import numpy as np

from ag.compiler import passes, results
from ag.compiler.arguments import Call, Static, note_arguments, note_non_finite, static_arguments, take_apart
from ag.compiler.methods import CompiledMethod, is_method_of
from ag.compiler.pickling import global_name
from ag.compiler.prefetch import keys_only
from ag.compiler.program import Batch, Program
from ag.compiler.trace import Trace, Tracer, trace
from ag.compiler.workspace import Transform, Workspace
from ag.core.dependencies import depend_on, never_replay
from ag.core.nested import Structure
from ag.core.node import Node
from ag.core.parameter import chosen, is_several
from ag.core.seeds import check_seed, stream_key
from ag.guards.guard import Guard
from ag.guards.observer import Unobserved, unwatched
from ag.native import reads
from ag.native.threads.critical import critical
from ag.runtime import anomalies, layout
from ag.runtime.host import Pending
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64
from ag.runtime.tape import Timer
from ag.runtime.trainable import Keeper, Trainable

_ARRAY, _READY = np.ndarray, frozenset((FLOAT32, FLOAT64, INT64, BOOL))

R = TypeVar("R")
_Inner: TypeAlias = Sequence[object] | Mapping[Any, object]
# No flat tuple may fit two overloads of `compile`, or mypy takes the result for Any. So this type leaves them out,
# and its overload has `Concatenate`, which keeps out lambdas: their items are Any, and would fit.
_Nested: TypeAlias = (
    Sequence[_Inner]
    | tuple[_Inner, *tuple[object, ...]]
    | tuple[object, _Inner, *tuple[object, ...]]
    | tuple[*tuple[object, ...], _Inner]
)


class _Idle(threading.local):
    """Each thread's workspaces by their transform. The one for `detect_anomaly` has none."""

    def __init__(self) -> None:
        self.workspaces: dict[Transform | None, Workspace] = {}


class Runner:
    """What a `Compiled` does. A Trainer uses it directly, to choose the random draws and the moment of delivery."""

    def __init__(
        self,
        function: Callable[..., Any],
        training: bool,
        grad: bool,
        params: Any,
        static: frozenset[int | str],
        transform: Transform = passes.optimized,
    ) -> None:
        self.function, self.static = function, static
        self.training, self.grad, self.params, self._transform = training, grad, params, transform
        self._keys_only: Runner | None = None
        self._idle, self._guard = _Idle(), Guard("compile")
        self._timer: Timer | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy records for itself."""
        return vars(self) | {"_keys_only": None, "_idle": None, "_guard": None, "_timer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _idle=_Idle(), _guard=Guard("compile"))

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
        arrays, call = arguments, None
        signature: list[Any] = [(x.shape, x.dtype) for x in arrays if type(x) is _ARRAY and x.dtype in _READY]
        if len(signature) < len(arguments) or names or self.static:
            arrays, call = take_apart(arguments, names, self.static)
            signature = [(x.shape, x.dtype) if type(x) is _ARRAY else ((), type(x)) for x in arrays]
            if call:
                signature.append(((), call))
        transform: Transform | None = self._transform
        if anomalies.blocks and transform is passes.optimized:
            transform = None
        # A workspace is taken while in use, since a NumPy operator may call the function again.
        idle = self._idle.workspaces
        space = idle.pop(transform, None) or Workspace(transform)
        try:
            entry, is_nested = space.find(signature), reads.state.listener is not None
            # A caller that is being recorded must see all that this function reads.
            if entry is None or is_nested or not entry.validity.holds():
                roots = [self.function, *(call.static_values() if call else ())]
                traced, within = self._guard.record(functools.partial(self.trace, arrays, call), roots)
                entry = space.update(signature, len(arrays), traced, self._guard, within)
            if entry.generation != Trainable.generation:
                entry.find_keepers()
            program = entry.program
            program.tape.timer = self._timer
            readers = entry.keepers and [pair for pair in entry.keepers if pair[0].can_move]
            if not is_nested:
                if not readers:
                    return program.run(arrays, key, held)
                if found := _run_between_moves(program, arrays, readers):
                    return found[0]
            else:
                for trainable in entry.trace.trainables:
                    depend_on(trainable)
                if program.must_run_every_time:
                    never_replay()
            with critical, contextlib.ExitStack() as stack, unwatched():
                for keeper, for_rows in readers:
                    stack.enter_context(keeper.hold(for_rows))
                return program.run(arrays, key, held)
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, MemoryError):
                space.forget()  # It may have come in the middle of a change to the workspace.
            elif isinstance(error, FloatingPointError) and transform is None:
                note_non_finite(error, arrays, call)
            raise
        finally:
            idle[transform] = space

    def series_of(self, batches: Iterable[Batch]) -> tuple[Program, list[Batch]] | None:
        """This thread's program for the first batch, if that can `run_series`, and the first batches that fit it."""
        signature, alike = next(itertools.groupby(batches, _dense_signature))
        space = self._idle.workspaces.get(self._transform)
        if space is None or None in signature or self.static or anomalies.blocks:
            return None
        found = space.find(signature)
        if found is None or found.generation != Trainable.generation or not found.validity.holds():
            return None
        if any(keeper.can_move for keeper, _ in found.keepers):
            return None
        return (found.program, list(alike)) if found.program.can_run_series else None

    def prefetch(self, arguments: Sequence[Any], names: tuple[str, ...] = ()) -> None:
        if self._keys_only is None:
            self._keys_only = Runner(self.function, self.training, False, None, self.static, keys_only)
        self._keys_only.run(arguments, int, None, names)

    def trace(self, arrays: Sequence[Any], call: Call | None) -> Trace:
        def apply(tracer: Tracer, nodes: list[Any]) -> tuple[list[Node], Structure]:
            returned = call.apply(self.function, *nodes) if call else self.function(*nodes)
            return results.of_compiled(tracer, returned, self.grad)

        try:
            traced = trace("compile", apply, arrays, arrays.__getitem__, self.training)
        except (AttributeError, RuntimeError, TypeError) as error:
            note_arguments(error, arrays, call)
            raise
        # A module is asked for its Params at each recording, since they may have been replaced.
        allowed = chosen(self.params)
        trained = traced.trainables if allowed is None else traced.trainables & allowed
        for value in traced.form.values:
            if value.plan.kind == layout.LOOKUP and value.source.trainable not in trained:
                value.source.create_no_rows()
        with reads.listening(None):  # The guard already knows which Params the trace uses.
            trained = frozenset([each for each in trained if self.grad and each.requires_grad])
        return traced._replace(form=traced.form._replace(trained=trained))


def _dense_signature(batch: Batch) -> list[Any]:
    """The shape and type of each array that is in C order, and None for any other argument."""
    return [(x.shape, x.dtype) if type(x) is _ARRAY and x.flags.c_contiguous else None for x in batch]


def _run_between_moves(
    program: Program, arrays: Sequence[Any], readers: list[tuple[Keeper, bool]]
) -> list[Any]:
    """Runs a program without holding its stores, which costs more than a small request.

    Gives a list with its result, or an empty one if it has effects or a store has moved to another commit meanwhile.
    """
    if program.must_run_every_time:
        return []
    before = 0
    for keeper, _ in readers:
        before += (moves := keeper.moves)
        if moves & 1:
            return []
    try:
        found = [program.run(arrays, int, None)]
    except Exception:  # A mixture of two commits may be the cause.
        return []
    for keeper, _ in readers:
        before -= keeper.moves
    return [] if before else found


class Compiled(Generic[R]):
    """What `ag.compile` returns. Call it with arrays, from any number of threads."""

    def __init__(
        self,
        fn: Callable[..., Any],
        training: bool,
        grad: bool,
        params: Any,
        seed: int | None,
        static: Static = (),
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile: expected a function, got {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        if is_several(params):
            params = list(params)  # An iterator can be read only once.
        chosen(params)
        self._seed, self._calls, self._draws_taken = check_seed(seed), itertools.count(), 0
        self._runner = Runner(fn, training, grad, params, static_arguments(fn, static))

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
        arrays, call = take_apart((*arguments, *named.values()), tuple(named), self._runner.static)
        with reads.listening(Unobserved()):
            return str(passes.optimized(self._runner.trace(arrays, call).form))

    def __set_name__(self, owner: type, name: str) -> None:
        if is_method_of(function := self._runner.function, owner):
            setattr(owner, name, CompiledMethod(function, self._for_object))

    def _for_object(self, method: MethodType) -> "Compiled[R]":
        runner = self._runner
        static = [x - 1 if isinstance(x, int) else x for x in runner.static - {0, "self"}]
        return _Bound(method, runner.training, runner.grad, runner.params, self._seed, static)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return global_name(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": None, "__annotations__": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=itertools.count(state["_draws_taken"]))

    def __repr__(self) -> str:
        function = self._runner.function
        return f"<compiled {getattr(function, '__name__', type(function).__name__)}>"

    def _next_key(self) -> int:
        number = next(self._calls)
        self._draws_taken = number + 1  # For `__setstate__`, since `itertools.count` cannot be pickled.
        return stream_key(self._seed, number)


class _Bound(Compiled[R]):
    """One object's compiled method. Like any method, it is pickled as the object and a name."""

    __wrapped__: MethodType

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce__()


def runner_of(compiled: Compiled[Any]) -> Runner:
    return compiled._runner  # noqa: SLF001 (the one way past its public interface)


@overload
def compile(
    fn: Callable[..., Node],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
    static: Static = ...,
) -> Compiled[np.ndarray]: ...
@overload
def compile(
    fn: Callable[..., Sequence[Node]],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
    static: Static = ...,
) -> Compiled[tuple[np.ndarray, ...]]: ...
@overload
def compile(
    fn: Callable[..., Mapping[Any, object]],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
    static: Static = ...,
) -> Compiled[Any]: ...
@overload
def compile(
    fn: Callable[Concatenate[Any, ...], _Nested],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
    static: Static = ...,
) -> Compiled[Any]: ...
def compile(
    fn: Callable[..., Any],
    *,
    training: bool = True,
    grad: bool = True,
    params: Any = None,
    seed: int | None = None,
    static: Static = (),
) -> Compiled[Any]:
    """Records `fn` once for each shape of its arguments, and replays it as native code without the GIL.

    `fn` takes nodes and returns nodes, alone or in tuples, lists and dicts. The result takes and returns arrays in
    their places. A call gives what an eager graph would give now: `fn` is recorded again when an attribute, a global
    or an array that it read has changed. Reading a node's value there is an error. As a decorator of a method, it
    compiles that for each object.

    Args:
        training: As for `Graph`.
        grad: Each call also runs backward from the first result, or a dict's "loss", which must be one number.
        params: A module or Params. No other Param or table gets a gradient.
        seed: Fixes the sequence of random draws. The first call draws what `Graph(seed=seed)` does.
        static: The names or positions of arguments that `fn` gets as they are. Each new value is recorded anew.
    """
    return Compiled(fn, training, grad, params, seed, static)
