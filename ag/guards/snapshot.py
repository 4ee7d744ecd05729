"""The Python values that observed code can have read, as they are now.

The walk starts at the function and at the globals that the code has loaded. From an object it goes on to the
attributes that any of the lines has loaded, whichever object that line had in hand. So it may include a value that was
not read, which costs a needless recording if that value changes, and it leaves out none that was.
"""

import collections
import functools
import keyword
import operator
import pathlib
import re
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from ag.core.graph import Graph
from ag.core.node import Node
from ag.guards.bytecode import Keys, loads_by_line
from ag.guards.checks import PLAIN, SCALARS, Checks, Unguardable, equals_only_itself
from ag.guards.observer import Observation, Owner, owner_of
from ag.runtime.trainable import Trainable

# Code that names one of these can read any attribute, or find that one is absent.
_REFLECTION = frozenset((
    "getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "AttributeError",
    "__dict__", "__getattribute__", "__getattr__",
))  # fmt: skip
_UNTRACEABLE = frozenset(("globals", "eval", "exec", "open", "input", "__import__"))
# The modules written in C whose functions and classes depend on their arguments alone.
_PURE = frozenset((
    "builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections",
    "_collections", "types", "typing", "_abc", "_bisect", "_heapq", "_json", "_sre", "re", "_struct", "_warnings",
    "decimal", "unicodedata", "weakref", "_weakref",
))  # fmt: skip
_IMMUTABLE = (
    *SCALARS, NoneType, types.EllipsisType, types.NotImplementedType, types.CodeType, types.GenericAlias,
    types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType,
    types.WrapperDescriptorType, types.ClassMethodDescriptorType, range, slice, re.Pattern, pathlib.PurePath,
    operator.itemgetter, np.generic, np.dtype, np.ufunc,
    type(threading.Lock()), type(threading.RLock()), type(vars(collections.namedtuple("Pair", "first"))["first"]),
)  # fmt: skip
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
# Objects written in C that only pass a call on, with the attributes in which they keep what they call.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Bits of `type.__flags__`.
_SHORTEST_RECORDING = 2e-4  # In seconds. Comparing may always take this long.


class Snapshot:
    """`holds()` says whether running the observed lines again would read the same values. Threads may share it."""

    def __init__(self, observation: Observation) -> None:
        """Raises `Unguardable`."""
        self.observation = observation
        self._checks = checks = Checks(max(observation.seconds, _SHORTEST_RECORDING))
        if observation.trainables:
            frozen = _Freezing(observation.trainables)
            name = checks.name(frozen)
            checks.add(
                f"({name}.generation == {checks.name(Trainable)}._generation or {name}.holds())", "freezing"
            )
        for holds, line in observation.conditions.values():
            checks.add(f"{checks.name(holds)}()", f"the state read at {line}")
        _Walk(observation, checks).run()
        self.holds = checks.function()

    def what_changed(self) -> str:
        return self._checks.first_failure()


class _Freezing:
    """Which of some Params and tables are frozen."""

    def __init__(self, trainables: Collection[Trainable]) -> None:
        self.generation = Trainable._generation
        self._trained = {each: each.requires_grad for each in trainables}

    def holds(self) -> bool:
        generation = Trainable._generation
        if any(each.requires_grad != before for each, before in self._trained.items()):
            return False
        self.generation = generation
        return True


def _merge(names: dict[str, Keys], name: str, keys: Keys) -> None:
    known = names.get(name, keys)
    names[name] = None if keys is None or known is None else keys | known


