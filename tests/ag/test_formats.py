"""Each format's tiles against a NumPy model of its rounding.

An instruction that this processor may lack is replaced by a plain emulation, written from Intel's description of it.
Where the processor has it, the real one runs too.
"""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import ir

from ag.kernels import formats, int8
from ag.kernels.formats import lanes_of
from ag.kernels.gemm import PACKED, multiply
from ag.native.jit.builtin import Native
from ag.native.jit.fingerprint import source_digest
from ag.native.jit.intrinsics import pointer
from ag.native.jit.specialize import real
from ag.native.memory import address

I32, FLOAT32 = ir.IntType(32), np.dtype(np.float32)
SIZES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 16, 17, 31, 48, 64, 65, 97, 130, 257, 300]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 processors")


def emulated(format, add, **others):
    add.__name__ += source_digest(__name__)  # The name is part of the kernel's key in the cache.
    return format._replace(add=add, **others)


def flushed(v, x):
    """Denormals become zeros of the same sign."""
    b, bits = v.builder, lanes_of(v, x, I32)
    is_tiny = b.icmp_signed("==", b.and_(bits, bits.type(0x7F800000)), bits.type(0))
    return b.bitcast(b.select(is_tiny, b.and_(bits, bits.type(-(2**31))), bits), v.type)


def vdpbf16ps(v, total, xs, ys):
    b, words = v.builder, [lanes_of(v, each, I32) for each in (*xs, *ys)]
    for halves in ([b.and_(z, z.type(-65536)) for z in words], [b.shl(z, z.type(16)) for z in words]):
        total = flushed(v, v.multiply_add(*(flushed(v, each) for each in (*halves, total))))
    return total


def vcvtne2ps2bf16(v, low, high):
    b, halves = v.builder, []
    for x in (low, high):
        bits = lanes_of(v, flushed(v, x), I32)
        odd = b.and_(b.lshr(bits, bits.type(16)), bits.type(1))
        nearest, quiet = b.add(bits, b.add(odd, bits.type(0x7FFF))), b.or_(bits, bits.type(1 << 22))
        halves.append(b.lshr(b.select(b.fcmp_unordered("uno", x, x), quiet, nearest), bits.type(16)))
    return b.bitcast(b.or_(halves[0], b.shl(halves[1], bits.type(16))), v.type)


BFLOAT16 = formats.BFLOAT16 or emulated(formats.AVX512_BF16, vdpbf16ps, pair=vcvtne2ps2bf16)


def vpdpbusd(v, total, xs, ys):
    b = v.builder
    total, x, y = (lanes_of(v, each, I32) for each in (total, *xs, *ys))
    for shift in (24, 16, 8, 0):
        unsigned, signed = (
            extend(b.shl(z, z.type(shift)), z.type(24)) for extend, z in ((b.lshr, x), (b.ashr, y))
        )
        total = b.add(total, b.mul(unsigned, signed))
    return b.bitcast(total, v.type)


INT8_FORMATS = {
    "this processor's": formats.INT8,
    "portable": formats.PORTABLE_INT8,
    "emulated VNNI": emulated(formats.VNNI, vpdpbusd),
}


