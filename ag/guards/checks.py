"""Joins many small comparisons into one Python function, since a loop over them would show in the time of a call."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ag.runtime.trainable import Trainable

PLAIN = frozenset((int, float, str, bool, type(None)))
SCALARS = (int, float, complex, str, bytes, np.number, np.bool_)

# About how long it takes to compare one item of a container, and one byte of an array.
_ITEM_SECONDS, _BYTE_SECONDS = 2e-8, 1e-10


_HOLDS = """
def holds():
    try:
        if holders == copies: return {others}
    except Exception: pass
    try: return eval(every())
    except Exception: return False
"""


class Unguardable(Exception):
    """The code reads something whose changes cannot be noticed, or only at a higher cost than recording again."""


def equals_only_itself(value: Any) -> bool:
    """A Param's `==` is an operator, which raises without a graph."""
    return type(value).__eq__ is object.__eq__ or type(value) is str or isinstance(value, Trainable)


def _is_same(a: Any, b: Any) -> bool:
    # To Python 1, 1.0 and True are equal, as are 0.0 and -0.0, while NaN differs from itself.
    return a is b or (type(a) is type(b) and isinstance(a, SCALARS) and repr(a) == repr(b))


def _has_items(items: Iterable[Any], saved: list[Any]) -> bool:
    items = list(items)
    return len(items) == len(saved) and (
        all(map(operator.is_, items, saved)) or all(map(_is_same, items, saved))
    )


def _has_bytes(array: np.ndarray, saved: bytearray) -> bool:
    """A bytearray compares itself with a contiguous array where that lies, without a copy."""
    return saved == (
        array.data if array.flags.c_contiguous and array.dtype.kind in "biuf" else array.tobytes()
    )


class Checks:
    """Python expressions that are true for as long as some values are unchanged. `seconds` limits their cost."""

    def __init__(self, seconds: float) -> None:
        self._labels: dict[str, str] = {}  # For each expression, what the user's code calls the value.
        self._values: dict[str, Any] = {"is_same": _is_same, "has_items": _has_items, "has_bytes": _has_bytes}
        self._names: dict[int, str] = {}
        self._seconds = seconds
        # Python compares containers in C, which is quicker. While these equal their copies, some checks are not needed.
        self._holders: dict[int, Any] = {}
        self._covered: set[str] = set()

    def name(self, value: Any) -> str:
        """What an expression calls this value."""
        if id(value) not in self._names:
            self._names[id(value)] = name = f"v{len(self._names)}"
            self._values[name] = value
        return self._names[id(value)]

    def add(self, expression: str, label: str, holder: Any = None) -> None:
        """It is true for as long as the list or dict `holder` stays equal to what it is now."""
        self._labels.setdefault(expression, label)
        if holder is not None:
            self._holders[id(holder)] = holder
            self._covered.add(expression)

    def identity(self, expression: str, value: Any, label: str, holder: Any = None) -> None:
        """A number or a string may also be replaced by an equal one."""
        name = self.name(value)
        equal = f" or is_same({expression}, {name})" if isinstance(value, SCALARS) else ""
        self.add(f"({expression} is {name}{equal})", label, holder if equals_only_itself(value) else None)

    def items(self, expression: str, items: list[Any], label: str, holder: Any = None) -> None:
        is_exact = holder is not None and all(map(equals_only_itself, items))
        self.add(f"has_items({expression}, {self.name(items)})", label, holder if is_exact else None)

    def contents(self, array: np.ndarray, label: str) -> None:
        self._spend(array.nbytes * _BYTE_SECONDS, label)
        name, saved = self.name(array), self.name(bytearray(array.tobytes()))
        self.add(f"{name}.shape == {array.shape} and has_bytes({name}, {saved})", label)

    def afford(self, count: int, label: str) -> None:
        """Before a container of so many items is looked at."""
        self._spend(count * _ITEM_SECONDS, label)

    def _spend(self, seconds: float, label: str) -> None:
        self._seconds -= seconds
        if self._seconds < 0:
            raise Unguardable(f"comparing `{label}` with a copy would take longer")

    def function(self) -> Callable[[], bool]:
        """An error counts as a change: an attribute has been deleted, or a store has been closed."""
        every = " and ".join(self._labels) or "True"
        others = " and ".join(each for each in self._labels if each not in self._covered) or "True"
        holders = list(self._holders.values())
        self._values |= {"holders": holders, "copies": [holder.copy() for holder in holders]}
        # The long expression is seldom needed, and compiling it would show in the time of a first call.
        self._values["every"] = functools.cache(lambda: compile(every, "<guard>", "eval"))
        exec(_HOLDS.format(others=others), self._values)
        return self._values.pop("holds")

    def first_failure(self) -> str:
        for expression, label in self._labels.items():
            try:
                if eval(expression, self._values):
                    continue
            except Exception:
                pass
            return label
        return "something"
