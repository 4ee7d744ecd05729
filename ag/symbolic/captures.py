"""Finds the symbolic numbers that a user's function has captured, and could use when it is called later."""

import gc
from types import FunctionType, ModuleType
from typing import Any

from ag.symbolic.numbers import is_symbolic
from ag.symbolic.scope import Scope

_MOST_OBJECTS = 100_000


def fix_captured(scope: Scope, root: Any) -> None:
    """Fixes all that `root` leads to, other than through globals. If that is too much, it fixes every symbol."""
    seen, waiting = set[int](), [root]
    while waiting and len(seen) + len(waiting) < _MOST_OBJECTS:
        if id(x := waiting.pop()) in seen:
            continue
        seen.add(id(x))
        if is_symbolic(x):
            x.fixed()
        elif type(x) is FunctionType:
            waiting += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        elif not issubclass(type(x), ModuleType | type):
            waiting += gc.get_referents(x)
    if waiting:
        for symbol in scope.symbols:
            scope.fix(symbol)
