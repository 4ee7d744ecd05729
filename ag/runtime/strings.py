"""Strings in a graph. Each is one int64, so the kernels that rearrange integers rearrange strings too.

That word is the address of a `NativeString`.
"""

import ctypes

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import same_bytes
from ag.native.memory import address, copy_from
from ag.native.structs import Struct
from ag.native.text import encode_all
from ag.runtime.spec import STRING, Shape


class NativeString(Struct):
    text: int  # The address of its UTF-8.
    length: int
    object_id: int  # Of the str.


class Strings:
    """The words of an array of str that nobody changes. Values that were made of them need this object alive."""

    def __init__(self, array: np.ndarray) -> None:
        data, spans = encode_all(array.ravel().tolist())
        fields = np.empty(array.size, NativeString.dtype)
        fields["text"], fields["length"] = spans[:, 0] + address(data), spans[:, 1]
        fields["object_id"] = copy_from(address(array), array.nbytes).view(np.int64)
        self.words = np.arange(address(fields), address(fields) + fields.nbytes, NativeString.SIZE)
        self._alive = array, data, fields


@holding_the_gil
def _find_objects(strings: Integers) -> None:
    for i in range(len(strings)):
        strings[i] = NativeString.at(strings[i]).object_id


def as_objects(strings: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of str, given their words."""
    ids, array = strings.flatten(), np.empty(strings.size, STRING)
    _find_objects.call(ids)
    array[:] = ctypes.cast(address(ids), ctypes.POINTER(ctypes.py_object))[: len(ids)]
    return array.reshape(shape)


def are_equal(x: int, y: int) -> bool:
    """In a kernel."""
    a, b = NativeString.at(x), NativeString.at(y)
    return a.length == b.length and same_bytes(a.text, b.text, a.length)
