"""What kernels need and Numba lacks: pointer arithmetic, atomics, C calls and float bit tricks.

These are built from LLVM instructions, and can be called from compiled code only.
"""

import functools
import operator
import platform
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from ag.native.jit import machine
from ag.native.jit.fingerprint import Placeholder, source_digest
from ag.native.jit.numba_internals import cgutils, common_type, make_array
from ag.native.jit.struct_types import emit_field, numba_type
from ag.native.process import PROCESS, Process
from ag.native.structs import Array, Struct

# In a kernel `p[i]` reads or writes, `p + n` moves on by n elements, and a null pointer is false.
Pointer = Any
Words = Annotated[Any, "int64"]  # A pointer to int64.

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Intrinsic(Placeholder):
    """A function for kernels that emits its own instructions: `emit(context, builder, signature, values)`.

    `typer(*types)` gives the types of the result and of the arguments. The cache knows it by `name`, and by the
    source of `module`.
    """

    def __init__(self, name: str, module: str, typer: Callable[..., Any], emit: Callable[..., Any]) -> None:
        def emit_call(context: Any, builder: Any, given: Sequence[Any], values: Sequence[Any]) -> Any:
            returned, *kinds = typer(*given)
            converted = [context.cast(builder, *each) for each in zip(values, given, kinds, strict=True)]
            value = emit(context, builder, returned(*kinds), converted)
            return context.get_dummy_value() if returned is types.none else value

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit_call(context, builder, signature.args[0], cgutils.unpack_tuple(builder, values[0]))

        def declare(context: Any, *given: Any) -> Any:
            kinds = list(map(types.unliteral, given))
            return typer(*kinds)[0](types.StarArgTuple.from_types(kinds)), generate

        @functools.cache
        def declared() -> Any:
            declare.__name__ = name
            function = intrinsic(declare)
            function.emit_call = emit_call  # With this, `lowering` need not pack the arguments into a tuple.
            return function

        super().__init__(lambda dtype: declared())
        self._name, self._module = name, module

    def is_typed(self) -> bool:
        return False

    def describe(self) -> str:
        return f"{self._name}.{source_digest(self._module)}"


