"""Gives a kernel that is written with ordinary arguments the one signature that the executor calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ag.native.intrinsics import Pointer, pointer
from ag.native.jit import c_function, from_template
from ag.native.layout import ARGUMENTS, GRAD, OPERANDS, PLAN, ROW, UNSET, VALUE

_WORDS = types.CPointer(types.int64)
_I64 = ir.IntType(64)


class Source(NamedTuple):
    """Where one argument of a kernel comes from.

    `kind` is "value" or "grad" (of operand `index`, or of the row itself for -1), "inputs" (all operands),
    "unset" (of operand `index`), or one that reads argument `index` of the plan: "int", "float", "list" or
    "scratch".
    """

    kind: str
    index: int  # type: ignore[assignment]
    dtype: str = "int64"


def instruction_kernel(function: Callable[..., int], dtype: np.dtype) -> int:
    """The address of `function(row, rows, operands)`, which returns 0 or the code of an error."""
    return c_function(function, (_WORDS, _WORDS, _WORDS), dtype)


def bind(body: Callable[..., int | None], sources: tuple[Source, ...], dtype: np.dtype) -> int:
    """The address of an instruction kernel that calls `body` with its arguments from `sources`."""
    return instruction_kernel(
        from_template(_entry, body.__name__, _body=body, _unpack=_unpacker(sources)), dtype
    )


_body: Any = None
_unpack: Any = None


def _entry(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    return _status(_body(*_unpack(row, rows, operands)))


def value_of(inputs: Any, k: int) -> Pointer:
    """In a kernel with any number of operands: the value of operand k."""
    rows, operands, like = inputs
    return pointer(rows[operands[k] * ROW + VALUE], like)


def grad_of(inputs: Any, k: int) -> Pointer:
    rows, operands, like = inputs
    return pointer(rows[operands[k] * ROW + GRAD], like)


@intrinsic
def _status(context: Any, result: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _I64(0) if result is types.none else context.cast(builder, values[0], result, types.int64)

    return types.int64(result), generate


def _type_of(source: Source) -> Any:
    element = numba.from_dtype(np.dtype(source.dtype))
    if source.kind == "inputs":
        return types.Tuple((_WORDS, _WORDS, types.CPointer(element)))
    return element if source.kind in ("int", "float", "unset") else types.CPointer(element)


def _unpacker(sources: tuple[Source, ...]) -> Any:
    result = types.BaseTuple.from_types([_type_of(source) for source in sources])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row, rows, operands = values

        def word(base: Any, index: int) -> Any:
            return builder.load(builder.gep(base, [_I64(index)]))

        plan = builder.inttoptr(word(row, PLAN), row.type)
        operands = builder.gep(operands, [word(row, OPERANDS)])

        def fetch(source: Source, kind: Any) -> Any:
            llvm_type = context.get_value_type(kind)
            if source.kind == "inputs":
                return context.make_tuple(builder, kind, [rows, operands, context.get_constant_null(kind[2])])
            if source.kind in ("value", "grad"):
                owner = row
                if source.index >= 0:
                    owner = builder.gep(rows, [builder.mul(word(operands, source.index), _I64(ROW))])
                return builder.inttoptr(word(owner, VALUE if source.kind == "value" else GRAD), llvm_type)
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

        return context.make_tuple(builder, result, list(map(fetch, sources, result)))

    def unpack(context: Any, row: Any, rows: Any, operands: Any) -> Any:
        return result(row, rows, operands), generate

    defined = intrinsic(unpack)
    defined.__name__ = repr(
        [tuple(source) for source in sources]
    )  # A fingerprint knows an intrinsic by name.
    return defined
