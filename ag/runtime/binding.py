"""Gives a kernel that is written with ordinary arguments the one signature that the executor calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from ag.native import jit
from ag.native.jit import WORDS
from ag.native.jit.entries import CEntry, define, return_code
from ag.native.jit.intrinsics import Pointer, address_of, pointer
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.pipeline import Lowered
from ag.native.jit.struct_types import emit_field, emit_item, numba_type
from ag.native.structs import is_struct
from ag.runtime.layout import (
    PARAM,
    NativePlan,
    Row,
)

_I64 = ir.IntType(64)
_ROW = numba_type(Row)


class ArgumentSource(NamedTuple):
    """Where one argument of a kernel comes from.

    `kind` is "value" or "grad" (of operand `index`, or of the row itself for -1), "inputs" (all operands),
    "unset" (of operand `index`, or a bit for each for -1), "nbytes" or "is_param" (of operand `index`), "lookup" (its
    state, a struct), "strip" or "epilogue" (see `ag.runtime.fusion`), "inlined" (the number `index` itself), or one
    that reads argument `index` of the plan: "int", "float", "list" or "scratch".
    """

    kind: str
    index: int  # type: ignore[assignment]
    dtype: Any = "int64"  # The name of a NumPy type, or a struct.


def instruction_kernel(function: Callable[..., int], dtype: np.dtype | None) -> int:
    """The address of `function(row, rows, operands)`, which returns 0 or the code of an error."""
    return jit.load(function, dtype, CEntry((_ROW, _ROW, WORDS)))


def bind(body: Callable[..., int | None], sources: tuple[ArgumentSource, ...], dtype: np.dtype) -> int:
    """The address of an instruction kernel that calls `body` with its arguments from `sources`."""
    typed = [x._replace(dtype=body.__annotations__["lookup"]) if x.kind == "lookup" else x for x in sources]
    return jit.load(body, dtype, _InstructionEntry(tuple(typed)))


def value_of(inputs: Any, k: int) -> Pointer:
    """In a kernel with any number of operands: the value of operand k."""
    rows, operands, like = inputs
    return pointer(rows[operands[k]].value, like)


def grad_of(inputs: Any, k: int) -> Pointer:
    rows, operands, like = inputs
    return pointer(rows[operands[k]].grad, like)


def sole_argument(plan: NativePlan) -> int:
    """In an instruction kernel whose plan has one argument, a struct: its address."""
    return address_of(plan) + 8 * plan.arguments[0]


def _type_of(source: ArgumentSource) -> Any:
    if is_struct(source.dtype):
        return numba_type(source.dtype)
    element = numba.from_dtype(np.dtype(source.dtype))
    if source.kind == "inputs":
        return types.Tuple((_ROW, WORDS, types.CPointer(element)))
    if source.kind == "strip":
        return types.UniTuple(element, 2)
    return types.CPointer(element) if source.kind in ("value", "grad", "list", "scratch") else element


class _InstructionEntry(NamedTuple):
    sources: tuple[ArgumentSource, ...]

    def __repr__(self) -> str:
        """For the kernel's key in the cache. The types' names cover the layouts of structs."""
        return repr((self.sources, self.arguments))

    @property
    def arguments(self) -> list[Any]:
        return [_type_of(source) for source in self.sources]

    def emit(self, lowered: Lowered, name: str) -> None:
        context, builder = lowered.context, define(lowered, name, _I64, [_I64.as_pointer()] * 4)
        row, rows, operands, fusion = builder.function.args

        def of_row(row: Any, name: str) -> Any:
            return builder.load(emit_field(builder, Row, row, name))

        def of_plan(plan: Any, name: str) -> Any:
            return builder.load(emit_field(builder, NativePlan, plan, name))

        def operand(k: int) -> Any:
            return emit_item(builder, Row, rows, builder.load(builder.gep(operands, [_I64(k)])))

        plan = builder.inttoptr(of_row(row, "plan"), row.type)
        operands = builder.gep(operands, [of_row(row, "first_operand")])

        def fetch(source: ArgumentSource, kind: Any) -> Any:
            llvm_type = context.get_value_type(kind)
            if source.kind == "inputs":
                return context.make_tuple(builder, kind, [rows, operands, context.get_constant_null(kind[2])])
            if source.kind in ("value", "grad"):
                owner = operand(source.index) if source.index >= 0 else row
                return builder.inttoptr(of_row(owner, source.kind), llvm_type)
            if source.kind == "inlined":
                return _I64(source.index)
            if source.kind == "epilogue":
                return builder.ptrtoint(fusion, _I64)
            if source.kind == "strip":
                whole = cgutils.alloca_once_value(
                    builder, cgutils.pack_array(builder, [_I64(0), of_plan(plan, "size")])
                )
                given = builder.bitcast(fusion, whole.type)
                return builder.load(builder.select(cgutils.is_null(builder, fusion), whole, given))
            if source.kind == "lookup":
                return builder.inttoptr(of_row(row, "lookup"), llvm_type)
            if source.kind in ("nbytes", "is_param"):
                own = builder.inttoptr(of_row(operand(source.index), "plan"), row.type)
                # An absent operand has no plan, and the row's own serves.
                own = builder.select(cgutils.is_null(builder, own), plan, own)
                if source.kind == "nbytes":
                    return of_plan(own, "nbytes")
                return builder.zext(builder.icmp_signed("==", of_plan(own, "kind"), _I64(PARAM)), _I64)
            if source.kind == "unset":
                return builder.and_(
                    of_row(row, "unset"), _I64(1 << source.index if source.index >= 0 else -1)
                )
            arguments = emit_field(builder, NativePlan, plan, "arguments")
            argument = builder.load(builder.gep(arguments, [_I64(source.index)]))
            if source.kind == "float":
                return context.cast(builder, builder.bitcast(argument, ir.DoubleType()), types.float64, kind)
            if source.kind == "list":
                return builder.gep(plan, [argument])
            if source.kind == "scratch":
                return builder.inttoptr(builder.add(of_row(row, "value"), argument), llvm_type)
            return argument

        _, result = lowered.call(builder, list(map(fetch, self.sources, self.arguments)))
        return_code(lowered, builder, result)
