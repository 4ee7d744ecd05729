"""Products that round their operands to bfloat16, and add in float32.

Two terms of a sum are rounded into one word, and the usual loops then run on half as many words. Of a run of terms,
the first half is paired with the second, so the same loop serves whichever way a matrix is stored.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ag.kernels import formats, gemm, tiles
from ag.kernels.gemm import (
    DEPTH,
    PACKED_A_BYTES,
    PLAIN,
    TRANSPOSED,
    pack,
    pack_tiles,
    packed_stride,
    place,
    room_bytes,
)
from ag.kernels.gemm_tiles import PANEL_ROW_BYTES, WIDTH, fetch_into_cache, panel_product
from ag.kernels.vectors import LANES, Vectors, each_vector, vector_instruction
from ag.native.jit import Linked, vectorized_by_hand
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.scratch import check_fits, inner_scratch
from ag.native.jit.specialize import from_template

_AHEAD = 512  # So many words before it pairs them, `pair` fetches rows: they are too short to be foreseen.
_GROUP = PACKED_A_BYTES // 4
_PANELS = 1536 // PANEL_ROW_BYTES  # Processors with bfloat16 have a second cache of a megabyte or more.
_WORDS_AT = room_bytes(_PANELS) // 4  # After the product's own room.

check_fits(4 * _WORDS_AT + PACKED_A_BYTES * DEPTH)


def _pair_run(
    v: Vectors, format: formats.Format, target: Any, low: Any, high: Any, n: Any, pairs: Any, ahead: Any
) -> None:
    """Fills n words. Those from `pairs` on get zero as their second term. It fetches the terms `ahead` of these."""
    pair = format.pair
    assert pair

    def whole(start: Any, mask: Any) -> None:
        for source in (low, high):
            fetch_into_cache(v, v.at(source, start, ahead), 1)
        v.store(
            v.at(target, start),
            pair(v, v.load(v.at(low, start), mask), v.load(v.at(high, start), mask)),
            mask,
        )

    def half(start: Any, mask: Any) -> None:
        v.store(v.at(target, pairs, start), pair(v, v.load(v.at(low, pairs, start), mask), v.zero), mask)

    each_vector(v, pairs, whole)
    each_vector(v, v.builder.sub(n, pairs), half)


class Routines(NamedTuple):
    """Each is compiled when a plan first asks for its address."""

    pair: Linked
    multiply: Linked  # For `gemm.multiply`.
    pack: Linked  # As `gemm.pack`. The result has half as many rows, rounded up.
    product: Linked  # As `tiles.product`, on words.


@functools.cache
def _routines(format: formats.Format) -> Routines:
    pair_run = vector_instruction(_pair_run, format)

    @Linked
    @vectorized_by_hand
    def pair(
        target: Pointer, ldt: int, source: Pointer, lds: int, rows: int, apart: int, n: int, pairs: int
    ) -> None:
        """`_pair_run` for each row. A word's two terms lie `apart`."""
        ahead = lds * (_AHEAD // (n + 1) + 1)
        for i in range(rows):
            pair_run(target + i * ldt, source + i * lds, source + (i * lds + apart), n, pairs, ahead)

    def pair_along(target: Pointer, source: Pointer, lds: int, rows: int, k: int) -> None:
        """Each row has k terms."""
        half = (k + 1) // 2
        pair(target, DEPTH, source, lds, rows, half, half, k - half)

    def pair_across(target: Pointer, ldt: int, source: Pointer, lds: int, n: int, k: int) -> None:
        """Each of k rows is a term."""
        half, whole = (k + 1) // 2, k // 2
        pair(target, ldt, source, lds, whole, half * lds, n, n)
        pair(target + whole * ldt, ldt, source + whole * lds, lds, half - whole, 0, n, 0)

    @Linked
    def pack_panel(panel: Pointer, b: Pointer, ldb: int, form: int, n: int, k: int) -> None:
        if form == PLAIN:
            pair_across(panel, WIDTH, b, ldb, n, k)
            return
        words = inner_scratch(panel) + _WORDS_AT
        for q in range(0, n, LANES):
            pair_along(words, b + q * ldb, ldb, min(LANES, n - q), k)
            pack(panel + q, min(LANES, n - q), (k + 1) // 2, words, DEPTH, TRANSPOSED)

    def pack_rows(target: Pointer, a: Pointer, a_row: int, a_step: int, m: int, k: int) -> None:
        """As `pack_tiles`. If A is not transposed, neither is the copy, whose rows lie `DEPTH` apart."""
        if a_step == 1:
            pair_along(target, a, a_row, m, k)
            return
        words = inner_scratch(target) + _WORDS_AT
        pair_across(words, _GROUP, a, a_step, m, k)
        pack_tiles(target, words, 1, _GROUP, m, (k + 1) // 2)

    @Linked
    def pack_weight(packed: Pointer, n: int, k: int, b: Pointer, ldb: int, form: int) -> None:
        for j in range(0, n, WIDTH):
            for p in range(0, k, 2 * DEPTH):
                panel = packed + (j * packed_stride((k + 1) // 2) + p // 2 * WIDTH)
                pack_panel(
                    panel, b + place(p, j, ldb, form), ldb, form, min(WIDTH, n - j), min(2 * DEPTH, k - p)
                )

    multiply = from_template(
        gemm.multiply_on_one_core, "multiply_bfloat16", _TERMS=2, _PANELS=_PANELS, _pack=pack_panel,
        pack_tiles=pack_rows, multiply_panel=panel_product(format),
    )  # fmt: skip
    return Routines(pair, Linked(vectorized_by_hand(multiply)), pack_weight, tiles.product_in(format))


def routine(name: str, precision: str) -> int:
    """For a plan: the address of one of the `Routines`, or 0 in float32."""
    if precision == "float32":
        return 0
    return getattr(_routines(formats.BFLOAT16), name).address(np.dtype(np.float32))
