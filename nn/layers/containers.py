"""A list and a dict of modules that are modules themselves, and so have `parameters()` and the other methods."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from nn.core.module import Module

Member = Callable[..., Any] | None


def _checked(owner: Module, member: Any) -> Member:
    if isinstance(member, type) or not (member is None or callable(member)):
        found = f"the class {member.__name__}" if isinstance(member, type) else type(member).__name__
        raise TypeError(f"{type(owner).__name__}: expected a module, got {found}")
    return member


class ModuleList(Module):
    """A list of modules, under the paths "0", "1" and so on. It has no `forward`."""

    def __init__(self, modules: Iterable[Member] | None = None) -> None:
        self._length = 0
        self.extend(() if modules is None else modules)

    def _replace(self, members: list[Member]) -> None:
        for number, member in enumerate(members):
            setattr(self, str(number), member)
        for number in range(len(members), self._length):
            delattr(self, str(number))
        self._length = len(members)

    def _name(self, index: int) -> str:
        if not -self._length <= operator.index(index) < self._length:
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for {self._length} modules"
            )
        return str(operator.index(index) % self._length)

    def append(self, module: Member) -> Self:
        """Adds a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Member]) -> Self:
        """Adds modules at the end."""
        for member in [_checked(self, module) for module in modules]:
            setattr(self, str(self._length), member)
            self._length += 1
        return self

    def insert(self, index: int, module: Member) -> None:
        """Adds a module before a position."""
        members = list(self)
        members.insert(index, _checked(self, module))
        self._replace(members)

    def pop(self, key: int | slice) -> Any:
        """Removes a module and returns it."""
        removed = self[key]
        del self[key]
        return removed

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(number)) for number in range(self._length))

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._name(index))

    def __setitem__(self, index: int, module: Member) -> None:
        setattr(self, self._name(index), _checked(self, module))

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._replace(members)

    def __add__(self, other: Iterable[Member]) -> "ModuleList":
        return ModuleList([*self, *other])

    def __iadd__(self, other: Iterable[Member]) -> Self:
        return self.extend(other)


class ModuleDict(Module):
    """A dict of modules, in the order of insertion. Each is also an attribute. It has no `forward`."""

    def __init__(self, modules: "Mapping[str, Member] | Iterable[Any] | None" = None) -> None:
        self._keys: dict[str, None] = {}
        self.update({} if modules is None else modules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_getters" in state:  # Pickles of version 0.2 have the keys under this name.
            state["_keys"] = dict.fromkeys(state.pop("_getters"))
        vars(self).update(state)

    def update(self, modules: "Mapping[str, Member] | Iterable[Any]") -> None:
        """Takes a dict, a `ModuleDict` or pairs."""
        pairs: Any = modules
        for key, module in dict(pairs).items():
            self[key] = module

    def keys(self) -> Iterable[str]:
        """The names, in order."""
        return self._keys.keys()

    def values(self) -> list[Any]:
        """The modules, in order."""
        return [self[key] for key in self]

    def items(self) -> list[tuple[str, Any]]:
        """The pairs of a name and a module, in order."""
        return [(key, self[key]) for key in self]

    def pop(self, key: str) -> Any:
        """Removes a module and returns it."""
        removed = self[key]
        del self[key]
        return removed

    def clear(self) -> None:
        """Removes all modules."""
        for key in list(self):
            del self[key]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def __setitem__(self, key: str, module: Member) -> None:
        name = type(self).__name__
        if not isinstance(key, str):
            raise TypeError(f"{name}: a key must be a string, got {type(key).__name__}")
        if not key or "." in key or (key not in self and hasattr(self, key)):
            raise KeyError(f"{name}: the key {key!r} is empty, holds a dot, or is the name of an attribute")
        setattr(self, key, _checked(self, module))
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        delattr(self, key)
