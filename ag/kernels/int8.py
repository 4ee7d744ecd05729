"""Products with int8 weights. Each row of the input is rounded to unsigned bytes first, and the sums are exact.

A packed weight lies the same way on every processor, so it is saved as it is used, and needs no second copy. Its
outputs come in blocks of `INT8_BLOCK`. A block has one line for each four inputs, with a word for each output. Two more
lines hold each output's sum of codes, and its scale. A rounded row of the input ends alike, with its zero point and
its scale.
"""

from math import nan
from typing import Any

import numpy as np
from llvmlite import ir

from ag.kernels import formats
from ag.kernels.gemm import LONG, PACKED, TRANSPOSED, finish_rows, gemm, multiply, round_up
from ag.kernels.gemm_tiles import INT8_BLOCK, WIDTH, panel_product
from ag.kernels.summation import carry, finish
from ag.kernels.vectors import Vectors, each_vector, vector_instruction
from ag.native.jit import Linked, vectorized_by_hand
from ag.native.jit.intrinsics import Pointer, Words, address_of, call_c, pointer
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.scratch import REGION_BYTES, check_fits, inner_scratch, outer_scratch
from ag.native.jit.specialize import from_template

_I8, _I32, _I64 = map(ir.IntType, (8, 32, 64))

# Without VNNI, four products are added in int16. Inputs are at most 255, so nothing saturates if the four codes of
# one sign add up to at most 128. Rounding them adds up to 2.
_LARGEST_SUM = 126
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits of a float32.
_BAND, _SPAN = 96, 256  # So many rows are rounded at a time, and so many columns make a run of the epilogue.
_SQUARE = 256  # The backward pass turns so many inputs and outputs into floats at a time.

check_fits(max(LONG + 128, 4 * _SQUARE**2))


def _words(k: int) -> int:
    return round_up(k, 8) // 4


def packed_shape(n: int, k: int) -> tuple[int, int, int]:
    """In int64, the one type of integer that nodes have."""
    return round_up(n, INT8_BLOCK) // INT8_BLOCK, _words(k) + 2, INT8_BLOCK // 2


