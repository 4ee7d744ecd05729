"""Gives every value and gradient of an IR its place in one block of memory.

A buffer serves another as soon as its last reader has run, whether that is in the forward or the backward pass. An
elementwise kernel may even write over what it is the last to read, since it loads each element before it stores it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from ag.compiler.arena import Arena
from ag.compiler.grouping import Group, grouped
from ag.compiler.ir import IR, Argument
from ag.compiler.schedule import Order, Step, schedule
from ag.runtime import layout
from ag.runtime.spec import STRING
from ag.symbolic.numbers import example, surely_equal

_FRESH_BYTES = 1 << 15  # A smaller result takes less time to copy than to give memory of its own.


class MemoryPlan(NamedTuple):
    forward: list[Group]
    backward: list[Group]
    values: dict[int, int]  # Offsets. Constants, Params and external arguments have their own memory.
    aliases: dict[int, tuple[int, int]]  # Values that lie within one of those: which, and at what offset.
    gradients: dict[int, int]
    borrowers: list[int]  # These Params may lend a buffer of their cell for their gradient.
    # The results that each call computes into new memory, by their positions, each with the value that it lies in.
    fresh: dict[int, int]
    nbytes: int


def plan_memory(ir: IR, external: Collection[int], plain: bool = False) -> MemoryPlan:
    """`external` are the arguments that come as arrays of their own, and need no place.

    With `plain`, each kernel runs by itself and leaves what it read and wrote in the block, to be inspected.
    """
    values, count, order, arena = ir.values, len(ir.values), schedule(ir), Arena()
    if plain:
        forward, backward = ([Group([step]) for step in steps] for steps in (order.forward, order.backward))
    else:
        forward, backward = grouped(ir, order, True), grouped(ir, order, False)
    outermost = {inner: outer for inner, (outer, _) in order.within.items()}.get

    def nbytes_of(buffer: int) -> int:
        return values[buffer].plan.room if buffer < count else values[buffer - count].plan.spec.nbytes

    params = [i for i in order.with_gradient if values[i].plan.kind == layout.PARAM]
    ending = _last_uses(
        order.forward + order.backward, outermost, [*ir.results, *(count + i for i in params)]
    )
    borrowers = _borrowers(ir, [i for i in sorted(params) if outermost(count + i) is None and not plain])

    # The arguments and the gradient of the loss are written before the run.
    given = [i for i, value in enumerate(values) if type(value.source) is Argument and i not in external]
    if order.with_gradient:
        given.append(count + ir.results[0])
    offsets = {buffer: arena.allocate(nbytes_of(buffer)) for buffer in given}
    fresh = {} if plain else _fresh_results(ir, order)
    placed_last, position = {count + i for i in borrowers}, 0
    elsewhere = placed_last | set(fresh.values())
    for steps, size, read_whole in forward + backward:
        # Other strips of a group are still under way, so a buffer is reused only for one of the same layout.
        spare: dict[int, list[int]] = defaultdict(list)
        free_after_group: list[int] = []
        for step in steps:
            ended = ending.get(position, [])
            position += 1
            in_strips = not surely_equal(size, 0) and values[step.value].plan.in_strips
            for buffer in step.writes:
                # Only the last target may take a source's place, since the others are computed before it.
                if in_strips and buffer == step.writes[-1]:
                    for each in [x for x in ended if x in offsets and x not in read_whole]:
                        spare[values[each % count].plan.spec.nbytes].append(offsets[each])
                        ended.remove(each)
                if (buffer := outermost(buffer, buffer)) not in offsets and buffer not in elsewhere:
                    alike = spare[nbytes_of(buffer)] if in_strips else None
                    offsets[buffer] = alike.pop() if alike else arena.allocate(nbytes_of(buffer))
            free_after_group += [offsets[each] for each in ended if each in offsets]
        for unused in [*spare.values(), free_after_group]:
            for offset in unused:
                arena.free(offset)
    # These pages are touched only if a Param cannot lend.
    offsets |= {buffer: arena.extend(nbytes_of(buffer)) for buffer in sorted(placed_last)}

    offsets |= {inner: offsets[outer] + at for inner, (outer, at) in order.within.items() if outer in offsets}
    return MemoryPlan(
        forward,
        backward,
        {buffer: offset for buffer, offset in offsets.items() if buffer < count},
        {inner: place for inner, place in order.within.items() if inner not in offsets},
        {
            buffer - count: offset
            for buffer, offset in offsets.items()
            if buffer - count in order.with_gradient
        },
        borrowers,
        fresh,
        arena.nbytes,
    )


def _last_uses(
    steps: list[Step], outermost: Callable[[int, int], int], kept: list[int]
) -> dict[int, list[int]]:
    """For each position in the two passes, the buffers that nothing touches afterwards."""
    last = {}
    for position, step in enumerate(steps):
        for buffer in step.reads + step.writes:
            last[outermost(buffer, buffer)] = position
    ending = defaultdict(list)
    for buffer in sorted(last.keys() - {outermost(buffer, buffer) for buffer in kept}):
        ending[last[buffer]].append(buffer)
    return ending


def _fresh_results(ir: IR, order: Order) -> dict[int, int]:
    """The large results of inference, which the caller then gets without a copy."""
    # A series of training steps runs without Python, and a host call might keep what it reads.
    if order.with_gradient or any(value.plan.kind == layout.HOST for value in ir.values):
        return {}
    fresh: dict[int, int] = {}
    for position, i in enumerate(ir.results):
        base, _ = order.within.get(i, (i, 0))
        plan, nbytes = ir.values[base].plan, ir.values[i].plan.spec.nbytes
        if (
            plan.kind not in (layout.KERNEL, layout.LOOKUP)
            or plan.spec.dtype == STRING
            or base in fresh.values()
        ):
            continue
        # The result keeps its kernel's scratch space alive, so that must not be much larger.
        least = max(_FRESH_BYTES, example(plan.room) // 3)
        if surely_equal(nbytes, plan.spec.nbytes) and example(nbytes) >= least:
            fresh[position] = base
    return fresh


def _borrowers(ir: IR, params: list[int]) -> list[int]:
    """Python finds a gradient by its offset, so one that a host call writes stays in the block."""
    large = [i for i in params if ir.values[i].source._cell.is_large]
    hosted = {j for value in ir.values if large and value.plan.kind == layout.HOST for j in value.inputs}
    return [i for i in large if i not in hosted]
