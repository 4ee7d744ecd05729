"""Turns what users pass to an operator into nodes of one graph, with the types that the operator takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.core.definition import ALIKE, ANY, FLOAT, INDEX, ITEMS, KEYS, MASK, NUMBER, TEXT, Kind
from ag.core.node import Node
from ag.core.parameter import NO_GRAPH, Parameter
from ag.core.recorder import Recorder
from ag.runtime.arrays import as_array
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, STRING
from ag.symbolic.numbers import is_symbolic

_ACCEPTED = {INDEX: "i", MASK: "b", KEYS: "iO", TEXT: "O", ITEMS: "fibO"}


def recorder_among(name: str, *inputs: Any) -> Recorder:
    """The recorder of the first node among an operator's inputs."""
    for x in inputs:
        if isinstance(x, Node):
            return x._recorder
    cure = "make one with g.constant(x) or g.variable(x), where g is an ag.Graph, or call a model through ag.compile"
    if isinstance(inputs[0] if inputs else None, Parameter):
        cure = NO_GRAPH
    raise TypeError(f"{name}: no operand is a node, so there is no graph to record in; {cure}")


def as_nodes(name: str, *inputs: Any) -> list[Node]:
    """Each input as a node of the same graph, for operators that are written with other operators."""
    recorder = None
    for x in inputs:  # Most often they are that already.
        if not isinstance(x, Node) or x._tape is not (recorder := recorder or x._recorder).tape:
            break
    else:
        if recorder:
            return list(inputs)
    recorder = recorder_among(name, *inputs)
    floats = next(
        (x.dtype for x in inputs if isinstance(x, (Node, Parameter)) and x.dtype.kind == "f"), FLOAT32
    )
    return [_as_node(name, recorder, x, floats) for x in inputs]


def _as_node(name: str, recorder: Recorder, x: Any, floats: np.dtype) -> Node:
    if isinstance(x, Node):
        recorder.check(x, name)
        return x
    if isinstance(x, Parameter):
        return recorder.wrap(x)
    if is_symbolic(x):
        return recorder.computed((), as_array, x, floats)
    try:
        return recorder.constant(as_array(x, floats))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def holds_strings(x: Any) -> bool:
    if isinstance(x, Node):
        return x._spec.dtype.hasobject
    while isinstance(x, (list, tuple)) and x:
        x = x[0]
    if isinstance(x, np.ndarray) and x.dtype == STRING:
        return x.size > 0 and isinstance(x.flat[0], str)
    return isinstance(x, str) or (isinstance(x, np.ndarray) and x.dtype.kind in "OUT")


def coerce(
    name: str, inputs: Sequence[Any], kinds: Sequence[tuple[str, Kind]]
) -> tuple[Recorder, list[Node | None]]:
    recorder = recorder_among(name, *inputs)
    if alike := [x for x, (_, kind) in zip(inputs, kinds, strict=True) if kind is ALIKE]:
        common_kind = TEXT if any(map(holds_strings, alike)) else ANY
        kinds = [(operand, common_kind if kind is ALIKE else kind) for operand, kind in kinds]
    nodes: list[Any] = list(inputs)
    floats: dict[np.dtype, str] = {}
    level = 0  # The common type must hold booleans (0), integers (1) or floats (2).
    for k, (x, (operand, kind)) in enumerate(zip(inputs, kinds, strict=True)):
        if x is None:
            continue
        shared = kind is FLOAT or kind is NUMBER or kind is ANY
        if shared and isinstance(x, (int, float, np.number)):
            found = "b" if isinstance(x, bool) else "i" if isinstance(x, int | np.integer) else "f"
        else:
            node = nodes[k] = _as_node(
                name, recorder, x, _partner(inputs) if isinstance(x, (list, tuple)) else FLOAT32
            )
            dtype = node.dtype
            found = dtype.kind
            if found not in _ACCEPTED.get(kind, "fib"):
                if kind is TEXT and alike:
                    raise TypeError(
                        f"{name}: strings are mixed with {dtype}. Convert numbers that were read as text"
                    )
                raise TypeError(
                    f"{name}: {operand} must hold {kind.value}, got {'strings' if dtype == STRING else dtype}"
                )
            if shared and found == "f" and node.id not in recorder.tape.numbers:
                floats[dtype] = operand
        if shared:
            level = max(level, "bif".index(found), 2 if kind is FLOAT else kind is NUMBER)
    if len(floats) > 1:
        which = (
            "the inputs"
            if floats[FLOAT32] == floats[FLOAT64]
            else f"{floats[FLOAT32]} (float32) and {floats[FLOAT64]} (float64)"
        )
        raise TypeError(
            f"{name}: {which} mix float32 and float64. Convert an array with .astype(np.float32) "
            "or a node with .to(np.float32), or build the layers with dtype=np.float64"
        )
    common = (BOOL, INT64, next(iter(floats), FLOAT32))[level]
    for k, (x, (_, kind)) in enumerate(zip(nodes, kinds, strict=True)):
        if x is None or not (kind is FLOAT or kind is NUMBER or kind is ANY):
            continue
        if not isinstance(x, Node):
            nodes[k] = recorder.number(x, common)
        elif x.dtype != common and x.id in recorder.tape.numbers:
            nodes[k] = recorder.node(recorder.tape.numbers[x.id])
        elif x.dtype != common:
            nodes[k] = recorder.cast(x, common, name)
    return recorder, nodes


def _partner(inputs: Sequence[Any]) -> np.dtype:
    wide = any(isinstance(x, Node | Parameter | np.ndarray) and x.dtype == FLOAT64 for x in inputs)
    return FLOAT64 if wide else FLOAT32