class _Walk:
    def __init__(self, observation: Observation, checks: Checks) -> None:
        self._checks = checks
        self._queue: list[tuple[Any, str]] = [(root, "the function") for root in observation.roots.values()]
        self._codes = {id(ran.code) for ran in observation.ran.values()}
        self._attributes: dict[str, Keys] = {}
        self._cells: dict[str, Keys] = {}
        self._globals: dict[int, tuple[dict[str, Any], dict[str, Keys]]] = {}
        self._reads_any_attribute = False
        self._reads_any_part = False  # Layers such as `Sequential` get their parts by computed names.
        for code, scope, lines in observation.ran.values():
            is_layer = owner_of(scope.get("__name__")) is Owner.LAYERS
            loaded = self._globals.setdefault(id(scope), (scope, {}))[1]
            loads = [load for line in lines for load in loads_by_line(code).get(line, ())]
            reflects = code.co_name in _REFLECTION or any(load.name in _REFLECTION for load in loads)
            self._reads_any_part |= reflects
            self._reads_any_attribute |= reflects and not is_layer
            if reflects:
                self._attributes |= {name: None for name in code.co_consts if isinstance(name, str)}
            for kind, name, keys in loads:
                if kind in ("attribute", "cell"):
                    _merge(self._attributes if kind == "attribute" else self._cells, name, keys)
                elif kind == "global" and not is_layer:
                    _merge(loaded, name, keys)
                elif not is_layer:
                    self._queue += [(module, name) for module in _imported(name, scope)]

    def run(self) -> None:
        for scope, loaded in self._globals.values():
            for name, keys in loaded.items():
                if name in scope:
                    self._place(f"{self._checks.name(scope)}[{name!r}]", scope[name], name, keys)
                elif name in _UNTRACEABLE:
                    raise Unguardable(f"it calls `{name}`")
                else:  # It is a builtin.
                    self._checks.add(f"{name!r} not in {self._checks.name(scope)}", name)
        seen = set()
        for value, label in self._queue:  # The queue keeps its values alive, so no id is used twice.
            if id(value) not in seen:
                seen.add(id(value))
                self._visit(value, label)

    def _place(self, expression: str, value: Any, label: str, keys: Keys = None, holder: Any = None) -> None:
        """Guards what a variable, an attribute or an item holds."""
        is_written_only = keys is not None and not keys
        if _is_leftover(value) or (is_written_only and isinstance(value, (*SCALARS, *_DATA))):
            return
        if keys and type(value) in (list, tuple, dict) and all(_has_key(value, key) for key in keys):
            for key in keys:
                self._place(f"{expression}[{key!r}]", value[key], f"{label}[{key!r}]")
            return
        self._checks.identity(expression, value, label, holder)
        self._queue.append((value, label))

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)
        if isinstance(value, _IMMUTABLE) and not hasattr(value, "__dict__"):
            return
        if isinstance(value, Node | Graph):
            if not _is_leftover(value):
                raise Unguardable(f"it reads `{label}`, which belongs to another graph")
        elif isinstance(value, Trainable) or _owner(kind) is Owner.ENGINE:
            if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
                self._queue.append((wrapped, label))
        elif isinstance(value, type):
            self._visit_class(value, label)
        elif isinstance(value, ModuleType):
            self._visit_module(value)
        elif kind is FunctionType:
            self._visit_function(value, label)
        elif kind in _WRAPPERS:
            self._queue += [(getattr(value, name), label) for name in _WRAPPERS[kind]]
        elif isinstance(value, BuiltinFunctionType | types.MethodWrapperType):
            if value.__self__ is None or isinstance(value.__self__, ModuleType):
                _check_pure(value.__module__, label)
            else:
                self._queue.append((value.__self__, label))
        elif isinstance(value, weakref.ref):
            self._place(f"{self._checks.name(value)}()", value(), label)
        else:
            self._visit_native_state(value, label)
            self._visit_attributes(value)

    def _visit_native_state(self, value: Any, label: str) -> None:
        """Guards what an object keeps outside its attributes."""
        base, checks = _native_base(type(value)), self._checks
        if issubclass(base, np.ndarray):
            if _can_change(value):
                checks.contents(np.asarray(value), label)
            if value.dtype.hasobject:
                self._follow(list(value.flat), label)
        elif issubclass(base, _MAPPINGS + _COLLECTIONS):
            checks.afford(base.__len__(value), label)
            # The methods of the base class run none of the user's code.
            for items in (base.keys, base.values) if issubclass(base, _MAPPINGS) else (base.__iter__,):
                saved = list(items(value))
                if not issubclass(base, tuple | frozenset):
                    checks.items(
                        f"{checks.name(items)}({checks.name(value)})",
                        saved,
                        label,
                        value if type(value) is list else None,
                    )
                self._follow(saved, label)
        elif issubclass(base, _GENERATORS):
            raise Unguardable(f"it draws random numbers from `{label}`")
        elif not _has_no_hidden_state(base):
            raise Unguardable(f"it reads `{label}`, a {base.__name__}, which does not show its changes")

    def _follow(self, items: list[Any], label: str) -> None:
        if not set(map(type, items)) <= PLAIN:
            self._checks.afford(8 * len(items), label)
            self._queue += [(item, label) for item in items]

    def _visit_attributes(self, value: Any) -> None:
        kind, checks = type(value), self._checks
        if kind.__flags__ & _IMMUTABLE_TYPE and kind is not types.SimpleNamespace:
            return
        own, name = vars(value) if kind.__dictoffset__ else {}, checks.name(value)
        owners = set(map(_owner, kind.__mro__))
        # Nothing tells which attributes NumPy, SciPy or an operator reads of a sparse matrix, say.
        reads_all = self._reads_any_attribute or Owner.NUMERICS in owners
        reads_parts = self._reads_any_part and Owner.LAYERS in owners
        checks.add(f"{name}.__class__ is {checks.name(kind)}", kind.__name__)
        self._queue.append((kind, kind.__name__))
        inherited = {
            key: member for base in reversed(kind.__mro__[:-1]) for key, member in vars(base).items()
        }
        # A copy of the attributes must keep no data alive, and comparing with it must run no code of the user's.
        is_simple = all(type(x) in PLAIN or equals_only_itself(x) for x in own.values())
        holder = own if is_simple and Owner.LAYERS in owners else None
        for key, member in inherited.items():
            is_read = key in self._attributes
            if type(member) is types.MemberDescriptorType and (is_read or reads_all):
                self._visit_slot(value, key, member)
            elif is_read and key not in own and own and not hasattr(type(member), "__set__"):
                checks.add(f"{key!r} not in {checks.name(own)}", key, holder)
        for key, member in own.copy().items():
            is_part = reads_parts and (member is None or callable(member) or isinstance(member, Trainable))
            if key in self._attributes or is_part or (reads_all and _is_public(key)):
                is_plain = _is_name(key) and not hasattr(type(inherited.get(key)), "__set__")
                expression = f"{name}.{key}" if is_plain else f"{checks.name(own)}[{checks.name(key)}]"
                self._place(expression, member, key, None if reads_all else self._attributes.get(key), holder)
        if kind.__dictoffset__ and (reads_all or not own):
            checks.items(checks.name(own), list(own), kind.__name__, None if own else holder)

    def _visit_slot(self, value: Any, key: str, slot: types.MemberDescriptorType) -> None:
        name = self._checks.name(value)
        try:
            member = slot.__get__(value)
        except AttributeError:
            self._checks.add(f"not hasattr({name}, {key!r})", key)
        else:
            self._place(f"{name}.{key}", member, key, self._attributes.get(key))

    def _visit_class(self, kind: type, label: str) -> None:
        owner = _owner(kind)
        if owner in (Owner.ENGINE, Owner.NUMERICS):
            return
        if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
            return _check_pure(kind.__module__, label)
        self._queue += [(base, base.__name__) for base in kind.__bases__ if base.__flags__ & _HEAP_TYPE]
        scope = vars(kind)
        for key, member in scope.copy().items():
            # Python calls methods such as `__call__` and `__getitem__` without any line naming them.
            has_run = type(member) is FunctionType and id(member.__code__) in self._codes
            is_wrapped = key.startswith("__") and callable(member) and hasattr(member, "__wrapped__")
            is_setting = self._reads_any_attribute and owner is Owner.USER and not key.startswith("_")
            if key in self._attributes or has_run or is_wrapped or is_setting:
                keys = None if self._reads_any_attribute else self._attributes.get(key)
                self._place(f"{self._checks.name(scope)}[{key!r}]", member, f"{kind.__name__}.{key}", keys)
        if owner is Owner.USER:  # A new attribute may hide one of a base class.
            self._checks.add(f"len({self._checks.name(scope)}) == {len(scope)}", kind.__name__)

    def _visit_module(self, module: ModuleType) -> None:
        scope, owner = vars(module), owner_of(module.__name__)
        if owner in (Owner.ENGINE, Owner.LAYERS):
            return
        reads_all = self._reads_any_attribute and owner is Owner.USER
        for key in list(filter(_is_public, scope)) if reads_all else self._attributes.keys() & scope.keys():
            label = f"{module.__name__}.{key}"
            if owner is Owner.NUMERICS:
                self._queue.append((scope[key], label))
            else:
                keys = None if reads_all else self._attributes[key]
                self._place(f"{self._checks.name(scope)}[{key!r}]", scope[key], label, keys)

    def _visit_function(self, function: FunctionType, label: str) -> None:
        code, owner = function.__code__, owner_of(function.__globals__.get("__name__"))
        has_run, name = id(code) in self._codes, self._checks.name(function)
        if not has_run and owner in (Owner.USER, Owner.LAYERS):
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                content = cell.cell_contents
            except ValueError:  # The variable has not been assigned yet, so it was not read.
                continue
            if not has_run:
                # It may be a decorator's wrapper, which runs unwatched and calls the user's function.
                if callable(content):
                    self._queue.append((content, variable))
            elif variable in self._cells:
                self._place(
                    f"{self._checks.name(cell)}.cell_contents", content, variable, self._cells[variable]
                )
        if has_run and owner is not Owner.LAYERS:
            self._checks.identity(f"{name}.__code__", code, label)
            for key in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(function, key):
                    self._place(f"{name}.{key}", defaults, f"a default of {function.__name__}")
            for key in self._attributes.keys() & vars(function).keys():
                self._place(f"{name}.{key}", vars(function)[key], key, self._attributes[key])


