"""Computes a value once where the function records it several times."""

from collections.abc import Hashable

import numpy as np

from ag.compiler.ir import IR, Computed
from ag.runtime import layout

_LARGEST_CONSTANT = 1 << 16  # In bytes. Larger ones are not compared.


def merge_common_subexpressions(ir: IR) -> IR:
    """Values with a gradient stay apart. Adding their gradients first would round differently from an eager graph."""
    with_gradient = ir.with_gradient()
    first: dict[Hashable, int] = {}
    substitutes: dict[int, int] = {}
    for i, (plan, inputs, source) in enumerate(ir.values):
        if plan.kind == layout.KERNEL and i not in with_gradient:
            key: Hashable = (plan, *[substitutes.get(j, j) for j in inputs])
        elif type(source) is Computed:
            key = (plan, source)
        elif (
            isinstance(source, np.ndarray)
            and source.nbytes <= _LARGEST_CONSTANT
            and not source.dtype.hasobject
        ):
            key = (plan, source.tobytes())
        else:
            continue
        if (earlier := first.setdefault(key, i)) != i:
            substitutes[i] = earlier
    return ir.without(substitutes, substitutes)
