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
from ag.native.jit.intrinsics import Pointer, pointer
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.pipeline import Lowered
from ag.runtime.layout import (
    ARGUMENTS,
    GRAD,
    KIND,
    NBYTES,
    OPERANDS,
    PARAM,
    PLAN,
    ROW,
    SIZE,
    STATE,
    UNSET,
    VALUE,
)

_I64 = ir.IntType(64)


class ArgumentSource(NamedTuple):
    """Where one argument of a kernel comes from.

    `kind` is "value" or "grad" (of operand `index`, or of the row itself for -1), "inputs" (all operands),
    "unset", "nbytes" or "is_param" (of operand `index`), "state" (of a lookup), "strip" or "epilogue" (see
    `ag.runtime.fusion`), or one that reads argument `index` of the plan: "int", "float", "list" or "scratch".
    """

    kind: str
    index: int  # type: ignore[assignment]
    dtype: str = "int64"


def instruction_kernel(function: Callable[..., int], dtype: np.dtype | None) -> int:
    """The address of `function(row, rows, operands)`, which returns 0 or the code of an error."""
    return jit.load(function, dtype, CEntry((WORDS, WORDS, WORDS)))


def bind(body: Callable[..., int | None], sources: tuple[ArgumentSource, ...], dtype: np.dtype) -> int:
    """The address of an instruction kernel that calls `body` with its arguments from `sources`."""
    return jit.load(body, dtype, _InstructionEntry(sources))


def value_of(inputs: Any, k: int) -> Pointer:
    """In a kernel with any number of operands: the value of operand k."""
    rows, operands, like = inputs
    return pointer(rows[operands[k] * ROW + VALUE], like)


def grad_of(inputs: Any, k: int) -> Pointer:
    rows, operands, like = inputs
    return pointer(rows[operands[k] * ROW + GRAD], like)


def _type_of(source: ArgumentSource) -> Any:
    element = numba.from_dtype(np.dtype(source.dtype))
    if source.kind == "inputs":
        return types.Tuple((WORDS, WORDS, types.CPointer(element)))
    if source.kind == "strip":
        return types.UniTuple(element, 2)
    return (
        types.CPointer(element) if source.kind in ("value", "grad", "state", "list", "scratch") else element
    )


class _InstructionEntry(NamedTuple):
    sources: tuple[ArgumentSource, ...]

    @property
    def arguments(self) -> list[Any]:
        return [_type_of(source) for source in self.sources]

    def emit(self, lowered: Lowered, name: str) -> None:
        context, builder = lowered.context, define(lowered, name, _I64, [_I64.as_pointer()] * 4)
        row, rows, operands, fusion = builder.function.args

        def word(base: Any, index: int) -> Any:
            return builder.load(builder.gep(base, [_I64(index)]))

        plan = builder.inttoptr(word(row, PLAN), row.type)
        operands = builder.gep(operands, [word(row, OPERANDS)])

        def fetch(source: ArgumentSource, kind: Any) -> Any:
            llvm_type = context.get_value_type(kind)
            if source.kind == "inputs":
                return context.make_tuple(builder, kind, [rows, operands, context.get_constant_null(kind[2])])
            if source.kind in ("value", "grad"):
                owner = row
                if source.index >= 0:
                    owner = builder.gep(rows, [builder.mul(word(operands, source.index), _I64(ROW))])
                return builder.inttoptr(word(owner, VALUE if source.kind == "value" else GRAD), llvm_type)
            if source.kind == "epilogue":
                return builder.ptrtoint(fusion, _I64)
            if source.kind == "strip":
                whole = cgutils.alloca_once_value(
                    builder, cgutils.pack_array(builder, [_I64(0), word(plan, SIZE)])
                )
                given = builder.bitcast(fusion, whole.type)
                return builder.load(builder.select(cgutils.is_null(builder, fusion), whole, given))
            if source.kind == "state":
                return builder.inttoptr(word(row, STATE), llvm_type)
            # An absent operand has no plan, and the row's own serves.
            if source.kind in (
                "nbytes",
                "is_param",
            ):
                own = word(builder.gep(rows, [builder.mul(word(operands, source.index), _I64(ROW))]), PLAN)
                own = builder.inttoptr(own, row.type)
                own = builder.select(cgutils.is_null(builder, own), plan, own)
                if source.kind == "nbytes":
                    return word(own, NBYTES)
                return builder.zext(builder.icmp_signed("==", word(own, KIND), _I64(PARAM)), _I64)
            if source.kind == "unset":
                return builder.and_(word(row, UNSET), _I64(1 << source.index))
            argument = word(plan, ARGUMENTS + source.index)
            if source.kind == "float":
                return context.cast(builder, builder.bitcast(argument, ir.DoubleType()), types.float64, kind)
            if source.kind == "list":
                return builder.gep(plan, [argument])
            if source.kind == "scratch":
                return builder.inttoptr(builder.add(word(row, VALUE), argument), llvm_type)
            return argument

        _, result = lowered.call(builder, list(map(fetch, self.sources, self.arguments)))
        return_code(lowered, builder, result)
