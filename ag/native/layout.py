"""The instruction table as native code sees it. Every field is an int64."""

import ctypes
from typing import Any

import numpy as np

# A row of the table is one node.
PLAN = 0  # The address of its plan.
VALUE = 1  # The address of its value, which its scratch space follows.
OPERANDS = 2  # Where its list of operands starts. An operand is a row number, or ABSENT.
GRAD = 3  # The address of its gradient, or 0 if the last backward pass that reached it needed none.
MARK = 4  # The number of that pass.
UNSET = 5  # One bit per operand: its gradient holds nothing yet, and this row's kernel must set it.
ROW = 6

# An optional operand that was left out. A row of zeros lies before row 0, so it reads as a null pointer.
ABSENT = -1

# A plan is shared by all rows that apply one operator to the same shapes.
KIND = 0
BACKWARD = 1  # The address of the gradient kernel, or 0 until it is compiled.
NBYTES = 2  # The size of the value.
COUNT = 3  # The number of operands.
DIFFERENTIABLE = 4  # One bit per operand. The last bit stands for all further operands.
SETS = 5  # One bit per operand: the kernel can set its gradient, which saves clearing it.
ARGUMENTS = 6  # The kernels' sizes and settings start here.
LAST_BIT = 62

# Kinds of plan. From LOOKUP on, a gradient can end in the row.
CONSTANT, KERNEL, HOST, LOOKUP, VARIABLE, PARAM = range(6)

ALIGNMENT = 64

_word_at = ctypes.c_int64.from_address
ARRAY_DATA = object.__basicsize__  # An array's data pointer follows the object header, by NumPy's ABI.


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    return _word_at(id(array) + ARRAY_DATA).value


def padded(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


def aligned_bytes(nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address(block) % ALIGNMENT
    return block[start : start + nbytes]


def copy_from(at: int, nbytes: int) -> np.ndarray:
    copy = np.empty(nbytes, np.uint8)
    ctypes.memmove(address(copy), at, nbytes)
    return copy
