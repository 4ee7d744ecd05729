"""Notices when a module's Param or submodule is replaced, so that compiled functions and optimizers follow.

Modules are ordinary objects with ordinary lists and dicts, so nothing reports a change. A watch compares
them with copies instead, which Python does in C, by identity first.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ag import recording
from ag.parameter import Trainable
from nn import tree

_LONGEST_PLAIN = 64  # A list or dict of this many other values, such as a log, is not watched.

_modules: dict[int, weakref.ref[tree.Branch]] = {}


def register(module: tree.Branch) -> None:
    key = id(module)
    _modules[key] = weakref.ref(module, lambda _, forget=_modules.pop: forget(key, None))  # type: ignore[misc]


def _structure(holder: Any) -> list[tuple[Any, Any]]:
    """What counts in a holder: its Params, its modules, its functions, and its containers of the first two."""
    pairs = holder.items() if isinstance(holder, dict) else tree.items(holder)
    return [(key, value) for key, value in pairs if _counts(value)]


def _counts(value: Any) -> bool:
    if isinstance(value, tree.CONTAINERS):
        return any(not isinstance(member, tree.CONTAINERS) for _, member in tree.walk(value))
    return isinstance(value, tree.Entry) or callable(value)


class _Snapshot(NamedTuple):
    holders: list[Any]
    copies: list[Any]  # They also keep alive what `structure` has the ids of.
    structure: list[tuple[int, Any, int]]


def _snapshot(modules: list[tree.Branch]) -> _Snapshot:
    holders: dict[int, Any] = {}
    queue: list[Any] = list(modules)
    for value in queue:
        if isinstance(value, tree.Entry) or id(value) in holders:
            continue
        if isinstance(value, tree.Branch) or len(value) < _LONGEST_PLAIN or _counts(value):
            if not isinstance(value, tuple):
                holders[id(value)] = vars(value) if isinstance(value, tree.Branch) else value
            queue += [member for _, member in tree.items(value)]
    copies = {number: holder.copy() for number, holder in holders.items()}
    structure = [(n, key, id(value)) for n, copy in copies.items() for key, value in _structure(copy)]
    return _Snapshot(list(holders.values()), list(copies.values()), structure)


class Watch(recording.Watch):
    """Calling it says whether these modules still hold the same Params and submodules."""

    def __init__(self, modules: Iterable[tree.Branch]) -> None:
        self._modules = list(modules)
        self._seen = _snapshot(self._modules)
        self.covered = frozenset(map(id, self._seen.holders))

    def __call__(self) -> bool:
        holders, copies, structure = self._seen
        try:
            if holders == copies:
                return True
        except Exception:  # An array or a node was replaced, and has no plain ==.
            pass
        now = _snapshot(self._modules)
        if now.structure != structure:
            return False
        self._seen = now
        return True


def note_call(module: tree.Branch, watches: list[recording.Watch]) -> None:
    if not any(id(vars(module)) in watch.covered for watch in watches):
        watches.append(Watch([module]))


def holders_of(trainables: Iterable[Trainable]) -> list[tree.Branch]:
    """The living modules that hold any of these, at any depth."""
    parents: dict[int, list[Any]] = {}
    queue: list[Any] = [
        module for reference in list(_modules.values()) if (module := reference()) is not None
    ]
    seen = set(map(id, queue))
    for holder in queue:
        for _, value in tree.items(holder):
            parents.setdefault(id(value), []).append(holder)
            if isinstance(value, tree.CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                queue.append(value)
    found: list[Any] = list(trainables)
    for member in found:
        found += parents.pop(id(member), ())
    return [holder for holder in reversed(found) if isinstance(holder, tree.Branch)]


# A function can reach a Param without calling its module, so the modules are found from the Params.
recording.watch_holders = lambda trainables: Watch(holders_of(trainables))
