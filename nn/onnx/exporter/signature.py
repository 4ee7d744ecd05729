"""What a file calls its inputs, its outputs, and the sizes that vary."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ag.backend import Axis, Portable, is_symbolic, source_of

DynamicAxes = Mapping[str, Iterable[int] | Mapping[int, str]]


def leaf_names(structure: Any, stem: str) -> Iterator[str]:
    """A field of a named tuple or an item of a dict has its own name, and one of a list its number after `stem`."""
    if isinstance(structure, int):
        yield stem
        return
    keys = structure.keys or getattr(structure.kind, "_fields", ())
    for k, child in enumerate(structure.children):
        yield from leaf_names(child, str(keys[k]) if keys else f"{stem}_{k}")


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    names = list(getattr(fn, "input_names", ())) or [
        x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD
    ]
    return [names[k] if k < len(names) else f"input_{k}" for k in range(count)]


def chosen_names(what: str, given: Sequence[str] | None, usual: list[str]) -> list[str]:
    if given is None:
        return usual
    is_fit = not isinstance(given, str) and all(isinstance(name, str) and name for name in given)
    if not is_fit or not len(set(given)) == len(given) == len(usual):
        raise ValueError(f"export: {what} must be a list of {len(usual)} different names, got {given!r}")
    return list(given)


def varying_axes(
    names: list[str], arrays: Sequence[np.ndarray], asked: DynamicAxes
) -> dict[Axis, str | None]:
    """The axes that may vary, each with the name that the user has given it, or None."""
    if unknown := asked.keys() - set(names):
        raise ValueError(
            f"export: dynamic_axes names {min(map(repr, unknown))}, but the inputs are {', '.join(names)}"
        )
    found: dict[Axis, str | None] = {}
    for k, (name, array) in enumerate(zip(names, arrays, strict=True)):
        axes = asked.get(name, range(array.ndim)[:1])
        if not isinstance(axes, Iterable):
            raise TypeError(f"export: dynamic_axes[{name!r}] must be a list of axes, got {axes!r}")
        for axis in axes:
            if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
                raise ValueError(
                    f"export: the input {name!r} has the shape {array.shape}, and so no axis {axis!r}"
                )
            found[k, axis % array.ndim] = axes[axis] if isinstance(axes, Mapping) else None
    return found


class SizeNames:
    """Sizes that the function needs equal have one name, and one that it allows a single value is that number."""

    def __init__(self, portable: Portable, inputs: list[str], given: Mapping[Axis, str | None]) -> None:
        fixed, equal, _ = portable.scope.requirements()
        groups = [{k} for k in range(len(portable.axes))]
        for j, k in equal:
            for member in (joined := groups[j] | groups[k]):
                groups[member] = joined
        self.labels: list[int | str] = []
        for group in map(sorted, groups):
            numbers, axes = [fixed[k] for k in group if k in fixed], [portable.axes[k] for k in group]
            own = f"{inputs[axes[0][0]]}_{axes[0][1]}"
            self.labels.append(numbers[0] if numbers else next(filter(None, map(given.get, axes)), own))
        self._definitions = portable.scope.definitions

    def spelled(self, source: str) -> str:
        def name(match: re.Match[str]) -> str:
            k = int(match[1])
            return (
                str(self.labels[k])
                if k < len(self.labels)
                else f"({self.spelled(self._definitions()[match[0]])})"
            )

        return re.sub(r"\(([\w.]+)\)", r"\1", re.sub(r"\bv(\d+)\b", name, source)).replace("+ -", "- ")

    def declared(self, shape: Sequence[Any]) -> list[int | str]:
        texts = [self.spelled(source_of(n)[1:-1]) if is_symbolic(n) else str(n) for n in shape]
        return [int(text) if text.isdecimal() else text for text in texts]


def check_varying(
    portable: Portable, names: list[str], axes: Mapping[Axis, str | None], asked: DynamicAxes
) -> None:
    """Raises for an axis that cannot vary. An unlisted first axis that the function ties to one size is just fixed."""
    if pinned := portable.scope.fixed:
        k, axis = portable.axes[min(pinned)]
        raise ValueError(
            f"export: axis {axis} of {names[k]!r} cannot vary, since {portable.pinning_line} needs its size as a plain "
            f"number. Use x.shape[{axis}] for len(x), or fix the axis by leaving it out of dynamic_axes[{names[k]!r}]"
        )
    labels = dict(zip(portable.axes, SizeNames(portable, names, axes).labels, strict=True))
    for k, axis in axes:
        if names[k] in asked and not isinstance(labels.get((k, axis), 1), str):
            raise ValueError(
                f"export: axis {axis} of {names[k]!r} cannot vary, since the function takes only that size"
            )
