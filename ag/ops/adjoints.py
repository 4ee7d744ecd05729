"""Gradients as nodes for operators that are linear in an operand, made of the kernels that they already have.

For `y = f(x, w)`, the adjoint in x is the node whose value is what the backward kernel adds to `d_x`, given g and w.
It is linear in g and in w. For its own gradient h, the gradient of g is `f(h, w)`, and that of w is the adjoint in w,
given h and g. So every order runs the same two kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.core.definition import AS_IS, Definition, KernelPlan, Vjp
from ag.core.node import Node
from ag.core.vjp import Rule, by_operand, plan_of
from ag.kernels.linalg import add_to, fill
from ag.native.jit.intrinsics import Pointer, address_of, call, pointer, zero_bytes
from ag.runtime.binding import grad_of, value_of
from ag.runtime.layout import NativePlan, Row
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import INT64, Spec


def _describe(
    tape: Row, operands: Pointer, inputs: Any, plan: int, count: int, k: int, x: Pointer, room: Pointer
) -> Row:
    """Writes a small tape, on which the operator is applied to x as operand k. Returns the operator's row.

    The operands' rows come first. The result's gradient is input k, and no operand has one yet.
    """
    row = tape[count]
    zero_bytes(tape, (count + 1) * Row.SIZE)
    for j in range(count):
        tape[j].value, operands[j] = address_of(value_of(inputs, j)), j
    row.plan, row.value, row.grad = NativePlan.at(plan), address_of(room), tape[k].value
    tape[k].value = address_of(x)
    return row


def _forward(
    out: Pointer, inputs: Any, tape: Row, operands: Pointer, room: Pointer, backward: int, plan: int, count: int,
    k: int, sets: int, size: int,
) -> None:  # fmt: skip
    row = _describe(tape, operands, inputs, plan, count, k, out, room)
    tape[k].grad, row.unset = address_of(out), sets
    fill(out, 0.0, 0 if sets else size)
    call(backward, row, tape, operands, 0)


def _backward(
    d_out: Pointer, inputs: Any, tape: Row, operands: Pointer, room: Pointer, forward: int, backward: int,
    plan: int, count: int, k: int, others: int, g_size: int,
) -> None:  # fmt: skip
    row, d_g = _describe(tape, operands, inputs, plan, count, k, d_out, room), address_of(grad_of(inputs, k))
    if d_g:
        call(forward, row, tape, operands, 0)
        add_to(pointer(d_g, d_out), pointer(row.value, d_out), g_size)
    wanted = 0
    for j in range(count):
        if others >> j & 1:
            tape[j].grad = address_of(grad_of(inputs, j))
            wanted |= tape[j].grad
    if wanted:
        call(backward, row, tape, operands, 0)


def _plan(*inputs: Spec | None, of: KernelPlan, operand: int) -> Result:
    x = of.specs[operand]
    assert x is not None
    return Result(
        x.shape, x.dtype, forward=0, backward=0, plan=of, count=of.count, k=operand,
        sets=of.sets & 1 << operand, others=of.differentiable & ~(1 << operand), size=x.size, g_size=of.spec.size,
        tape=Scratch(of.count + 1, Row), operands=Scratch(of.count, INT64), room=Scratch(of.room, np.uint8),
    )  # fmt: skip


def _vjp(
    wanted: Sequence[int], h: Node, out: Node, *inputs: Node | None, of: KernelPlan, operand: int
) -> list[Node]:
    operands = [*inputs[:operand], h, *inputs[operand + 1 :]]
    return [
        h._recorder.record(of, operands)
        if k == operand
        else _adjoint(of, k, [*operands[:k], inputs[operand], *operands[k + 1 :]])
        for k in wanted
    ]


_ADJOINT = Definition("adjoint", _plan, _forward, _backward, vjp=_vjp, inputs=AS_IS)


class _AdjointPlan(KernelPlan):
    def load_unsplit(self, forward: bool) -> int:
        """The operator's own kernels are loaded no sooner than these."""
        of = self.settings["of"]
        self.set_argument("forward", of.forward or of.load_forward())
        self.set_argument("backward", of.load_backward())
        return super().load_unsplit(forward)


@functools.lru_cache(4096)
def _adjoint_plan(of: KernelPlan, operand: int) -> KernelPlan:
    specs = [*of.specs[:operand], of.spec, *of.specs[operand + 1 :]]
    settings: dict[str, Any] = {"of": of, "operand": operand}
    return _AdjointPlan(_ADJOINT, f"{of.name} gradient", _plan(*specs, **settings), specs, settings)


def _adjoint(of: KernelPlan, operand: int, inputs: Sequence[Node | None]) -> Node:
    """The gradient of an operand. `inputs` are the operands, with the result's gradient in the place of that one."""
    g = inputs[operand]
    assert g is not None
    return g._recorder.record(_adjoint_plan(of, operand), inputs)


def adjoint_rule(factor: str, *others: str) -> Callable[..., Node]:
    """The rule for an operand that the result is linear in, once all float operands but the `others` are zero.

    The backward kernel must read neither the result, nor anything that the forward kernel leaves in scratch space.
    """

    def rule(g: Node, out: Node, *operands: Any, **settings: Any) -> Node:
        plan = plan_of(out)
        names, inputs = list(plan.operator.operands), list(operands)
        for k, name in enumerate(names):
            if name == factor:
                inputs[k] = g
            elif name not in others and plan.carries_gradient(k):
                inputs[k] = g.new_zeros(inputs[k].shape)
        return _adjoint(plan, names.index(factor), inputs)

    return rule


def linear_in(*factors: str, **rules: Rule) -> Vjp:
    """The `vjp` of a product of these operands. `rules` are for other operands, or take the place of an adjoint."""
    return by_operand(**{factor: adjoint_rule(factor, *factors) for factor in factors} | rules)


def view_vjp(wanted: Sequence[int], g: Node, out: Node, x: Node, **settings: Any) -> list[Node]:
    """The `vjp` of an operator whose result has a `view`. Unlike an adjoint, a reshape can be compiled away."""
    plan = plan_of(out)
    assert plan.view is not None
    if plan.view.is_contiguous and plan.spec.size == x.numel():
        return [g if g.shape == x.shape else g.reshape(x.shape)]
    return [_adjoint(plan, 0, [g])]


def passed_on(g: Node, *others: Node | None, **settings: Any) -> Node:
    """The rule for an operand that is only added to the result."""
    return g
