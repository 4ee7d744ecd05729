"""Notices when users' code that Numba has compiled would now read other values, since Numba bakes them in."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ag.core import callers
from ag.guards.checks import Checks
from ag.guards.observer import Owner, owner_of
from ag.native.jit.fingerprint import globals_of, is_helper, with_nested

_MANY_CHANGES = 10


class KernelGuard:
    """Watches the globals, closure variables and defaults of some functions, and of those that they call."""

    def __init__(self, label: str, *functions: Callable[..., Any]) -> None:
        self._label, self._functions = label, functions
        self._changes = 0
        self._watch()

    def version(self) -> int:
        """A number that grows whenever one of those values has changed. The code must then be compiled again."""
        if not self._holds():
            changed = self._checks.first_failure()
            self._watch()
            self._changes += 1
            if self._changes == _MANY_CHANGES:
                callers.warn(
                    f"{self._label} is compiled again each time that `{changed}` changes, which is slow. "
                    "Pass that value to it instead"
                )
        return self._changes

    def _watch(self) -> None:
        checks = Checks(math.inf)
        queue: list[tuple[Any, str, set[str]]] = [(each, "", set()) for each in self._functions]
        seen = set()
        for value, label, names in queue:
            if id(value) in seen and not isinstance(value, ModuleType):
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray):
                checks.contents(value, label)
            elif isinstance(value, tuple):
                queue += [(item, label, names) for item in value]
            elif isinstance(value, ModuleType) and owner_of(value.__name__) is Owner.USER:
                for name in names & vars(value).keys():
                    checks.identity(f"{checks.name(value)}.{name}", vars(value)[name], name)
                    queue.append((vars(value)[name], name, names - {name}))
            elif is_helper(value):
                names = {name for code in with_nested(value.__code__) for name in code.co_names}
                for expression, found, label in _places(value, checks):
                    checks.identity(expression, found, label)
                    queue.append((found, label, names))
        self._checks, self._holds = checks, checks.function()


def _places(function: Any, checks: Checks) -> list[tuple[str, Any, str]]:
    """For each value that a function reads: an expression for it, the value, and its name."""
    scope, cells = checks.name(function.__globals__), function.__closure__ or ()
    places = [(f"{scope}[{name!r}]", value, name) for name, value in globals_of(function).items()]
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        places.append((f"{checks.name(cell)}.cell_contents", cell.cell_contents, name))
    if function.__defaults__:
        places.append((f"{checks.name(function)}.__defaults__", function.__defaults__, "a default"))
    return places
