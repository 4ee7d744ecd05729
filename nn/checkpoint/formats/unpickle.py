"""Unpickles without importing or calling anything that the pickle names.

A class or function becomes a `Name`, and the call that would make an object becomes a `StandIn` that only
keeps its arguments. `torch_objects` then gives meaning to an exact list of names.

This builds on the standard library's Python unpickler. Its C twin cannot be kept within limits: it allocates
whatever length or memo index a file declares, and hashing a deeply nested key overflows its stack.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from nn.checkpoint.errors import CheckpointError
from storage.backend import limits, parsing


@dataclass(frozen=True, slots=True, eq=False)
class Name:
    dotted: str

    def __str__(self) -> str:
        return self.dotted


@dataclass(slots=True, eq=False, repr=False)
class StandIn:
    """The record of `maker(*args)`, and of what the pickle did to the result."""

    maker: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def extend(self, values: list[Any]) -> None:
        self.elements.extend(values)

    def append(self, value: Any) -> None:
        self.elements.append(value)

    add = append


def safe_key(key: Any) -> Any:
    """Swaps a key that could be made slow to hash, such as a nested tuple, for one hashed by identity."""
    small = (type(key) is str and len(key) <= limits.KEY_LENGTH) or (
        type(key) is int and -(2**60) < key < 2**60
    )
    return key if small or key is None or type(key) in (bool, float) else StandIn("key")


class _Input:
    """Refuses a read past the end or the limit before anything is allocated for it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left = stream, limits.DESCRIPTION_BYTES

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise CheckpointError(
                f"the pickle declares more than the limit of {limits.DESCRIPTION_BYTES:,} bytes"
            )
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError("it ends too early")
        return data

    def readline(self) -> bytes:
        line = self._stream.readline(4096)  # Lines hold only names and numbers, so they are short.
        self._left -= len(line)
        if self._left < 0 or not line.endswith(b"\n"):
            raise EOFError("a line has no end")
        return line


class _Instructions:
    """The unpickler's table of instructions, which counts each look-up."""

    def __init__(self) -> None:
        self._left, self._containers = limits.PICKLE_INSTRUCTIONS, 0

    def __getitem__(self, code: int) -> Callable[..., None]:
        self._left -= 1
        if self._left < 0:
            raise CheckpointError(
                f"the pickle has more than the limit of {limits.PICKLE_INSTRUCTIONS:,} instructions"
            )
        self._containers += code in _MAKE_CONTAINERS
        if self._containers > limits.CONTAINERS:
            raise CheckpointError(f"the pickle has more than the limit of {limits.CONTAINERS:,} containers")
        if code not in _HANDLERS:
            raise pickle.UnpicklingError(f"torch.save never writes the instruction {code:#04x}")
        return _HANDLERS[code]


class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: IO[bytes], persistent_load: Callable[[Any], Any]) -> None:
        super().__init__(_Input(stream), encoding="utf-8", errors="surrogateescape")
        self.dispatch = _Instructions()  # type: ignore[misc,assignment]
        self.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
        self.names: dict[str, None] = {}

    def find_class(self, module: str, name: str) -> Name:
        found = Name(f"{module[:100]}.{name[:100]}")
        self.names[str(found)] = None
        return found

    def record_call(self, maker: Any, args: Any) -> None:
        if type(args) is not tuple:
            raise pickle.UnpicklingError("a call has no tuple of arguments")
        self.stack.append(StandIn(str(maker) if isinstance(maker, Name) else "", args))

    def call(self) -> None:
        args = self.stack.pop()
        self.record_call(self.stack.pop(), args)

    def call_with_keywords(self) -> None:
        self.stack.pop()
        self.call()

    def call_marked(self) -> None:
        maker, *args = self.pop_mark()
        self.record_call(maker, tuple(args))

    def set_state(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], StandIn):
            self.stack[-1].state = state

    def store(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, StandIn) else target
        if type(items) is not dict:
            raise pickle.UnpicklingError("items are set on something that is no dictionary")
        items.update(zip(map(safe_key, flat[::2]), flat[1::2], strict=True))

    def set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self.store([key, value])

    def set_items(self) -> None:
        self.store(self.pop_mark())

    def make_set(self) -> None:
        self.stack.append(StandIn("builtins.set"))

    def make_frozenset(self) -> None:
        elements = self.pop_mark()
        self.stack.append(StandIn("builtins.frozenset", elements=elements))

    def make_bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


# These standard handlers only move plain data. Protocol 0, which torch.save cannot use, and the
# extension registry, which can bypass `find_class`, are left out.
_PLAIN = """PROTO FRAME STOP MARK POP POP_MARK NONE NEWTRUE NEWFALSE
INT BININT BININT1 BININT2 LONG LONG1 LONG4
BINFLOAT BINSTRING SHORT_BINSTRING BINUNICODE BINUNICODE8 SHORT_BINUNICODE BINBYTES BINBYTES8 SHORT_BINBYTES
EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST EMPTY_DICT APPEND APPENDS ADDITEMS GLOBAL STACK_GLOBAL
BINGET LONG_BINGET BINPUT LONG_BINPUT MEMOIZE BINPERSID"""
_OURS = {
    pickle.REDUCE: _Unpickler.call,
    pickle.NEWOBJ: _Unpickler.call,
    pickle.NEWOBJ_EX: _Unpickler.call_with_keywords,
    pickle.OBJ: _Unpickler.call_marked,
    pickle.BUILD: _Unpickler.set_state,
    pickle.SETITEM: _Unpickler.set_item,
    pickle.SETITEMS: _Unpickler.set_items,
    pickle.EMPTY_SET: _Unpickler.make_set,
    pickle.FROZENSET: _Unpickler.make_frozenset,
    pickle.BYTEARRAY8: _Unpickler.make_bytearray,
}
_MAKE_CONTAINERS = {
    getattr(pickle, name)[0]
    for name in ("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "FROZENSET", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ")
}
_HANDLERS: dict[int, Callable[..., None]] = {
    **{code: pickle._Unpickler.dispatch[code] for code in (getattr(pickle, n)[0] for n in _PLAIN.split())},
    **{code[0]: handler for code, handler in _OURS.items()},
}


def unpickle(stream: IO[bytes], persistent_load: Callable[[Any], Any]) -> tuple[Any, list[str]]:
    """Reads one pickle, and no further. Returns its value and the classes and functions that it names."""
    unpickler = _Unpickler(stream, persistent_load)
    with parsing("the pickle"):
        return unpickler.load(), list(unpickler.names)
