"""The one loop that runs every graph, and the instructions that belong to no operator.

The loop stops at an `Instruction` without a kernel, which stands for work that Python must do, and at a kernel that
reports an error.
"""

import functools

import numpy as np

from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import Pointer, call, pointer, words, zero_bytes
from ag.native.jit.specialize import real
from ag.native.memory import ARRAY_DATA
from ag.runtime.binding import instruction_kernel
from ag.runtime.cell import NativeCell, add_gradient, borrow_gradient, give_back_gradient, pin, unpin
from ag.runtime.layout import (
    Instruction,
    Row,
)

STATUS_BITS = 8


def run_schedule(schedule: Instruction, position: int, stop: int, rows: Row, operands: int) -> int:
    """Returns the position at which it stopped, shifted left by STATUS_BITS, plus the kernel's error code."""
    for i in range(position, stop):
        kernel = schedule[i].kernel
        if kernel == 0:
            return i << STATUS_BITS
        # Only a fused group passes a last argument, which is a strip or an epilogue: see `fusion.py`.
        status = call(kernel, rows[schedule[i].row], rows, words(operands), 0)
        if status != 0:
            return i << STATUS_BITS | status
    return stop << STATUS_BITS


run = Native(run_schedule)


def _run_row(kernel: int, array: int, i: int, rows: Row, operands: int) -> int:
    """Computes one row into the NumPy array with this `id`."""
    row = rows[i]
    row.value = words(array + ARRAY_DATA)[0]
    return call(kernel, row, rows, words(operands), 0)


run_large_row, run_small_row = Native(_run_row), holding_the_gil(_run_row)


def _clear_gradient(row: Row, rows: Row, operands: Pointer) -> int:
    zero_bytes(row.grad, row.plan.nbytes)
    return 0


def _point_into_input(row: Row, rows: Row, operands: Pointer) -> int:
    row.value = rows[operands[row.first_operand]].value + row.alias_offset
    return 0


def _pin_param(row: Row, rows: Row, operands: Pointer) -> int:
    row.value = pin(NativeCell.at(row.plan.cell))
    return 0


def _unpin_param(row: Row, rows: Row, operands: Pointer) -> int:
    unpin(row.value)
    row.value = 0
    return 0


def _borrow(row: Row, rows: Row, operands: Pointer) -> int:
    buffer = 0 if row.own_grad else borrow_gradient(NativeCell.at(row.plan.cell))
    if buffer:
        row.grad, row.own_grad = buffer, row.grad
    return 0


def _give_back(row: Row, rows: Row, operands: Pointer) -> int:
    if row.own_grad:
        give_back_gradient(NativeCell.at(row.plan.cell), row.grad)
        row.grad, row.own_grad = row.own_grad, 0
    return 0


def _deliver(row: Row, rows: Row, operands: Pointer) -> int:
    add_gradient(NativeCell.at(row.plan.cell), pointer(row.grad, real), row.plan.size, row.own_grad != 0)
    if row.own_grad:
        row.grad, row.own_grad = row.own_grad, 0
    return 0


_KERNELS = {
    "clear": _clear_gradient,
    "alias": _point_into_input,
    "pin": _pin_param,
    "unpin": _unpin_param,
    "borrow": _borrow,
    "give back": _give_back,
    "deliver": _deliver,
}


@functools.cache
def kernel(name: str, dtype: np.dtype | None = None) -> int:
    return instruction_kernel(_KERNELS[name], dtype)
