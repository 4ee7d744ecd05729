"""`compile`: record a function, and replay it without the GIL."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, Concatenate, Generic, TypeAlias, TypeVar, overload

import numpy as np

from ag.compiler import passes, results
from ag.compiler.arguments import Call, Static, note_arguments, note_non_finite, static_arguments, take_apart
from ag.compiler.cache import Cache
from ag.compiler.frame import Arguments, Frame
from ag.compiler.methods import CompiledMethod, is_method_of
from ag.compiler.pickling import global_name
from ag.compiler.prefetch import keys_only
from ag.compiler.program import Entry, Program
from ag.compiler.trace import Symbols, Trace, Tracer, trace
from ag.core.dependencies import depend_on, never_replay
from ag.core.nested import Structure
from ag.core.node import Node
from ag.core.parameter import chosen, is_several
from ag.core.recorder import Precision, check_precision
from ag.core.seeds import check_seed, stream_key
from ag.guards.guard import Guard
from ag.guards.observer import Unobserved, unwatched
from ag.native import reads
from ag.native.threads.critical import critical
from ag.runtime import anomalies, layout, series
from ag.runtime.host import Pending
from ag.runtime.strings import Strings
from ag.runtime.tape import Timer
from ag.runtime.trainable import Store

_ARRAY = np.ndarray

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


# The second release pickled a compiled function's settings in an object of this name.
Runner = SimpleNamespace
_SETTINGS = ("function", "static", "training", "grad", "params")


class Compiled(Generic[R]):
    """What `ag.compile` returns. Call it with arrays, from any number of threads."""

    _precision: Precision = "float32"  # Pickles of earlier releases have none.

    def __init__(
        self,
        fn: Callable[..., Any],
        training: bool,
        grad: bool,
        params: Any,
        seed: int | None,
        static: Static = (),
        precision: Precision = "float32",
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile: expected a function, got {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        if is_several(params):
            params = list(params)  # An iterator can be read only once.
        chosen(params)
        self._function, self._static = fn, static_arguments(fn, static)
        self._training, self._grad, self._params = training, grad, params
        self._precision = check_precision(precision)
        self._seed, self._draws_taken = check_seed(seed), 0
        self._start()

    def _start(self) -> None:
        """Sets up what a copy does not take over."""
        self._calls = itertools.count(self._draws_taken)
        self._timer: Timer | None = None
        guard = Guard("compile")
        self._cache, self._anomaly_cache = Cache(passes.optimized, guard), Cache(None, guard)
        self._prefetch_cache = Cache(keys_only, Guard("compile"))

    def __call__(self, *arguments: Any, **named: Any) -> R:
        if named:
            return self._run((*arguments, *named.values()), self._next_key, None, tuple(named))
        return self._run(arguments, self._next_key, None)

    def prefetch(self, *arguments: Any, **named: Any) -> None:
        """Starts to read from the disk the rows that a call with these arguments will look up, and returns at once.

        Call it a few batches ahead, for tables that are not in memory. It never changes a result.
        """
        self._run((*arguments, *named.values()), _unused_key, None, tuple(named), self._prefetch_cache)

    def describe(self, *arguments: Any, **named: Any) -> str:
        """The graph that a call with these arguments runs, after the compiler's passes, as text to print."""
        arrays, call = take_apart((*arguments, *named.values()), tuple(named), self._static)
        with reads.listening(Unobserved()):
            return str(passes.optimized(self._trace(arrays, call, self._grad).ir))

    def _run(
        self, arguments: Arguments, random_key: Callable[[], int], deferred: Pending | None,
        names: tuple[str, ...] = (), cache: Cache | None = None,
    ) -> Any:  # fmt: skip
        """The last arguments are passed by their `names`. For `random_key` and `deferred`, see `Frame.call`."""
        if cache is None:
            cache = self._anomaly_cache if anomalies.blocks else self._cache
        arrays, call, entry = arguments, None, None
        signature: Any = ()
        if not names and not self._static:
            for x in arguments:
                if type(x) is not _ARRAY:
                    break
                signature += ((x.shape, x.dtype),)
            else:
                entry = cache.entries.get(signature)
        if entry is None:  # The arguments may have to be converted.
            arrays, call = take_apart(arguments, names, self._static)
            signature = tuple(
                [((), type(x)) if x is None or type(x) is float else (x.shape, x.dtype) for x in arrays]
            )
            signature += (((), call),) if call else ()
            entry = cache.entries.get(signature)
        # A caller that is being recorded must see all that this function reads.
        is_nested = reads.state.listener is not None
        if entry is None or is_nested or not entry.validity.holds():
            grad = self._grad and cache is not self._prefetch_cache
            roots = [self._function, *(call.static_values() if call else ())]
            entry = cache.update(
                signature, functools.partial(self._trace, arrays, call, grad), roots, is_nested
            )
        program = entry.program
        movable = program.stores_that_move()
        # A workspace is taken while in use, since a NumPy operator may call the function again.
        space = cache.workspaces.take(entry.nbytes)
        try:
            frame = entry.frame_in(space)
            frame.timer = self._timer
            if not is_nested and not movable:
                result = frame.call(arrays, random_key, deferred)
            elif not is_nested and (found := _run_between_moves(program, frame, arrays, movable)):
                result = found[0]
            else:
                if is_nested:
                    _report_to_caller(program)
                with critical, contextlib.ExitStack() as stack, unwatched():
                    for store, for_rows in movable:
                        stack.enter_context(store.hold(for_rows))
                    result = frame.call(arrays, random_key, deferred)
        except Exception as error:
            # After Ctrl-C, in contrast, the workspace is dropped, since its frame may be half released.
            if isinstance(error, FloatingPointError) and cache is self._anomaly_cache:
                note_non_finite(error, arrays, call)
            cache.workspaces.give_back(space)
            raise
        cache.workspaces.give_back(space)
        return result

    def _series_entry(self, batch: Arguments) -> Entry | None:
        """The entry for this batch, if there is one and it needs no Python between batches."""
        if None in (signature := _dense_signature(batch)) or self._static or self._timer or anomalies.blocks:
            return None
        entry = self._cache.entries.get(tuple(signature))
        if entry is None or not entry.program.can_run_series or entry.program.stores_that_move():
            return None
        return entry if entry.validity.holds() else None

    def _run_series(
        self, entry: Entry, batches: Iterable[Arguments], keys: Iterable[int], then: series.Routine
    ) -> tuple[list[float], int]:
        """`Frame.call_series` on those of the first batches that are like the very first, whose `entry` this is."""
        _, alike = next(itertools.groupby(batches, _dense_signature))
        space = self._cache.workspaces.take(entry.nbytes)
        result = entry.frame_in(space).call_series(list(alike), keys, then)
        self._cache.workspaces.give_back(space)
        return result

    def _trace(
        self, arrays: Arguments, call: Call | None, grad: bool, symbols: Symbols | None = None
    ) -> Trace:
        def apply(tracer: Tracer, nodes: list[Any]) -> tuple[list[Node], Structure]:
            returned = call.apply(self._function, *nodes) if call else self._function(*nodes)
            return results.of_compiled(tracer, returned, grad)

        arrays = [np.asarray(x) if type(x) is Strings else x for x in arrays]
        try:
            traced = trace(
                "compile", apply, arrays, arrays.__getitem__, self._training, self._precision, symbols
            )
        except (AttributeError, RuntimeError, TypeError) as error:
            note_arguments(error, arrays, call)
            raise
        # A module is asked for its Params at each recording, since they may have been replaced.
        allowed = chosen(self._params)
        trained = traced.trainables if allowed is None else traced.trainables & allowed
        for value in traced.ir.values:
            if value.plan.kind == layout.LOOKUP and value.source.trainable not in trained:
                value.source.create_no_rows()
        with reads.listening(None):  # The guard already knows which Params the trace uses.
            trained = frozenset([each for each in trained if grad and each.requires_grad])
        return traced._replace(ir=traced.ir._replace(trained=trained))

    def __set_name__(self, owner: type, name: str) -> None:
        if is_method_of(self._function, owner):
            setattr(owner, name, CompiledMethod(self._function, self._for_object))

    def _for_object(self, method: MethodType) -> "Compiled[R]":
        static = [x - 1 if isinstance(x, int) else x for x in self._static - {0, "self"}]
        return _Bound(method, self._training, self._grad, self._params, self._seed, static, self._precision)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return global_name(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """A copy records for itself."""
        own = ("_calls", "_timer", "_cache", "_anomaly_cache", "_prefetch_cache")
        return vars(self) | dict.fromkeys(own) | {"__annotations__": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if runner := vars(self).pop("_runner", None):
            vars(self).update({f"_{name}": getattr(runner, name) for name in _SETTINGS})
        self._start()

    def __repr__(self) -> str:
        return f"<compiled {getattr(self._function, '__name__', type(self._function).__name__)}>"

    def _next_key(self) -> int:
        number = next(self._calls)
        self._draws_taken = number + 1  # For `__setstate__`, since `itertools.count` cannot be pickled.
        return stream_key(self._seed, number)


def _dense_signature(batch: Arguments) -> list[Any]:
    """The shape and type of each array that is in C order, and None for any other argument."""
    return [(x.shape, x.dtype) if type(x) is _ARRAY and x.flags.c_contiguous else None for x in batch]


def _report_to_caller(program: Program) -> None:
    """For a call from a function that is being recorded, which keeps this call's results as constants."""
    for trainable in program.trace.trainables:
        depend_on(trainable)
    if program.must_run_every_time:
        never_replay()


def _unused_key() -> int:
    """The key of random draws, for a run whose results do not depend on it."""
    return 0


def _run_between_moves(
    program: Program, frame: Frame, arrays: Arguments, movable: list[tuple[Store, bool]]
) -> list[Any]:
    """Runs a program without holding its stores, which costs more than a small request.

    Gives a list with its result, or an empty one if it has effects or a store has moved to another commit meanwhile.
    """
    if program.must_run_every_time:
        return []
    before = 0
    for store, _ in movable:
        before += (moves := store.moves)
        if moves & 1:
            return []
    try:
        found = [frame.call(arrays, _unused_key, None)]
    except Exception:  # A mixture of two commits may be the cause.
        return []
    for store, _ in movable:
        before -= store.moves
    return [] if before else found


class _Bound(Compiled[R]):
    """One object's compiled method. Like any method, it is pickled as the object and a name."""

    __wrapped__: MethodType

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce__()


@overload
def compile(
    fn: Callable[..., Node],
    *,
    training: bool = ...,
    grad: bool = ...,
    params: Any = ...,
    seed: int | None = ...,
    static: Static = ...,
    precision: Precision = ...,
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
    precision: Precision = ...,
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
    precision: Precision = ...,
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
    precision: Precision = ...,
) -> Compiled[Any]: ...
def compile(
    fn: Callable[..., Any],
    *,
    training: bool = True,
    grad: bool = True,
    params: Any = None,
    seed: int | None = None,
    static: Static = (),
    precision: Precision = "float32",
) -> Compiled[Any]:
    """Records `fn`, and replays it as native code without the GIL, on arguments of any size and from any thread.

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
        precision: As for `Graph`.
    """
    return Compiled(fn, training, grad, params, seed, static, precision)
