"""Orders the backward pass, and gives every value and gradient of a form its place in one block of memory.

A buffer serves another as soon as its last reader has run, whether that is in the forward or the backward pass.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ag.core.form import Argument, Form
from ag.native.memory import ALIGNMENT, padded
from ag.runtime import layout

_COMPUTED = (layout.KERNEL, layout.HOST, layout.ASSEMBLED, layout.LOOKUP)


class BackwardStep(NamedTuple):
    """One value passes its gradient on. For some of its inputs that is the first share that they get."""

    value: int
    cleared: list[int]  # Inputs whose gradients are set to zero first.
    unset: int  # One bit for each input whose gradient the kernel sets itself.


class MemoryPlan(NamedTuple):
    forward: list[int]
    backward: list[BackwardStep]
    values: dict[int, int]  # Offsets. Constants and Params have their own memory.
    gradients: dict[int, int]
    nbytes: int


class _Arena:
    """The buffer of a size that was freed last is used first, since it is the likeliest to be in the cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}  # By offset.
        self._sharers = Counter[int]()

    def allocate(self, nbytes: int) -> int:
        size = max(padded(nbytes), ALIGNMENT)
        if self._free[size]:
            return self._free[size].pop()
        offset, self.nbytes = self.nbytes, self.nbytes + size
        self._sizes[offset] = size
        return offset

    def share(self, offset: int) -> None:
        """It takes one more `free` to free the buffer."""
        self._sharers[offset] += 1

    def free(self, offset: int) -> None:
        if self._sharers[offset]:
            self._sharers[offset] -= 1
        else:
            self._free[self._sizes[offset]].append(offset)


def _last_readers(form: Form, forward: list[int], backward: list[int]) -> dict[int, list[int]]:
    """For each position in the two passes, the values that nothing reads afterwards."""
    last = {}
    for position, i in enumerate(forward):
        for j in (i, *form.values[i].inputs):
            last[j] = position
    for position, i in enumerate(backward, len(forward)):
        plan, inputs, _ = form.values[i]
        for k, j in enumerate(inputs):
            if plan.reads_operands >> k & 1:
                last[j] = position
        if plan.reads_own:
            last[i] = position
    ending = defaultdict(list)
    for j in sorted(last.keys() - form.results):
        ending[last[j]].append(j)
    return ending


def _parts(form: Form) -> dict[int, tuple[int, int]]:
    """For each value that lies within an assembled one: that one, and where in it the first row starts."""
    parts = {}
    for i, (plan, inputs, _) in enumerate(form.values):
        start = 0
        for j in inputs if plan.kind == layout.ASSEMBLED else ():
            parts[j] = i, start
            start += form.values[j].plan.spec.shape[-1] * plan.spec.dtype.itemsize
    return parts


def plan_memory(form: Form, lent: Collection[int]) -> MemoryPlan:
    """`lent` are the arguments that come as arrays of their own, and need no place."""
    values, with_gradient, arena = form.values, form.with_gradient(), _Arena()
    forward = [i for i, value in enumerate(values) if value.plan.kind in _COMPUTED]
    backward = [i for i in reversed(forward) if i in with_gradient]  # This is an eager graph's order too.
    ending, parts = _last_readers(form, forward, backward), _parts(form)

    # The arguments and the gradient of the loss are written before the run.
    arguments = (i for i, value in enumerate(values) if isinstance(value.source, Argument) and i not in lent)
    offsets = {i: arena.allocate(values[i].plan.room) for i in arguments}
    gradients = {i: arena.allocate(values[i].plan.spec.nbytes) for i in form.results[:1] if with_gradient}

    def free_values(position: int) -> None:
        for j in ending.get(position, ()):
            if j in offsets and j not in parts:
                arena.free(offsets[j])

    for position, i in enumerate(forward):
        whole, start = parts.get(i, (i, 0))
        if whole not in offsets:
            offsets[whole] = arena.allocate(values[whole].plan.room)
        offsets[i] = offsets[whole] + start
        free_values(position)
    steps = []
    for position, i in enumerate(backward, len(forward)):
        plan, cleared, unset = values[i].plan, [], 0
        for k, j in enumerate(values[i].inputs):
            if j in with_gradient and j in parts:
                gradients[j] = gradients[i] + parts[j][1]
                arena.share(gradients[i])
            elif j in with_gradient and j not in gradients and plan.carries_gradient(k):
                gradients[j] = arena.allocate(values[j].plan.spec.nbytes)
                if plan.sets >> k & 1:
                    unset |= 1 << k
                else:
                    cleared.append(j)
        steps.append(BackwardStep(i, cleared, unset))
        arena.free(gradients[parts[i][0] if i in parts else i])
        free_values(position)
    forward = [i for i in forward if values[i].plan.kind != layout.ASSEMBLED]
    steps = [step for step in steps if values[step.value].plan.kind != layout.ASSEMBLED]
    return MemoryPlan(forward, steps, offsets, gradients, arena.nbytes)
