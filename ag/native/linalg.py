"""Vector and matrix routines for kernels. Matrices are row-major, with a stride between rows."""

from ag.native.blas import fortran_gemm
from ag.native.intrinsics import Pointer, plus
from ag.native.specialize import out_of_line


def fill(target: Pointer, value: float, n: int) -> None:
    for i in range(n):
        target[i] = value


def copy(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


def add_to(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += source[i]


def add_scaled(target: Pointer, scale: float, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


def dot(a: Pointer, b: Pointer, n: int) -> float:
    total = 0.0
    for i in range(n):
        total = plus(total, a[i] * b[i])
    return total


@out_of_line
def _gemm(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: bool, b: Pointer, ldb: int, flip_b: bool,
    c: Pointer, ldc: int, add: bool
) -> None:  # fmt: skip
    if m > 1 and n > 0 and k > 1:
        # Row-major C = A B is column-major C' = B' A'.
        fortran_gemm(flip_b, flip_a, n, m, k, 1.0, b, ldb, a, lda, 1.0 if add else 0.0, c, ldc)
        return
    # BLAS is several times slower than these loops on a single row and on an outer product.
    a_row, a_step = (1, lda) if flip_a else (lda, 1)
    b_row, b_step = (1, ldb) if flip_b else (ldb, 1)
    for i in range(m):
        left, out = a + i * a_row, c + i * ldc
        if not add:
            fill(out, 0.0, n)
        if b_step == 1:
            for p in range(k):
                add_scaled(out, left[p * a_step], b + p * b_row, n)
        elif a_step == 1:
            for j in range(n):
                out[j] += dot(left, b + j * b_step, k)
        else:
            for j in range(n):
                for p in range(k):
                    out[j] += left[p * a_step] * b[j * b_step + p]


def gemm(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: bool, b: Pointer, ldb: int, flip_b: bool,
    c: Pointer, ldc: int, add: bool
) -> None:  # fmt: skip
    """`C (m, n) = A (m, k) @ B (k, n)`, or `C += ...` with `add`. Any size may be 0.

    With `flip_a`, A is stored transposed, as (k, m); likewise B. `lda` is the stride of A as stored.
    """
    # `+ 0` and `bool` shed literal types, for each of which Numba would compile another copy.
    _gemm(m + 0, n + 0, k + 0, a, lda + 0, bool(flip_a), b, ldb + 0, bool(flip_b), c, ldc + 0, bool(add))
