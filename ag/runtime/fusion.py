"""Runs elementwise kernels a strip at a time: on every core, several in turn, and behind a matrix product.

A *strip* is a range of elements that stays in the first cache from one kernel to the next. The kernels are the ones
that an eager graph runs, so fusing them compiles nothing and gives exactly the same results.

An instruction kernel has a fourth argument for this, which is usually null. For an elementwise kernel it points to the
start and the stop of a strip. For a product it is the job of its epilogue: see `ag.kernels.gemm.multiply`.
"""

import functools
from collections.abc import Sequence

from ag.kernels.gemm import Epilogue
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, Words, call
from ag.native.structs import Array, Ref, Struct
from ag.native.threads.parallel import parallel_for
from ag.native.threads.work_sharing import PART
from ag.runtime import layout
from ag.runtime.binding import instruction_kernel, sole_argument
from ag.runtime.layout import (
    Instruction,
    Row,
)
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import BOOL

STRIP = 2048

_NO_PRODUCT, _FORWARD, _BACKWARD = range(3)


class _Strip(Struct):
    start: int
    stop: int


class _Group(Struct):
    """The argument in the plan of a fused instruction."""

    size: int  # The elements of each member.
    product: int  # _NO_PRODUCT, or the direction of the product that is the first member.
    member_count: int
    members: Array[Instruction]


class _Job(Epilogue):
    members: Ref[Instruction]
    member_count: int
    rows: Ref[Row]
    operands: Ref[int]
    result: int  # For an epilogue, the address of the product's result.
    item_bytes: int


@Linked
def _run_strips(job: _Job, start: int, stop: int) -> None:
    strip, members, rows = _Strip.on_stack(), job.members, job.rows
    for first in range(start, stop, STRIP):
        strip.start, strip.stop = first, min(first + STRIP, stop)
        for k in range(job.member_count):
            call(members[k].kernel, rows[members[k].row], rows, job.operands, strip)


def _run_part(start: int, stop: int, job: _Job) -> None:
    _run_strips(job, start, stop)


@Linked
def _epilogue(job: _Job, at: int, count: int) -> None:
    start = (at - job.result) // job.item_bytes
    _run_strips(job, start, start + count)


_epilogue_address = _epilogue.pointer()


def _run_fused(row: Row, rows: Row, operands: Pointer) -> int:
    group, job = _Group.at(sole_argument(row.plan)), _Job.on_stack()
    job.members, job.member_count, job.rows, job.operands = group.members, group.member_count, rows, operands
    if group.product == _NO_PRODUCT:
        return parallel_for(group.size, PART, _run_part, job)
    head = rows[group.members[0].row]
    result = head if group.product == _FORWARD else rows[operands[head.first_operand]]
    job.function, job.members, job.member_count = (
        _epilogue_address(),
        group.members[1],
        group.member_count - 1,
    )
    job.result = result.value if group.product == _FORWARD else result.grad
    job.item_bytes = result.plan.nbytes // max(group.size, 1)
    return call(group.members[0].kernel, head, rows, operands, job)


def fused(members: Sequence[tuple[int, Plan]], size: int, forward: bool) -> tuple[int, Plan]:
    """The kernel and the plan of one instruction that runs these rows. The first may be a product."""
    first = members[0][1]
    product = _NO_PRODUCT if first.in_strips else _FORWARD if forward else _BACKWARD
    instructions = [Instruction.values(kernel=plan.load_unsplit(forward), row=i) for i, plan in members]
    group = _Group.values(size=size, product=product, member_count=len(members), members=instructions)
    name = "+".join(plan.name for _, plan in members)
    return _fused_kernel(), Plan(name, layout.KERNEL, Result((0,), BOOL, group=group))


@functools.cache
def _fused_kernel() -> int:
    return instruction_kernel(_run_fused, None)


def _run_one_part(start: int, stop: int, kernel: int, row: Row, rows: Row, operands: Words) -> None:
    strip = _Strip.on_stack()
    strip.start, strip.stop = start, stop
    call(kernel, row, rows, operands, strip)


@functools.cache
def split_kernel(forward: bool) -> int:
    """The instruction that runs one long elementwise row on every core."""

    def split(row: Row, rows: Row, operands: Pointer) -> int:
        kernel = row.plan.forward_strip if forward else row.plan.backward_strip
        return parallel_for(row.plan.size, PART, _run_one_part, kernel, row, rows, operands)

    return instruction_kernel(split, None)
