"""`parallel_for`, the way in which a kernel splits a loop over the cores.

    def _scale_rows(start, stop, out, x, n): ...

    parallel_for(rows, rows_per_part(n), _scale_rows, out, x, n)

`parallel_for(count, grain, body, *arguments)` calls `body(start, stop, *arguments)` for each run of `grain` items
below `count`, in any order and on any thread, and gives the sum of the integers that those calls return. One run,
which may be empty, costs a plain call. Runs must not write to the same memory, wait for a lock, or need the GIL.

Results must not depend on the number of threads. So derive `grain` from shapes alone, unless the bits do not depend on
it, and add up what the runs give in a fixed order: run `start // grain` can have a partial sum of its own.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ag.native.jit.intrinsics import Intrinsic, call_c
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.pipeline import call_helper, compile_helper
from ag.native.threads.work_sharing import PART, share

_I64 = ir.IntType(64)


def rows_per_part(cost: int) -> int:
    """A grain for items that each take about as long as `cost` elements of a simple loop."""
    return max(PART // max(cost, 1), 1)


def _part_function(context: Any, module: Any, body: Any, kinds: Any, job_type: Any) -> Any:
    """Emits `part(job, number)`, which has the only copy of the body."""
    function = ir.Function(
        module,
        ir.FunctionType(_I64, [_I64.as_pointer(), _I64]),
        module.get_unique_name(f"{module.name}.part"),
    )
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    job = builder.bitcast(function.args[0], job_type.as_pointer())
    count, grain, *values = (
        builder.load(cgutils.gep_inbounds(builder, job, 0, k)) for k in range(len(job_type.elements))
    )
    start = builder.mul(function.args[1], grain)
    end = builder.add(start, grain)
    stop = builder.select(builder.icmp_signed("<", end, count), end, count)
    builder.ret(
        call_helper(context, builder, body, (types.int64, types.int64, *kinds), [start, stop, *values])
    )
    return function


def _emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (_, _, body, *kinds), values = signature.args, values[:2] + values[3:]
    job_type = ir.LiteralStructType([value.type for value in values])
    part = _part_function(context, builder.module, body, kinds, job_type)
    job = cgutils.alloca_once(builder, job_type)
    for k, value in enumerate(values):
        builder.store(value, cgutils.gep_inbounds(builder, job, 0, k))
    job, total, (count, grain) = (
        builder.bitcast(job, _I64.as_pointer()),
        cgutils.alloca_once(builder, _I64),
        values[:2],
    )
    with builder.if_else(builder.icmp_signed("<=", count, grain)) as (one, several):
        with one:
            builder.store(builder.call(part, [job, _I64(0)]), total)
        with several:
            parts = builder.udiv(builder.add(count, builder.sub(grain, _I64(1))), grain)
            symbol = share.symbol(np.dtype(np.float64))
            builder.store(call_c(builder, symbol, _I64, builder.ptrtoint(part, _I64), job, parts), total)
    return builder.load(total)


class _ParallelFor(Intrinsic):
    def describe(self) -> str:
        return f"{super().describe()}.{share.describe()}"

    def link(self, dtype: np.dtype) -> None:
        share.link(dtype)


def _types(count: Any, grain: Any, body: Any, *arguments: Any) -> tuple[Any, ...]:
    compile_helper(body, (types.int64, types.int64, *arguments))
    return types.int64, types.int64, types.int64, body, *arguments


parallel_for: Any = _ParallelFor("parallel_for", __name__, _types, _emit)
