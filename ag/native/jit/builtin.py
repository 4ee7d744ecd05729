"""Compiled functions that Python calls."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import types

from ag.native import jit
from ag.native.jit import FLOAT64
from ag.native.jit.entries import PythonEntry, array_type, builtin_function
from ag.native.jit.struct_types import numba_type
from ag.native.structs import is_struct
from ag.native.threads import gil

# Annotations for arrays, each with its type and its number of axes. None stands for the kernel's floats.
Matrix = Annotated[Any, None, 2]
Doubles = Annotated[Any, "float64", 1]
DoubleMatrix = Annotated[Any, "float64", 2]
Integers = Annotated[Any, "int64", 1]
IntegerMatrix = Annotated[Any, "int64", 2]
Flags = Annotated[Any, "bool", 1]
Bytes = Annotated[Any, "uint8", 1]

_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean}


def _argument_type(annotation: Any, dtype: np.dtype | None) -> Any:
    if is_struct(annotation):
        return numba_type(annotation)
    if annotation in _NUMBERS:
        return _NUMBERS[annotation]
    items, ndim = annotation.__metadata__
    return array_type(items or dtype, ndim)


class Native:
    """A function that runs without the GIL. Its annotations are its signature, and calls are checked against them.

    `f[dtype](...)` is the function for a float type, and `f.call(...)` for one that needs none. For a struct it is
    given the address.
    """

    call: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], *, nogil: bool = True) -> None:
        self._function, self._nogil = function, nogil
        self._loaded: dict[np.dtype | None, Callable[..., Any]] = {}

    def __getattr__(self, name: str) -> Any:
        # Unlike `functools.cached_property`, this takes no lock that an interrupt or a fork could leave held.
        if name == "call":
            self.call = self[None]
        return object.__getattribute__(self, name)

    def __getitem__(self, dtype: np.dtype | None) -> Callable[..., Any]:
        if dtype not in self._loaded:
            kinds = [
                p.annotation for p in inspect.signature(self._function, eval_str=True).parameters.values()
            ]
            arguments = tuple(_argument_type(kind, dtype) for kind in kinds)
            around = (gil.released, gil.wait_for_turn) if self._nogil else ()
            for routine in around:
                routine.link(FLOAT64)
            entry = PythonEntry(arguments, tuple(routine.symbol(FLOAT64) for routine in around))
            self._loaded[dtype] = builtin_function(
                self._function.__name__, jit.load(self._function, dtype, entry)
            )
        return self._loaded[dtype]


def holding_the_gil(function: Callable[..., Any]) -> Native:
    """A `Native` that never waits, and is so quick that letting go of the GIL would cost more."""
    return Native(function, nogil=False)
