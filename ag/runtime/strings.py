"""Strings in a graph. Each is one int64, so the kernels that rearrange integers rearrange strings too.

That word is the address of a `NativeString`.
"""

import itertools
import sys
from typing import Any

import numpy as np

from ag.native.jit.builtin import Bytes, IntegerMatrix, Integers, holding_the_gil
from ag.native.jit.intrinsics import address_of, copy_bytes, data_of, pointer, same_bytes
from ag.native.memory import address
from ag.native.structs import Struct
from ag.native.text import encode_all, encode_array
from ag.runtime.spec import STRING, Shape


class NativeString(Struct):
    text: int  # The address of its UTF-8.
    length: int


class Strings:
    """An array of strings as kernels read it. Values that were made of its `words` need this object alive.

    It stands in for an array of str, since making a Python object for each key would take longer than a training step.
    """

    dtype = STRING

    def __init__(self, shape: Shape, fields: np.ndarray, text: object) -> None:
        """`fields` has a `NativeString` in each row, which points into `text`."""
        self.shape, self._alive = shape, (fields, text)
        self.words = np.arange(address(fields), address(fields) + fields.nbytes, NativeString.SIZE)

    @staticmethod
    def of(array: np.ndarray) -> "Strings":
        data, spans = encode_all(array.ravel().tolist()) if array.dtype.hasobject else encode_array(array)
        spans[:, NativeString.word_of("text")] += address(data)
        return Strings(array.shape, spans, data)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return as_objects(self.words, self.shape)


def packed(data: Any) -> Strings | None:
    """The strings of a NumPy array of a fixed width, or of a column that Arrow holds. None for anything else."""
    if type(data) is np.ndarray:
        return Strings.of(data) if data.dtype.kind == "U" else None
    if type(data) is Strings:
        return data
    if (arrow := sys.modules.get("pyarrow")) is None:
        return None
    if getattr(getattr(data, "dtype", None), "storage", None) == "pyarrow":  # It is a column of pandas.
        data = arrow.array(data)
    if isinstance(data, arrow.ChunkedArray):
        data = data.combine_chunks()
    if type(data) not in (arrow.StringArray, arrow.LargeStringArray) or data.null_count or not len(data):
        return None
    (_, offsets, text), fields = data.buffers(), np.empty((len(data), len(NativeString.FIELDS)), np.int64)
    size = 4 if type(data) is arrow.StringArray else 8
    _from_offsets.call(offsets.address + size * data.offset, size, text.address if text else 0, fields)
    return Strings((len(data),), fields, data)


@holding_the_gil
def _from_offsets(offsets: int, size: int, text: int, fields: IntegerMatrix) -> None:
    """Arrow has the start of each string and the end of the last, as integers of `size` bytes."""
    start = 0
    for i in range(len(fields) + 1):
        end = pointer(offsets, np.int32)[i] if size == 4 else pointer(offsets, np.int64)[i]
        if i:
            string = NativeString.of(fields)[i - 1]
            string.text, string.length = text + start, end - start
        start = end


@holding_the_gil
def _join(strings: Integers, out: Bytes, ends: Integers) -> None:
    """Writes a zero after each. With an empty `out` it only measures."""
    at = 0
    for i in range(len(strings)):
        string = NativeString.at(strings[i])
        if len(out):
            copy_bytes(address_of(data_of(out)) + at, string.text, string.length)
            out[at + string.length] = 0
        at = ends[i] = at + string.length + 1


def joined(strings: np.ndarray) -> tuple[bytes, np.ndarray]:
    """Given their words: their UTF-8 with zeros between them, and where the one after each starts."""
    strings, ends = strings.flatten(), np.empty(strings.size, np.int64)
    _join.call(strings, np.empty(0, np.uint8), ends)
    _join.call(strings, out := np.empty(ends[-1] if len(ends) else 0, np.uint8), ends)
    return out[:-1].tobytes(), ends


def as_objects(strings: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of str, given their words."""
    text, ends = joined(strings)
    items = text.decode("utf-8", "surrogatepass").split("\0")
    if len(items) != len(ends):  # Some have zeros of their own.
        bounds = itertools.pairwise([0, *ends.tolist()])
        items = [text[start : end - 1].decode("utf-8", "surrogatepass") for start, end in bounds]
    return np.fromiter(items, STRING, len(items)).reshape(shape)


def are_equal(x: int, y: int) -> bool:
    """In a kernel."""
    a, b = NativeString.at(x), NativeString.at(y)
    return a.length == b.length and same_bytes(a.text, b.text, a.length)
