"""Lowers an IR to a tape with one schedule. Its addresses and symbolic sizes are left for each frame to fill in."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ag.compiler.frame import CallSizes, Code, Patches, Schedule, is_read_in_place
from ag.compiler.grouping import Group
from ag.compiler.ir import IR, Argument, Computed, Varying
from ag.compiler.memory import MemoryPlan
from ag.core.nested import Structure
from ag.runtime import executor, fusion, layout
from ag.runtime.layout import COLUMN, INSTRUCTION_WORDS
from ag.runtime.plan import Plan
from ag.runtime.spec import STRING
from ag.runtime.tape import Tape
from ag.symbolic.numbers import Real, Size
from ag.symbolic.scope import Scope
from ag.symbolic.vector import SizeVector


def external_arguments(ir: IR) -> dict[int, int]:
    """The values that are passed as arrays of their own, each with its argument's position."""
    has_hosts = any(value.plan.kind == layout.HOST for value in ir.values)  # They might change an argument.
    return {
        i: source.position
        for i, (plan, _, source) in enumerate(ir.values)
        if isinstance(source, Argument)
        if plan.spec.dtype == STRING or (not has_hosts and is_read_in_place(plan.spec))
    }


def lower(
    ir: IR, memory: MemoryPlan, external: dict[int, int], structure: Structure, scope: Scope | None
) -> Code:
    tape = _tape_of(ir)
    unset = {step.value: step.unset for group in memory.backward for step in group.steps}
    tape.rows[list(unset), COLUMN.unset] = list(unset.values())
    schedule = _schedule(tape, ir, memory)

    # The kernels are loaded by now, so the words are complete.
    starts, words, symbolic = _symbolic_plans(tape)
    integers, floats = ({k: x for k, x in symbolic.items() if type(x) is kind} for kind in (Size, Real))
    pointers = {k: starts[x] for k, x in symbolic.items() if isinstance(x, Plan)}
    addresses = _in_rows("value", memory.values) | _in_rows("grad", memory.gradients)
    offsets = _in_rows("alias_offset", {i: ir.values[i].source.offset for i in memory.aliases})
    values = SizeVector([*addresses.values(), *offsets.values(), *integers.values()], scope)
    sized = tuple(_sized(ir, memory, list(floats.values())))
    return Code(
        tape,
        schedule,
        np.array(words, np.int64),
        {i: starts[each] for i, each in enumerate(tape.plans) if each in starts},
        Patches(_keys(addresses), _keys(offsets), _keys(integers), values, _keys(floats), pointers),
        scope.function(sized) if scope else lambda: sized,
        frozenset(memory.values),
        external,
        {i: value.source.number for i, value in enumerate(ir.values) if type(value.source) is Varying},
        ir.results,
        structure,
    )


def _symbolic_plans(tape: Tape) -> tuple[dict[Plan, int], list[int], dict[int, Any]]:
    """Lays their words one after another. Gives where each starts, the words, and the symbolic ones by position."""
    starts, words, symbolic = dict[Plan, int](), list[int](), dict[int, Any]()
    plans = [plan for plan in tape.plans if plan.symbolic_words]
    for plan in plans:  # The list grows meanwhile.
        if plan not in starts:
            starts[plan] = len(words)
            symbolic |= {len(words) + k: word for k, word in plan.symbolic_words.items()}
            words += plan.words.tolist()
            plans += [word for word in plan.symbolic_words.values() if isinstance(word, Plan)]
    return starts, words, symbolic


def _in_rows(field: str, values: dict[int, int]) -> dict[int, int]:
    """From values by their rows to values by their positions in the tape, in words."""
    first, step = layout.Row.offset_of(field) // 8, layout.Row.SIZE // 8
    return {first + i * step: value for i, value in values.items()}


def _keys(positions: Iterable[int]) -> np.ndarray:
    return np.fromiter(positions, np.intp)


def _tape_of(ir: IR) -> Tape:
    tape = Tape()
    for i, (plan, inputs, source) in enumerate(ir.values):
        tape.append(plan, inputs, None, 0)
        if plan.kind == layout.PARAM:
            tape.params[i] = source
        elif plan.kind in (layout.HOST, layout.LOOKUP):
            tape.attach(i, source)
        elif isinstance(source, np.ndarray):
            tape.set_leaf(i, source)
    return tape


def _sized(ir: IR, memory: MemoryPlan, floats: list[Any]) -> CallSizes:
    def place(i: int, offsets: dict[int, int]) -> Any:
        spec = ir.values[i].plan.spec
        return (spec.shape, spec.dtype, offsets[i]) if i in offsets and spec.dtype != STRING else None

    def fresh(position: int, i: int) -> tuple[Any, ...]:
        spec = ir.values[ir.results[position]].plan.spec
        return position, spec.shape, spec.dtype, i, ir.values[i].plan.room

    sources = list(enumerate(value.source for value in ir.values))
    inputs = [
        (x.position, place(i, memory.values))
        for i, x in sources
        if type(x) is Argument and i in memory.values
    ]
    return CallSizes(
        sorted(inputs, key=lambda each: each[0] < 0),
        [place(i, memory.values) for i in ir.results],
        [fresh(position, i) for position, i in memory.fresh.items()],
        place(ir.results[0], memory.gradients),
        floats,
        [(i, x.function, x.arguments) for i, x in sources if type(x) is Computed],
    )


def _schedule(tape: Tape, ir: IR, memory: MemoryPlan) -> Schedule:
    def for_each(name: str, rows: Iterable[int]) -> list[tuple[int, int]]:
        return [(executor.kernel(name), i) for i in rows]

    trained = [
        i for i in reversed(tape.lookups) if i in memory.gradients and tape.lookups[i].trainable in ir.trained
    ]
    parts: list[Any] = [
        for_each("pin", tape.params)
        + for_each("alias", memory.aliases)
        + _instructions(tape, memory.forward, True),
        for_each("borrow", memory.borrowers) + _instructions(tape, memory.backward, False),
        for_each("unpin", tape.params) + [(lookup.release_kernel(), i) for i, lookup in tape.lookups.items()],
        list(tape.deliveries((i for i in tape.params if i in memory.gradients), trained)),
        for_each("give back", memory.borrowers),
    ]
    steps = np.concatenate([np.array(part, np.int64).reshape(-1, INSTRUCTION_WORDS) for part in parts])
    return Schedule(steps, *np.cumsum(list(map(len, parts[:4]))).tolist())


def _instructions(tape: Tape, groups: list[Group], forward: bool) -> list[tuple[int, int]]:
    """A fused group gets a row of its own."""
    instructions = []
    for steps, size, _ in groups:
        for step in steps:
            instructions += [(executor.kernel("clear"), j) for j in step.cleared]
        if len(steps) > 1:
            kernel, plan = fusion.fused(
                [(step.value, tape.plans[step.value]) for step in steps], size, forward
            )
            instructions.append((kernel, tape.append(plan, (), None, 0)))
        else:
            plan = tape.plans[i := steps[0].value]
            instructions.append(
                ((plan.forward or plan.load_forward()) if forward else plan.load_backward(), i)
            )
    return instructions
