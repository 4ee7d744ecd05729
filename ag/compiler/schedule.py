"""Orders the kernels of an IR's forward and backward pass, and says which buffers each one touches.

A buffer is named by a number: i for value i, and `len(ir.values) + i` for its gradient.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ag.compiler.ir import IR, Alias
from ag.runtime import layout
from ag.runtime.backward import NO_BATCHES, WANTED, lay_out
from ag.symbolic.numbers import surely_equal

_COMPUTED = (layout.KERNEL, layout.HOST, layout.ASSEMBLED, layout.LOOKUP)
_CLEAR = -1  # It stands for the address of the kernel that clears a gradient.


class Step(NamedTuple):
    """One kernel of one value. In the backward pass, some inputs get the first share of their gradient from it."""

    value: int
    reads: list[int]
    writes: list[int]
    cleared: tuple[int, ...] = ()  # Inputs whose gradients are set to zero first.
    unset: int = 0  # One bit for each input whose gradient the kernel sets itself.


class Order(NamedTuple):
    forward: list[Step]
    backward: list[Step]
    with_gradient: set[int]
    # For a buffer that lies within another: the outermost one, and the offset there.
    within: dict[int, tuple[int, int]]


def schedule(ir: IR) -> Order:
    values, count, with_gradient = ir.values, len(ir.values), ir.with_gradient()
    computed = [i for i, value in enumerate(values) if value.plan.kind in _COMPUTED]
    forward, backward, within = list[Step](), list[Step](), dict[int, tuple[int, int]]()

    def nest(inner: int, outer: int, offset: int) -> None:
        outer, start = within.get(outer, (outer, 0))
        within[inner] = outer, start + offset

    for i in computed:
        plan, inputs, source = values[i]
        if plan.kind == layout.ASSEMBLED:
            for j, offset in _parts(ir, i):
                nest(j, i, offset)
        elif type(source) is Alias:
            nest(i, inputs[0], source.offset)
        else:
            forward.append(Step(i, [j for j in inputs if j != layout.ABSENT], [i]))

    for i, cleared, unset in _backward_pass(ir, with_gradient):
        plan, inputs, source = values[i]
        if plan.kind == layout.ASSEMBLED:
            for j, offset in _parts(ir, i):
                nest(count + j, count + i, offset)
            continue
        if type(source) is Alias and unset and surely_equal(_size(ir, inputs[0]), plan.spec.size):
            # The kernel would only copy the gradient, so the input takes it over.
            nest(count + inputs[0], count + i, 0)
            continue
        writes, wanted = [], 0
        for k, j in enumerate(inputs):
            if j in with_gradient and plan.carries_gradient(k):
                writes.append(count + j)
                wanted |= 1 << min(k, layout.LAST_BIT)
        operands, own = plan.backward_reads(wanted)
        reads = [j for k, j in enumerate(inputs) if operands >> k & 1 and j != layout.ABSENT]
        if own:
            reads.append(i)
        backward.append(Step(i, [*reads, count + i], writes, cleared, unset))
    return Order(forward, backward, with_gradient, within)


def _backward_pass(ir: IR, with_gradient: set[int]) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Each value whose backward kernel runs, with its step's `cleared` and `unset`.

    The pass is laid out by the code that does it for an eager graph, so both add gradients in the same way. Plain
    objects stand for the tape's structs.
    """
    if not with_gradient:
        return
    rows: Any = []
    operands: list[int] = []
    for i, (plan, inputs, _) in enumerate(ir.values):
        grad = WANTED if i in with_gradient else 0
        rows.append(SimpleNamespace(plan=plan.native, first_operand=len(operands), grad=grad))
        operands += inputs
    order = sorted(with_gradient, reverse=True)
    instructions: Any = [SimpleNamespace() for _ in range(2 * len(order))]
    length, _, _ = lay_out(rows, operands, order, _CLEAR, instructions, *NO_BATCHES)
    cleared: list[int] = []
    for each in instructions[:length]:
        if each.kernel == _CLEAR:
            cleared.append(each.row)
        else:
            yield each.row, tuple(cleared), rows[each.row].unset
            cleared = []


def _size(ir: IR, i: int) -> int:
    return ir.values[i].plan.spec.size


def _parts(ir: IR, i: int) -> list[tuple[int, int]]:
    """The inputs of an assembled value, each with the offset of its first row."""
    parts, offset = [], 0
    for j in ir.values[i].inputs:
        parts.append((j, offset))
        offset += ir.values[j].plan.spec.shape[-1] * ir.values[i].plan.spec.dtype.itemsize
    return parts
