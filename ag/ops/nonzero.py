"""The places of the elements that are not zero."""

import math
from typing import Any

from ag.core.node import Operand
from ag.core.operands import as_nodes
from ag.ops.constructors import arange
from ag.ops.joins import stack
from ag.runtime.spec import BOOL


def nonzero(x: Operand, *, as_tuple: bool = False) -> Any:
    """The indices of the elements that are true or not zero: int64 (count, ndim), or one (count,) for each axis.

    The shape depends on the values, so a compiled function cannot use it.
    """
    (x,) = as_nodes("nonzero", x)
    try:
        flat = arange(x.numel(), device=x.graph)[(x if x.dtype == BOOL else x != 0).flatten()]
    except RuntimeError as error:
        raise RuntimeError(
            "nonzero: its shape depends on the values, so it cannot be compiled; use ag.where or masked_fill"
        ) from error
    if not x.ndim:
        return (flat,) if as_tuple else flat.new_zeros(len(flat), 0)
    sizes = [max(n, 1) for n in x.shape]  # An empty axis must not become a divisor.
    indices = tuple(flat // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))
    return indices if as_tuple else stack(indices, 1)
