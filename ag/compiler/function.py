"""`function`: record a function once per shape, and append its rows to the caller's graph at each call."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np

from ag.compiler.arguments import static_key
from ag.compiler.pickling import global_name
from ag.compiler.recording import BoundRecording, Recording
from ag.core import callers
from ag.core.graph import Graph
from ag.core.nested import flatten, is_container, rebuild
from ag.core.node import Node
from ag.core.operands import as_nodes
from ag.ops.joins import StackedNode
from ag.runtime import anomalies
from ag.runtime.arrays import as_array
from ag.runtime.spec import spec

_MOST_RECORDINGS = 1024
_SEQUENCES = tuple, list, StackedNode

F = TypeVar("F", bound=Callable[..., Any])


class _Recordings:
    """The recordings of one function, or of one object's method. A copy of this object is empty."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Recording] = {}

    def __reduce__(self) -> Any:
        return _Recordings, ()


def _take_apart(values: list[Any], key: list[Any]) -> list[Any]:
    """Gives the nodes and arrays, the outermost first. `key` gets all that a recording depends on."""
    operands: list[Any] = []
    for x in values:  # The list grows meanwhile. Recursion would show in the time of a call.
        if type(x) is Node or (isinstance(x, Node) and not isinstance(x, StackedNode)):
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
        if bound is None or len(recorder.step_starts) > bound.last_step:
            recording = self._recording(
                (recorder.training, recorder.batch, *key[1:]), nodes, arguments, named
            )
            bound = recorder.bound_recordings[signature] = BoundRecording(recording, recorder)
        recording = bound.recording
        if recording.draws:
            drawn = [node for _ in range(recording.draws) for node in recorder.draw()]
            nodes, rows = nodes + drawn, rows + [node.id for node in drawn]
        results = recorder.record_template(recording.template, bound.words, rows, nodes)
        if recording.is_tuple:
            return tuple(results)
        return rebuild(recording.structure, [None if k is None else results[k] for k in recording.leaves])

    def _as_nodes(
        self, operands: list[Any], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> list[Node]:
        if not any(isinstance(x, Node) for x in operands):
            has_graph = any(isinstance(x, Graph) for x in (*arguments, *named.values()))
            raise TypeError(
                f"{self._name}: an ag.function records in the graph of its arguments, and none is a node. "
                f"Pass what changes from call to call as g.constant(x){', in place of the graph' * has_graph}"
            )
        return as_nodes(self._name, *operands)

    def _recording(
        self, key: Hashable, nodes: list[Node], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Recording:
        recordings = self._recordings
        state = getattr(arguments[0], "__dict__", None) if self._is_method and arguments else None
        if isinstance(state, dict):
            # Recordings refer to the object. Kept in the object, they are freed with it.
            recordings = state.setdefault(f"_recordings of {self.__wrapped__.__qualname__}", _Recordings())
        recording = recordings.by_key.get(key)
        if recording is None or not recording.holds():
            if len(recordings.by_key) >= _MOST_RECORDINGS:
                recordings.by_key.clear()
                callers.warn(
                    f"{self._name}: this ag.function has been recorded {_MOST_RECORDINGS} times, which is slow. It "
                    "is recorded for each shape and for each Python value, so pass what changes as g.constant(x)"
                )
            call = functools.partial(self._call_on, arguments, named)
            recording = recordings.by_key[key] = Recording(self.__wrapped__, self._name, nodes, call)
        return recording

    def _call_on(self, arguments: Sequence[Any], named: Mapping[str, Any], nodes: list[Node]) -> Any:
        """Calls the function itself, with `nodes` in the place of what `_take_apart` gives."""
        leaves: list[Any] = []
        structure = flatten(
            (arguments, named), leaves, lambda x: is_container(x) or isinstance(x, StackedNode)
        )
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

    Params and lookups in it get their gradients, and each call draws new random numbers. If a module's Param or
    submodule is replaced, the next graph notices. Other Python values are fixed at recording, and reading a node's
    value there is an error.
    """
    return fn if isinstance(fn, Function) else cast(F, Function(fn))
