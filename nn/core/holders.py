"""Modules, lists, tuples and dicts as holders of Params."""

import weakref
from typing import Any, Self

from ag.backend import Function, Trainable


class ModuleBase:
    """What walks and guards know a `Module` by."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        _living[id(module)] = module
        return module


_living = weakref.WeakValueDictionary[int, ModuleBase]()


def living_modules() -> list[ModuleBase]:
    """A layer does not know what holds it, so the search for its models starts from all of them."""
    return [module for reference in _living.valuerefs() if (module := reference()) is not None]


CONTAINERS = (list, tuple, dict)
MEMBERS = (Trainable, ModuleBase)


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
