"""Structs: memory with named, typed fields, which kernels and Python share.

    class Queue(Struct):
        lock: int
        scale: float
        table: Ref[Table]  # The address of another struct. `Ref[Self]`, `Ref[int]` and `Ref[np.uint8]` work too.
        first: Item  # A struct within this one.
        sizes: Annotated[Array[int], 3]
        spare: Annotated[int, SharedWith("lock")]  # Another name for the same bytes, as in a C union.
        served: Annotated[int, NEW_LINE]  # Other threads write it, so it starts a cache line.
        items: Array[Item]  # An array without a length follows the struct.

Fields lie as in C, after those of the base class. In a kernel a struct is a pointer, and a field is one load or store:

    def _work(queue: Queue, at: int) -> None:  # Python gives a `Native` the address.
        acquire(queue.ref.lock)  # `ref` gives a pointer to a field.
        queue.items[2].count += queue.table.width
        other, job = Queue.at(at), Job.on_stack()
        following = other[1]  # The next struct in an array of them, `Queue.SIZE` bytes on.

A null struct is false. A wrong name or type fails to compile, and the layout is part of the kernel's key in the cache.

In Python, `Queue.new(scale=2.0)` makes one, and `Queue.at(address)` views one. Fields are attributes, and a `Ref` is an
int. Many structs are a NumPy array: `queues = np.zeros(n, Queue.dtype)`, and `queues["scale"][3] = 2.0`. NumPy takes
microseconds to copy or join such arrays, so hot code holds a matrix of int64, whose columns `word_of` names.

`Sizes.values(rows=2, columns=3)` has the fields without the memory, as a named tuple. That is how an operator gives a
struct of ints to its plan, which lays it out with `words_of`.
"""

import ctypes
import functools
import inspect
import struct
import typing
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from ag.native.memory import ALIGNMENT, aligned_bytes

T = TypeVar("T")
Values = Any  # What `Struct.values` gives.

NEW_LINE = "starts a cache line"  # The struct then fills whole lines.


class _Pointer(Generic[T]):
    if TYPE_CHECKING:  # Such a field has one type in a kernel, and another in Python.

        def __get__(self, instance: object, owner: type) -> Any: ...
        def __set__(self, instance: object, value: Any) -> None: ...


class Ref(_Pointer[T]):
    """A field that holds an address."""


class Array(_Pointer[T]):
    """Items that lie within the struct. A kernel gets a pointer to the first."""


class SharedWith(NamedTuple):
    name: str  # Of an earlier field that is stored in the same way.


class Field(NamedTuple):
    offset: int
    item: Any  # A struct's class, or a NumPy type.
    form: Any  # `Ref`, `Array`, or None for one item.


def is_struct(kind: object) -> bool:
    return isinstance(kind, _StructClass)


class _Declared(NamedTuple):
    form: Any
    item: Any
    length: int
    shared_with: str | None
    starts_line: bool


def _parse(annotation: Any, owner: type) -> _Declared:
    is_annotated = typing.get_origin(annotation) is Annotated
    declared, *notes = typing.get_args(annotation) if is_annotated else [annotation]
    form = typing.get_origin(declared)
    item = typing.get_args(declared)[0] if form else declared
    item = owner if item is Self else item
    if not is_struct(item):
        item = np.dtype(item)
        if form not in (Ref, Array, None) or item.kind not in "iuf":
            raise TypeError(f"{owner.__name__}: a field cannot have the type {annotation}")
    length = next((note for note in notes if isinstance(note, int)), 0)
    shared_with = next((note.name for note in notes if isinstance(note, SharedWith)), None)
    return _Declared(form, item, length, shared_with, NEW_LINE in notes)


_c_number = functools.cache(np.ctypeslib.as_ctypes_type)


def _c_type(field: _Declared) -> Any:
    if field.form is Ref:
        return ctypes.c_int64
    item = field.item if is_struct(field.item) else _c_number(field.item)
    return item * field.length if field.form is Array else item


def _dtype(field: _Declared) -> np.dtype:
    if field.form is Ref:
        return np.dtype(np.int64)
    item = field.item.dtype if is_struct(field.item) else field.item
    return np.dtype((item, (field.length,))) if field.form is Array else item


