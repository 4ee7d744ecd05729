"""The contractions of `layout.py` in bfloat16.

The terms of each run over channels or images. Rounding those in pairs, in both the factor and the source, leaves a
contraction of words with half as many channels or images, which the usual kernels run.
"""

from typing import Any

import numpy as np

from ag.kernels.bfloat16 import routine
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, call, pointer
from ag.native.structs import Struct, Values
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.ops.convolution import layout
from ag.ops.convolution.kernels import add_bias_gradient, contract
from ag.ops.convolution.layout import Axis, Contraction, Planes, ceil
from ag.runtime.plan import Scratch

_PIECE = 1 << 14  # The most words of a row that one part takes.


class _Rows(Struct):
    """An operand, as rows whose first half is paired with the second."""

    number: int
    length: int
    half: int


class _Pairing(Struct):
    pair: int  # The address of the routine.
    factor: _Rows
    source: _Rows


def arguments(batch: int, groups: int, m: int, c: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """As `layout.arguments`."""
    area, places, taps = h.wide * w.wide, h.narrow * w.narrow, h.kernel * w.kernel
    onward, back, sums = (
        layout.arguments(*counts, h, w, dtype, routine("product", "bfloat16"))
        for counts in (
            (batch, groups, m, ceil(c, 2)),
            (batch, groups, ceil(m, 2), c),
            (ceil(batch, 2), groups, m, c),
        )
    )

    def pairing(terms: int, factor: tuple[int, int], source: tuple[int, int]) -> Values:
        """Each operand has so many rows, and so many elements for each term."""
        factor_rows, source_rows = (
            _Rows.values(number=number, length=terms * size, half=ceil(terms, 2) * size)
            for number, size in (factor, source)
        )
        return _Pairing.values(pair=routine("pair", "bfloat16"), factor=factor_rows, source=source_rows)

    # Any two of the three operands fit, however they are paired.
    images = ceil(batch, 2) * groups * ((m + 1) * places + (c + 1) * area)
    return {
        "onward": onward["onward"],
        "back": back["back"],
        "sums": sums["sums"],
        "partial": sums["partial"],
        "narrow_side": onward["narrow_side"],
        "wide_side": back["wide_side"],
        "onward_pairs": pairing(c, (groups * m, taps), (batch * groups, area)),
        "back_pairs": pairing(m, (groups, c * taps), (batch * groups, places)),
        "sums_pairs": pairing(batch, (1, groups * m * places), (1, groups * c * area)),
        "words": Scratch(images + groups * ceil(m, 2) * (c + 1) * taps, dtype),
    }


def _pair_pieces(start: int, stop: int, target: Pointer, source: Pointer, rows: _Rows, pair: int) -> None:
    pieces = max(ceil(rows.half, _PIECE), 1)
    for item in range(start, stop):
        row, first = item // pieces, item % pieces * _PIECE
        n = min(_PIECE, rows.half - first)
        pairs = max(min(n, rows.length - rows.half - first), 0)
        call(
            pair,
            target + (row * rows.half + first),
            0,
            source + (row * rows.length + first),
            0,
            1,
            rows.half,
            n,
            pairs,
        )


@Linked
def _pair(target: Pointer, source: Pointer, rows: _Rows, pair: int) -> None:
    count, grain = rows.number * ceil(rows.half, _PIECE), rows_per_part(min(rows.half, _PIECE))
    parallel_for(count, grain, _pair_pieces, target, source, rows, pair)


def _contract(
    target: Pointer, add: int, bias: Pointer, factor: Pointer, source: Pointer, partial: Pointer, work: Contraction,
    pairs: _Pairing, words: Pointer,
) -> None:  # fmt: skip
    source_words = words + pairs.factor.number * pairs.factor.half
    _pair(words, factor, pairs.factor, pairs.pair)
    _pair(source_words, source, pairs.source, pairs.pair)
    contract(target, add, bias, words, source_words, partial, work, 0)


def forward(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, onward: Contraction, back: Contraction,
    onward_pairs: _Pairing, back_pairs: _Pairing, words: Pointer, transposed: int,
) -> None:  # fmt: skip
    work, pairs = (back, back_pairs) if transposed else (onward, onward_pairs)
    _contract(out, 0, bias, weight, x, pointer(0, x), work, pairs, words)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, unset_weight: int,
    d_bias: Pointer, narrow_side: Planes, wide_side: Planes, onward: Contraction, back: Contraction, sums: Contraction,
    onward_pairs: _Pairing, back_pairs: _Pairing, sums_pairs: _Pairing, partial: Pointer, words: Pointer,
    transposed: int,
) -> None:  # fmt: skip
    null, result = pointer(0, x), wide_side if transposed else narrow_side
    if d_bias:
        add_bias_gradient(d_bias, d_out, result.batch, result.channels, result.area)
    if d_weight:
        narrow, wide = (x, d_out) if transposed else (d_out, x)
        _contract(d_weight, not unset_weight, null, narrow, wide, partial, sums, sums_pairs, words)
    if d_x:
        work, pairs = (onward, onward_pairs) if transposed else (back, back_pairs)
        _contract(d_x, not unset_x, null, weight, d_out, null, work, pairs, words)
