"""`function`: record a function once per shape, and append its rows to the caller's graph at each call."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np

from ag.compiler import results
from ag.compiler.arguments import static_key
from ag.compiler.comparison import are_equal
from ag.compiler.pickling import global_name
from ag.compiler.recording import BoundRecording, Recording
from ag.compiler.trace import Trace, trace
from ag.core import callers
from ag.core.graph import Graph
from ag.core.nested import flatten, leaves_of, rebuild
from ag.core.node import Node
from ag.core.operands import as_nodes
from ag.guards.guard import Guard
from ag.native import reads
from ag.runtime import anomalies
from ag.runtime.arrays import as_array
from ag.runtime.spec import spec

_MOST_RECORDINGS = 1024
_SEQUENCES = tuple, list

F = TypeVar("F", bound=Callable[..., Any])


class _Recordings:
    """The recordings of one function, or of one object's method. A copy of this object is empty."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Recording] = {}
        self.guard = Guard("function")

    def __reduce__(self) -> Any:
        return _Recordings, ()


def _take_apart(values: list[Any], key: list[Any]) -> list[Any]:
    """Gives the nodes and arrays, the outermost first. `key` gets all that a recording depends on."""
    operands: list[Any] = []
    for x in values:  # The list grows meanwhile. Recursion would show in the time of a call.
        if isinstance(x, Node):
            operands.append(x)
            key.append(x._spec)
        elif isinstance(x, _SEQUENCES):
            key.append((type(x), len(x)))
            values.extend(x)
        elif isinstance(x, np.ndarray):
            operands.append(x := as_array(x))
            key.append(spec(x.shape, x.dtype))
        elif isinstance(x, Mapping):
            key.append((dict, *x))
            values += x.values()
        else:
            key.append(static_key(x))
    return operands


