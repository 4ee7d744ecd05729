"""Lets a matrix product read an operand transposed, where the function transposes it only for that."""

from ag.compiler.ir import IR, Value
from ag.core.definition import OPERATORS, KernelPlan
from ag.kernels.gemm import FEW_ROWS
from ag.runtime.view import View


def fold_transposes(ir: IR) -> IR:
    """It folds only where the product then adds the same terms in the same order."""
    matmul = OPERATORS["matmul"]
    products = [
        i
        for i, (plan, _, _) in enumerate(ir.values)
        if isinstance(plan, KernelPlan) and plan.operator is matmul
    ]
    if not products:
        return ir
    values, readers, with_gradient = list(ir.values), ir.readers(), ir.with_gradient()
    dropped: set[int] = set()
    last_reader = {j: i for i, value in enumerate(values) for j in value.inputs}
    for i in products:
        inputs, flips = list(values[i].inputs), [False, False]
        shapes = [values[j].plan.spec.shape for j in inputs]
        if min(map(len, shapes)) < 2:
            continue
        (m, k), n = shapes[0][-2:], shapes[1][-1]
        if n == 1 or (i in with_gradient and min(m, n, k) <= FEW_ROWS):
            continue
        for side, j in enumerate(inputs):
            if not _is_transposition(values, j) or (side == 0 and len(shapes[0]) > 2):
                continue
            # The product must be the first to add to the gradient of what was transposed.
            if j not in with_gradient or (readers[j] == 1 and last_reader[values[j].inputs[0]] == j):
                inputs[side], flips[side] = values[j].inputs[0], True
                readers[j] -= 1
                if not readers[j]:
                    dropped.add(j)
        if any(flips):
            specs = [values[j].plan.spec for j in inputs]
            settings = {**values[i].plan.settings, "flip_x": flips[0], "flip_y": flips[1]}
            values[i] = Value(matmul.plan(*specs, **settings), tuple(inputs))
    return ir._replace(values=tuple(values)).without(dropped, {})


def _is_transposition(values: list[Value], i: int) -> bool:
    """Whether it swaps the last two axes of its input."""
    plan, inputs, _ = values[i]
    if plan.view is None or len(shape := values[inputs[0]].plan.spec.shape) < 2:
        return False
    order = [*range(len(shape) - 2), -1, -2]
    return plan.view == View.of(shape).permuted(order) and plan.view.sizes == plan.spec.shape
