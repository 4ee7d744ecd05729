"""The number formats of matrix products, and the instructions that multiply them on this processor.

Tiles see their operands as *words*, each as wide as a float. A word holds one term of a sum, or two in bfloat16, or
four in int8. So one emitter, `gemm_tiles.add_terms`, serves every format.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ag.kernels.vectors import BYTES, Vectors
from ag.native.jit.intrinsics import call_c
from ag.native.jit.numba_internals import CPU_FEATURES

_I8, _I16, _I32 = map(ir.IntType, (8, 16, 32))
_FEATURES = CPU_FEATURES.split(",")


class Format(NamedTuple):
    """`add(v, total, xs, ys)` adds the products of `words` vectors of A and of B to a vector of totals."""

    add: Callable[[Vectors, Any, list[Any], list[Any]], Any]
    rows: int = 6  # Of a tile.
    words: int = 1
    is_int8: bool = False  # Then the totals are int32, and the operands lie as `ag.kernels.int8` says.
    # For bfloat16: rounds two vectors into one of words.
    pair: Callable[[Vectors, Any, Any], Any] | None = None

    def __str__(self) -> str:
        """For the keys of kernels in the cache."""
        return f"{self.add.__name__}_{self.rows}_{self.words}"


def lanes_of(v: Vectors, x: Any, element: Any) -> Any:
    """The same bits, as a vector of other integers."""
    return v.builder.bitcast(x, ir.VectorType(element, BYTES * 8 // element.width))


def _floats(v: Vectors, total: Any, xs: list[Any], ys: list[Any]) -> Any:
    return v.multiply_add(xs[0], ys[0], total)


def _vdpbf16ps(v: Vectors, total: Any, xs: list[Any], ys: list[Any]) -> Any:
    """Two fused multiply-adds, of the high halves first. Denormals count as zero."""
    operands = [lanes_of(v, each, _I32) for each in (*xs, *ys)]
    return call_c(v.builder, "llvm.x86.avx512bf16.dpbf16ps.512", v.type, total, *operands)


def _vcvtne2ps2bf16(v: Vectors, low: Any, high: Any) -> Any:
    """The instruction rounds to the nearest even, and puts all of its second operand before its first."""
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    halves = call_c(v.builder, name, ir.VectorType(_I16, 2 * v.lanes), high, low)
    zipped = [i // 2 + i % 2 * v.lanes for i in range(2 * v.lanes)]
    return v.builder.bitcast(v.shuffle(halves, halves, zipped), v.type)


def _vpdpbusd(v: Vectors, total: Any, xs: list[Any], ys: list[Any]) -> Any:
    """The first factor's bytes are unsigned, and the second's signed."""
    operands = [lanes_of(v, each, _I32) for each in (total, *xs, *ys)]
    name = f"llvm.x86.avx512.vpdpbusd.{BYTES * 8}"
    return v.builder.bitcast(call_c(v.builder, name, operands[0].type, *operands), v.type)


def _vpmaddubsw(v: Vectors, total: Any, xs: list[Any], ys: list[Any]) -> Any:
    """Two words are added in int16 before they are widened, which spares a quarter of the multiplications."""
    b, shorts, total = v.builder, ir.VectorType(_I16, BYTES // 2), lanes_of(v, total, _I32)
    name = "llvm.x86.avx512.{}.512" if BYTES == 64 else "llvm.x86.avx2.{}"
    multiply, widen = ("pmaddubs.w", "pmaddw.d") if BYTES == 64 else ("pmadd.ub.sw", "pmadd.wd")
    pairs = [
        call_c(b, name.format(multiply), shorts, lanes_of(v, x, _I8), lanes_of(v, y, _I8))
        for x, y in zip(xs, ys, strict=True)
    ]
    sums = call_c(b, name.format(widen), total.type, functools.reduce(b.add, pairs), shorts(1))
    return b.bitcast(b.add(total, sums), v.type)


def _shifted_bytes(v: Vectors, total: Any, xs: list[Any], ys: list[Any]) -> Any:
    """The sums of `_vpmaddubsw`, in instructions that every processor has."""
    b, products = v.builder, []
    for x, y in zip(xs, ys, strict=True):
        x, y = lanes_of(v, x, _I16), lanes_of(v, y, _I16)
        eight = x.type(8)
        products.append(b.mul(b.and_(x, x.type(255)), b.ashr(b.shl(y, eight), eight)))
        products.append(b.mul(b.lshr(x, eight), b.ashr(y, eight)))
    halves = lanes_of(v, functools.reduce(b.add, products), _I32)
    sixteen = halves.type(16)
    sums = b.add(b.ashr(b.shl(halves, sixteen), sixteen), b.ashr(halves, sixteen))
    return b.bitcast(b.add(lanes_of(v, total, _I32), sums), v.type)


def _has(wide: str, narrow: str) -> bool:
    """Whether the processor has a feature, which has one name for vectors of 64 bytes and one for 32."""
    return {64: wide, 32: narrow}.get(BYTES) in _FEATURES


FLOATS = Format(_floats)
AVX512_BF16 = Format(_vdpbf16ps, pair=_vcvtne2ps2bf16)
VNNI = Format(_vpdpbusd, is_int8=True)
AVX2_INT8 = Format(_vpmaddubsw, rows=4, words=2, is_int8=True)
PORTABLE_INT8 = Format(_shifted_bytes, rows=2, words=2, is_int8=True)

# Without the instructions, rounding to bfloat16 would only cost time.
BFLOAT16 = AVX512_BF16 if BYTES == 64 and "+avx512bf16" in _FEATURES else None

# All three give the same bits.
INT8 = VNNI if _has("+avx512vnni", "+avxvnni") else AVX2_INT8 if _has("+avx512bw", "+avx2") else PORTABLE_INT8
