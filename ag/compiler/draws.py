"""Notices that recorded code draws random numbers from NumPy or `random`, which a replay will not do again.

A generator tells nobody of a draw. So the generators that the code can name are looked up before it runs, and
their states are compared afterwards.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import pickle
import random
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ag.core import callers
from ag.native.fingerprint import with_nested

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL_GENERATORS = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
_MOST_STEPS = 1000  # Of one search, which could otherwise wander through a whole program.
_MOST_ITEMS = 16  # Of one list or dict.

# A value, the code that can reach it, and the name by which that code does.
_Lead = tuple[Any, CodeType | None, str]


class Draws:
    """Call `begin` on the recorded function, `search` on others before they run, and `warn` at the end."""

    def __init__(self) -> None:
        self._visited: dict[tuple[int, int], Any] = {}  # It keeps the values alive, so that ids stay theirs.
        self._states: dict[Any, Any] = {}
        self._named: list[_Lead] = []  # The generators, with each way to them.
        self._unseeded: list[str] = []

    def begin(self, function: Any) -> None:
        self.search(function)
        # Libraries draw from these too. With other threads about, a change would prove nothing.
        for generator in _GLOBAL_GENERATORS if threading.active_count() == 1 else ():
            self._note(generator)

    def search(self, function: Any) -> None:
        if callers.is_library(getattr(function, "__module__", None)) and inspect.ismethod(function):
            return
        leads: list[_Lead] = [(function, None, "")]
        for value, code, name in itertools.islice(leads, _MOST_STEPS):
            if (id(value), id(code)) in self._visited:
                continue
            self._visited[id(value), id(code)] = value
            if isinstance(value, _GENERATORS):
                self._note(value)
                self._named.append((value, code, name))
            elif value is np.random.default_rng and code:
                self._unseeded += _calls_without_arguments(code, name)
            else:
                leads += _leads(value, code, name)

    def _note(self, generator: Any) -> None:
        if generator not in self._states and not isinstance(generator, random.SystemRandom):
            self._states[generator] = _state(generator)

    def _used(self) -> set[Any]:
        return {generator for generator, state in self._states.items() if _state(generator) != state}

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """For code that does run again at each replay."""
        unused = self._states.keys() - self._used()
        yield
        self._states.update({generator: _state(generator) for generator in unused})

    def warn(self, caller: str = "compile") -> None:
        if not ((used := self._used()) or self._unseeded):
            return
        ways = [(code, name) for generator, code, name in self._named if code and generator in used]
        lines = [place for code, name in ways for place, _ in _mentions(code, name)]
        functions = [f" at {code.co_filename}:{code.co_firstlineno}" for code, _ in ways]
        where = next(itertools.chain(lines, self._unseeded, functions), "")
        callers.warn(
            f"{caller}: the function draws random numbers{where}. They are fixed at recording, and every call "
            "repeats them. Use ag.randn_like, ag.rand, ag.randint, ag.bernoulli or ag.multinomial, which draw "
            "anew, or pass the numbers as an argument"
        )


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def _leads(value: Any, code: CodeType | None, name: str) -> Iterator[_Lead]:
    """What code that has `value` can get from it. No property or other code of the user's runs."""
    kind = type(value)
    if kind is FunctionType:
        if not callers.is_library(value.__module__):
            yield from _variables(value)
    elif kind is functools.partial:
        code = getattr(value.func, "__code__", code)
        yield from ((part, code, name) for part in (value.func, *value.args, *value.keywords.values()))
    elif kind in (list, tuple, dict):
        if len(value) <= _MOST_ITEMS:
            yield from ((item, code, name) for item in (value.copy().values() if kind is dict else value))
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        function = getattr(value, "__func__", None)
        own = type(function) is FunctionType and not callers.is_library(function.__module__)
        yield function, code, name
        yield value.__self__, function.__code__ if function and own else code, name
    elif kind is ModuleType or not callers.is_library(kind.__module__):
        attributes = dict(vars(value)) if kind is not ModuleType and hasattr(value, "__dict__") else {}
        yield from ((found, code, key) for key, found in attributes.items() if isinstance(found, _GENERATORS))
        scopes = [vars(value)] if kind is ModuleType else [attributes, *map(vars, kind.__mro__[:-1])]
        for key in (*(_names(code) if code else ()), "__call__"):
            if scope := next((scope for scope in scopes if key in scope), None):
                is_method = type(scope[key]) is FunctionType and scope is not scopes[0]
                yield scope[key].__get__(value) if is_method else scope[key], code, key


def _variables(function: FunctionType) -> Iterator[_Lead]:
    code, scope = function.__code__, function.__globals__
    yield from ((scope[name], code, name) for name in _names(code) if name in scope)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            yield cell.cell_contents, code, name
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from ((default, code, "") for default in defaults)


@functools.lru_cache(1024)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    return tuple(dict.fromkeys(name for part in with_nested(code) for name in part.co_names))


def _mentions(code: CodeType, name: str) -> Iterator[tuple[str, dis.Instruction]]:
    """Each place that loads `name`, with the instruction that comes next."""
    for part in with_nested(code):
        for load, after in itertools.pairwise(dis.get_instructions(part)):
            if load.argval == name and load.positions:
                yield f" at {part.co_filename}:{load.positions.lineno}", after


def _calls_without_arguments(code: CodeType, name: str) -> list[str]:
    return [place for place, after in _mentions(code, name) if "CALL" in after.opname and after.arg == 0]
