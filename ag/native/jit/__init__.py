"""Compiles a kernel at its first use, or loads it from the cache. Every kernel of the library comes through here."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from ag.native.jit import cache, machine, numba_internals
from ag.native.jit.entries import CEntry, Entry
from ag.native.jit.fingerprint import Placeholder, digest, fingerprint, source_digest, toolchain
from ag.native.jit.intrinsics import Pointer, Words, call_c, global_symbol, instruction
from ag.native.jit.pipeline import Lowered
from ag.native.jit.specialize import specialized
from ag.native.jit.struct_types import numba_type
from ag.native.structs import is_struct
from ag.native.threads.critical import critical

FLOAT64 = np.dtype(np.float64)
WORDS = types.CPointer(types.int64)

_addresses: dict[str, int] = {}  # By key.


def load(function: Any, dtype: np.dtype | None, entry: Entry, users: bool = False) -> int:
    """The address of an entry point to `function`. With `users`, it may call users' code.

    Without a `dtype` it is taken for bookkeeping, on which the compiler spends less time unless it is `hot`.
    """
    found = fingerprint(function)
    sources = source_digest(__name__), source_digest(type(entry).__module__)
    label = re.sub(r"[^A-Za-z0-9]", "", function.__name__)[:40]
    key = f"k_{label}_{dtype or 'any'}_{digest(repr((found.digest, entry, users, sources, toolchain())))}"
    with critical, numba_internals.compiler_lock, numba_internals.jit_enabled():
        if key not in _addresses:
            for placeholder in found.placeholders:
                placeholder.link(dtype or FLOAT64)
            cached = cache.read(key) if found.cacheable else None
            _addresses[key] = (
                machine.load(cached, key) if cached else _compile(function, dtype, entry, users, key)
            )
        return _addresses[key]


def hot(function: Any) -> Any:
    """Marks a kernel without floats whose loops are worth the compiler's full effort."""
    function.is_hot = True
    return function


def vectorized_by_hand(function: Any) -> Any:
    """Marks a kernel whose loops are already written in vectors, so that the compiler's full effort would be wasted."""
    function.is_vectorized = True
    return function


def _compile(function: Any, dtype: np.dtype | None, entry: Entry, users: bool, key: str) -> int:
    _announce()
    lowered = Lowered(specialized(function, dtype or FLOAT64, users), entry.arguments, key)
    entry.emit(lowered, key)
    module = lowered.linked()
    is_plain = dtype is None or hasattr(function, "is_vectorized")
    machine.optimize(
        module, key, hasattr(function, "is_hot") or not is_plain, hasattr(function, "short_loops")
    )
    compiled, bound = machine.object_code(module), numba_internals.process_bound_globals(module)
    address = machine.load(compiled, key)
    for name in bound:
        numba_internals.bind_global(name, machine.address_of_global)
    if fingerprint(function).cacheable and not bound:
        cache.write(key, compiled)
    return address


@functools.cache
def _announce() -> None:
    if getattr(sys.stderr, "isatty", bool)():
        print(
            "\rthreadgrad is compiling kernels for this machine. Later runs load them from a cache.",
            file=sys.stderr,
        )


def part_kernel(function: Any, dtype: np.dtype = FLOAT64, users: bool = False) -> int:
    """The address of `function(job, part)`, as `work_sharing.share` calls it."""
    job = next(iter(function.__annotations__.values()))
    arguments = numba_type(job) if is_struct(job) else WORDS, types.int64
    return load(function, dtype, CEntry(arguments, may_raise=users), users)


class Linked(Placeholder):
    """A routine that is compiled once, and that kernels call by its symbol instead of inlining it.

    Its parameters are annotated `int`, `Words`, a struct, or `Pointer` for the kernel's floats. It returns an int or
    None. `prepare` defines any other symbols that it needs.
    """

    def __init__(self, function: Callable[..., Any], prepare: Callable[[], None] = lambda: None) -> None:
        super().__init__(functools.cache(self._caller))
        self._function, self._prepare = function, prepare
        self._kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        self._typed: bool | None = None
        self._linked: dict[np.dtype | None, int] = {}

    def __call__(self, *arguments: Any) -> int:
        raise TypeError(f"{self._function.__name__} can only be called from a kernel")

    def describe(self) -> str:
        layouts = "".join(kind.LAYOUT for kind in self._kinds if is_struct(kind))
        return f"{self._function.__name__}.{digest(fingerprint(self._function).digest + layouts)}"

    def symbol(self, dtype: np.dtype) -> str:
        return f"{self.describe()}.{self._own(dtype)}"

    def link(self, dtype: np.dtype) -> None:
        if (own := self._own(dtype)) not in self._linked:
            self._prepare()
            address = load(self._function, own, CEntry(self._arguments(dtype)))
            machine.define_symbol(self.symbol(dtype), address)
            self._linked[own] = address

    def address(self, dtype: np.dtype = FLOAT64) -> int:
        """For kernels that `call` it through a pointer. Then it is compiled only if it is needed."""
        self.link(dtype)
        return self._linked[self._own(dtype)]

    def is_typed(self) -> bool:
        if self._typed is None:
            used = fingerprint(self._function).placeholders
            self._typed = Pointer in self._kinds or any(placeholder.is_typed() for placeholder in used)
        return self._typed

    def pointer(self) -> "Linked":
        """A function for kernels that gives the routine's address."""
        return _AddressOf(self._function, self._prepare)

    def _own(self, dtype: np.dtype) -> np.dtype | None:
        """A routine that is given no floats serves kernels of all types, unless its code depends on the type."""
        return dtype if self.is_typed() else None

    def _arguments(self, dtype: np.dtype) -> tuple[Any, ...]:
        known = {int: types.int64, Words: WORDS, Pointer: types.CPointer(numba.from_dtype(dtype))}
        return tuple(numba_type(kind) if is_struct(kind) else known[kind] for kind in self._kinds)

    def _caller(self, dtype: np.dtype) -> Any:
        def call(builder: Any, *values: Any) -> Any:
            return call_c(builder, self.symbol(dtype), ir.IntType(64), *values)

        return instruction(types.int64, self._arguments(dtype))(call).resolve(dtype)


class _AddressOf(Linked):
    def describe(self) -> str:
        return f"address.{super().describe()}"

    def _caller(self, dtype: np.dtype) -> Any:
        def address(builder: Any) -> Any:
            return builder.ptrtoint(global_symbol(builder, self.symbol(dtype)), ir.IntType(64))

        return instruction(types.int64)(address).resolve(dtype)
