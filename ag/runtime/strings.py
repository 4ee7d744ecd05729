"""Strings in a graph. Each is one int64, so the kernels that rearrange integers rearrange strings too.

That word is the address of three more: the address of the string's UTF-8, its length, and the `id` of the str.
"""

import ctypes

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import same_bytes, words
from ag.native.memory import address, copy_from
from ag.native.text import encode_all
from ag.runtime.spec import STRING, Shape

STRING_TEXT, STRING_LENGTH, _OBJECT, _WORDS = range(4)


class Strings:
    """The words of an array of str that nobody changes. Values that were made of them need this object alive."""

    def __init__(self, array: np.ndarray) -> None:
        data, spans = encode_all(array.ravel().tolist())
        fields = np.empty((array.size, _WORDS), np.int64)
        fields[:, STRING_TEXT], fields[:, STRING_LENGTH] = spans[:, 0] + address(data), spans[:, 1]
        fields[:, _OBJECT] = copy_from(address(array), array.nbytes).view(np.int64)
        self.words = np.arange(address(fields), address(fields) + fields.nbytes, 8 * _WORDS)
        self._alive = array, data, fields


@holding_the_gil
def _find_objects(strings: Integers) -> None:
    for i in range(len(strings)):
        strings[i] = words(strings[i])[_OBJECT]


def as_objects(strings: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of str, given their words."""
    ids, array = strings.flatten(), np.empty(strings.size, STRING)
    _find_objects.call(ids)
    array[:] = ctypes.cast(address(ids), ctypes.POINTER(ctypes.py_object))[: len(ids)]
    return array.reshape(shape)


def are_equal(x: int, y: int) -> bool:
    """In a kernel."""
    a, b = words(x), words(y)
    return a[STRING_LENGTH] == b[STRING_LENGTH] and same_bytes(
        a[STRING_TEXT], b[STRING_TEXT], a[STRING_LENGTH]
    )
