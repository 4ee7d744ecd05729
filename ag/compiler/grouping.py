"""Finds the runs of steps that `ag.runtime.fusion` can take a strip at a time.

A group is a run of elementwise kernels on one number of elements, which a matrix product may lead. The steps keep their
order, so each element sees the same arithmetic as without it.
"""

from typing import NamedTuple

from ag.compiler.ir import IR
from ag.compiler.schedule import Order, Step
from ag.runtime.fusion import STRIP
from ag.symbolic.numbers import is_symbolic, surely_equal

_MOST_STEPS = 32


class Group(NamedTuple):
    """With a `size`, strip k of each step reads strip k of its buffers, except for those that lie in `read_whole`."""

    steps: list[Step]
    size: int = 0
    read_whole: frozenset[int] = frozenset()


def grouped(ir: IR, order: Order, forward: bool) -> list[Group]:
    values, count = ir.values, len(ir.values)

    def size_of(buffer: int) -> int:
        return values[buffer % count].plan.spec.size

    def have_size(size: int, *buffers: int) -> bool:
        return all(surely_equal(size_of(each), size) for each in buffers)

    def outermost(buffer: int) -> int:
        return order.within.get(buffer, (buffer, 0))[0]

    groups, written = [Group([])], set[int]()
    for step in order.forward if forward else order.backward:
        plan, inputs, _ = values[step.value]
        last, size = groups[-1], plan.spec.size
        is_long = is_symbolic(size) or size > STRIP
        if plan.in_strips and is_long and have_size(size, *step.writes):
            whole = frozenset(outermost(x) for x in step.reads if not have_size(size, x, outermost(x)))
            if surely_equal(last.size, size) and len(last.steps) < _MOST_STEPS and not whole & written:
                groups[-1] = Group([*last.steps, step], size, last.read_whole | whole)
            else:
                groups.append(Group([step], size, whole))
                written = set()
            written.update(map(outermost, step.writes))
        elif (
            plan.has_epilogue(forward)
            and (result := step.value if forward else count + inputs[0]) in step.writes
        ):
            others = [x for x in (*step.reads, *step.writes) if x != result]
            groups.append(Group([step], size_of(result), frozenset(map(outermost, others))))
            written = set(map(outermost, step.writes))
        else:
            groups.append(Group([step]))
    return groups[1:]
