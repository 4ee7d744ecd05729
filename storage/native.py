"""The two machine operations that kernels need and Numba lacks. Both take raw addresses."""

import functools
from collections.abc import Callable
from typing import Any

from storage.jit import kernel


class _Intrinsic:
    """Generates LLVM code inside a kernel. Like `@kernel`, it imports Numba only when it is needed."""

    def __init__(self, generate: Callable[..., None]) -> None:
        self._generate = generate

    def __call__(self, *arguments: Any) -> None:
        raise TypeError(f"{self._generate.__name__} can only be called from a kernel")

    @functools.cached_property
    def _numba_type_(self) -> Any:
        from numba import types
        from numba.core.registry import cpu_target
        from numba.extending import intrinsic

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            self._generate(builder, *builder_values(builder, arguments[0]))
            return context.get_dummy_value()

        def builder_values(builder: Any, packed: Any) -> list[Any]:
            return [builder.extract_value(packed, i) for i in range(len(packed.type))]

        def declare(context: Any, *arguments: Any) -> Any:
            return types.void(types.StarArgTuple([types.int64] * len(arguments))), generate

        self._declared = intrinsic(declare)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._declared)


def _pointer(builder: Any, address: Any) -> Any:
    from llvmlite import ir

    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@_Intrinsic
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    from numba.core import cgutils

    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), size, 1)


@_Intrinsic
def prefetch(builder: Any, address: Any) -> None:
    from llvmlite import ir
    from numba.core import cgutils

    pointer, int32 = _pointer(builder, address), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [pointer, int32(0), int32(3), int32(1)])  # for reading, keep close, data


# Kernels that allocate nothing need no reference counts, which would cost more than their work.
bare_kernel = kernel(_nrt=False, no_cfunc_wrapper=True)
helper = kernel(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)
