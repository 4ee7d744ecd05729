"""Matrix products whose rows lie at offsets from a table, computed in tiles of vector registers.

With a table of offsets, a convolution is a product with the image itself, and no patch is ever copied.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

from ag.native.intrinsics import Pointer, call_c, instruction
from ag.native.specialize import SINGLE, out_of_line

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
_ROWS = 4 if _BYTES == 32 or ("+sse2" in _FEATURES and _BYTES == 16) else 8  # For 16 or 32 registers.
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]

BLOCK = 16  # A multiple of every vector's length. Buffers are padded to it.


class Vectors:
    """Emits instructions on whole registers of the floats that `like` points to."""

    def __init__(self, builder: Any, like: Any) -> None:
        self.builder, self.element = builder, like.type.pointee
        self.lanes = _BYTES // (4 if self.element == ir.FloatType() else 8)
        self.type = ir.VectorType(self.element, self.lanes)
        self.zero = ir.Constant(self.type, None)

    def at(self, p: Any, *offsets: Any) -> Any:
        for offset in offsets:
            p = self.builder.gep(p, [_I64(offset) if isinstance(offset, int) else offset])
        return p

    def rows(self, p: Any, stride: Any, count: int) -> list[Any]:
        return [self.at(p, self.builder.mul(stride, _I64(i))) for i in range(count)]

    def splat(self, x: Any) -> Any:
        blank = ir.Constant(ir.VectorType(x.type, self.lanes), None)
        return self.shuffle(self.builder.insert_element(blank, x, _I32(0)), blank, [0] * self.lanes)

    def counting(self, step: int = 1) -> Any:
        return ir.Constant(ir.VectorType(_I32, self.lanes), list(range(0, self.lanes * step, step)))

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))

    def first(self, n: Any) -> Any:
        """A mask of the first n lanes."""
        b = self.builder
        n = b.select(b.icmp_signed("<", n, _I64(self.lanes)), n, _I64(self.lanes))
        return b.icmp_signed("<", self.counting(), self.splat(b.trunc(n, _I32)))

    def load(self, p: Any, mask: Any = None) -> Any:
        p = self.builder.bitcast(p, self.type.as_pointer())
        if mask is None:
            return self.builder.load(p, align=1)
        name = f"llvm.masked.load.{self._suffix(self.zero)}.p0"
        return call_c(self.builder, name, self.type, p, _I32(1), mask, self.zero)

    def store(self, p: Any, x: Any, mask: Any = None) -> None:
        p = self.builder.bitcast(p, x.type.as_pointer())
        if mask is None:
            self.builder.store(x, p, align=1)
        else:
            call_c(
                self.builder, f"llvm.masked.store.{self._suffix(x)}.p0", ir.VoidType(), x, p, _I32(1), mask
            )

    def accumulators(self, rows: int, columns: int) -> list[list[Any]]:
        return [
            [cgutils.alloca_once_value(self.builder, self.zero) for _ in range(columns)] for _ in range(rows)
        ]

    def add_products(self, totals: list[Any], x: Any, ys: list[Any]) -> None:
        b, name = self.builder, f"llvm.fmuladd.{self._suffix(x)}"
        for total, y in zip(totals, ys, strict=True):
            b.store(call_c(b, name, self.type, x, y, b.load(total)), total)

    def sums(self, xs: list[Any]) -> list[Any]:
        """The sum of each vector's lanes. Pairs are folded together, which halves the work at every level."""
        count, width, every = len(xs), self.lanes, range(2 * self.lanes)
        while width > 1:
            width //= 2
            halves = [[i for i in every if i // width % 2 == half] for half in (0, 1)]
            xs = [
                self.builder.fadd(*(self.shuffle(x, y, half) for half in halves))
                for x, y in zip(xs[::2], [*xs[1::2], self.zero], strict=False)
            ]
        return [self.builder.extract_element(xs[i // self.lanes], _I32(i % self.lanes)) for i in range(count)]

    def _suffix(self, x: Any) -> str:
        return f"v{self.lanes}{x.type.element.intrinsic_name}"


def vector_instruction(emit: Callable[..., None], *variant: int) -> Any:
    """An intrinsic of `emit(vectors, *variant, *values)`, whose first value points to floats."""

    def bound(builder: Any, *values: Any) -> None:
        emit(Vectors(builder, values[0]), *variant, *values)

    # The kernel cache knows an intrinsic by its name alone.
    source = hashlib.sha256(Path(emit.__code__.co_filename).read_bytes()).hexdigest()[:8]
    bound.__name__ = "_".join(map(str, (emit.__name__, *variant, _VERSION, source)))
    return instruction(types.none)(bound)


def _product_tile(
    v: Vectors, rows: int, vectors: int, c: Any, ldc: Any, a: Any, lda: Any, b: Any, terms: Any, k: Any
) -> None:
    builder, totals, left = v.builder, v.accumulators(rows, vectors), v.rows(a, lda, rows)
    with cgutils.for_range(builder, k) as loop:
        in_a, in_b = (builder.load(v.at(terms, loop.index, loop.index, side)) for side in (0, 1))
        right = [v.load(v.at(b, in_b, j * v.lanes)) for j in range(vectors)]
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.splat(builder.load(v.at(start, in_a))), right)
    for row, start in zip(totals, v.rows(c, ldc, rows), strict=True):
        for j, total in enumerate(row):
            v.store(v.at(start, j * v.lanes), builder.load(total))


def _dot_tile(
    v: Vectors, rows: int, columns: int, a: Any, lda: Any, c: Any, ldc: Any, b: Any, terms: Any, n: Any
) -> None:
    builder, totals, left = v.builder, v.accumulators(rows, columns), v.rows(c, ldc, rows)
    starts = [v.at(b, builder.load(v.at(terms, 2 * j + 1))) for j in range(columns)]
    with cgutils.for_range_slice(builder, _I64(0), n, _I64(v.lanes)) as (q, _):
        right = [v.load(v.at(start, q)) for start in starts]
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.load(v.at(start, q)), right)
    places = [builder.load(v.at(terms, 2 * j)) for j in range(columns)]
    targets = [v.at(start, place) for start in v.rows(a, lda, rows) for place in places]
    for target, total in zip(targets, v.sums([builder.load(x) for row in totals for x in row]), strict=True):
        builder.store(builder.fadd(builder.load(target), total), target)


def _move(v: Vectors, add: int, target: Any, source: Any, n: Any, *shift: Any) -> None:
    builder = v.builder
    with cgutils.for_range_slice(builder, _I64(0), n, _I64(v.lanes)) as (i, _):
        mask = v.first(builder.sub(n, i))
        other = v.load(v.at(target, i), mask) if add else v.splat(*shift)
        v.store(v.at(target, i), builder.fadd(v.load(v.at(source, i), mask), other), mask)


# For runs of a few vectors, where a compiler's loop would spend its time on the remainder.
copy_run = vector_instruction(_move, 0)  # (target, source, n, shift): target = source + shift
add_run = vector_instruction(_move, 1)  # (target, source, n): target += source

_SHAPES = ((_ROWS, 3), (_ROWS, 1), (1, 3), (1, 1))
_product_full, _product_tall, _product_flat, _product_least = (
    vector_instruction(_product_tile, *shape) for shape in _SHAPES
)
_dot_full, _dot_tall, _dot_flat, _dot_least = (vector_instruction(_dot_tile, *shape) for shape in _SHAPES)


@out_of_line
def product(
    m: int, n: int, k: int, c: Pointer, ldc: int, a: Pointer, lda: int, b: Pointer, terms: Pointer
) -> None:
    """`c[i * ldc + q] = sum(a[i * lda + s] * b[t + q])` over the k pairs (s, t) in `terms`.

    i is below m, and q below n, which is a multiple of BLOCK.
    """
    q, lanes, whole = 0, _BYTES // (4 if SINGLE else 8), m - m % _ROWS
    while q < n:
        full = q + 3 * lanes <= n
        for i in range(0, whole, _ROWS):
            if full:
                _product_full(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
            else:
                _product_tall(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
        for i in range(whole, m):
            if full:
                _product_flat(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
            else:
                _product_least(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
        q += 3 * lanes if full else lanes


@out_of_line
def product_gradient(
    m: int, n: int, k: int, d_c: Pointer, ldc: int, d_a: Pointer, lda: int, b: Pointer, terms: Pointer
) -> None:
    """Adds the gradient of `a` in `product` to `d_a`."""
    pieces = (n + 1023) // 1024  # The rows of a tile stay in the first cache, and each sum stays short.
    piece = (n // BLOCK + pieces - 1) // pieces * BLOCK
    for q in range(0, n, piece):
        i, length = 0, min(piece, n - q)
        while i < m:
            tall, target, g = i + _ROWS <= m, d_a + i * lda, d_c + (i * ldc + q)
            for p in range(0, k - 2, 3):
                if tall:
                    _dot_full(target, lda, g, ldc, b + q, terms + 2 * p, length)
                else:
                    _dot_flat(target, lda, g, ldc, b + q, terms + 2 * p, length)
            for p in range(k - k % 3, k):
                if tall:
                    _dot_tall(target, lda, g, ldc, b + q, terms + 2 * p, length)
                else:
                    _dot_least(target, lda, g, ldc, b + q, terms + 2 * p, length)
            i += _ROWS if tall else 1
