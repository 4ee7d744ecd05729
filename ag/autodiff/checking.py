"""Checks gradients against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.core.graph import Graph
from ag.core.node import Node
from ag.runtime.arrays import as_array
from ag.runtime.spec import FLOAT64


def gradcheck(
    fn: Callable[..., Any],
    *arrays: npt.ArrayLike,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    seed: int = 0,
) -> bool:
    """Compares the gradients of `fn` with central differences along random directions, in float64.

    `fn` takes one node per array, and returns a node or a tuple of nodes. Arrays of floats are checked, and
    the others are passed as constants. No Param gets a gradient. Returns True, or raises an AssertionError
    that names the argument.
    """
    rng = np.random.default_rng(seed)
    values = [as_array(array, FLOAT64) for array in arrays]
    checked = [k for k, value in enumerate(values) if value.dtype.kind == "f"]
    if not checked:
        raise ValueError("gradcheck: no argument holds floats, so there is nothing to check")
    values = [value.astype(FLOAT64) if k in checked else value for k, value in enumerate(values)]

    def evaluate(values: list[np.ndarray]) -> tuple[list[Node], list[Node]]:
        graph = Graph(seed=seed)
        leaves = [graph.variable(x) if k in checked else graph.constant(x) for k, x in enumerate(values)]
        result = fn(*leaves)
        return leaves, [
            y for y in (result if isinstance(result, tuple | list) else [result]) if y.dtype.kind == "f"
        ]

    leaves, outputs = evaluate(values)
    if not outputs:
        raise ValueError("gradcheck: the function returns no floats")
    weights = [rng.standard_normal(y.shape) for y in outputs]
    for y, weight in zip(outputs, weights, strict=True):
        y.graph.backward(y, weight, params=())

    for k in checked * 3:
        direction = rng.standard_normal(values[k].shape)
        above, below = (
            evaluate([*values[:k], values[k] + h * direction, *values[k + 1 :]])[1] for h in (eps, -eps)
        )
        # Equal infinities, as under a mask, have not moved.
        with np.errstate(invalid="ignore"):
            moves = [
                np.where(a.value == b.value, 0, a.value - b.value) for a, b in zip(above, below, strict=True)
            ]
        terms = [w * move / (2 * eps) for w, move in zip(weights, moves, strict=True)]
        expected = sum(float(term.sum()) for term in terms)
        gradient = leaves[k].grad
        found = 0.0 if gradient is None else float((gradient * direction).sum())
        size = np.sqrt(sum(float((term**2).sum()) for term in terms))
        if not abs(found - expected) <= atol + rtol * max(size, abs(expected)):
            raise AssertionError(
                f"gradcheck: along a random direction in argument {k}, backward gives {found:.9g} "
                f"and finite differences give {expected:.9g}"
            )
    return True
