"""Runs elementwise kernels a strip at a time: on every core, several in turn, and behind a matrix product.

A *strip* is a range of elements that stays in the first cache from one kernel to the next. The kernels are the ones
that an eager graph runs, so fusing them compiles nothing and gives exactly the same results.

An instruction kernel has a fourth argument for this, which is usually null. For an elementwise kernel it points to the
start and the stop of a strip. For a product it is the job of its epilogue: see `ag.kernels.gemm.multiply`.
"""

import functools
from collections.abc import Sequence

from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, Words, address_of, call, stack_words, words
from ag.native.threads.parallel import parallel_for
from ag.native.threads.work_sharing import PART
from ag.runtime import layout
from ag.runtime.binding import instruction_kernel
from ag.runtime.layout import ARGUMENTS, GRAD, NBYTES, OPERANDS, PLAN, ROW, SIZE, STRIP_KERNELS, VALUE
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import BOOL

STRIP = 2048

# A job. Its members are pairs of a kernel and a row's number. An epilogue also knows where the product's result lies.
_FUNCTION, _MEMBERS, _COUNT, _ROWS, _OPERANDS, _BASE, _ITEM_BYTES = range(7)
_NO_PRODUCT, _FORWARD, _BACKWARD = range(3)


@Linked
def _run_strips(job: Words, start: int, stop: int) -> None:
    strip, members, rows = words(stack_words()), words(job[_MEMBERS]), words(job[_ROWS])
    for first in range(start, stop, STRIP):
        strip[0], strip[1] = first, min(first + STRIP, stop)
        for k in range(job[_COUNT]):
            call(members[2 * k], rows + members[2 * k + 1] * ROW, rows, job[_OPERANDS], strip)


def _run_part(start: int, stop: int, job: Words) -> None:
    _run_strips(job, start, stop)


@Linked
def _epilogue(job: Words, at: int, count: int) -> None:
    start = (at - job[_BASE]) // job[_ITEM_BYTES]
    _run_strips(job, start, start + count)


_epilogue_address = _epilogue.pointer()


def _run_fused(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    plan, job = words(row[PLAN]), words(stack_words())
    members, count = plan + plan[ARGUMENTS], plan[ARGUMENTS + 1]
    size, product = plan[ARGUMENTS + 2], plan[ARGUMENTS + 3]
    job[_MEMBERS], job[_COUNT] = address_of(members), count
    job[_ROWS], job[_OPERANDS] = address_of(rows), address_of(operands)
    if product == _NO_PRODUCT:
        return parallel_for(size, PART, _run_part, job)
    head = rows + members[1] * ROW
    result = head if product == _FORWARD else rows + operands[head[OPERANDS]] * ROW
    job[_FUNCTION], job[_MEMBERS], job[_COUNT] = _epilogue_address(), address_of(members + 2), count - 1
    job[_BASE] = result[VALUE if product == _FORWARD else GRAD]
    job[_ITEM_BYTES] = words(result[PLAN])[NBYTES] // size
    return call(members[0], head, rows, operands, job)


def fused(members: Sequence[tuple[int, Plan]], size: int, forward: bool) -> tuple[int, Plan]:
    """The kernel and the plan of one instruction that runs these rows. The first may be a product."""
    first = members[0][1]
    product = _NO_PRODUCT if first.in_strips else _FORWARD if forward else _BACKWARD
    pairs = [word for i, plan in members for word in (plan.load_unsplit(forward), i)]
    result = Result((0,), BOOL, members=pairs, count=len(members), size=size, product=product)
    return _fused_kernel(), Plan("+".join(plan.name for _, plan in members), layout.KERNEL, result)


@functools.cache
def _fused_kernel() -> int:
    return instruction_kernel(_run_fused, None)


def _run_one_part(start: int, stop: int, kernel: int, row: Words, rows: Words, operands: Words) -> None:
    strip = words(stack_words())
    strip[0], strip[1] = start, stop
    call(kernel, row, rows, operands, strip)


@functools.cache
def split_kernel(forward: bool) -> int:
    """The instruction that runs one long elementwise row on every core."""
    word = STRIP_KERNELS + (not forward)

    def split(row: Pointer, rows: Pointer, operands: Pointer) -> int:
        plan = words(row[PLAN])
        return parallel_for(plan[SIZE], PART, _run_one_part, plan[word], row, rows, operands)

    return instruction_kernel(split, None)
