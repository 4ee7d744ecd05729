"""Entry points: the code through which C or Python calls a compiled function."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np
from llvmlite import ir
from numba import types

from ag.native.jit import machine
from ag.native.jit.intrinsics import call_c, global_symbol
from ag.native.jit.numba_internals import cgutils, make_array
from ag.native.jit.pipeline import Lowered
from ag.native.jit.scratch import emit_reserve
from ag.native.jit.struct_types import StructPointer

_I8, _I32, _I64, _OBJECT = ir.IntType(8), ir.IntType(32), ir.IntType(64), cgutils.voidptr_t

# NumPy's ABI, which is the same in all its versions. The offsets follow the header of a Python object.
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
_BYTE_ORDER, _TYPE_NUMBER = (object.__basicsize__ + offset for offset in (10, 12))
_CONTIGUOUS_AND_ALIGNED = 0x101

_NDARRAY, _NONE, _TYPE_ERROR = "threadgrad_ndarray", "threadgrad_none", "threadgrad_type_error"
for _symbol, _object in ((_NDARRAY, np.ndarray), (_NONE, None), (_TYPE_ERROR, TypeError)):
    machine.define_symbol(_symbol, id(_object))


class Entry(Protocol):
    """Its `repr` is part of the kernel's key."""

    @property
    def arguments(self) -> Sequence[Any]:
        """The Numba types that the function is called with."""

    def emit(self, lowered: Lowered, name: str) -> None:
        """Writes the entry point into `lowered.module`."""


def define(lowered: Lowered, name: str, returned: Any, arguments: Sequence[Any]) -> Any:
    function = ir.Function(lowered.module, ir.FunctionType(returned, arguments), name)
    return ir.IRBuilder(function.append_basic_block())


def return_code(lowered: Lowered, builder: Any, result: Any) -> None:
    """Returns the result as an int64, or 0 for None."""
    is_none = lowered.returned == types.none
    builder.ret(_I64(0) if is_none else lowered.context.cast(builder, result, lowered.returned, types.int64))


class CEntry(NamedTuple):
    """A C function that returns an int64. With `may_raise`, an exception is printed and the result is 0."""

    arguments: tuple[Any, ...]
    may_raise: bool = False

    def emit(self, lowered: Lowered, name: str) -> None:
        builder = define(
            lowered, name, _I64, [lowered.context.get_value_type(kind) for kind in self.arguments]
        )
        status, result = lowered.call(builder, builder.function.args)
        if self.may_raise:
            with builder.if_then(status.is_error, likely=False):
                lowered.print_exception(builder, status)
                builder.ret(_I64(0))
        return_code(lowered, builder, result)