def _c_fields(declared: dict[str, _Declared], end: int) -> Iterator[tuple[str, Any]]:
    """The fields that follow `end` bytes, with the padding for those that start a cache line."""
    for key, field in declared.items():
        if field.shared_with is None:
            c_type = _c_type(field)
            padding = -end % (ALIGNMENT if field.starts_line else ctypes.alignment(c_type))
            if padding:
                yield f"_before_{key}", ctypes.c_byte * padding
            yield key, c_type
            end += padding + ctypes.sizeof(c_type)
    if any(field.starts_line for field in declared.values()):
        yield "_after", ctypes.c_byte * (-end % ALIGNMENT)


if TYPE_CHECKING:  # Type checkers would let a ctypes structure have any attribute.
    _Base = object
    _BaseClass = type
else:
    _Base, _BaseClass = ctypes.Structure, type(ctypes.Structure)


class _StructClass(_BaseClass):
    """Lays out a struct from its annotations. ctypes serves Python, since it reads one field faster than NumPy does."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        # Without slots, assigning to a misspelt field would make a new attribute.
        return super().__new__(cls, name, bases, {**namespace, "__slots__": ()})

    def __init__(cls: Any, name: str, bases: tuple[Any, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        if not is_struct(base := bases[0]):
            cls.FIELDS, cls.SIZE, cls.LAYOUT, cls.dtype = {}, 0, name, np.dtype([])
            return
        declared = {key: _parse(each, cls) for key, each in inspect.get_annotations(cls).items()}
        if taken := [key for key in declared if hasattr(cls, key)]:
            raise TypeError(f"{name}: the name {taken[0]!r} is taken")
        cls._fields_ = list(_c_fields(declared, base.SIZE))
        cls.FIELDS, cls.SIZE = dict(base.FIELDS), ctypes.sizeof(cls)
        formats = {key: base.dtype[key] for key in base.FIELDS}
        for key, field in declared.items():
            formats[key] = _dtype(field)
            if (other := field.shared_with) is not None:
                if formats[key] != formats[other]:
                    raise TypeError(
                        f"{name}: {key!r} and {other!r} are stored differently, and cannot be shared"
                    )
                setattr(cls, key, getattr(cls, other))
            cls.FIELDS[key] = Field(getattr(cls, key).offset, field.item, field.form)
        offsets = [field.offset for field in cls.FIELDS.values()]
        cls.dtype = np.dtype(
            {
                "names": list(formats),
                "formats": list(formats.values()),
                "offsets": offsets,
                "itemsize": cls.SIZE,
            }
        )
        described = [
            (
                key,
                offset,
                form and form.__name__,
                "Self" if item is cls else item.LAYOUT if is_struct(item) else item.str,
            )
            for key, (offset, item, form) in cls.FIELDS.items()
        ]
        cls.LAYOUT = f"{name}({', '.join(' '.join(map(str, each)) for each in described)}) {cls.SIZE}"


class Struct(_Base, metaclass=_StructClass):
    """The base of all structs. As the type of a parameter it takes any pointer, like C's `void *`."""

    FIELDS: ClassVar[dict[str, Field]]
    SIZE: ClassVar[int]  # In bytes, without an array that follows.
    LAYOUT: ClassVar[str]  # Text that differs whenever the code of a kernel would.
    dtype: ClassVar[np.dtype]
    ref: Any  # Only in a kernel.

    def __init__(self, *values: object, **fields: object) -> None:
        raise TypeError(f"write {type(self).__name__}.new(field=value) or {type(self).__name__}.at(address)")

    @classmethod
    def new(cls, **fields: Any) -> Self:
        """One that starts a cache line and owns its memory. Fields that are not given are 0."""
        arrays = {key: fields.pop(key) for key in list(fields) if cls._field(key).form is Array}
        following = sum(
            len(arrays[key]) * cls.dtype[key].base.itemsize for key in arrays if not cls.dtype[key].itemsize
        )
        memory = aligned_bytes(cls.SIZE + following)
        memory.fill(0)
        made = cls.from_buffer(memory.data)  # type: ignore[attr-defined]
        for key, value in fields.items():
            setattr(made, key, value)
        for key, items in arrays.items():
            kind = cls.dtype[key]
            np.ndarray(kind.shape[0] or len(items), kind.base, memory, cls.offset_of(key))[:] = items
        return made

    @classmethod
    def at(cls, address: int) -> Self:
        """The struct at an address. Somebody else owns the memory."""
        return cls.from_address(address)  # type: ignore[attr-defined]

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """The struct at the start of an array of integers, which it keeps alive."""
        return cls.from_buffer(array)  # type: ignore[attr-defined]

    @classmethod
    def blank(cls) -> Self:
        """Like `new()`, and much quicker, but not aligned to a cache line."""
        return cls.__new__(cls)

    def copy(self: Any) -> Any:
        """Only in Python. It owns its memory, and has no array that follows."""
        return type(self).from_buffer_copy(self)

    @classmethod
    def on_stack(cls) -> Self:
        """Only in a kernel: one whose fields are undefined, and that lasts until the calling function returns."""
        raise TypeError("on_stack can only be called from a kernel")

    @classmethod
    def values(cls, **fields: Any) -> Values:
        """A named tuple of all the fields. A struct within it is given as its `values`, and an array as a sequence."""
        return _values_class(cls)(**fields)

    @classmethod
    def packer(cls, *names: str) -> Callable[..., None]:
        """The quickest way to write one: `pack(buffer, offset, *ints)` sets these fields, and clears the others."""
        code, end = "=", 0
        for name in names:
            if cls.offset_of(name) < end or cls.dtype[name] != np.int64:
                raise TypeError(f"{cls.__name__}: {names} are not int fields in the order of the struct")
            code, end = f"{code}{cls.offset_of(name) - end}xq", cls.offset_of(name) + 8
        return struct.Struct(f"{code}{cls.SIZE - end}x").pack_into

    @classmethod
    def offset_of(cls, name: str) -> int:
        """Where a field starts, in bytes."""
        return cls._field(name).offset

    @classmethod
    def word_of(cls, name: str) -> int:
        """Where a field starts, in words of 8 bytes: its column, where Python holds many as a matrix."""
        return cls._field(name).offset // 8

    @classmethod
    def _field(cls, name: str) -> Field:
        if name not in cls.FIELDS:
            raise AttributeError(f"{cls.__name__} has no field {name!r}")
        return cls.FIELDS[name]

    @property
    def address(self: Any) -> int:
        return ctypes.addressof(self)

    def __getitem__(self: Any, index: int) -> Any:
        return type(self).from_address(ctypes.addressof(self) + index * self.SIZE)

    __iter__ = None  # An array of structs does not know its end.


