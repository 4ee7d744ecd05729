"""Walks what a module holds: Params and modules, in its attributes and in lists, tuples and dicts."""

import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ag.backend import reads
from nn.core.errors import no_such
from nn.core.guards import ModuleGuard
from nn.core.holders import ModuleBase, items
from nn.core.param import Param
from nn.core.table_param import TableParam

Entry = Param | TableParam
T = TypeVar("T")


def walk(holder: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every module, container and entry under every path to it. As in PyTorch, a module's own Params come first."""
    if not above and reads.state.listener is not None and isinstance(holder, ModuleBase):
        reads.state.listener.require((walk, id(holder)), lambda: ModuleGuard([holder]).holds)
    yield path, holder
    above += (id(holder),)
    found = [(f"{path}.{key}" if path else str(key), value) for key, value in items(holder)]
    yield from ((name, value) for name, value in found if isinstance(value, Entry))
    for name, value in found:
        if not isinstance(value, Entry) and id(value) not in above:  # A child may refer to its parent.
            yield from walk(value, name, above)


def named_state(model: ModuleBase) -> Iterator[tuple[str, Entry]]:
    """Each Param, buffer and table under every path to it, so a tied one comes several times."""
    seen = set()
    for path, value in walk(model):
        if isinstance(value, Entry):
            if path in seen:
                raise ValueError(
                    f"two Params of {type(model).__name__} have the path {path!r}; rename one of them"
                )
            seen.add(path)
            yield path, value


def once(pairs: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    first: dict[int, tuple[str, T]] = {}
    for path, value in pairs:
        first.setdefault(id(value), (path, value))
    return list(first.values())


def matching(pairs: list[tuple[str, Entry]], patterns: Any) -> set[Entry]:
    """What one pattern or several name. Each is a path, the path of a module, a glob, an entry or a module."""
    chosen: set[Entry] = set()
    for pattern in [patterns] if isinstance(patterns, str | Entry | ModuleBase) else patterns:
        if isinstance(pattern, Entry | ModuleBase):
            chosen.update(value for _, value in walk([pattern]) if isinstance(value, Entry))
            continue
        if not isinstance(pattern, str):
            raise TypeError(f"expected a path, a glob, a Param or a module, got {pattern!r:.80}")
        found = {
            entry
            for path, entry in pairs
            if f"{path}.".startswith(f"{pattern}.")
            or any(fnmatch.fnmatchcase(path, glob) for glob in (pattern, f"{pattern}.*"))
        }
        if not found:
            raise no_such("parameter", pattern, [path for path, _ in pairs])
        chosen |= found
    return chosen
