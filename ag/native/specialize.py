"""Turns a plain Python function, and the functions that it calls, into Numba code for one float type.

Numba reads every float literal as float64, so `0.5 * x` would quietly widen a float32 loop. Here float
literals and float globals take the kernel's type instead. `real` is that type, and `SINGLE` says
whether it is float32. Where more digits are needed, write `float64(x)`.

Two rules for such functions:
- Import a helper by name. Only names are followed, not the attributes of a module.
- Pointers given to one function must not overlap if it writes through either, as with C's `restrict`.
"""

import dis
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.compiler import Compiler
from numba.core.extending import _Intrinsic


class Placeholder:
    """A global that each kernel sees as `resolve(its float type)`."""

    def __init__(self, name: str, resolve: Callable[[np.dtype], object]) -> None:
        self.name, self.resolve = name, resolve


real: Any = Placeholder("real", lambda dtype: dtype.type)
SINGLE: Any = Placeholder("single", lambda dtype: dtype == np.float32)

# "contract" allows fused multiply-adds. The other fast-math flags would break NaN, infinity or precision.
OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}

_unknowns = itertools.count()


class _Restricted(Compiler):
    # Otherwise LLVM tests for overlap at run time, and buffers that lie close together get scalar loops.
    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _globals_of(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


@functools.lru_cache(4096)
def _global_names(code: CodeType) -> list[str]:
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]


def _closure_of(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _is_helper(value: object) -> bool:
    return isinstance(value, FunctionType) and not (value.__module__ or "").startswith(("numpy", "numba"))


@functools.lru_cache(4096)
def fingerprint(function: Any) -> str:
    """A hash of a function with all that it calls and reads. It starts with "x" if that cannot be known."""
    codes = [
        (code.co_code, code.co_names, code.co_varnames, code.co_consts) for code in _codes(function.__code__)
    ]
    text = _describe((*codes, function.__defaults__, *_globals_of(function).values(), *_closure_of(function)))
    return ("x" if "\0" in text else "") + hashlib.sha256(text.encode()).hexdigest()[:20]


def _describe(value: Any) -> str:
    if _is_helper(value):
        digest = fingerprint(value)
        return "\0" + digest if digest.startswith("x") else digest
    if isinstance(value, tuple):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, Placeholder):
        return value.name
    if isinstance(value, _Intrinsic | CodeType):
        return getattr(value, "__name__", "code")
    if value is math or value is np or isinstance(value, BuiltinFunctionType | FunctionType | np.ufunc):
        return f"{getattr(value, '__module__', '')}.{value.__name__}"
    if value is None or isinstance(value, int | float | str | bytes | np.generic | numba.types.Type | type):
        return repr(value)
    if type(value) is np.ndarray and value.nbytes <= 1 << 16 and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    return f"\0{next(_unknowns)}"


def frozen(function: Any) -> Any:
    """A copy of users' code that keeps the values which its globals have now. A fingerprint is taken only once."""
    if isinstance(function, np.ndarray):
        return function.copy()
    if type(function) is tuple:
        return tuple(map(frozen, function))
    if not _is_helper(function):
        return function
    scope = {name: frozen(value) for name, value in _globals_of(function).items()}
    closure = tuple(CellType(frozen(value)) for value in _closure_of(function))
    scope["__name__"] = function.__module__
    return FunctionType(function.__code__, scope, function.__name__, frozen(function.__defaults__), closure)


def _translate(value: Any, dtype: np.dtype, checked: bool) -> Any:
    if type(value) is float:
        return dtype.type(value)
    if type(value) is tuple:
        return tuple(_translate(item, dtype, checked) for item in value)
    if isinstance(value, CodeType):
        return value.replace(co_consts=_translate(value.co_consts, dtype, checked))
    if isinstance(value, Placeholder):
        return value.resolve(dtype)
    return helper(value, dtype, checked) if _is_helper(value) else value


def specialized(function: Any, dtype: np.dtype, checked: bool = False) -> Any:
    """A copy of the function whose floats are of `dtype`, and whose helpers are compiled for it."""
    copy = FunctionType(
        _translate(function.__code__, dtype, checked),
        {"__name__": function.__module__ or "kernel"}
        | {name: _translate(value, dtype, checked) for name, value in _globals_of(function).items()},
        argdefs=_translate(function.__defaults__, dtype, checked),
        closure=tuple(CellType(_translate(value, dtype, checked)) for value in _closure_of(function)),
    )
    # Numba names cache files and symbols after this, and code that shares a name can be mixed up.
    name = function.__name__.strip("<>_")
    copy.__qualname__ = f"{name}_{dtype}_{fingerprint(function)}{'_checked' * checked}"
    return copy


@functools.lru_cache(4096)
def helper(function: Any, dtype: np.dtype, checked: bool = False) -> Any:
    """The function as other compiled code calls it. With `checked`, array indices are checked."""
    checked = checked or getattr(function, "check_indices", False)
    dispatcher = numba.njit(
        specialized(function, dtype, checked),
        pipeline_class=_Restricted,
        boundscheck=checked,
        forceinline=not getattr(function, "out_of_line", False),
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **OPTIONS,
    )
    # Numba would compile it again for each constant that it is called with. Inlining makes use of them anyway.
    typed = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, keywords: typed([*map(numba.types.unliteral, args)], keywords)
    return dispatcher


def check_indices(function: Any) -> Any:
    """Marks a function that calls users' code, so that every array index from there on is checked."""
    function.check_indices = True
    return function


def out_of_line(function: Any) -> Any:
    """Marks a large helper that is called from many places, so that it is compiled once per kernel."""
    function.out_of_line = True
    return function