_DATA = (np.ndarray, dict, *_COLLECTIONS)


def _owner(kind: type) -> Owner:
    return owner_of(kind.__module__ if isinstance(kind.__module__, str) else None)


def _check_pure(module: str | None, label: str) -> None:
    if module not in _PURE and owner_of(module) is not Owner.NUMERICS:
        raise Unguardable(f"it calls `{label}`, whose result may differ each time")


def _native_base(kind: type) -> Any:
    """The nearest base class that is written in C and has state of its own, or else `object`."""
    for base in kind.__mro__:
        is_native = base.__flags__ & _IMMUTABLE_TYPE or not base.__flags__ & _HEAP_TYPE
        is_native = is_native or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        if is_native and base.__basicsize__ > object.__basicsize__:
            return base
    return object


def _has_no_hidden_state(base: type) -> bool:
    if issubclass(base, _IMMUTABLE) or base in (object, types.SimpleNamespace):
        return True
    return _owner(base) is Owner.NUMERICS and not hasattr(base, "__next__")


def _can_change(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not (array is None or isinstance(array, bytes))


def _is_leftover(value: Any) -> bool:
    """Whether it only holds nodes that a recording has left behind, as a hook does. No later one can use them."""
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(items) and all(isinstance(x, Node) and _is_leftover(x) for x in items)
    return isinstance(value, Node | Graph) and value._recorder.is_tracer


def _has_key(container: Any, key: int | str) -> bool:
    if isinstance(container, dict):
        return key in container
    return isinstance(key, int) and -len(container) <= key < len(container)


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def _is_public(key: Any) -> bool:
    return isinstance(key, str) and not key.startswith("__")


def _imported(name: str, scope: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that an `import` inside a function can have given it. The import may be a relative one."""
    package = (scope.get("__package__") or "").split(".")
    parents = [".".join(package[:length]) for length in range(len(package) + 1)]
    names = {name.partition(".")[0], *(f"{parent}.{name}".strip(".") for parent in parents)}
    return (sys.modules[each] for each in names if each in sys.modules)