def pack_weight(weight: np.ndarray) -> np.ndarray:
    """Rounds a float32 matrix (outputs, inputs), with one scale for each output."""
    n, k = weight.shape
    if k > LONG:
        raise ValueError(f"it has {k:,} inputs, and sums in int32 allow {LONG:,}")
    if not np.isfinite(weight).all():
        raise ValueError("it holds NaN or infinity")
    packed, words = np.empty(packed_shape(n, k), np.int64), _words(k)
    step = max(2**18 // (INT8_BLOCK * words + 1), 1)  # A few blocks at a time need little memory.
    for first in range(0, len(packed), step):
        lines = packed[first : first + step].view(np.int32)
        rows = weight[first * INT8_BLOCK : (first + step) * INT8_BLOCK]
        padded = np.zeros((len(lines), INT8_BLOCK, 4 * words), np.float32)
        padded.reshape(len(lines) * INT8_BLOCK, 4 * words)[: len(rows), :k] = rows
        scales = _scales(padded)
        codes = np.rint(padded / scales[..., None]).astype(np.int8)
        lines[:, :words] = codes.view(np.int32).transpose(0, 2, 1)
        lines[:, words], lines[:, words + 1] = codes.sum(-1, np.int32), scales.view(np.int32)
    return packed


def _scales(rows: np.ndarray) -> np.ndarray:
    """Of each eight inputs, 0, 1, 4 and 5 share an int16, and so do the other four."""
    largest = np.full(rows.shape[:-1], np.finfo(np.float32).smallest_normal)
    for sign in (1, -1):
        shares = np.maximum(rows / np.float32(sign * _LARGEST_SUM), 0)
        pairs = shares[..., 0::2] + shares[..., 1::2]
        for lane in (0, 1):
            largest = np.maximum(
                largest, (pairs[..., lane::4] + pairs[..., lane + 2 :: 4]).max(-1, initial=0)
            )
    return largest


def unpack_codes(packed: np.ndarray, n: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes (n, k), and the scale of each of their rows."""
    lines = packed.view(np.int32)
    codes = np.ascontiguousarray(lines[:, :-2].transpose(0, 2, 1)).view(np.int8)
    return codes[..., :k].reshape(len(lines) * INT8_BLOCK, k)[:n], lines[:, -1].view(np.float32).ravel()[:n]


def unpack_weight(packed: np.ndarray, n: int, k: int) -> np.ndarray:
    codes, scales = unpack_codes(packed, n, k)
    return codes * scales[:, None]


def _round_row(v: Vectors, target: Any, row: Any, k: Any, words: Any) -> None:
    """The 256 codes span the row's values and zero, which stays exact. NaN or infinity makes the scale NaN."""
    b, integers, real = v.builder, ir.VectorType(_I32, v.lanes), v.element

    # Taken as signed integers, the largest bits are those of the highest float. As unsigned they are the lowest's.
    extremes = {"smax": 0, "umax": -(2**31)}
    found = [cgutils.alloca_once_value(b, integers(start)) for start in extremes.values()]

    def scan(start: Any, mask: Any) -> None:
        bits = b.bitcast(v.load(v.at(row, start), mask), integers)
        for name, best in zip(extremes, found, strict=True):
            b.store(call_c(b, f"llvm.{name}.v{v.lanes}i32", integers, b.load(best), bits), best)

    each_vector(v, k, scan)
    high, low = (
        b.bitcast(call_c(b, f"llvm.vector.reduce.{name}.v{v.lanes}i32", _I32, b.load(best)), real)
        for name, best in zip(extremes, found, strict=True)
    )
    scale, least = b.fsub(b.fdiv(high, real(255)), b.fdiv(low, real(255))), real(2.0**-126)
    scale = b.select(b.fcmp_ordered("<", scale, least), least, scale)
    scale = b.select(b.fcmp_ordered("<", scale, real(float("inf"))), scale, real(nan))
    inverse = v.splat(b.fdiv(real(1), scale))

    def steps(x: Any) -> Any:
        return b.bitcast(b.fadd(b.fmul(x, inverse), v.type(_ROUNDER)), integers)

    lowest, codes = steps(v.splat(low)), b.bitcast(target, _I8.as_pointer())

    def encode(start: Any, mask: Any) -> None:
        code = b.sub(steps(v.load(v.at(row, start), mask)), lowest)
        code = call_c(b, f"llvm.umin.v{v.lanes}i32", integers, code, integers(255))
        v.store(v.at(codes, start), b.trunc(code, ir.VectorType(_I8, v.lanes)))

    each_vector(v, k, encode)
    zero_point = b.extract_element(b.sub(steps(v.zero), lowest), _I32(0))
    b.store(b.bitcast(zero_point, real), v.at(target, words))
    b.store(scale, v.at(target, words, 1))


_round_input = vector_instruction(_round_row)
_multiply_panel: Any = None  # `routine_for` fills it in.


def _multiply(
    m: int, n: int, k: int, a: Pointer, a_row: int, a_step: int, b: Pointer, ldb: int, form: int,
    c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int,
) -> None:  # fmt: skip
    """On one core, as `gemm.multiply` calls it. A is not transposed, and B is packed."""
    rounded, words = inner_scratch(c), _words(k)
    stride = round_up(words + 2, 16) | 16  # An odd number of the cache's lines spreads over its sets.
    band = min(_BAND, REGION_BYTES // 4 // stride)
    for i in range(0, m, band):
        rows = min(band, m - i)
        for r in range(rows):
            _round_input(rounded + r * stride, a + (i + r) * a_row, k, words)
        for start in range(0, n, _SPAN):
            end = min(start + _SPAN, n)
            for j in range(start, end, WIDTH):
                panel = b + (j // INT8_BLOCK * INT8_BLOCK * ldb + j % INT8_BLOCK)
                _multiply_panel(
                    c + (i * ldc + j), rows, ldc, d + (i * ldd + j if d else 0), ldd, rounded, stride,
                    0, 0, 0, 1, panel, INT8_BLOCK, min(WIDTH, n - j), words,
                )  # fmt: skip
            if epilogue:
                finish_rows(epilogue, c + (i * ldc + start), ldc, rows, end - start)


def routine_for(format: formats.Format) -> Linked:
    kernel = from_template(_multiply, "multiply_int8", _multiply_panel=panel_product(format))
    return Linked(vectorized_by_hand(kernel))


_routine = routine_for(formats.INT8).pointer()


def multiply_int8(
    m: int, n: int, k: int, a: Pointer, weight: Words, c: Pointer, d: Pointer, ldd: int, epilogue: int
) -> None:  # fmt: skip
    """`C (m, n) = A (m, k) @ weight.T + D`, for a dense A and C. The rest is as in `gemm.multiply`."""
    packed = pointer(address_of(weight), c)
    multiply(m, n, k, a, k, False, packed, _words(k) + 2, PACKED, c, n, d, ldd, epilogue, _routine())


def _unpack_lines(target: Pointer, lines: Pointer, scales: Pointer, count: int) -> None:
    """Writes a row of floats for each input, `_SQUARE` apart."""
    for p in range(count):
        for byte in range(4):
            row, line = target + (4 * p + byte) * _SQUARE, lines + p * INT8_BLOCK
            for j in range(INT8_BLOCK):
                row[j] = np.float32(np.int8(line[j] >> 8 * byte)) * scales[j]


@Linked
def add_input_gradient(m: int, n: int, k: int, g: Pointer, weight: Words, d_a: Pointer) -> None:
    """Adds `g (m, n) @ weight` in floats, as if the input had not been rounded."""
    square, words, totals = outer_scratch(g), _words(k), 0
    for start in range(0, n, _SQUARE):
        outputs = min(_SQUARE, n - start)
        for p in range(0, k, _SQUARE):
            inputs = min(_SQUARE, k - p)
            for j in range(0, outputs, INT8_BLOCK):
                block = pointer(address_of(weight), np.int32) + (start + j) * (words + 2)
                scales = pointer(address_of(block + (words + 1) * INT8_BLOCK), g)
                _unpack_lines(square + j, block + p // 4 * INT8_BLOCK, scales, _words(inputs))
            gemm(m, inputs, outputs, g + start, n, False, square, _SQUARE, TRANSPOSED, d_a + p, k, True)
        totals = carry(totals, start // _SQUARE, d_a, m * k)
    finish(totals)
