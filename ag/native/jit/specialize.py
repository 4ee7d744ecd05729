"""Turns a plain Python function, and the functions that it calls, into Numba code for one float type.

Numba reads every float literal as float64, so `0.5 * x` would quietly widen a float32 loop. Here float
literals and float globals take the kernel's type instead. `real` is that type, `ITEM_BYTES` its size, and
`SINGLE` says whether it is float32. Where more digits are needed, write `float64(x)`.

The rules for such functions:
- Import a helper by name. Only names are followed, not the attributes of a module.
- Pointers given to one function must not overlap if it writes through either, as with C's `restrict`.
- They allocate no arrays, take no slices and define no inner functions. Users' code may do all three.
- They do not use `:=` on the result of a call, which Numba fails to type.
"""

import functools
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

import numpy as np

from ag.native.jit.fingerprint import Placeholder, closure_of, fingerprint, globals_of, is_helper
from ag.native.jit.intrinsics import BUILTINS, struct_namespace
from ag.native.jit.pipeline import dispatcher
from ag.native.structs import is_struct

F = TypeVar("F")

real: Any = Placeholder(lambda dtype: dtype.type)
SINGLE: Any = Placeholder(lambda dtype: dtype == np.float32)
ITEM_BYTES: Any = Placeholder(lambda dtype: dtype.itemsize)


def frozen(function: Any) -> Any:
    """A copy of users' code that keeps the values which its globals have now. A fingerprint is taken only once."""
    if isinstance(function, np.ndarray):
        return function.copy()
    if type(function) is tuple:
        return tuple(map(frozen, function))
    if not is_helper(function):
        return function
    scope = {name: frozen(value) for name, value in globals_of(function).items()}
    closure = tuple(CellType(frozen(value)) for value in closure_of(function))
    scope["__name__"] = function.__module__
    return FunctionType(function.__code__, scope, function.__name__, frozen(function.__defaults__), closure)


def from_template(template: Any, name: str, **values: Any) -> Any:
    """A copy of a module-level function, with some of its globals replaced."""
    copy = FunctionType(template.__code__, template.__globals__ | values, name.strip("<>"))
    copy.__annotations__ = template.__annotations__
    return copy


@functools.lru_cache(4096)
def specialized(function: Any, dtype: np.dtype, users: bool = False) -> Any:
    """A Numba dispatcher for a copy of the function, whose floats and helpers are of `dtype`."""
    users = users or hasattr(function, "calls_users_code")
    literal = np.float64 if hasattr(function, "float64_literals") else dtype.type

    def translate(value: Any) -> Any:
        if type(value) is float:
            return literal(value)
        if type(value) is tuple:
            return tuple(map(translate, value))
        if isinstance(value, CodeType):
            return value.replace(co_consts=translate(value.co_consts))
        if isinstance(value, Placeholder):
            return value.resolve(dtype)
        if is_struct(value):
            return struct_namespace(value)
        return specialized(value, dtype, users) if is_helper(value) else value

    scope = {
        "__name__": function.__module__ or "kernel",
        **({} if users else BUILTINS),
        **globals_of(function),
    }
    copy = FunctionType(
        translate(function.__code__),
        {name: translate(value) for name, value in scope.items()},
        argdefs=translate(function.__defaults__),
        closure=tuple(CellType(translate(value)) for value in closure_of(function)),
    )
    # Numba names symbols after this, and code that shares a name can be mixed up.
    copy.__qualname__ = f"{function.__name__.strip('<>_')}_{dtype}_{fingerprint(function).digest}"
    return dispatcher(copy, inline=not hasattr(function, "out_of_line"), users=users)


def calls_users_code(function: F) -> F:
    """Marks a function from which on all of Numba's Python is allowed, and every array index is checked."""
    vars(function)["calls_users_code"] = True
    return function


def out_of_line(function: F) -> F:
    """Marks a large helper that is called from many places, so that it is compiled once per kernel."""
    vars(function)["out_of_line"] = True
    return function


def float64_literals(function: F) -> F:
    """Marks a function whose own literals keep all their digits, whatever the kernel's type."""
    vars(function)["float64_literals"] = True
    return function
