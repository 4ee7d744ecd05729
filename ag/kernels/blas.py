"""SciPy's BLAS, callable from cached kernels."""

import ctypes
import functools
import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address

from ag.native import jit, machine
from ag.native.entries import CEntry
from ag.native.intrinsics import call_c, instruction
from ag.native.numba_internals import cgutils

_OPENMP = 2  # What `openblas_get_parallel` returns for a build that uses it.


def check_sizes(*sizes: int) -> None:
    """For a planning function whose kernels multiply matrices of these sizes. Most BLAS count with 32 bits."""
    if max(sizes) >= 2**31:
        raise ValueError(f"a matrix can have at most {2**31 - 1} rows or columns, got {max(sizes)}")


@functools.cache
def link() -> None:
    """Kernels call BLAS by these names: an address would be wrong in the next process."""
    for name in ("sgemm", "dgemm"):
        machine.define_symbol(
            f"threadgrad_{name}", get_cython_function_address("scipy.linalg.cython_blas", name)
        )
    machine.define_symbol("threadgrad_openblas_threads", _thread_counter())


def _thread_counter() -> int:
    from scipy.linalg import cython_blas

    library = ctypes.CDLL(cython_blas.__file__)
    for prefix, suffix in itertools.product(("scipy_", ""), ("", "64_", "_64")):  # ILP64 builds add a suffix.
        if parallel := getattr(library, f"{prefix}openblas_get_parallel{suffix}", None):
            # An OpenMP build follows the calling thread's limit, which only OpenMP knows.
            name = (
                "omp_get_max_threads"
                if parallel() == _OPENMP
                else f"{prefix}openblas_get_num_threads{suffix}"
            )
            if hasattr(library, name):
                return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    return jit.load(_none, None, CEntry(()))


def _none() -> int:
    return 0


@instruction(types.int32)
def openblas_threads(builder: Any) -> Any:
    """How many threads OpenBLAS may use just now, or 0 with another BLAS."""
    return call_c(builder, "threadgrad_openblas_threads", ir.IntType(32))


@instruction(types.none)
def fortran_gemm(builder: Any, flip_a: Any, flip_b: Any, *values: Any) -> None:
    """Column-major `gemm(flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)`.

    SciPy's integers have 32 bits, or 64 in an ILP64 build. Sizes are passed as 64, which suits both: they are below
    2**31, and on the little-endian processors that Numba supports the low half comes first.
    """

    def by_reference(value: Any) -> Any:
        return value if value.type.is_pointer else cgutils.alloca_once_value(builder, value)

    letters = [
        builder.select(flip, cgutils.int8_t(ord("T")), cgutils.int8_t(ord("N"))) for flip in (flip_a, flip_b)
    ]
    name = "sgemm" if values[3].type == ir.FloatType() else "dgemm"
    call_c(builder, f"threadgrad_{name}", ir.VoidType(), *map(by_reference, (*letters, *values)))
