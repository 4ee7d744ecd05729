"""Gradients as nodes: a backward pass that records operators instead of running kernels."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, overload

import numpy as np

from ag.autodiff.derived import derived_rule
from ag.autodiff.terms import Untraceable
from ag.core import callers
from ag.core.definition import KernelPlan
from ag.core.elementwise import Elementwise
from ag.core.nested import flatten, rebuild
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.parameter import Parameter, impl_of
from ag.core.recorder import Recorder, recorder_of, spec_of
from ag.ops.adjoints import adjoint
from ag.ops.constructors import zeros
from ag.ops.joins import StackedNode
from ag.runtime import layout
from ag.runtime.layout import ABSENT
from ag.runtime.spec import spec
from ag.runtime.tape import Tape


@overload
def grad(output: Node, inputs: Node | Parameter, output_grad: Operand | None = None) -> Node: ...  # type: ignore[overload-overlap]
@overload
def grad(
    output: Node, inputs: Iterable[Node | Parameter], output_grad: Operand | None = None
) -> tuple[Node, ...]: ...
def grad(output: Node, inputs: Any, output_grad: Operand | None = None) -> Node | tuple[Node, ...]:
    """The gradient of `output` as a node, which can be part of a loss or be differentiated again.

        slope = ag.grad(net(x).sum(), x)

    Nothing is added to any `.grad`. It works in eager, lazy and compiled graphs. An input that `output` does not
    depend on gets zeros, and an operator that has no rule raises a NotImplementedError.

    Args:
        inputs: Any float node or a Param, which gives a node, or several of them, which give a tuple.
        output_grad: The gradient of `output` itself, of its shape. Needed unless it has one element.
    """
    if not isinstance(output, Node):
        raise TypeError(f"grad: output must be a node, got {type(output).__name__}")
    recorder = recorder_of(output)
    _check_floats(recorder, output, "output")
    if not recorder.keeps:
        raise RuntimeError(
            "grad: a graph with grad=False keeps nothing for it; make it with training=False alone"
        )
    single = isinstance(inputs, Node | Parameter | np.ndarray) or not isinstance(inputs, Iterable)
    given, listed = (inputs,) if single else tuple(inputs), list[Any]()
    # An output may use the parts of a stacked argument and not the whole. The parts get the gradients of both.
    structure = flatten(given, listed, lambda x: x is given or isinstance(x, StackedNode))
    rows = _rows_of(recorder, listed)
    ends = {i for own in rows for i in own}
    found = _pull_back(recorder, output.id, _seed(output, output_grad), ends, min(ends, default=output.id))
    totals = [
        _total(output, x, {i: found[i] for i in own if i in found})
        for x, own in zip(listed, rows, strict=True)
    ]
    results = rebuild(structure, totals)
    return results[0] if single else results


def _check_floats(recorder: Recorder, x: Node | Parameter, what: str) -> None:
    if isinstance(x, Node):
        recorder.check(x, "grad")
    if x.dtype.kind != "f":
        raise TypeError(f"grad: only floats have gradients, and {what} is {spec(x.shape, x.dtype)}")


def _seed(output: Node, output_grad: Operand | None) -> Node:
    if output_grad is None:
        if spec_of(output).size != 1:
            raise ValueError(
                f"grad: an output of shape {output.shape} needs output_grad, or a reduction such as .sum()"
            )
        output_grad = np.ones(output.shape, output.dtype)
    seed = as_nodes("grad", output, output_grad)[1]
    if seed.shape != output.shape or seed.dtype.hasobject:
        raise ValueError(f"grad: the output is {spec_of(output)}, but output_grad is {spec_of(seed)}")
    return seed if seed.dtype == output.dtype else seed.to(output.dtype)


def _is_param(tape: Tape, x: Any) -> bool:
    return isinstance(x, Parameter) or (isinstance(x, Node) and x.id in tape.params)


def _rows_of(recorder: Recorder, inputs: list[Any]) -> list[list[int]]:
    """For each input, the rows that stand for it. A Param has one for each time that it was read or looked up in.

    A lookup reads its Param and no node, so the lookups stand for a Param's node too.
    """
    tape, uses = recorder.tape, dict[Any, list[int]]()
    if any(_is_param(tape, x) for x in inputs):
        for i in (*tape.params, *tape.lookups):
            uses.setdefault(tape.trainable_at(i), []).append(i)
        for i, call in tape.hosts.items():
            if call.trainable is not None:
                uses.setdefault(call.trainable, []).append(i)
    rows = []
    for k, x in enumerate(inputs):
        if isinstance(x, Parameter):
            _check_floats(recorder, x, f"input {k}")
            rows.append(uses.get(impl_of(x), []))
        elif isinstance(x, Node):
            _check_floats(recorder, x, f"input {k}")
            lookups = [i for i in uses.get(tape.params.get(x.id), ()) if i not in tape.params]
            rows.append([x.id, tape.numbers[x.id]] if x.id in tape.numbers else [x.id, *lookups])
        else:
            raise TypeError(
                f"grad: input {k} must be a node or a Param, got {type(x).__name__}. Of a module pass .parameters(), "
                "and of a stored table the rows that it gave"
            )
    return rows


def _total(output: Node, x: Node | Parameter, found: dict[int, Node]) -> Node:
    """The gradient of an input, from those of its rows."""
    recorder, shares = recorder_of(output), []
    for i, g in found.items():
        if _is_param(recorder.tape, x) and i not in recorder.tape.params:
            g = _named_rule(recorder.tape, i, "lookup")(g, recorder.node(i), *_operands(recorder, i))
        shares.append(g if g.dtype == x.dtype else g.to(x.dtype))
    if shares:
        return sum(shares[1:], shares[0])
    if isinstance(x, Node) and _is_unused_result(recorder.tape, x.id, output.id):
        callers.warn(
            "grad: an input is the result of an operator that nothing has used, so its gradient is zero. Pass the "
            "very node that the output was computed from: ag.grad(y, x)[:, 0], and not ag.grad(y, x[:, 0])"
        )
    return zeros(x.shape, dtype=x.dtype, device=output.graph)


def _is_unused_result(tape: Tape, i: int, last: int) -> bool:
    return tape.plans[i].kind == layout.KERNEL and all(
        i not in tape.operands(j) for j in range(i + 1, last + 1)
    )


def _paths(tape: Tape, root: int, ends: Collection[int], floor: int) -> dict[int, list[tuple[int, int]]]:
    """The rows between `root` and `ends`, in order, each with the places and rows of such operands.

    A gradient goes through no row before `floor`.
    """
    edges, stack = dict[int, list[tuple[int, int]]](), [root]
    while stack:
        if (i := stack.pop()) not in edges:
            plan = tape.plans[i]
            operands = enumerate(tape.operands(i) if i >= floor and plan.spec.size else ())
            edges[i] = [(k, j) for k, j in operands if plan.carries_gradient(k) and tape.plans[j].spec.size]
            stack += [j for _, j in edges[i]]
    paths: dict[int, list[tuple[int, int]]] = {}
    for i in sorted(edges):
        if (onward := [(k, j) for k, j in edges[i] if j in paths]) or i in ends:
            paths[i] = onward
    return paths


def _pull_back(
    recorder: Recorder, root: int, seed: Node, ends: Collection[int], floor: int
) -> dict[int, Node]:
    """The gradients of those `ends` that `root` depends on."""
    gradients = {root: seed}
    for i, wanted in reversed(_paths(recorder.tape, root, ends, floor).items()):
        if wanted and i in gradients:
            for j, share in _shares(recorder, i, gradients[i], wanted):
                gradients[j] = gradients[j] + share if j in gradients else share
    return {i: g for i, g in gradients.items() if i in ends}


def _operands(recorder: Recorder, i: int) -> list[Any]:
    return [None if j == ABSENT else recorder.node(j) for j in recorder.tape.operands(i)]


def _shares(recorder: Recorder, i: int, g: Node, wanted: list[tuple[int, int]]) -> Iterable[tuple[int, Node]]:
    """What row i adds to the gradients of some of its operands."""
    tape, out, operands = recorder.tape, recorder.node(i), _operands(recorder, i)
    plan = tape.plans[i]
    if isinstance(plan, KernelPlan) and plan.operator.decomposition:
        floor = len(tape.plans)
        again = plan.operator.decomposition(*operands, **plan.settings)
        return _pull_back(recorder, again.id, g, {j for _, j in wanted}, floor).items()
    if i in tape.hosts and (rule := tape.hosts[i].gradient_rule):
        given = rule(g, out, *operands)
        return [(j, given[k]) for k, j in wanted if given[k] is not None]
    shares = [(j, _rule(tape, i, k)(g, out, *operands)) for k, j in wanted]
    return [(j, _summed_to(share, tape.plans[j].spec.shape)) for j, share in shares if share is not None]


def _rule(tape: Tape, i: int, k: int) -> Callable[..., Node | None]:
    """For operand k of row i. It takes `(g, out, *operands)`."""
    plan = tape.plans[i]
    if not isinstance(plan, KernelPlan):
        raise _no_rule(plan.name)
    if plan.view is not None:
        if plan.view.is_contiguous and plan.spec.size == tape.plans[tape.operands(i)[0]].spec.size:
            return lambda g, out, x: g if g.shape == spec_of(x).shape else g.reshape(spec_of(x).shape)
        return lambda g, out, x: adjoint(plan, 0, [g])
    if "inputs" in plan.operator.operands:
        return functools.partial(_named_rule(tape, i, "inputs"), k)
    operand = list(plan.operator.operands)[k]
    if not isinstance(plan.operator, Elementwise):
        return _named_rule(tape, i, operand)
    try:
        return derived_rule(plan.operator, operand)
    except Untraceable as error:
        raise _no_rule(
            plan.name,
            f"Its derivative cannot be traced, since {error}. ag.numpy_operator takes a rule as grad=",
        ) from None


def _named_rule(tape: Tape, i: int, operand: str) -> Callable[..., Node]:
    plan = tape.plans[i]
    if not isinstance(plan, KernelPlan) or (rule := plan.operator.gradients.get(operand)) is None:
        raise _no_rule(plan.name)
    return functools.partial(rule, **plan.settings)


def _no_rule(name: str, cure: str = "g.backward gives its first derivatives") -> NotImplementedError:
    return NotImplementedError(f"grad: {name} has no rule for its gradient as nodes. {cure}")


def _summed_to(share: Node, shape: Sequence[int]) -> Node:
    """Undoes broadcasting."""
    if share.shape == shape:
        return share
    added = share.ndim - len(shape)
    axes = [k for k, n in enumerate(share.shape) if k < added or n != shape[k - added]]
    total = share.sum(axes)
    return total if total.shape == shape else total.reshape(shape)
