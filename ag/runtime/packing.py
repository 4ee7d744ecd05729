"""Keeps a weight in the layout that products read, for as long as that version of its Param lasts.

All threads and graphs share the copy. A version that training replaces after a use or two never gets one, so only
inference and weights that are used again and again pay the memory.
"""

from ag.kernels.gemm import FEW_ROWS, LONG, PACKED, is_thin, multiply, pack, packed_size, packed_stride
from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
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
    routine: int  # That reads the copy.


def _data(block: int) -> int:
    return (block + _PackedCopy.SIZE + ALIGNMENT) & -ALIGNMENT


@Linked
def packed_copy(weight: Pointer, n: int, k: int, ldb: int, form: int, routine: int, packer: int) -> int:
    """Counts a use of a weight that is all of a pinned version. Gives the address of its copy, or 0."""
    version = header_of(address_of(weight))
    block = atomic_load(version.ref.packed_copy)
    # One thread meets this count. The others read the weight as it is until the copy is there.
    if block == 0 and atomic_add(version.ref.uses, 1) == _USES_BEFORE_PACKING:
        block = malloc(packed_size(n, (k + 1) // 2 if routine else k) * ITEM_BYTES + 2 * ALIGNMENT)
        if block:
            _PackedCopy.at(block).form, _PackedCopy.at(block).routine = form, routine
            if routine:
                call(packer, pointer(_data(block), weight), n, k, weight, ldb, form)
            else:
                pack(pointer(_data(block), weight), n, k, weight, ldb, form)
            atomic_store(version.ref.packed_copy, block)
    if block and (_PackedCopy.at(block).form == form) & (_PackedCopy.at(block).routine == routine):
        return _data(block)
    return 0


@Linked
def multiply_by_weight(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, weight: Pointer, ldb: int, form: int,
    is_param: int, c: Pointer, bias: Pointer, epilogue: int, routine: int, packer: int,
) -> None:  # fmt: skip
    """`multiply` with a dense C. With `is_param`, the weight is all of a pinned version.

    `routine` and `packer` are 0, or those of bfloat16.
    """
    routine = 0 if is_thin(m, n, k) else routine
    # Other shapes are summed in an order that needs no packing, or in parts that count terms and not words.
    if (is_param != 0) & (m > FEW_ROWS) & (n > 1) & ((routine == 0) | (k <= LONG)):
        copy = packed_copy(weight, n, k, ldb, form, routine, packer)
        if copy:
            weight, ldb, form = pointer(copy, weight), packed_stride((k + 1) // 2 if routine else k), PACKED
    multiply(m, n, k, a, lda, flip_a, weight, ldb, form, c, n, bias, 0, epilogue, routine)
