"""Notices when a module's Param or submodule is replaced, so that optimizers, and recordings that list Params, follow.

Modules are ordinary objects with ordinary lists and dicts, so nothing reports a change. A guard compares them
with copies instead, which Python does in C, by identity first. That misses the order of a dict and a value that
is replaced by an equal one, so those are checked apart.
"""

import itertools
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

from nn.core.holders import CONTAINERS, MEMBERS, ModuleBase, unwrapped

_LONG = 64  # From this length on, a container of plain values is data, and is not compared.
_MOST_PLACEHOLDERS = 1024  # Up to this length, one value repeated, as in `[0] * n`, marks empty slots.


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_part(kind: type) -> bool:
    """Whether values of this type are parts of a model: Params, modules and functions."""
    return issubclass(kind, MEMBERS) or any("__call__" in vars(base) for base in kind.__mro__)


def _leaf_types(values: list[Any]) -> set[type]:
    """The types of these values, and of those in containers among them, at any depth."""
    leaves: set[type] = set()
    seen: set[int] = set()
    while values:
        kinds = set(map(type, values))
        nested = {kind for kind in kinds if issubclass(kind, CONTAINERS)}
        leaves |= kinds - nested
        inner = {id(x): x for x in values if type(x) in nested and id(x) not in seen} if nested else {}
        seen.update(inner)
        values = list(itertools.chain.from_iterable(map(_values, inner.values())))
    return leaves


def _is_data(container: Any) -> bool:
    """Whether it is a vocabulary, a log or the like, rather than parts of a model or empty slots for them."""
    if len(container) < _LONG:
        return False
    values = list(_values(container))
    if len(values) <= _MOST_PLACEHOLDERS and len(set(map(id, values))) == 1:
        return False
    kinds = _leaf_types(values)
    return bool(kinds - {NoneType}) and not any(map(_is_part, kinds))


class _Data:
    """A long container of plain values. Only what is added at its end is looked at."""

    __slots__ = ("container", "length")

    def __init__(self, container: Any) -> None:
        self.container, self.length = container, len(container)

    def is_still_data(self) -> bool:
        if (length := len(self.container)) == self.length:
            return True
        values: Any = _values(self.container)
        added = list(itertools.islice(reversed(values), max(length - self.length, 0)))
        if length < _LONG or any(map(_is_part, _leaf_types(added))):
            return False
        self.length = length
        return True


def _links(copy: Any) -> list[tuple[Any, Any]]:
    """The parts in a container, and the containers that could hold one, with their keys."""
    pairs = copy.items() if isinstance(copy, dict) else enumerate(copy)
    return [(key, value) for key, value in pairs if _is_link(value)]


def _is_link(value: Any) -> bool:
    if isinstance(value, tuple) and len(value) < _LONG:  # A shape, for one, will never hold a part.
        return any(map(_is_link, value))
    return isinstance(value, MEMBERS + CONTAINERS) or callable(value)


def _same(first: list[tuple[Any, Any]], second: list[tuple[Any, Any]]) -> bool:
    return [(key, id(value)) for key, value in first] == [(key, id(value)) for key, value in second]


def _equal(first: Any, second: Any) -> bool:
    try:
        return first == second
    except Exception:  # An array or a node was replaced, and has no plain ==.
        return False


class _Snapshot:
    """Some modules and all below them, as they were when they were added."""

    def __init__(self, modules: Iterable[ModuleBase] = (), known: Iterable[_Data] = ()) -> None:
        self.modules: dict[int, ModuleBase] = {}
        self.parts: list[tuple[Any, Any]] = []  # Each with its path from the nearest module.
        self.holders: list[Any] = []  # The modules' attributes, and the lists and dicts in them.
        self.copies: list[Any] = []
        # For each link that has its own `==`: its holder's getter, its key, and itself.
        self.identities: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self.orders: list[tuple[dict[Any, Any], list[Any]]] = []
        self.data: list[_Data] = []
        self._known = {id(data.container): data for data in known}
        self._links: dict[int, list[tuple[Any, Any]]] = {}  # By the id of a container that has been seen.
        for module in modules:
            self.add(module)
        self._known.clear()

    def add(self, module: ModuleBase) -> None:
        queue = [module]
        for module in queue:
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                start = len(self.parts)
                self._visit(vars(module), (id(module),), ())
                parts = [unwrapped(part) for _, part in self.parts[start:]]
                queue += [part for part in parts if isinstance(part, ModuleBase)]

    def _visit(self, container: Any, path: tuple[Any, ...], above: tuple[int, ...]) -> None:
        if id(container) not in self._links:
            self._links[id(container)] = self._copy(container, is_module=not above)
        above += (id(container),)
        for key, value in self._links[id(container)]:
            if isinstance(value, ModuleBase) or not isinstance(value, CONTAINERS):
                self.parts.append(((*path, key), value))
            elif id(value) not in above:
                self._visit(value, (*path, key), above)

    def _copy(self, container: Any, is_module: bool) -> list[tuple[Any, Any]]:
        """Keeps what is needed to notice a change in one container, and returns its links."""
        data = self._known.get(id(container))
        if data or (not is_module and _is_data(container)):
            self.data.append(data or _Data(container))
            return []
        if isinstance(container, tuple):
            return _links(container)
        copy = container.copy()
        links = _links(copy)
        self.holders.append(container)
        self.copies.append(copy)
        get = container.get if isinstance(container, dict) else container.__getitem__
        self.identities += [(get, key, x) for key, x in links if type(x).__eq__ is not object.__eq__]
        if isinstance(copy, dict) and not is_module and len(links) > 1:
            self.orders.append((container, list(copy)))
        return links

    def accept_plain_changes(self) -> bool:
        """Copies the holders that have changed, such as by a new count. False if more changed than plain values."""
        for k, holder in enumerate(self.holders):
            if not _equal(holder, self.copies[k]):
                copy = holder.copy()
                if not _same(_links(copy), self._links[id(holder)]) or _is_data(copy):
                    return False
                self.copies[k] = copy
        return True


class ModuleGuard:
    """Holds while some modules have the same Params, submodules and functions in place. Threads may share it."""

    def __init__(self, modules: Iterable[ModuleBase]) -> None:
        self._roots = list(modules)
        self._seen = _Snapshot(self._roots)

    def holds(self) -> bool:
        seen = self._seen
        try:
            for get, key, value in seen.identities:
                if get(key) is not value:
                    return self._look_again()
            for holder, keys in seen.orders:
                if list(holder) != keys:
                    return self._look_again()
        except IndexError:
            return self._look_again()
        for data in seen.data:
            if len(data.container) != data.length and not data.is_still_data():
                return self._look_again()
        try:
            if seen.holders == seen.copies:  # As `_equal`, whose call would show in the time of a small step.
                return True
        except Exception:
            pass
        return seen.accept_plain_changes() or self._look_again()

    def _look_again(self) -> bool:
        """Containers have changed, which need not mean that a part has."""
        seen = self._seen
        now = _Snapshot(self._roots, [data for data in seen.data if data.is_still_data()])
        if not _same(now.parts, seen.parts):
            return False
        self._seen = now
        return True