class ListItem(Struct):
    """The start of a block from `malloc` that can be put in a list."""

    next: int  # The address of the next one, or 0.


@functools.cache
def _values_class(kind: Any) -> Any:
    end = 0
    for name, field in kind.FIELDS.items():
        if is_struct(field.item) and field.form is not Ref:
            _values_class(field.item)
        elif kind.dtype[name].base != np.int64:
            raise TypeError(f"{kind.__name__}.{name} is not an int")
        end += kind.dtype[name].itemsize
    if end != kind.SIZE:
        raise TypeError(f"the fields of {kind.__name__} do not simply follow each other")
    fields = namedtuple(kind.__name__, kind.FIELDS)  # type: ignore[misc]
    is_flat = all(kind.dtype[name] == np.int64 for name in kind.FIELDS)
    return type(kind.__name__, (fields,), {"__slots__": (), "STRUCT": kind, "IS_FLAT": is_flat})


def struct_of(values: object) -> Any:
    """The struct whose `values` these are, or None for anything else."""
    return getattr(values, "STRUCT", None)


def words_of(values: Values) -> list[Any]:
    """The `values` of a struct as they lie in memory, one item for each int64. The items are not converted."""
    if values.IS_FLAT:
        return list(values)
    kind, words = values.STRUCT, list[Any]()
    for (name, (_, item, form)), value in zip(kind.FIELDS.items(), values, strict=True):
        items = value if form is Array else [value]
        if form is Array and (length := kind.dtype[name].shape[0]) not in (0, len(items)):
            raise ValueError(f"{kind.__name__}.{name} has {length} items, got {len(items)}")
        if form is Ref or not is_struct(item):
            words += items
            continue
        for each in items:
            if struct_of(each) is not item:
                raise TypeError(f"{kind.__name__}.{name} takes the values of {item.__name__}, got {each!r}")
            words += words_of(each)
    return words
