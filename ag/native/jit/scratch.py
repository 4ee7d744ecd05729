"""Each thread's scratch memory, for the panels and blocks that are too large for a stack of 128 KiB.

A kernel cannot fail, so a thread gets the memory as it first enters native code, and keeps it until it ends. Pages
that it never uses cost nothing. There are two regions, since a kernel with blocks of its own may call a product.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ag.native.jit.intrinsics import call_c, emit_malloc, emit_process_field, instruction
from ag.native.jit.numba_internals import cgutils
from ag.native.memory import ALIGNMENT

REGION_BYTES = 512 << 10

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _key(builder: Any) -> Any:
    return emit_process_field(builder, "scratch_key")


def _block(builder: Any) -> Any:
    block = call_c(builder, "pthread_getspecific", cgutils.voidptr_t, _key(builder))
    block.callee.return_value.add_attribute("noalias")  # So loops over it need no tests for overlap.
    return block


def emit_reserve(builder: Any) -> Any:
    """Gives the thread its memory if it has none. The result is false if there is not enough."""
    with builder.if_then(cgutils.is_null(builder, _block(builder)), likely=False):
        block = builder.inttoptr(emit_malloc(builder, _I64(2 * REGION_BYTES + ALIGNMENT)), cgutils.voidptr_t)
        failure = call_c(builder, "pthread_setspecific", _I32, _key(builder), block)
        with builder.if_then(cgutils.is_not_null(builder, failure)):
            call_c(builder, "free", ir.VoidType(), block)
    return cgutils.is_not_null(builder, _block(builder))


@instruction(types.boolean)
def reserve_scratch(builder: Any) -> Any:
    """For a thread that Python did not start."""
    return emit_reserve(builder)


def _region(builder: Any, number: int, like: Any) -> Any:
    block = _block(builder)
    padding = builder.and_(builder.neg(builder.ptrtoint(block, _I64)), _I64(ALIGNMENT - 1))
    return builder.bitcast(builder.gep(block, [builder.add(padding, _I64(number * REGION_BYTES))]), like.type)


@instruction(lambda like: like)
def inner_scratch(builder: Any, like: Any) -> Any:
    """A pointer of the same type as `like`. The kernel must call no other that uses scratch memory."""
    return _region(builder, 0, like)


@instruction(lambda like: like)
def outer_scratch(builder: Any, like: Any) -> Any:
    """Like `inner_scratch`, for a kernel that calls those which use that."""
    return _region(builder, 1, like)


def check_fits(nbytes: int) -> None:
    """A module that uses a region calls this with the most that it needs."""
    if nbytes > REGION_BYTES:
        raise ValueError(f"a kernel needs {nbytes} bytes of scratch memory, and a region has {REGION_BYTES}")
