"""Teaches Numba the structs of `ag.native.structs`: each is a type of pointer, whose attributes are its fields."""

import functools
import operator
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types

from ag.native.jit.fingerprint import digest
from ag.native.jit.numba_internals import AttributeTemplate, cgutils
from ag.native.structs import Array, Field, Ref, Struct, is_struct

_I8, _I64 = ir.IntType(8), ir.IntType(64)


class StructPointer(types.Type):
    """With `gives_refs`, it is the type of `struct.ref`."""

    def __init__(self, struct: Any, gives_refs: bool) -> None:
        self.struct, self.gives_refs = struct, gives_refs
        # A kernel's key has the names of its arguments' types.
        super().__init__(f"{struct.__name__}{'.ref' * gives_refs}_{digest(struct.LAYOUT)}")

    def type_of(self, name: str) -> Any:
        """The type of an attribute, or None if there is none."""
        if name == "ref":
            return numba_type(self.struct, gives_refs=True)
        if name not in self.struct.FIELDS:
            return None
        _, item, form = self.struct.FIELDS[name]
        if self.gives_refs and form is Ref:
            return types.CPointer(types.int64)
        if is_struct(item) or not (form or self.gives_refs):
            return numba_type(item)
        return types.CPointer(numba_type(item))


@functools.cache
def numba_type(kind: Any, gives_refs: bool = False) -> Any:
    """Of a struct's class, or of a NumPy type."""
    return StructPointer(kind, gives_refs) if is_struct(kind) else numba.from_dtype(kind)


def emit_field(builder: Any, struct: Any, base: Any, name: str, stored: Any = _I64) -> Any:
    """For code that writes LLVM's instructions itself: a pointer to a field."""
    place = builder.gep(builder.bitcast(base, _I8.as_pointer()), [_I64(struct.offset_of(name))])
    return builder.bitcast(place, stored.as_pointer())


def emit_item(builder: Any, struct: Any, base: Any, index: Any) -> Any:
    """Likewise `base[index]`."""
    items = builder.bitcast(base, ir.ArrayType(_I8, struct.SIZE).as_pointer())
    return builder.bitcast(builder.gep(items, [index]), base.type)


@extending.register_model(StructPointer)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _I64.as_pointer())


@extending.infer_getattr
class _Attributes(AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, kind: StructPointer, name: str) -> Any:
        return kind.type_of(name)


def _is_in_place(kind: StructPointer, field: Field) -> bool:
    """Whether the attribute is a pointer to the field, and not what the field holds."""
    return kind.gives_refs or field.form is Array or (field.form is None and is_struct(field.item))


@extending.lower_getattr_generic(StructPointer)
def _get(context: Any, builder: Any, kind: StructPointer, base: Any, name: str) -> Any:
    if name == "ref":
        return base
    field, wanted = kind.struct.FIELDS[name], context.get_value_type(kind.type_of(name))
    if _is_in_place(kind, field):
        return emit_field(builder, kind.struct, base, name, wanted.pointee)
    if field.form is Ref:
        return builder.inttoptr(builder.load(emit_field(builder, kind.struct, base, name)), wanted)
    return builder.load(emit_field(builder, kind.struct, base, name, wanted))


@extending.lower_setattr_generic(StructPointer)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, (base, value) = signature.args[0], values
    if name == "ref" or _is_in_place(kind, kind.struct.FIELDS[name]):
        raise TypeError(f"{kind.struct.__name__}.{name} cannot be assigned as a whole")
    if kind.struct.FIELDS[name].form is Ref:
        value = builder.ptrtoint(value, _I64)
    builder.store(value, emit_field(builder, kind.struct, base, name, value.type))


@extending.type_callable(operator.getitem)
def _type_item(context: Any) -> Any:
    return lambda kind, index: (
        kind if isinstance(kind, StructPointer) and isinstance(index, types.Integer) else None
    )


@extending.lower_builtin(operator.getitem, StructPointer, types.Integer)
def _item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return emit_item(builder, signature.args[0].struct, values[0], index)


@extending.type_callable(bool)
@extending.type_callable(operator.not_)
def _type_truth(context: Any) -> Any:
    return lambda kind: types.boolean if isinstance(kind, StructPointer) else None


@extending.lower_builtin(bool, StructPointer)
def _truth(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@extending.lower_builtin(operator.not_, StructPointer)
def _is_null(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_null(builder, values[0])


@extending.lower_cast(StructPointer, StructPointer)
@extending.lower_cast(types.CPointer, StructPointer)
def _as_base(context: Any, builder: Any, given: Any, wanted: StructPointer, value: Any) -> Any:
    struct = given.struct if isinstance(given, StructPointer) else Struct
    if not issubclass(struct, wanted.struct):
        raise TypeError(f"expected {wanted.struct.__name__}, got {given}")
    return builder.bitcast(value, _I64.as_pointer())
