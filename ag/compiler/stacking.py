"""NumPy makes one array of arrays that have one shape. A compiled function may use them as one, or each by itself."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.core.nested import shape_of
from ag.core.node import Node
from ag.core.recorder import spec_of
from ag.ops.joins import StackedNode, stand_for
from ag.runtime.arrays import as_array
from ag.runtime.spec import FLOAT32, FLOAT64, STRING

# Operators read these of every node, so no field of a named tuple can take their place.
_RESERVED = frozenset(("dtype", "graph", "id", "ndim", "shape"))


def unify(argument: Any, leaves: list[Any], arrays: list[Any]) -> np.dtype | None:
    """The type of the one array that `argument` makes, if that has floats and its leaves differ in type.

    `arrays` holds each leaf as it was converted alone. Its floats are replaced by ones of the whole's width, so that
    they keep their digits and can be combined. Integers stay, since they may be keys, and do not widen the floats.
    """
    if all(type(x) is np.ndarray and x.dtype == leaves[0].dtype for x in leaves):
        return None
    if shape_of(argument) is None or any(np.asarray(x).dtype == STRING for x in arrays):
        return None
    if (dtype := as_array(argument).dtype).kind != "f":
        return None
    floats = {k: np.asarray(leaves[k]) for k, x in enumerate(arrays) if np.asarray(x).dtype.kind == "f"}
    if dtype == FLOAT32 or any(x.dtype == FLOAT64 for x in floats.values()):
        with np.errstate(over="ignore"):
            for k, x in floats.items():
                arrays[k] = x.astype(dtype, copy=False)
    return dtype


def stacked(argument: Any, dtype: np.dtype | None = None) -> Any:
    """One node for a sequence of nodes of one shape, and otherwise the argument itself."""
    if not isinstance(argument, tuple | list) or _RESERVED.intersection(getattr(argument, "_fields", ())):
        return argument
    parts = list(map(stacked, argument))
    kinds = {(spec_of(x).shape, x.dtype == STRING) if isinstance(x, Node) else None for x in parts}
    return _node_type(type(argument), dtype)(*parts) if len(kinds) == 1 and None not in kinds else argument


class _FieldAndMethod(Node):
    """A field that is named like a method of nodes, such as `mean`. Calling it calls the method of the whole."""

    __slots__ = ("_method",)

    def __init__(self, field: Node, method: Callable[..., Any]) -> None:
        self._method = method
        stand_for(self, field)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._method(*arguments, **named)


def _field(position: int, name: str) -> property:
    def get(whole: StackedNode) -> Node:
        if callable(method := getattr(Node, name, None)):
            return _FieldAndMethod(whole[position], functools.partial(method, whole))
        return whole[position]

    return property(get)


@functools.lru_cache(256)
def _node_type(kind: Any, dtype: np.dtype | None) -> type[StackedNode]:
    """The class holds all but the parts, so `ag.function` and `ag.grad` can make another such node from parts."""

    class Stacked(StackedNode):
        __slots__ = ()

        def __init__(self, *parts: Node) -> None:
            super().__init__(*parts, dtype=dtype)

        def __getattr__(self, name: str) -> Any:
            """A named tuple also keeps `_replace` and the methods of its own class."""
            if fields and hasattr(kind, name):
                return getattr(kind(*self), name)
            return object.__getattribute__(self, name)

    for position, name in enumerate(fields := getattr(kind, "_fields", ())):
        setattr(Stacked, name, _field(position, name))
    return Stacked
