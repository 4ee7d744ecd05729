"""Calls into builds of BLAS other than the one in SciPy's wheels."""

import ctypes
from types import SimpleNamespace

import pytest
from llvmlite import binding

from ag.kernels import blas
from ag.kernels.blas import fortran_gemm
from ag.native.builtin import Native


@pytest.mark.parametrize("integer", [ctypes.c_int32, ctypes.c_int64])
def test_sizes_reach_a_blas_with_integers_of_either_width(integer):
    seen = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)
    def dgemm(*arguments):
        seen.extend(integer.from_address(arguments[k]).value for k in (2, 3, 4, 7, 9, 12))

    width = ctypes.sizeof(integer)

    def gemm(m: int, n: int, k: int, x: float):
        fortran_gemm(False, False, m, n, k, 1.0, x, m + 10, x, n + 10, 0.0, x, k + 10)
        return width  # This makes each case a kernel of its own, linked to its own `dgemm`.

    blas.link()
    original = binding.address_of_symbol("threadgrad_dgemm")
    binding.add_symbol("threadgrad_dgemm", ctypes.cast(dgemm, ctypes.c_void_p).value)
    try:
        Native(gemm).call(2**31 - 11, 2, 3, 0.0)
    finally:
        binding.add_symbol("threadgrad_dgemm", original)
    assert seen == [2**31 - 11, 2, 3, 2**31 - 1, 12, 13]


@pytest.mark.parametrize(
    ("parallel", "layer", "counter"),
    [
        ("scipy_openblas_get_parallel64_", 1, "scipy_openblas_get_num_threads64_"),
        ("openblas_get_parallel_64", 1, "openblas_get_num_threads_64"),
        ("openblas_get_parallel", 2, "omp_get_max_threads"),
    ],
)
def test_the_count_of_threads_is_found_in_ilp64_and_openmp_builds(monkeypatch, parallel, layer, counter):
    blas.link()
    count = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)
    library = SimpleNamespace(**{parallel: lambda: layer, counter: count})
    monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(blas._thread_counter())() == 7