def instruction(result: Any, takes: Sequence[Any] | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *values)`. `result` is a type, or a function of the argument types.

    The arguments are converted to the types in `takes`, if it is given.
    """

    def typer(*kinds: Any) -> Any:
        return result if isinstance(result, types.Type) else result(*kinds), *(
            kinds if takes is None else takes
        )

    def define(emit: Callable[..., Any]) -> Any:
        return Intrinsic(
            emit.__name__, emit.__module__, typer, lambda _, builder, __, values: emit(builder, *values)
        )

    return define


def global_symbol(builder: Any, name: str) -> Any:
    """The address that a symbol stands for, as a pointer to int64."""
    return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _I64, name)


def call_c(builder: Any, name: str, returned: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returned, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _first(kind: Any, *others: Any) -> Any:
    return kind


def _alike(kind: Any, other: Any) -> Any:
    if kind != other:
        raise TypeError(f"both arguments must have one type, got {kind} and {other}")
    return kind


def _common(*kinds: Any) -> Any:
    return [common_type(*kinds)] * (1 + len(kinds))


def _extreme(name: str, beats: str) -> Intrinsic:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = signature.return_type
        is_float = isinstance(kind, types.Float)
        compare = (
            builder.fcmp_ordered
            if is_float
            else builder.icmp_signed
            if kind.signed
            else builder.icmp_unsigned
        )
        return functools.reduce(lambda best, x: builder.select(compare(beats, x, best), x, best), values)

    return Intrinsic(name, __name__, _common, emit)


# Numba's own are whole functions, which it would compile for each combination of types.
BUILTINS = {"max": _extreme("max", ">"), "min": _extreme("min", "<")}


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


def _pointer_to(address: Any, element: Any) -> Any:
    return (
        element if isinstance(element, types.CPointer) else types.CPointer(element.dtype),
        types.int64,
        element,
    )


def _emit_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


def _emit_data(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.make_array(signature.args[0])(context, builder, values[0]).data


def _emit_array(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return make_array(context, builder, signature.return_type, values[0], values[1:])


# `pointer(address, real)`: an integer address as a pointer to that type, or to what a pointer points to.
pointer: Any = Intrinsic("pointer", __name__, _pointer_to, _emit_pointer)
# `data_of(array)`: a pointer to its items. Indexing that costs one instruction: no shape, no negative indices.
data_of: Any = Intrinsic("data_of", __name__, lambda array: (types.CPointer(array.dtype), array), _emit_data)
# `array_at(p, n)`: n items as a 1-D array.
array_at: Any = Intrinsic(
    "array_at", __name__, lambda p, n: (types.Array(p.dtype, 1, "C"), p, types.int64), _emit_array
)


@instruction(types.CPointer(types.int64))
def words(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


@functools.cache
def struct_namespace(struct: Any) -> ModuleType:
    """What a kernel sees in place of a struct's class. Numba takes the attributes of a module for constants."""
    kind = numba_type(struct)

    def at(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, _I64.as_pointer())

    def on_stack(builder: Any) -> Any:
        return cgutils.alloca_once(builder, _I64, (struct.SIZE + 7) // 8)

    def of(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(_emit_data(context, builder, signature, values), _I64.as_pointer())

    in_array: Any = Intrinsic("of", __name__, lambda array: (kind, array), of)
    namespace = ModuleType(kind.name)
    vars(namespace).update(
        SIZE=struct.SIZE,
        at=instruction(kind, (types.int64,))(at).resolve(None),
        of=in_array.resolve(None),
        on_stack=instruction(kind, ())(on_stack).resolve(None),
    )
    return namespace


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


@instruction(types.none)
def prefetch_to_write(builder: Any, p: Any) -> None:
    """Also takes the line from the caches of other cores, which a store would otherwise wait for."""
    call_c(builder, "llvm.prefetch.p0", ir.VoidType(), _bytes(builder, p), _I32(1), _I32(3), _I32(1))


# Memory


def _bytes(builder: Any, p: Any) -> Any:
    convert = builder.inttoptr if p.type == _I64 else builder.bitcast
    return convert(p, cgutils.voidptr_t)


@instruction(types.int64)
def stack_words(builder: Any) -> Any:
    """The address of eight words that last until the calling function returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _I64, 8), _I64)


def emit_process_field(builder: Any, name: str) -> Any:
    return builder.load(emit_field(builder, Process, global_symbol(builder, _SYMBOL), name))


def emit_malloc(builder: Any, size: Any) -> Any:
    function = emit_process_field(builder, "malloc")
    return builder.call(builder.inttoptr(function, ir.FunctionType(_I64, [_I64]).as_pointer()), [size])


malloc = instruction(types.int64)(emit_malloc)


@instruction(types.none)
def free(builder: Any, address: Any) -> None:
    call_c(builder, "free", ir.VoidType(), _bytes(builder, address))


@instruction(types.none)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, _bytes(builder, target), _bytes(builder, source), size, 1)


@instruction(types.none)
def zero_bytes(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, _bytes(builder, target), size, 0)


@instruction(types.none, (types.int64, types.int64, types.int32))
def madvise(builder: Any, *values: Any) -> None:
    """The system call. Its result is dropped, since advice may fail."""
    call_c(builder, "madvise", _I32, *values)


class ResourceUsage(Struct):
    """C's `struct rusage`."""

    before: Annotated[Array[int], 11]
    blocks_read: int  # `ru_inblock`.
    after: Annotated[Array[int], 6]


@instruction(types.none, (types.int32, numba_type(ResourceUsage)))
def getrusage(builder: Any, *values: Any) -> None:
    """The system call."""
    call_c(builder, "getrusage", _I32, *values)


@instruction(types.int64, (types.int64,))
def word_at(builder: Any, at: Any) -> Any:
    """The eight bytes at an address that need not be aligned."""
    return builder.load(builder.inttoptr(at, _I64.as_pointer()), align=1)


@instruction(types.boolean, (types.int64, types.int64, types.int64))
def same_bytes(builder: Any, a: Any, b: Any, size: Any) -> Any:
    """Whether the bytes at two addresses are equal."""
    order = call_c(builder, "memcmp", _I32, _bytes(builder, a), _bytes(builder, b), size)
    return builder.icmp_signed("==", order, _I32(0))


# Threads

_SYMBOL = "threadgrad_process"
machine.define_symbol(_SYMBOL, PROCESS.address)


@instruction(numba_type(Process))
def this_process(builder: Any) -> Any:
    """`PROCESS`, for kernels."""
    return global_symbol(builder, _SYMBOL)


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
    """The same number as `process.thread_ident()`."""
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
def times(builder: Any, product: Any, factor: Any) -> Any:
    """`product * factor` in whatever order is fastest, as with `plus`."""
    if isinstance(product.type, ir.IntType):
        return builder.mul(product, factor)
    return builder.fmul(product, factor, flags=("reassoc",))


@instruction(_alike)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """The larger of two floats, or NaN if either is. A loop of these can be vectorised."""
    return call_c(builder, f"llvm.maximum.{a.type.intrinsic_name}", a.type, a, b)


def _whole_number(builder: Any, biased: Any) -> Any:
    """The integer that the last bits of a float hold."""
    word, digits = (_I32, 23) if biased.type == ir.FloatType() else (_I64, 52)
    return builder.sub(builder.bitcast(biased, word), builder.bitcast(biased.type(1.5 * 2**digits), word))


def _power_of_two(builder: Any, n: Any, real: Any) -> Any:
    digits, bias = (23, 127) if real == ir.FloatType() else (52, 1023)
    return builder.bitcast(builder.shl(builder.add(n, n.type(bias)), n.type(digits)), real)


@instruction(lambda biased: biased)
def power_of_two(builder: Any, biased: Any) -> Any:
    """`2**n`, where the last bits of `biased` hold n. The result must be a normal float."""
    return _power_of_two(builder, _whole_number(builder, biased), biased.type)


@instruction(_first)
def times_power_of_two(builder: Any, x: Any, biased: Any) -> Any:
    """`x * power_of_two(biased)`, in two steps, which reach the denormals and infinity."""
    n = _whole_number(builder, biased)
    half = builder.ashr(n, n.type(1))
    for exponent in (half, builder.sub(n, half)):
        x = builder.fmul(x, _power_of_two(builder, exponent, x.type))
    return x


@instruction(_first)
def polynomial(builder: Any, x: Any, coefficients: Any) -> Any:
    """By Horner's rule. The coefficients are a tuple that starts with the constant term."""
    total, *others = reversed(cgutils.unpack_tuple(builder, coefficients))
    for coefficient in others:
        total = call_c(builder, f"llvm.fmuladd.{x.type.intrinsic_name}", x.type, total, x, coefficient)
    return total


@instruction(lambda x: types.UniTuple(x, 2))
def split_exponent(builder: Any, x: Any) -> Any:
    """`(m, n)` with `x = m * 2**n` and m between the square roots of 1/2 and 2, for a normal float."""
    word, digits, root = (
        (_I32, 23, 0x3F3504F3) if x.type == ir.FloatType() else (_I64, 52, 0x3FE6A09E667F3BCD)
    )
    bits = builder.bitcast(x, word)
    n = builder.ashr(builder.sub(bits, word(root)), word(digits))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(n, word(digits))), x.type)
    return cgutils.pack_array(builder, [mantissa, builder.sitofp(builder.trunc(n, _I32), x.type)])


@instruction(_first)
def fused_multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` with one rounding on every processor, even one that needs the C library for it."""
    return call_c(builder, f"llvm.fma.{x.type.intrinsic_name}", x.type, x, y, z)


def _control_register(builder: Any, access: str, value: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, value)
    if _X86:
        call_c(builder, f"llvm.x86.sse.{access}mxcsr", ir.VoidType(), _bytes(builder, slot))
    return builder.load(slot)


@instruction(types.int32)
def float_mode(builder: Any) -> Any:
    """How this thread treats denormals. Only x86 is slow on them, so elsewhere the mode is left alone."""
    return _control_register(builder, "st", _I32(0))


@instruction(types.none, (types.int32,))
def set_float_mode(builder: Any, mode: Any) -> None:
    _control_register(builder, "ld", mode)


def flush_denormals() -> int:
    """Rounds denormal results to zero in this thread, and returns the mode from before."""
    mode = float_mode()
    set_float_mode(mode | 0x8000)
    return mode