class Function:
    """What `ag.function` returns."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"function: expected a function, got {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._recordings, self._is_method = _Recordings(), False

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        key: list[Hashable] = [self, tuple(named)] if named else [self]
        nodes = _take_apart([*arguments, *named.values()] if named else [*arguments], key)
        rows = []
        try:
            tape = nodes[0]._recorder.tape
            for x in nodes:  # A comprehension is a call, which would show in the time.
                if x._tape is tape:
                    rows.append(x._id)
        except (AttributeError, IndexError):
            pass
        if not rows or len(rows) < len(nodes):
            nodes = self._as_nodes(nodes, arguments, named)
            tape, rows = nodes[0]._tape, [x._id for x in nodes]
        if anomalies.blocks:  # Each operator must know its own line.
            return self._call_on(arguments, named, nodes)
        recorder = nodes[0]._recorder
        if tape.numbers and (wide := [k for k, i in enumerate(rows) if i in tape.numbers]):
            key.append(frozenset(wide))
            rows += [tape.numbers[rows[k]] for k in wide]
        try:
            bound = recorder.bound_recordings.get(signature := tuple(key))
        except TypeError as error:
            raise TypeError(
                f"{self._name}: an argument of an ag.function must be a node, an array, a hashable value, or "
                f"tuples, lists and dicts of those ({error})"
            ) from None
        if bound is None or len(recorder.step_starts) > bound.last_step or not bound.recording.holds():
            recording = self._recording(
                (recorder.training, recorder.precision, recorder.batch, *key[1:]), nodes, arguments, named
            )
            if recording is None:
                return self._call_on(arguments, named, nodes)
            if (
                bound is None
                or bound.recording is not recording
                or len(recorder.step_starts) > bound.last_step
            ):
                bound = recorder.bound_recordings[signature] = BoundRecording(recording, recorder)
        recording = bound.recording
        if recording.draws:
            drawn = [recorder.random_key(), *(recorder.draw()[1] for _ in range(recording.draws))]
            nodes, rows = nodes + drawn, rows + [node.id for node in drawn]
        returned = recorder.record_template(recording.template, bound.words, rows, nodes)
        return tuple(returned) if recording.is_tuple else rebuild(recording.structure, [*returned, None])

    def _as_nodes(
        self, operands: list[Any], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> list[Node]:
        if not any(isinstance(x, Node) for x in operands):
            has_graph = any(isinstance(x, Graph) for x in (*arguments, *named.values()))
            hint = ", in place of the graph" if has_graph else ""
            raise TypeError(
                f"{self._name}: an ag.function records in the graph of its arguments, and none is a node. "
                f"Pass what changes from call to call as g.constant(x){hint}"
            )
        return as_nodes(self._name, *operands)

    def _recording(
        self, key: Hashable, nodes: list[Node], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Recording | None:
        """None if the function is to run on the caller's nodes, as plain code does."""
        # A caller that is being recorded must see all that this function reads.
        if reads.state.listener is not None:
            return None
        recordings = self._recordings
        state = getattr(arguments[0], "__dict__", None) if self._is_method and arguments else None
        if isinstance(state, dict):
            # Recordings refer to the object. Kept in the object, they are freed with it.
            recordings = state.setdefault(f"_recordings of {self.__wrapped__.__qualname__}", _Recordings())
        earlier, guard = recordings.by_key.get(key), recordings.guard
        if earlier and earlier.holds():
            return earlier
        if guard.pauses():
            return None
        if len(recordings.by_key) >= _MOST_RECORDINGS:
            recordings.by_key.clear()
            callers.warn(
                f"{self._name}: this ag.function has been recorded {_MOST_RECORDINGS} times, which is slow. It "
                "is recorded for each shape and for each Python value, so pass what changes as g.constant(x)"
            )
        others = [x for x in leaves_of((arguments, named)) if not isinstance(x, Node | np.ndarray)]
        traced, within = guard.record(
            lambda: self._trace(nodes, arguments, named), [self.__wrapped__, *others]
        )
        is_equal = earlier is not None and are_equal(earlier.trace, traced)
        validity = guard.judge(within, earlier.validity if earlier else None, is_equal)
        if earlier and is_equal and not earlier.template.has_hosts:
            earlier.validity, earlier.holds = validity, validity.holds
            return earlier
        recording = recordings.by_key[key] = Recording(traced, validity, nodes[0]._recorder.batch)
        return recording

    def _trace(self, nodes: list[Node], arguments: Sequence[Any], named: Mapping[str, Any]) -> Trace:
        caller = nodes[0]._recorder
        numbers = caller.tape.numbers

        def value_of(position: int) -> np.ndarray:
            i = nodes[position].id
            caller.compute(i + 1)
            return caller.tape.value(numbers.get(i, i))

        return trace(
            self._name,
            lambda tracer, given: results.of_function(tracer, self._call_on(arguments, named, given)),
            [0.0 if x.id in numbers else x for x in nodes],
            value_of,
            caller.training,
            caller.precision,
        )

    def _call_on(self, arguments: Sequence[Any], named: Mapping[str, Any], nodes: list[Node]) -> Any:
        """Calls the function itself, with `nodes` in the place of what `_take_apart` gives."""
        leaves: list[Any] = []
        structure = flatten((arguments, named), leaves)
        if any(isinstance(x, Graph) for x in leaves):
            raise TypeError(
                f"{self._name}: an ag.function cannot take a graph; use x.graph of one of its nodes"
            )
        parts, remaining = [structure], iter(nodes)
        for part in parts:  # The outermost come first, as in `_take_apart`.
            if not isinstance(part, int):
                parts += part.children
            elif isinstance(leaves[part], Node | np.ndarray):
                leaves[part] = next(remaining)
        positional, by_name = rebuild(structure, leaves)
        return self.__wrapped__(*positional, **by_name)

    def __reduce__(self) -> Any:
        """A copy records for itself."""
        return global_name(self) or (Function, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"<ag.function {self._name}>"


def function(fn: F) -> F:
    """Records `fn` once for each shape. A call then adds all its operators to the caller's graph in one step.

    That costs about what one operator costs, in any kind of graph. `fn` can be a function, a method or a module. It
    takes and returns nodes, also in tuples, lists and dicts. Arrays become constants. Any other argument, such as a
    number or a Param, is passed as it is, and each value of it is recorded for itself.

    Params and lookups in it get their gradients, and each call draws new random numbers. As with `compile`, it is
    recorded again when a Python value that it read has changed, and reading a node's value there is an error.
    """
    return fn if isinstance(fn, Function) else cast(F, Function(fn))
