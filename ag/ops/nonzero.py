"""The places of the elements that are not zero."""

from typing import Any

from ag.core.definition import INDEX
from ag.core.node import Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.ops.indexing import places_of
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, INT64, Shape, Spec


def _plan(places: Spec, *, shape: Shape) -> Result:
    return Result((places.size, len(shape)), INT64, count=places.size, sizes=list(shape), ndim=len(shape))


def _unravel(out: Pointer, places: Pointer, count: int, sizes: Pointer, ndim: int) -> None:
    """The places rise, so only the first of each row needs divisions."""
    start = stop = 0
    for i in range(count):
        indices, place = out + i * ndim, places[i]
        if place < stop:
            for axis in range(ndim - 1):
                indices[axis] = indices[axis - ndim]
        else:
            row = place // sizes[ndim - 1]
            start, stop = row * sizes[ndim - 1], (row + 1) * sizes[ndim - 1]
            for axis in range(ndim - 2, -1, -1):
                indices[axis], row = row % sizes[axis], row // sizes[axis]
        indices[ndim - 1] = place - start


_UNRAVEL = Operator("nonzero", _plan, _unravel, places=INDEX)


def nonzero(x: Operand, *, as_tuple: bool = False) -> Any:
    """The indices of the elements that are true or not zero: int64 (count, ndim), or one (count,) for each axis.

    The shape depends on the values, so a compiled function cannot use it.
    """
    (x,) = as_nodes("nonzero", x)
    try:
        flat = places_of(x if x.dtype == BOOL else x != 0)
    except RuntimeError as error:
        raise RuntimeError(
            "nonzero: its shape depends on the values, so it cannot be compiled; use ag.where or masked_fill"
        ) from error
    if not x.ndim:
        return (flat,) if as_tuple else flat.new_zeros(len(flat), 0)
    indices = _UNRAVEL(flat, shape=x.shape)
    return indices.unbind(1) if as_tuple else indices
