"""Hashes a kernel with all that its machine code depends on. That is its key in the cache."""

import dis
import enum
import functools
import hashlib
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, NoneType
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np

from ag.native.jit.numba_internals import BOUNDSCHECK, CPU_FEATURES, CPU_NAME
from ag.native.structs import is_struct

_OUR_IMPORT = re.compile(r"^from ((?:ag|nn|storage)\b[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_DESCRIBED_BY_REPR = (
    NoneType,
    EllipsisType,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    np.dtype,
    numba.types.Type,
)
_unknowns = itertools.count()


class Placeholder:
    """A global that each kernel sees as `resolve(its float type)`."""

    def __init__(self, resolve: Callable[[np.dtype], object]) -> None:
        self.resolve = resolve

    def describe(self) -> str:
        """Text that differs whenever the compiled code would."""
        return repr([self.resolve(np.dtype(kind)) for kind in ("float32", "float64")])

    def is_typed(self) -> bool:
        """Whether it means something else for each float type."""
        return True

    def link(self, dtype: np.dtype) -> None:
        """Defines the symbols that the compiled code refers to."""


class Fingerprint(NamedTuple):
    digest: str
    cacheable: bool  # False if the function reads something that cannot be described.
    placeholders: frozenset[Placeholder]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@functools.lru_cache(4096)
def _global_names(code: CodeType) -> list[str]:
    """It reads the bytes itself, since `dis.get_instructions` is slow enough to show when a program starts."""
    names = []
    for inner in with_nested(code):
        argument, raw = 0, inner.co_code
        for opcode, byte in zip(raw[::2], raw[1::2], strict=True):
            argument |= byte
            if opcode == _LOAD_GLOBAL:
                names.append(inner.co_names[argument >> 1])
            argument = argument << 8 if opcode == dis.EXTENDED_ARG else 0
    return names


def globals_of(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


def closure_of(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def is_helper(value: object) -> bool:
    return isinstance(value, FunctionType) and not (value.__module__ or "").startswith(("numpy", "numba"))


@functools.lru_cache(4096)
def fingerprint(function: Any) -> Fingerprint:
    """Covers a function, the globals that it reads, and the functions that it calls."""
    placeholders: set[Placeholder] = set()

    def describe(value: Any) -> str:
        if is_helper(value):
            inner = fingerprint(value)
            placeholders.update(inner.placeholders)
            return inner.digest if inner.cacheable else inner.digest + "\0"
        if isinstance(value, Placeholder):
            placeholders.add(value)
            return value.describe()
        if is_struct(value):
            return value.LAYOUT
        if isinstance(value, tuple):
            return f"{getattr(value, '_fields', '')}({','.join(map(describe, value))})"
        if isinstance(value, slice):
            return f"slice{describe((value.start, value.stop, value.step))}"
        if isinstance(value, frozenset):
            return f"{{{','.join(sorted(map(describe, value)))}}}"
        if isinstance(value, enum.EnumType):
            return describe(tuple((name, getattr(value, name).value) for name in value.__members__))
        if isinstance(value, type) and issubclass(value, tuple):
            return describe((getattr(value, "_fields", ()), *getattr(value, "_field_defaults", {}).items()))
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars
            return describe(
                (value.co_code, value.co_exceptiontable, value.co_argcount, names, value.co_consts)
            )
        return _describe_plain(value)

    marks = tuple(sorted(name for name, mark in vars(function).items() if mark is True))
    read = *globals_of(function).items(), *closure_of(function)
    text = describe((function.__code__, function.__defaults__, marks, read))
    return Fingerprint(digest(text), "\0" not in text, frozenset(placeholders))


def _describe_plain(value: Any) -> str:
    if value is math or value is np or isinstance(value, BuiltinFunctionType | FunctionType | np.ufunc):
        return f"{getattr(value, '__module__', '')}.{value.__name__}"
    if isinstance(value, _DESCRIBED_BY_REPR):
        return repr(value)
    if isinstance(value, type) and value.__module__ in ("builtins", "numpy"):
        return repr(value)
    if type(value) is np.ndarray and value.nbytes <= 1 << 16 and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    return f"\0{next(_unknowns)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


@functools.cache
def _source(module: str) -> tuple[str, list[str]]:
    """A module's hash, and what it may import from the library."""
    found: Any = sys.modules.get(module)
    file = getattr(found, "__file__", None)
    if file is None or module in ("ag", "nn", "storage"):  # These import the whole library.
        return "", []
    text = found.__loader__.get_data(file).decode(errors="replace")  # The file may be in a zip archive.
    imports = [(package, re.findall(r"\w+", names)) for package, names in _OUR_IMPORT.findall(text)]
    return digest(text), [
        each for package, names in imports for each in (package, *(f"{package}.{x}" for x in names))
    ]


@functools.cache
def source_digest(module: str) -> str:
    """Covers a module and all that it imports. Code that emits LLVM instructions is known by this."""
    names = [module]
    for name in names:
        names += [
            each for each in dict.fromkeys(_source(name)[1]) if each in sys.modules and each not in names
        ]
    return digest("".join(_source(name)[0] for name in names))


def toolchain() -> str:
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    return repr((versions, llvmlite.binding.get_process_triple(), CPU_NAME, CPU_FEATURES, BOUNDSCHECK))
