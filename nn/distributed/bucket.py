"""Dense gradients of one type, made ready for a sum over the ranks. The small ones travel in one buffer."""

import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ag.backend import (
    FINITE,
    GRADIENT,
    HAS_GRADIENT,
    NOT_FINITE,
    IntegerMatrix,
    Native,
    address,
    cell,
    copy_bytes,
    data_of,
    pointer,
    real,
    words,
    zero_bytes,
)
from nn.core.param import Param
from nn.core.row_kernels import are_finite

# For a gradient of this size or more, copying it into the buffer costs more than a message of its own.
LARGE_BYTES = 64 << 10

_BYTES = cell.SIZE
# A row for each Param: its cell, its place in the buffer or 0, and how many of its elements are to be checked.
_CELL, _PLACE, _CHECKED, _FIELDS = range(4)


@Native
def _pack(table: IntegerMatrix) -> None:
    for k in range(len(table)):
        row = data_of(table) + k * _FIELDS
        memory = words(row[_CELL])
        if not memory[HAS_GRADIENT]:
            zero_bytes(memory[GRADIENT], memory[_BYTES])
        memory[HAS_GRADIENT] = FINITE
        if row[_PLACE]:
            copy_bytes(row[_PLACE], memory[GRADIENT], memory[_BYTES])


@Native
def _unpack(table: IntegerMatrix) -> None:
    for k in range(len(table)):
        row = data_of(table) + k * _FIELDS
        memory = words(row[_CELL])
        if row[_PLACE]:
            copy_bytes(memory[GRADIENT], row[_PLACE], memory[_BYTES])
        if not are_finite(pointer(memory[GRADIENT], real), row[_CHECKED]):
            memory[HAS_GRADIENT] = NOT_FINITE


class Bucket:
    """`pack` comes before the sum, and gives zeros to a Param that has no gradient on this rank.

    `unpack` comes after it, and notes which sums are not finite. It cannot tell that of the `divided` Params.
    """

    def __init__(self, params: Sequence[Param], divided: Collection[Param]) -> None:
        small = [param for param in params if param._cell.nbytes < LARGE_BYTES]
        self.buffer = np.empty(sum(param._cell.size for param in small), params[0].dtype)
        starts = itertools.accumulate((param._cell.nbytes for param in small), initial=address(self.buffer))
        places = dict(zip(small, starts, strict=False))
        rows = [(p._cell.address, places.get(p, 0), 0 if p in divided else p._cell.size) for p in params]
        table = np.array(rows, np.int64)
        self.pack, self.unpack = (
            functools.partial(_pack.call, table),
            functools.partial(_unpack[self.buffer.dtype], table),
        )
