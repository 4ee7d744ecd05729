"""Gradients as nodes: a backward pass that records operators instead of running kernels."""

from collections.abc import Collection, Iterable
from typing import Any, overload

import numpy as np

from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.parameter import Parameter
from ag.core.recorder import Recorder
from ag.core.vjp import edges_from, pull_back, shares_of
from ag.ops.constructors import zeros
from ag.runtime.layout import ABSENT
from ag.runtime.spec import spec
from ag.runtime.tape import Tape


@overload
def grad(  # type: ignore[overload-overlap]
    output: Node, inputs: Node | Parameter, output_grad: Operand | None = None, *, allow_unused: bool = False
) -> Node: ...
@overload
def grad(
    output: Node,
    inputs: Iterable[Node | Parameter],
    output_grad: Operand | None = None,
    *,
    allow_unused: bool = False,
) -> tuple[Node, ...]: ...
def grad(
    output: Node, inputs: Any, output_grad: Operand | None = None, *, allow_unused: bool = False
) -> Node | tuple[Node, ...]:
    """The gradient of `output` as a node, which can be part of a loss or be differentiated again.

        slope = ag.grad(net(x).sum(), x)

    Nothing is added to any `.grad`. It works in eager, lazy and compiled graphs. An operator that has no rule
    raises a NotImplementedError.

    Args:
        inputs: Any float node or a Param, which gives a node, or several of them, which give a tuple.
        output_grad: The gradient of `output` itself, of its shape. Needed unless it has one element.
        allow_unused: Gives zeros for a node that `output` was not computed from, which is otherwise an error. A
            Param that it does not use gets zeros anyway, unless it uses none of the inputs.
    """
    if not isinstance(output, Node):
        raise TypeError(f"grad: output must be a node, got {type(output).__name__}")
    recorder = output._recorder
    _check_floats(recorder, output, "output")
    if not recorder.keeps:
        raise RuntimeError(
            "grad: a graph with grad=False keeps nothing for it; make it with training=False alone"
        )
    single = isinstance(inputs, Node | Parameter | np.ndarray) or not isinstance(inputs, Iterable)
    listed = [inputs] if single else list(inputs)
    for k, x in enumerate(listed):
        if not isinstance(x, Node | Parameter):
            raise TypeError(
                f"grad: input {k} must be a node or a Param, got {type(x).__name__}. Of a module pass .parameters(), "
                "and of a stored table the rows that it gave"
            )
        _check_floats(recorder, x, f"input {k}")
    tape = recorder.tape
    floor = min((0 if _is_param(tape, x) else x.id for x in listed), default=output.id)
    edges = edges_from(tape, output.id, floor)
    rows = _rows_of(tape, listed, edges)
    if not allow_unused and not all(any(i in edges for i in own) for own in rows):
        _check_used(recorder, listed, _ancestors(recorder, output.id, floor))
    found = pull_back(output.id, _seed(output, output_grad), set().union(*rows), edges)
    totals = tuple(
        _total(output, x, {i: found[i] for i in own if i in found})
        for x, own in zip(listed, rows, strict=True)
    )
    for total in totals:
        recorder.gradient_of.setdefault(total.id, []).append(output.id)
    return totals[0] if single else totals


def _check_floats(recorder: Recorder, x: Node | Parameter, what: str) -> None:
    if isinstance(x, Node):
        recorder.check(x, "grad")
    if x.dtype.kind != "f":
        raise TypeError(f"grad: only floats have gradients, and {what} is {spec(x.shape, x.dtype)}")


def _seed(output: Node, output_grad: Operand | None) -> Node:
    if output_grad is None:
        if output._spec.size != 1:
            raise ValueError(
                f"grad: an output of shape {output.shape} needs output_grad, or a reduction such as .sum()"
            )
        output_grad = np.ones(output.shape, output.dtype)
    seed = as_nodes("grad", output, output_grad)[1]
    if seed.shape != output.shape or seed.dtype.hasobject:
        raise ValueError(f"grad: the output is {output._spec}, but output_grad is {seed._spec}")
    return seed if seed.dtype == output.dtype else seed.to(output.dtype)


def _is_param(tape: Tape, x: Any) -> bool:
    return isinstance(x, Parameter) or (isinstance(x, Node) and x.id in tape.params)


def _rows_of(tape: Tape, inputs: list[Any], among: Collection[int]) -> list[list[int]]:
    """For each input, the rows that stand for it. A Param has one for each time that it was read or looked up in.

    A lookup reads its Param and no node, so the lookups stand for a Param's node too.
    """
    uses = dict[Any, list[int]]()
    if any(_is_param(tape, x) for x in inputs):
        for i in sorted(among):
            trainable = tape.hosts[i].trainable if i in tape.hosts else tape.trainable_at(i)
            if trainable is not None:
                uses.setdefault(trainable, []).append(i)
    rows = []
    for x in inputs:
        if isinstance(x, Parameter):
            rows.append(uses.get(x, []))
        elif x.id in tape.numbers:
            rows.append([x.id, tape.numbers[x.id]])
        else:
            rows.append([x.id, *(i for i in uses.get(tape.params.get(x.id), ()) if i not in tape.params)])
    return rows


def _ancestors(recorder: Recorder, root: int, floor: int) -> set[int]:
    """The rows that `root` was computed from, whether or not a gradient flows to them.

    A gradient counts as computed from its output. So the second derivative of a straight line is zero, and no error.
    """
    seen, stack = {root}, [root]
    while stack:
        if (i := stack.pop()) >= floor:
            fresh = {*recorder.tape.operands(i), *recorder.gradient_of.get(i, ())} - seen - {ABSENT}
            seen |= fresh
            stack += fresh
    return seen


def _check_used(recorder: Recorder, inputs: list[Any], ancestors: set[int]) -> None:
    used = [not ancestors.isdisjoint(own) for own in _rows_of(recorder.tape, inputs, ancestors)]
    for k, x in enumerate(inputs):
        if not used[k] and (isinstance(x, Node) or not any(used)):
            raise ValueError(
                f"grad: the output was not computed from input {k}. Pass the very node that it was computed from: "
                "ag.grad(y, x)[:, 0], and not ag.grad(y, x[:, 0]). To get zeros, pass allow_unused=True"
            )


def _total(output: Node, x: Node | Parameter, found: dict[int, Node]) -> Node:
    """The gradient of an input, from those of its rows."""
    recorder, shares = output._recorder, []
    for i, g in found.items():
        if _is_param(recorder.tape, x) and i not in recorder.tape.params:
            (g,) = shares_of(i, g, [recorder.tape.plans[i].count])  # The Param follows the operands.
        shares.append(g if g.dtype == x.dtype else g.to(x.dtype))
    if shares:
        return sum(shares[1:], shares[0])
    return zeros(x.shape, dtype=x.dtype, device=output.graph)
