"""Vector and matrix routines for kernels. Matrices are row-major, with a stride between rows."""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from ag.native.intrinsics import Pointer, call_c, plus
from ag.native.jit import c_function
from ag.native.specialize import Placeholder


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


@functools.cache
def _link_gemm(dtype: np.dtype) -> Any:
    """The product is compiled once, and kernels call it by name."""
    from ag.native import blas
    from ag.native.gemm import multiply

    name, floats = f"threadgrad_gemm_{dtype}", types.CPointer(numba.from_dtype(dtype))
    kinds = (types.int64,) * 3 + (floats, types.int64, types.int64) * 3
    blas.link()
    binding.add_symbol(name, c_function(multiply, kinds, dtype))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_c(builder, name, ir.IntType(64), *values)

    signature = types.int64(*kinds)
    return intrinsic(lambda _, m, n, k, a, lda, flip_a, b, ldb, flip_b, c, ldc, add: (signature, generate))


# gemm(m, n, k, a, lda, flip_a, b, ldb, flip_b, c, ldc, add) is `C (m, n) = A (m, k) @ B (k, n)`, or with `add`,
# `C += ...`. Any size may be 0. With `flip_a`, A is stored transposed, as (k, m); likewise B. `lda` is the stride
# of A as stored.
gemm: Any = Placeholder("gemm", _link_gemm)
