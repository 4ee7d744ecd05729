"""A stable sort by digits, the least significant first. It passes over only the bits in which the keys differ."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ag.kernels.linalg import fill
from ag.native.jit.intrinsics import Pointer, instruction

_I64 = ir.IntType(64)
_MOST_BITS = 11  # Of a digit. The counts then stay in the first cache.


@instruction(types.int64)
def _key(builder: Any, x: Any) -> Any:
    """An integer that is ordered like x. Both zeros have one key, and so have all NaNs, which come last."""
    if x.type == _I64:
        return x
    word, infinity = (ir.IntType(32), 0xFF << 23) if x.type == ir.FloatType() else (_I64, 0x7FF << 52)
    bits = builder.bitcast(x, word)
    size = builder.and_(bits, word(2 ** (word.width - 1) - 1))
    key = builder.select(builder.icmp_signed("<", bits, word(0)), builder.neg(size), size)
    return builder.sext(builder.select(builder.fcmp_unordered("uno", x, x), word(infinity + 1), key), _I64)


def radix_room(n: int) -> int:
    """The words of scratch space for a row of n."""
    return 4 * n + (1 << _MOST_BITS)


def _digit(key: int, shift: int, mask: int) -> Any:
    return np.int64(np.uint64(key) >> np.uint64(shift)) & mask


def _distribute(target: Pointer, source: Pointer, n: int, counts: Pointer, shift: int, bits: int) -> None:
    """Orders n pairs of a key and an index by one digit."""
    mask, start = (1 << bits) - 1, 0
    fill(counts, 0, mask + 1)
    for j in range(n):
        counts[_digit(source[2 * j], shift, mask)] += 2
    for digit in range(mask + 1):
        counts[digit], start = start, start + counts[digit]
    for j in range(n):
        digit = _digit(source[2 * j], shift, mask)
        at = counts[digit]
        target[at], target[at + 1], counts[digit] = source[2 * j], source[2 * j + 1], at + 2


def radix_order(out: Pointer, k: int, x: Pointer, n: int, descending: int, room: Pointer) -> None:
    """Writes the first k of the indices that sort the n elements of x."""
    pairs, spare, flip = room, room + 2 * n, -1 if descending else 0
    least, varying = _key(x[0]) ^ flip, 0
    for j in range(n):
        least = min(least, _key(x[j]) ^ flip)
    for j in range(n):
        pairs[2 * j], pairs[2 * j + 1] = (_key(x[j]) ^ flip) - least, j  # The difference is read as unsigned.
        varying |= pairs[2 * j]
    bits = _MOST_BITS if n >> _MOST_BITS else 8
    for shift in range(0, 64, bits):
        if _digit(varying, shift, (1 << bits) - 1):
            _distribute(spare, pairs, n, room + 4 * n, shift, bits)
            pairs, spare = spare, pairs
    for j in range(k):
        out[j] = pairs[2 * j + 1]
