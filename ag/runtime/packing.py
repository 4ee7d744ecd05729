"""Keeps a weight in the layout that products read, for as long as that version of its Param lasts.

All threads and graphs share the copy. A version that training replaces after a use or two never gets one, so only
inference and weights that are used again and again pay the memory.
"""

from ag.kernels.gemm import FEW_ROWS, PACKED, multiply, pack, packed_size, packed_stride
from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    malloc,
    pointer,
)
from ag.native.jit.specialize import ITEM_BYTES
from ag.native.memory import ALIGNMENT
from ag.native.structs import Struct
from ag.runtime.cell import header_of

_USES_BEFORE_PACKING = 8


class _PackedCopy(Struct):
    """The start of its block."""

    form: int  # The one that the weight was read in.


def _data(block: int) -> int:
    return (block + _PackedCopy.SIZE + ALIGNMENT) & -ALIGNMENT


@Linked
def multiply_by_weight(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, weight: Pointer, ldb: int, form: int,
    is_param: int, c: Pointer, bias: Pointer, epilogue: int,
) -> None:  # fmt: skip
    """`multiply` with a dense C. With `is_param`, the weight is all of a pinned version."""
    if (is_param != 0) & (m > FEW_ROWS) & (n > 1):  # The others are summed in an order that needs no packing.
        version = header_of(address_of(weight))
        block = atomic_load(version.ref.packed_copy)
        # One thread meets this count. The others read the weight as it is until the copy is there.
        if block == 0 and atomic_add(version.ref.uses, 1) == _USES_BEFORE_PACKING:
            block = malloc(packed_size(n, k) * ITEM_BYTES + 2 * ALIGNMENT)
            if block:
                _PackedCopy.at(block).form = form
                pack(pointer(_data(block), weight), n, k, weight, ldb, form)
                atomic_store(version.ref.packed_copy, block)
        if block and _PackedCopy.at(block).form == form:
            weight, ldb, form = pointer(_data(block), weight), packed_stride(k), PACKED
    multiply(m, n, k, a, lda, flip_a, weight, ldb, form, c, n, bias, 0, epilogue, 0)
