"""Turns users' data into an array of a type that kernels can read."""

import math
from typing import Any

import numpy as np

from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, STRING

READY = frozenset([FLOAT32, FLOAT64, INT64, BOOL])  # Arrays of these types need no check or conversion.
_SURELY_FINITE = 1e38  # In float32.
_RAGGED = "the lists have different lengths; pad them, or give bags as flat keys with offsets"


def as_array(data: Any, floats: np.dtype = FLOAT32) -> np.ndarray:
    """`data` as float32, float64, int64, bool or strings. It may be the caller's own array, with any strides.

    Python floats have no width of their own, and become `floats`.
    """
    if type(data) is np.ndarray and data.dtype in READY:
        return data
    if type(data) is float and abs(data) < _SURELY_FINITE:
        return np.array(data, floats)
    if type(data) is int and abs(data) < 2**63:
        return np.array(data, INT64)
    if isinstance(data, (list, tuple, range, str, float, int)) and not isinstance(data, np.generic):
        return _from_python(data, floats)
    array = np.asarray(data)
    kind, width = array.dtype.kind, array.dtype.itemsize
    if kind == "f" and width <= 8:
        # To show a missing value as NaN, pandas turns a column of integers or categories into floats.
        was_converted = array is not data and getattr(getattr(data, "dtype", None), "kind", "f") != "f"
        if was_converted and np.isnan(array).any():
            raise TypeError(f"expected values of the type {data.dtype}{_first_missing(array.astype(STRING))}")
        return array.astype(FLOAT64 if width == 8 else FLOAT32, copy=False)
    if kind in "iu":
        return array.astype(INT64, copy=False)
    if kind == "b":
        return array
    if kind in "UT" or (
        kind == "O" and (array.ndim or array is data) and set(map(type, array.flat)) <= {str, np.str_}
    ):
        return array.astype(STRING, copy=False)
    if kind == "O" and array.ndim:
        try:
            return _from_python(array.tolist(), floats)
        except TypeError as error:
            if hasattr(data, "columns"):
                error.add_note("A data frame is taken for one array. For its columns, pass dict(frame).")
            raise
    what = f"an array of {array.dtype}" if isinstance(data, np.ndarray) else type(data).__name__
    raise TypeError(f"expected numbers or strings, in an array or in lists; got {what}")


def _from_python(data: Any, floats: np.dtype) -> np.ndarray:
    first = data
    while isinstance(first, (list, tuple, range)) and first:
        first = first[0]
    if isinstance(first, (list, tuple, range)):
        return _rectangular(data, INT64)  # Empty: integers can serve as keys, and as floats too.
    if isinstance(first, str):
        # NumPy's own string type would drop trailing NULs, and turn numbers into text.
        array = _rectangular(data, STRING)
        if others := {kind for kind in set(map(type, array.flat)) if not issubclass(kind, str)}:
            if others & {list, tuple}:
                raise ValueError(_RAGGED)
            names = ", ".join(sorted(kind.__name__ for kind in others))
            raise TypeError(f"strings are mixed with {names}{_first_missing(array)}")
        return array
    array = _rectangular(data, None)
    if array.dtype.kind in "fO" and isinstance(first, int | np.integer):
        items = np.array(data, STRING)
        if all(isinstance(item, int | np.integer) for item in items.flat):  # NumPy would round 64-bit ids.
            ids = list(map(int, items.flat))
            if large := [x for x in ids if not -(2**63) <= x < 2**64]:
                raise ValueError(f"the integer {large[0]} does not fit in 64 bits")
            return np.array([x % 2**64 for x in ids], np.uint64).astype(INT64).reshape(items.shape)
    if array.dtype.kind not in "fiub":
        items = np.array(data, STRING)
        names = ", ".join(sorted({type(item).__name__ for item in items.flat}))
        raise TypeError(f"expected only numbers or only strings, got {names}{_first_missing(items)}")
    if array.dtype.kind == "f" and not isinstance(first, np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            return array.astype(floats)
    return as_array(array)


def _first_missing(items: np.ndarray) -> str:
    """The end of a message, if there is a None, a NaN or pandas' NA."""
    for index, x in np.ndenumerate(items):
        if x is None or type(x).__name__ == "NAType" or (isinstance(x, float) and math.isnan(x)):
            return f"; the value at {list(index)} is missing ({x}), so fill it in or drop its example"
    return ""


def _rectangular(data: Any, dtype: np.dtype | None) -> np.ndarray:
    try:
        return np.array(data, dtype)
    except ValueError as error:
        raise ValueError(_RAGGED) from error
