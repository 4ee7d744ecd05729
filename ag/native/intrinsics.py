"""What kernels need and Numba lacks: pointer arithmetic, atomics, C calls and float bit tricks.

These are built from LLVM instructions, and can be called from compiled code only.
"""

import ctypes
import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from ag.native import process

# In a kernel `p[i]` reads or writes, `p + n` moves on by n elements, and a null pointer is false.
Pointer = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *values)`. `result` is a type, or a function of the argument types."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *arguments: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in arguments]
            returned = result if isinstance(result, types.Type) else result(*kinds)

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if returned is types.none else value

            return returned(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def call_c(builder: Any, name: str, returned: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returned, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _first(kind: Any, *others: Any) -> Any:
    return kind


def _alike(kind: Any, other: Any) -> Any:
    if kind != other:
        raise TypeError(f"both arguments must have one type, got {kind} and {other}")
    return kind


# Pointers


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda p, n: p if isinstance(p, types.CPointer) and isinstance(n, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@type_callable(bool)
def _type_truth(context: Any) -> Any:
    return lambda p: types.boolean if isinstance(p, types.CPointer) else None


@lower_builtin(bool, types.CPointer)
def _truth(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@intrinsic
def pointer(context: Any, address: Any, element: Any) -> Any:
    """`pointer(address, real)`: an integer address as a pointer to that type, or to what a pointer points to."""
    result = element if isinstance(element, types.CPointer) else types.CPointer(element.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, element), generate


@instruction(types.CPointer(types.int64))
def words(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


@instruction(types.int64)
def address_of(builder: Any, p: Any) -> Any:
    return builder.ptrtoint(p, _I64)


@instruction(types.int64)
def call(builder: Any, address: Any, *values: Any) -> Any:
    """Calls the C function at an address. It returns an int64."""
    kind = ir.FunctionType(_I64, [value.type for value in values])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@instruction(types.none)
def prefetch(builder: Any, p: Any) -> None:
    call_c(builder, "llvm.prefetch.p0", ir.VoidType(), _bytes(builder, p), _I32(0), _I32(3), _I32(1))


# Memory


def _bytes(builder: Any, p: Any) -> Any:
    convert = builder.inttoptr if p.type == _I64 else builder.bitcast
    return convert(p, cgutils.voidptr_t)


@instruction(types.int64)
def malloc(builder: Any, size: Any) -> Any:
    return builder.ptrtoint(call_c(builder, "malloc", cgutils.voidptr_t, size), _I64)


@instruction(types.none)
def free(builder: Any, address: Any) -> None:
    call_c(builder, "free", ir.VoidType(), _bytes(builder, address))


@instruction(types.none)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, _bytes(builder, target), _bytes(builder, source), size, 1)


@instruction(types.none)
def zero_bytes(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, _bytes(builder, target), size, 0)


# Threads

_SYMBOL = "threadgrad_process_words"
binding.add_symbol(_SYMBOL, ctypes.addressof(process.WORDS))


@instruction(types.CPointer(types.int64))
def process_words(builder: Any) -> Any:
    """The words that `process` describes."""
    return builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(builder.module, _I64, _SYMBOL)


@instruction(types.int64)
def atomic_load(builder: Any, p: Any) -> Any:
    return builder.load_atomic(p, "acquire", 8)


@instruction(types.none)
def atomic_store(builder: Any, p: Any, value: Any) -> None:
    builder.store_atomic(value, p, "release", 8)


@instruction(types.int64)
def atomic_add(builder: Any, p: Any, value: Any) -> Any:
    """Returns the value from before."""
    return builder.atomic_rmw("add", p, value, "acq_rel")


@instruction(types.boolean)
def compare_and_swap(builder: Any, p: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(p, expected, value, "acq_rel", "acquire"), 1)


@instruction(types.int64)
def thread_id(builder: Any) -> Any:
    """The same number as `threading.get_ident()`."""
    return call_c(builder, "PyThread_get_thread_ident", _I64)


@instruction(types.none)
def spin(builder: Any) -> None:
    if _X86:
        call_c(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.none)
def yield_core(builder: Any) -> None:
    call_c(builder, "sched_yield", _I32)


@instruction(types.none)
def sleep(builder: Any, microseconds: Any) -> None:
    call_c(builder, "usleep", _I32, builder.trunc(microseconds, _I32))


# Floats


@instruction(_alike)
def plus(builder: Any, total: Any, term: Any) -> Any:
    """`total + term` in whatever order is fastest, so that a loop that sums can be vectorised.

    Nothing else is reordered: `x - largest - log_sum` keeps its precision.
    """
    if isinstance(total.type, ir.IntType):
        return builder.add(total, term)
    return builder.fadd(total, term, flags=("reassoc", "contract", "nsz"))


@instruction(_alike)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """The larger of two floats, or NaN if either is. A loop of these can be vectorised."""
    return call_c(builder, f"llvm.maximum.{a.type.intrinsic_name}", a.type, a, b)


@instruction(_first)
def times_power_of_two(builder: Any, x: Any, biased: Any) -> Any:
    """float32 `x * 2**n`, given `biased = n + 1.5 * 2**23`. Two steps reach the denormals and infinity."""
    if x.type != ir.FloatType():
        return x  # Typed but never run: float64 kernels use the C library.
    n = builder.sub(builder.bitcast(biased, _I32), _I32(0x4B400000))
    half = builder.ashr(n, _I32(1))
    for exponent in (half, builder.sub(n, half)):
        x = builder.fmul(x, builder.bitcast(builder.shl(builder.add(exponent, _I32(127)), _I32(23)), x.type))
    return x


@instruction(lambda x: types.UniTuple(x, 2))
def split_exponent(builder: Any, x: Any) -> Any:
    """`(m, n)` with `x = m * 2**n` and m between the square roots of 1/2 and 2, for a normal float32."""
    if x.type != ir.FloatType():
        return cgutils.pack_array(builder, [x, x])
    bits = builder.bitcast(x, _I32)
    n = builder.ashr(builder.sub(bits, _I32(0x3F3504F3)), _I32(23))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(n, _I32(23))), x.type)
    return cgutils.pack_array(builder, [mantissa, builder.sitofp(n, x.type)])


def _float_mode(builder: Any, access: str, value: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, value)
    call_c(builder, f"llvm.x86.sse.{access}mxcsr", ir.VoidType(), _bytes(builder, slot))
    return builder.load(slot)


@instruction(types.int32)
def flush_denormals(builder: Any) -> Any:
    """Rounds denormal results to zero in this thread, and returns the mode for `restore_denormals`.

    Only x86 is slow on denormals, so elsewhere this does nothing.
    """
    if not _X86:
        return _I32(0)
    mode = _float_mode(builder, "st", _I32(0))
    _float_mode(builder, "ld", builder.or_(mode, _I32(0x8000)))
    return mode


@instruction(types.none)
def restore_denormals(builder: Any, mode: Any) -> None:
    if _X86:
        _float_mode(builder, "ld", mode)
