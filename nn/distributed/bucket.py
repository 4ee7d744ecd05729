"""Dense gradients of one type, made ready for a sum over the ranks. The small ones travel in one buffer."""

import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ag.backend import (
    FINITE,
    NOT_FINITE,
    IntegerMatrix,
    Native,
    NativeCell,
    Ref,
    Struct,
    address,
    are_finite,
    copy_bytes,
    pointer,
    real,
    zero_bytes,
)
from nn.core.param import Param

# For a gradient of this size or more, copying it into the buffer costs more than a message of its own.
LARGE_BYTES = 64 << 10


class _Member(Struct):
    cell: Ref[NativeCell]
    place: int  # Its address in the buffer, or 0.
    checked: int  # How many of its elements are to be checked.


@Native
def _pack(table: IntegerMatrix) -> None:
    for k in range(len(table)):
        row = _Member.of(table)[k]
        memory = row.cell
        if not memory.has_gradient:
            zero_bytes(memory.gradient, memory.nbytes)
        memory.has_gradient = FINITE
        if row.place:
            copy_bytes(row.place, memory.gradient, memory.nbytes)


@Native
def _unpack(table: IntegerMatrix) -> None:
    for k in range(len(table)):
        row = _Member.of(table)[k]
        memory = row.cell
        if row.place:
            copy_bytes(memory.gradient, row.place, memory.nbytes)
        if not are_finite(pointer(memory.gradient, real), row.checked):
            memory.has_gradient = NOT_FINITE


class Bucket:
    """`pack` comes before the sum, and gives zeros to a Param that has no gradient on this rank.

    `unpack` comes after it, and notes which sums are not finite. It cannot tell that of the `divided` Params.
    """

    def __init__(self, params: Sequence[Param], divided: Collection[Param]) -> None:
        small = [param for param in params if param._cell.nbytes < LARGE_BYTES]
        self.buffer = np.empty(sum(param._cell.size for param in small), params[0].dtype)
        starts = itertools.accumulate((param._cell.nbytes for param in small), initial=address(self.buffer))
        places = dict(zip(small, starts, strict=False))
        rows = [
            _Member.values(
                cell=p._cell.address, place=places.get(p, 0), checked=0 if p in divided else p._cell.size
            )
            for p in params
        ]
        table = np.array(rows, np.int64)
        self.pack, self.unpack = (
            functools.partial(_pack.call, table),
            functools.partial(_unpack[self.buffer.dtype], table),
        )
