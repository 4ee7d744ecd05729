"""Aligned arrays, and their addresses."""

import ctypes
from typing import Any

import numpy as np

ALIGNMENT = 64
BYTE = np.dtype(np.uint8)

# For what kernels allocate.
free_memory = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.PyDLL(None)))
ARRAY_DATA = object.__basicsize__  # An array's data pointer follows the object header, by NumPy's ABI.
# Item k is the data pointer of the array that lies at the address 8 * k.
_data_pointers = ctypes.cast(ARRAY_DATA, ctypes.POINTER(ctypes.c_int64))
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200  # PyBUF_WRITE


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    return _data_pointers[id(array) >> 3]


def padded(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


def aligned_bytes(nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    block = np.empty(nbytes + ALIGNMENT, BYTE)
    start = -address(block) % ALIGNMENT
    return block[start : start + nbytes]


def copy_from(at: int, nbytes: int) -> np.ndarray:
    copy = np.empty(nbytes, np.uint8)
    ctypes.memmove(address(copy), at, nbytes)
    return copy


def view_of(at: int, nbytes: int) -> np.ndarray:
    """Memory that somebody else owns, and must keep."""
    return np.frombuffer(_memory_view(at, nbytes, _WRITABLE), np.uint8)