def round_weight(w):
    """The codes and scales: no four weights that share an int16 exceed 126 steps, counting one sign."""
    n, k = w.shape
    groups = np.pad(w, ((0, 0), (0, -k % 8))).reshape(n, (k + 7) // 8, 2, 2, 2) / np.float32(126)
    sums = [np.maximum(sign * groups, 0).sum(4).sum(2).max((1, 2), initial=2.0**-126) for sign in (1, -1)]
    scales = np.maximum(*sums)[:, None]
    return np.rint(w / scales).astype(np.int64), scales


def int8_model(x, w, bias=None):
    codes, scales = round_weight(w)
    finite = np.isfinite(x).all(-1, keepdims=True)
    x = np.where(finite, x, 0)
    high, low = x.max(-1, keepdims=True, initial=0), x.min(-1, keepdims=True, initial=0)
    step = np.maximum(high / 255 - low / 255, np.float32(2.0**-126))
    steps = np.minimum(np.rint(x * (1 / step)), np.rint(low * (1 / step)) + 255).astype(np.int64)
    with np.errstate(over="ignore"):
        y = np.where(finite, (steps @ codes.T).astype(np.float32) * scales.T * step, np.nan)
    return y if bias is None else y + bias


def awkward(rng, m, k):
    """Rows with outliers, zeros, one sign, extreme sizes, NaN and infinity."""
    x = rng.standard_normal((m, k)).astype(np.float32)
    for row in x if k else ():
        kind = rng.integers(16)
        if kind < 5:
            row[rng.integers(k)] = (1e4, np.nan, -np.nan, np.inf, -np.inf)[kind]
        elif kind < 11:
            row[:] = (0 * row, abs(row), -abs(row), row * 1e-41, row * 1e-30, np.sign(row) * 3e38)[kind - 5]
    return x


@Native
def _multiply(m: int, n: int, k: int, a: int, b: int, ldb: int, c: int, routine: int) -> None:
    left, right, target = pointer(a, real), pointer(b, real), pointer(c, real)
    multiply(m, n, k, left, k, False, right, ldb, PACKED, target, n, pointer(0, real), 0, 0, routine)


def int8_product(routine, x, w):
    packed, y = int8.pack_weight(w), np.full((len(x) + 1, len(w)), 7, np.float32)
    _multiply[FLOAT32](len(x), *w.shape, address(x), address(packed), packed.shape[1], address(y), routine)
    assert (y[-1] == 7).all()
    return y[:-1]


def check_int8(format):
    rng, routine = np.random.default_rng(0), int8.routine_for(format).address(FLOAT32)
    for m, n, k in [*rng.choice(SIZES, (200, 3)), (200, 300, 520), (20, 17, 40_000)]:
        x, w = awkward(rng, m, k), np.nan_to_num(awkward(rng, n, k), nan=0, posinf=9, neginf=-9)
        np.testing.assert_array_equal(int8_product(routine, x, w), int8_model(x, w))

    # The largest inputs meet the largest weights in every pattern of signs, also in the longest sum.
    signs = (np.arange(256)[:, None] >> np.arange(8) & 1) * 2 - 1
    for w in (signs, np.maximum(signs, 0), np.minimum(signs, 0), np.tile(signs[[0, -1]], 8192)):
        w, x = (
            w.astype(np.float32),
            np.ones((7, w.shape[1]), np.float32) * [[1], [-1], [1], [1], [2], [1], [1]],
        )
        y = int8_product(routine, x := x.astype(np.float32), w)
        np.testing.assert_array_equal(y, int8_model(x, w))
        np.testing.assert_allclose(y, x @ w.T, rtol=0.02, atol=0.1)


@pytest.mark.parametrize("name", INT8_FORMATS)
def test_int8_tiles_give_the_bits_of_the_model_and_never_saturate(name):
    check_int8(INT8_FORMATS[name])


def run_for(processor, features, program, **more):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", f"from tests.ag.test_formats import *; {program}"]
    return subprocess.run(
        command, env=os.environ | target | more, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@on_x86
def test_int8_with_16_byte_vectors():
    run_for("x86-64", "+sse2", "check_int8(formats.INT8)")


def print_assembly(format):
    """Of one step of a tile. Nothing runs, so the target may be any processor."""
    from llvmlite import binding

    from ag.kernels.gemm_tiles import add_terms
    from ag.kernels.vectors import Vectors
    from ag.native.jit import machine

    function = ir.Function(
        ir.Module(), ir.FunctionType(ir.VoidType(), [ir.FloatType().as_pointer()] * 3), "step"
    )
    (c, a, b), builder = function.args, ir.IRBuilder(function.append_basic_block())
    v = Vectors(builder, c)
    totals, words = v.accumulators(1, 1), range(format.words)
    add_terms(
        v, format, totals, [[v.at(a, p) for p in words]], [[v.load(v.at(b, p * v.lanes)) for p in words]]
    )
    v.store(c, builder.load(totals[0][0]))
    if format.pair:
        v.store(a, format.pair(v, v.load(a), v.load(b)))
    builder.ret_void()
    print(machine._jit()[0].emit_assembly(binding.parse_assembly(str(function.module))))


AVX2 = "+sse2,+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"


@on_x86
@pytest.mark.parametrize(
    ("processor", "features", "expected"),
    [
        ("znver3", AVX2, ["vpmaddubsw.*ymm"]),
        ("alderlake", f"{AVX2},+avxvnni", [r"\{vex\}\s+vpdpbusd.*ymm"]),
        ("skylake-avx512", AVX512, ["vpmaddubsw.*zmm"]),
        (
            "znver4",
            f"{AVX512},+avx512vnni,+avx512bf16",
            ["vpdpbusd.*zmm", "vdpbf16ps.*zmm", "vcvtne2ps2bf16.*zmm"],
        ),
    ],
    ids=["AVX2", "AVX-VNNI", "AVX-512", "VNNI and bfloat16"],
)
def test_each_processor_gets_its_instruction(processor, features, expected):
    assembly = run_for(
        processor, features, "[print_assembly(x) for x in (formats.INT8, formats.BFLOAT16) if x]"
    )
    assert [pattern for pattern in expected if not re.search(pattern, assembly)] == []
