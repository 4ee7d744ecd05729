"""Notices when a module's Param or submodule is replaced, so that compiled functions and optimizers follow.

Modules are ordinary objects with ordinary lists and dicts, so nothing reports a change. A watch compares
them with copies instead, which Python does in C, by identity first.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from ag import compiled
from ag.parameter import Trainable
from nn import tree

_LONGEST_PLAIN = 64  # A holder that fills with this many other values, such as a log, is watched no more.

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


class Watch:
    """Calling it says whether these modules still hold the same Params and submodules."""

    def __init__(self, modules: Iterable[tree.Branch]) -> None:
        holders = {}
        for module in modules:
            if id(module) not in holders:
                for _, value in tree.walk(module):
                    if isinstance(value, tree.Branch):
                        holders[id(value)] = vars(value)
                    elif isinstance(value, list | dict) and (not value or _counts(value)):
                        holders[id(value)] = value
        copies = [holder.copy() for holder in holders.values()]
        # One attribute, so that threads that share the watch see all three of the same moment.
        self._seen = list(holders.values()), copies, list(map(_structure, copies))

    def __call__(self) -> bool:
        holders, copies, structures = self._seen
        try:
            if holders == copies:
                return True
        except Exception:  # An array or a node was replaced, and has no plain ==.
            pass
        kept = []
        for holder, before in zip(holders, structures, strict=True):
            now = _structure(copy := holder.copy())
            if [(key, id(value)) for key, value in now] != [(key, id(value)) for key, value in before]:
                return False
            if now or len(copy) < _LONGEST_PLAIN:
                kept.append((holder, copy, before))
        self._seen = tuple(map(list, zip(*kept, strict=True))) or ([], [], [])  # type: ignore[assignment]
        return True


def _watch_holders_of(trainables: frozenset[Trainable]) -> Watch:
    """A function can reach a Param without calling its module, so all living modules are searched."""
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
    return Watch(holder for holder in reversed(found) if isinstance(holder, tree.Branch))


compiled.make_watch = _watch_holders_of
