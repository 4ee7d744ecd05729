"""Turns the arguments of a compiled call into arrays, and the nodes of those arrays back into arguments."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ag.core.nested import Branch, Structure, flatten, holds_arrays, leaves_of, paths, rebuild
from ag.core.node import Node
from ag.runtime.arrays import as_array
from ag.runtime.strings import packed

Static: TypeAlias = int | str | Iterable[int | str]

_FLOATS = float, np.floating


def static_key(x: Any) -> tuple[type, Any]:
    """It differs for values that need different recordings."""
    if (kind := type(x)).__eq__ is object.__eq__:
        return kind, x
    # Modules that are dataclasses can be equal and yet have Params of their own. Their methods are never equal.
    if isinstance(method := getattr(x, "parameters", None), MethodType):
        return kind, method
    # To Python 1, 1.0 and True are equal, as are 0.0 and -0.0, while NaN differs from itself.
    return kind, repr(x) if isinstance(x, _FLOATS) else x


class StaticValue:
    """An argument that the function gets as it is. Two are equal if one recording serves both."""

    def __init__(self, value: Any, name: int | str) -> None:
        self.value, leaves = value, list[Any]()
        structure = flatten(value, leaves)
        self._key = structure, tuple(map(static_key, leaves))
        try:
            self._hash = hash(self._key)
        except TypeError as error:
            raise TypeError(f"compile: the static argument {name!r} must be hashable ({error})") from None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self._key == other._key


class Call(NamedTuple):
    """All of a call but its arrays. The last arguments are passed by their `names`."""

    arguments: tuple[Structure | StaticValue, ...]
    names: tuple[str, ...]

    def apply(self, function: Callable[..., Any], *nodes: Node | None) -> Any:
        values = [x.value if isinstance(x, StaticValue) else rebuild(x, nodes) for x in self.arguments]
        first = len(values) - len(self.names)
        return function(*values[:first], **dict(zip(self.names, values[first:], strict=True)))

    def static_values(self) -> list[Any]:
        return leaves_of([x.value for x in self.arguments if isinstance(x, StaticValue)])

    def name_of(self, array: int) -> str:
        """What a message calls one of the call's arrays, such as "argument 0['user']"."""
        return next(
            f"argument {label}{path}"
            for label, x in zip(_labels(self.arguments, self.names), self.arguments, strict=True)
            if not isinstance(x, StaticValue)
            for leaf, path in paths(x)
            if leaf == array
        )


def _labels(arguments: Sized, names: tuple[str, ...]) -> list[int | str]:
    """Each argument's position, or its name if it was passed by that."""
    return [*range(len(arguments) - len(names)), *names]


def take_apart(
    arguments: Sequence[Any], names: tuple[str, ...], static: frozenset[Hashable]
) -> tuple[list[Any], Call | None]:
    """Gives arrays, `Strings`, floats and Nones. There is no `Call` if these are simply the arguments, in order."""
    leaves: list[Any] = []
    labels = _labels(arguments, names)
    parts = [
        StaticValue(x, label) if label in static else flatten(x, leaves, holds_arrays)
        for label, x in zip(labels, arguments, strict=True)
    ]
    arrays = []
    try:
        for x in leaves:
            arrays.append(x if x is None or type(x) is float else packed(x) or as_array(x))
    except (TypeError, ValueError) as error:
        error.args = (f"compile: in {Call(tuple(parts), names).name_of(len(arrays))}, {error}",)
        if isinstance(error, TypeError) and not isinstance(leaves[len(arrays)], Sized):
            error.add_note("To hand the function a Python value as it is, name its argument in `static`.")
        raise
    return arrays, None if parts == labels else Call(tuple(parts), names)


def note_non_finite(error: Exception, arrays: Sequence[Any], call: Call | None) -> None:
    """Says which arguments have a NaN or an infinity, and where. To the graph they are only constants."""
    call = call or Call(tuple(range(len(arrays))), ())
    for k, x in enumerate(map(np.asarray, arrays)):
        if x.dtype.kind == "f" and len(found := np.argwhere(~(x < np.inf))):  # A mask may hold -inf.
            place = f" at {found[0].tolist()}" if x.ndim else ""
            error.add_note(f"{call.name_of(k)} has {x[tuple(found[0])]}{place}")


def note_arguments(error: Exception, arrays: Sequence[Any], call: Call | None) -> None:
    """A function that fails while it is recorded may have expected its arguments in another form."""
    call = call or Call(tuple(range(len(arrays))), ())
    single = [k for k, x in enumerate(arrays) if type(x) is np.ndarray and not x.ndim and x.dtype.kind != "f"]
    if single:
        error.add_note(
            f"The function gets a node for {', '.join(map(call.name_of, single))}. "
            "To hand it a Python value as it is, name its argument in `static`."
        )
    for label, x in zip(_labels(call.arguments, call.names), call.arguments, strict=True):
        if isinstance(x, Branch) and x.kind in (list, tuple):
            error.add_note(
                f"Argument {label} is a {x.kind.__name__} of arrays, so the function gets one of nodes. "
                "For one node, pass np.stack(arrays)."
            )


def static_arguments(function: Callable[..., Any], static: Static) -> frozenset[int | str]:
    """Each by its position and by its name, so far as it has both."""
    chosen = set(static) if isinstance(static, Iterable) and not isinstance(static, str) else {static}
    if not all(isinstance(x, str) or (type(x) is int and x >= 0) for x in chosen):
        raise TypeError(f"static takes the names of arguments, or their positions from 0; got {static!r}")
    if not chosen:
        return frozenset()
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    unknown = set(chosen)
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            unknown = {x for x in unknown if isinstance(x, str) != (each.kind == each.VAR_KEYWORD)}
            continue
        own: set[int | str] = {each.name} if each.kind == each.KEYWORD_ONLY else {each.name, position}
        if own & chosen:
            chosen |= own
            unknown -= own
    if unknown:
        names = ", ".join(each.name for each in parameters)
        raise ValueError(f"static: the function has no argument {min(map(repr, unknown))}; it has ({names})")
    return frozenset(chosen)
