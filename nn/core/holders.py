"""Modules, lists, tuples and dicts as holders of Params, and the search from a Param to the modules that hold it."""

import weakref
from collections.abc import Iterable
from typing import Any, Self

from ag.backend import Function, Handle, Trainable, impl_of

# Nothing reports that a Param was put in a list, so the search for its holders starts from all modules.
_living: dict[int, weakref.ref["ModuleBase"]] = {}


class ModuleBase:
    """The part of `Module` that walks and guards need."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        key = id(module)
        _living[key] = weakref.ref(module, lambda _, forget=_living.pop: forget(key, None))  # type: ignore[misc]
        return module


CONTAINERS = (list, tuple, dict)
MEMBERS = (Handle, ModuleBase)


def unwrapped(value: Any) -> Any:
    """A module stays a part of its holder when `ag.function` wraps it."""
    return value.__wrapped__ if type(value) is Function else value


def items(holder: Any) -> list[tuple[Any, Any]]:
    """The members and containers in a module or a container, with their keys."""
    if isinstance(holder, ModuleBase):
        holder = vars(holder)
    values = list(holder.values() if isinstance(holder, dict) else holder)
    # A vocabulary of a million words is passed over at the speed of C.
    if not any(issubclass(kind, (*MEMBERS, *CONTAINERS, Function)) for kind in set(map(type, values))):
        return []
    pairs = list(holder.items()) if isinstance(holder, dict) else list(enumerate(values))
    pairs = [(key, unwrapped(value)) for key, value in pairs]
    return [(key, value) for key, value in pairs if isinstance(value, MEMBERS + CONTAINERS)]


def holders_of(trainables: Iterable[Trainable]) -> list[ModuleBase]:
    """The living modules that hold any of these, at any depth."""
    parents: dict[int, list[Any]] = {}
    queue: list[Any] = [module for reference in list(_living.values()) if (module := reference()) is not None]
    seen = set(map(id, queue))
    for holder in queue:
        for _, value in items(holder):
            parents.setdefault(id(impl_of(value) if isinstance(value, Handle) else value), []).append(holder)
            if isinstance(value, CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                queue.append(value)
    found: list[Any] = list(trainables)
    for member in found:
        found += parents.pop(id(member), ())
    return [holder for holder in reversed(found) if isinstance(holder, ModuleBase)]