class PythonEntry(NamedTuple):
    """A built-in function that checks its arguments, which are numbers, addresses of structs and C-contiguous arrays.

    `around` names the two C functions that are called just after the GIL is released, and before it is taken again.
    Without them it is kept.
    """

    arguments: tuple[Any, ...]
    around: tuple[str, ...]

    def emit(self, lowered: Lowered, name: str) -> None:
        builder = define(lowered, name, _OBJECT, [_OBJECT, _OBJECT.as_pointer(), _I64])
        _, objects, count = builder.function.args
        refused = builder.append_basic_block()

        def require(condition: Any) -> None:
            builder.cbranch(condition, accepted := builder.append_basic_block(), refused)
            builder.position_at_end(accepted)

        require(builder.icmp_signed("==", count, _I64(len(self.arguments))))
        given = [builder.load(builder.gep(objects, [_I64(k)])) for k in range(len(self.arguments))]
        values = [
            _unbox(lowered, builder, *pair, require) for pair in zip(self.arguments, given, strict=True)
        ]
        with builder.if_then(cgutils.is_not_null(builder, call_c(builder, "PyErr_Occurred", _OBJECT))):
            builder.ret(_OBJECT(None))
        with builder.if_then(builder.not_(emit_reserve(builder)), likely=False):
            builder.ret(call_c(builder, "PyErr_NoMemory", _OBJECT))
        if self.around:
            thread = call_c(builder, "PyEval_SaveThread", _OBJECT)
            call_c(builder, self.around[0], _I64)
        _, result = lowered.call(builder, values)
        if self.around:
            call_c(builder, self.around[1], _I64)
            call_c(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
        builder.ret(_box(lowered, builder, lowered.returned, result))

        builder.position_at_end(refused)
        text = lowered.context.insert_const_string(lowered.module, f"{name} takes {self.arguments}")
        error = builder.bitcast(global_symbol(builder, _TYPE_ERROR), _OBJECT)
        call_c(builder, "PyErr_SetString", ir.VoidType(), error, text)
        builder.ret(_OBJECT(None))


def _unbox(lowered: Lowered, builder: Any, kind: Any, given: Any, require: Callable[[Any], None]) -> Any:
    if kind == types.int64:
        return call_c(builder, "PyLong_AsLongLong", _I64, given)
    if isinstance(kind, StructPointer):
        return builder.inttoptr(call_c(builder, "PyLong_AsLongLong", _I64, given), _I64.as_pointer())
    if kind == types.float64:
        return call_c(builder, "PyFloat_AsDouble", ir.DoubleType(), given)
    if kind == types.boolean:
        return builder.icmp_signed(">", call_c(builder, "PyObject_IsTrue", _I32, given), _I32(0))

    def field(base: Any, offset: int, field_type: Any) -> Any:
        return builder.load(builder.bitcast(builder.gep(base, [_I64(offset)]), field_type.as_pointer()))

    def equal(x: Any, *numbers: int) -> Any:
        tests = [builder.icmp_signed("==", x, x.type(number)) for number in numbers]
        return tests[0] if len(tests) == 1 else builder.or_(tests[0], equal(x, *numbers[1:]))

    array_type = builder.bitcast(global_symbol(builder, _NDARRAY), _OBJECT)
    own_type = field(given, object.__basicsize__ - 8, _OBJECT)
    require(equal(call_c(builder, "PyType_IsSubtype", _I32, own_type, array_type), 1))
    flags = builder.and_(field(given, _FLAGS, _I32), _I32(_CONTIGUOUS_AND_ALIGNED))
    require(builder.and_(equal(flags, _CONTIGUOUS_AND_ALIGNED), equal(field(given, _NDIM, _I32), kind.ndim)))
    dtype, wanted = field(given, _DTYPE, _OBJECT), np.dtype(kind.dtype.name)
    numbers = {np.dtype(code).num for code in np.typecodes["All"] if np.dtype(code) == wanted}
    native_order = builder.not_(equal(field(dtype, _BYTE_ORDER, _I8), ord(">")))
    require(builder.and_(equal(field(dtype, _TYPE_NUMBER, _I32), *sorted(numbers)), native_order))
    sizes = field(given, _SHAPE, _I64.as_pointer())
    shape = [builder.load(builder.gep(sizes, [_I64(axis)])) for axis in range(kind.ndim)]
    data = field(given, _DATA, lowered.context.get_data_type(kind.dtype).as_pointer())
    return make_array(lowered.context, builder, kind, data, shape)


def _box(lowered: Lowered, builder: Any, kind: Any, value: Any) -> Any:
    if kind == types.none:
        none = builder.bitcast(global_symbol(builder, _NONE), _OBJECT)
        call_c(builder, "Py_IncRef", ir.VoidType(), none)
        return none
    if isinstance(kind, types.BaseTuple):
        items = [
            _box(lowered, builder, *pair)
            for pair in zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        ]
        build = ir.Function(
            builder.module, ir.FunctionType(_OBJECT, [_OBJECT], var_arg=True), "Py_BuildValue"
        )
        layout = lowered.context.insert_const_string(builder.module, f"({'N' * len(items)})")
        return builder.call(build, [layout, *items])
    if isinstance(kind, types.Float):
        return call_c(
            builder, "PyFloat_FromDouble", _OBJECT, lowered.context.cast(builder, value, kind, types.float64)
        )
    number = lowered.context.cast(builder, value, kind, types.int64)
    return call_c(
        builder, "PyBool_FromLong" if kind == types.boolean else "PyLong_FromLongLong", _OBJECT, number
    )


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_FAST_CALL = 0x80  # METH_FASTCALL
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def builtin_function(name: str, address: int) -> Callable[..., Any]:
    """The Python object for a loaded `PythonEntry`."""
    definition = _MethodDefinition(name.encode(), address, _FAST_CALL, None)
    # Python reads it even while it frees the function.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return _new_function(ctypes.addressof(definition), None, None)


def array_type(dtype: Any, ndim: int) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
