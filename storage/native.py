"""The machine operations that kernels need and Numba lacks."""

import functools
from collections.abc import Callable
from typing import Any

from storage.jit import kernel


class _Intrinsic:
    """Like `numba.extending.intrinsic`, but imports Numba only when a kernel is compiled."""

    def __init__(self, declare: Callable[..., Any]) -> None:
        self._declare = declare

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self._declare.__name__} can only be called from a kernel")

    @functools.cached_property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target
        from numba.extending import intrinsic

        self._declared = intrinsic(self._declare)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._declared)


def _as_pointer(builder: Any, address: Any) -> Any:
    from llvmlite import ir

    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@_Intrinsic
def flat(typing: Any, array: Any) -> Any:
    """A pointer to a C array's items. Indexing it costs one instruction: no shape, no negative indices."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return (types.CPointer(array.dtype)(array), generate) if array.layout == "C" else None


@_Intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], context.get_value_type(types.int64))

    return types.int64(pointer), generate


@_Intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [_as_pointer(builder, address) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@_Intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a cache line. Any address is allowed."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, int32 = _as_pointer(builder, arguments[0]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])  # for reading, keep close, data
        return context.get_dummy_value()

    return types.void(types.int64), generate


@_Intrinsic
def madvise(typing: Any, address: Any, size: Any, advice: Any) -> Any:
    """The system call. Its result is dropped, since advice may fail."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "madvise"), arguments)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int32), generate


# Kernels that allocate nothing need no reference counts, which would cost more than their work.
bare_kernel = kernel(_nrt=False, no_cfunc_wrapper=True)
helper = kernel(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)
