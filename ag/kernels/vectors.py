"""Whole vector registers, for the few loops that a compiler does not vectorise well by itself."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ag.native.jit.fingerprint import Placeholder
from ag.native.jit.intrinsics import call_c, instruction
from ag.native.jit.numba_internals import CPU_FEATURES, cgutils

_I32, _I64 = ir.IntType(32), ir.IntType(64)

BYTES = 64 if "+avx512f" in CPU_FEATURES else 32 if "+avx" in CPU_FEATURES else 16
REGISTERS = 32 if BYTES == 64 or "+neon" in CPU_FEATURES else 16
LANES: Any = Placeholder(lambda dtype: BYTES // dtype.itemsize)  # The floats in a vector.


class Vectors:
    """Emits instructions on whole registers of the floats that `like` points to."""

    def __init__(self, builder: Any, like: Any) -> None:
        self.builder, self.element = builder, like.type.pointee
        self.lanes = BYTES // (4 if self.element == ir.FloatType() else 8)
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

    def store_first(self, n: Any, pairs: list[tuple[Any, Any]]) -> None:
        """Stores up to n lanes of each vector at its pointer. Whole ones take no mask, which is slow on AMD."""
        with self.builder.if_else(self.builder.icmp_signed("<", n, _I64(self.lanes))) as branches:
            for branch, is_partial in zip(branches, (True, False), strict=True):
                with branch:
                    mask = self.first(n) if is_partial else None
                    for p, x in pairs:
                        self.store(p, x, mask)

    def accumulators(self, rows: int, columns: int) -> list[list[Any]]:
        return [
            [cgutils.alloca_once_value(self.builder, self.zero) for _ in range(columns)] for _ in range(rows)
        ]

    def multiply_add(self, x: Any, y: Any, z: Any) -> Any:
        return call_c(self.builder, f"llvm.fmuladd.{self._suffix(x)}", self.type, x, y, z)

    def add_products(self, totals: list[Any], x: Any, ys: list[Any]) -> None:
        for total, y in zip(totals, ys, strict=True):
            self.builder.store(self.multiply_add(x, y, self.builder.load(total)), total)

    def fold(self, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """One vector's lanes, combined by halves into one number."""
        while (half := x.type.count // 2) > 0:
            x = combine(*(self.shuffle(x, x, list(range(i, i + half))) for i in (0, half)))
        return self.builder.extract_element(x, _I32(0))

    def total(self, x: Any) -> Any:
        """The sum of one vector's lanes."""
        return self.fold(x, self.builder.fadd)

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


def each_vector(v: Vectors, n: Any, emit: Callable[[Any, Any], None]) -> None:
    """Emits `emit(start, mask)` for the whole vectors of a row, and for what is left."""
    b = v.builder
    whole = b.and_(n, n.type(-v.lanes))
    with cgutils.for_range_slice(b, n.type(0), whole, n.type(v.lanes)) as (start, _):
        emit(start, None)
    with b.if_then(b.icmp_signed("<", whole, n)):
        emit(whole, v.first(b.sub(n, whole)))


TILE = 8


@instruction(types.none)
def transpose_tile(builder: Any, target: Any, pitch: Any, source: Any, stride: Any, adds: Any) -> None:
    """Sets `target[i * pitch + j]` to `source[j * stride + i]`, or adds that, for i and j below `TILE`.

    The elements may be of any type, but only floats are added.
    """
    v, row = Vectors(builder, source), ir.VectorType(source.type.pointee, TILE)
    targets, sources = (
        [builder.bitcast(p, row.as_pointer()) for p in v.rows(*side, TILE)]
        for side in ((target, pitch), (source, stride))
    )
    xs = [builder.load(p, align=1) for p in sources]
    for bit in (1, 2, 4):  # Each round swaps one bit of the row's number with that bit of the column's.
        low = [j - bit + TILE if j & bit else j for j in range(TILE)]
        xs = [v.shuffle(xs[i & ~bit], xs[i | bit], [j + (i & bit) for j in low]) for i in range(TILE)]
    for p, x in zip(targets, xs, strict=True):
        if not isinstance(row.element, ir.IntType):
            with builder.if_else(adds) as (adding, setting):
                with adding:
                    builder.store(builder.fadd(builder.load(p, align=1), x), p, align=1)
                with setting:
                    builder.store(x, p, align=1)
        else:
            builder.store(x, p, align=1)


def vector_instruction(emit: Callable[..., None], *variant: object) -> Any:
    """An intrinsic of `emit(vectors, *variant, *values)`, whose first value points to floats."""

    def bound(builder: Any, *values: Any) -> None:
        emit(Vectors(builder, values[0]), *variant, *values)

    bound.__name__, bound.__module__ = "_".join(map(str, (emit.__name__, *variant))), emit.__module__
    return instruction(types.none)(bound)
