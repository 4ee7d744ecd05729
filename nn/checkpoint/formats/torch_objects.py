"""The allow-list: the exact names in a pickle that mean a tensor, each with our own code to describe it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nn.checkpoint.errors import CheckpointError, printable
from nn.checkpoint.formats.unpickle import Name, StandIn
from storage.backend import (
    BY_NAME,
    BY_STORAGE,
    Blob,
    Computed,
    Element,
    InMemory,
    Strided,
    Tensor,
    Unreadable,
    limits,
    parsing,
    sizes,
)

_STORAGES = {
    **{f"{module}.{name}": e for name, e in BY_STORAGE.items() for module in ("torch", "torch.cuda")},
    "torch.storage.UntypedStorage": BY_NAME["uint8"],
    # Quantized tensors are not read, but the legacy format needs their width to find what follows.
    "torch.QInt32Storage": BY_NAME["int32"],
    **{f"torch.{name}Storage": BY_NAME["uint8"] for name in ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")},
}
_DTYPES = {f"torch.{name}": element for name, element in BY_NAME.items()}


@dataclass(eq=False, repr=False)
class Storage:
    element: Element
    count: int
    start: int = 0  # Early versions of PyTorch had views of storages, which start so many elements in.
    key: str = ""
    blob: Blob | None = None
    order: str = "<"


class Storages:
    """Collects the storages that a pickle refers to. The format's reader then finds their bytes."""

    def __init__(self) -> None:
        self.all: list[Storage] = []

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("module", Name() as cls, *_):  # The legacy format adds each class's source code.
                return cls
            case ("storage", Name() as cls, str(key), _device, count, *_) if len(key) <= limits.KEY_LENGTH:
                if str(cls) not in _STORAGES:
                    raise CheckpointError(f"the storage type {str(cls)!r} is unknown")
                view = reference[5] if len(reference) > 5 else None  # A view is (key, start, size).
                start = 0 if view is None else view[1]
                count, start = sizes((count, start), "size of a storage")
                self.all.append(Storage(_STORAGES[str(cls)], count, start, key))
                return self.all[-1]
        raise CheckpointError("the pickle refers to something outside itself that is not a storage")


def _view(args: tuple[Any, ...], flags: Any = None, element: Element | None = None) -> Tensor:
    match args:
        case (Storage(blob=blob) as storage, offset, shape, strides, *_) if blob is not None:
            offset = storage.start + sizes([offset], "offset")[0]
            shape, strides = sizes(shape, "shape"), sizes(strides, "list of strides")
            view = Strided(blob, element or storage.element, shape, strides, offset, storage.order)
        case _:
            raise CheckpointError("it lacks a storage, an offset, a shape or strides")
    # PyTorch negates and conjugates lazily, and saves the flags with the unchanged bytes.
    negate, conjugate = (type(flags) is dict and flags.get(flag) is True for flag in ("neg", "conj"))
    if not (negate or conjugate):
        return view
    if view.repeated_bytes or view.dtype == bool:
        return Unreadable("negated view", "save tensor.clone()")

    def resolve() -> np.ndarray:
        values = view.read()
        if conjugate:
            np.conjugate(values, out=values)
        return np.negative(values, out=values) if negate else values

    return Computed(view.shape, view.dtype, resolve)


def _tensor(record: StandIn) -> Tensor:
    return _view(record.args, *record.args[6:7])


def _tensor_with_dtype(record: StandIn) -> Tensor:
    match record.args[6:8]:
        case (Name() as dtype, *flags) if str(dtype) in _DTYPES:
            return _view(record.args, flags[0] if flags else None, _DTYPES[str(dtype)])
        case (Name() as dtype, *_):
            return Unreadable(printable(str(dtype).removeprefix("torch.")), "save them as a wider type")
    raise CheckpointError("it has no dtype")


def _first_argument(record: StandIn) -> Any:
    return record.args[0] if record.args else None


def _subclass(record: StandIn) -> Any:
    match record.args:
        case (Name() as maker, _cls, tuple(args), _state):
            return StandIn(str(maker), args)
    return None


def _numpy_array(shape: Any, dtype: Any, fortran: bool, data: Any) -> Tensor | None:
    """An array of numbers that lies in the pickle itself. Arrays of anything else are only metadata."""
    match data:
        case StandIn(maker="_codecs.encode", args=(str(), "latin1")):  # Protocols before 3 write bytes so.
            data = data.args[0]
    match dtype:
        case StandIn(maker="numpy.dtype", args=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            if code not in _NUMPY_CODES or type(data) not in (str, bytes):
                return None
        case _:
            return None
    shape, stored = sizes(shape, "shape"), np.dtype(order + code)
    native = stored.newbyteorder("=")
    if np.prod(shape, dtype=object) * stored.itemsize != len(data):
        return None  # Python 2 kept bytes as text, which decoding may have changed.

    def read() -> np.ndarray:
        with parsing("the NumPy array"):
            values = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, stored)
            return InMemory(values.reshape(shape, order="F" if fortran else "C")).read(native)

    return Computed(shape, native, read)


def _array(record: StandIn) -> Tensor | None:
    match record.state:
        case (_version, shape, dtype, fortran, data):
            return _numpy_array(shape, dtype, fortran is True, data)
    return None


def _array_from_buffer(record: StandIn) -> Tensor | None:
    match record.args:
        case (data, dtype, shape, "C" | "F" as order, *_):
            return _numpy_array(shape, dtype, order == "F", data)
    return None


def _unreadable(kind: str, cure: str) -> Callable[[StandIn], Tensor]:
    return lambda record: Unreadable(kind, cure)


_NUMPY_CODES = {element.raw.str[1:] for element in BY_NAME.values()} | {"b1"}
# Each gives a tensor, or the record that this one wraps.
_TENSORS: dict[str, Callable[[StandIn], Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch.nn.parameter.Parameter": _first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._utils._rebuild_device_tensor_from_numpy": _first_argument,
    "torch._utils._rebuild_xla_tensor": _first_argument,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "numpy.core.multiarray._reconstruct": _array,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "torch._utils._rebuild_sparse_tensor": _unreadable("sparse", "save tensor.to_dense()"),
    "torch._utils._rebuild_qtensor": _unreadable("quantized", "save tensor.dequantize()"),
    "torch._utils._rebuild_nested_tensor": _unreadable("nested", "save tensor.unbind()"),
    "torch._utils._rebuild_wrapper_subclass": _unreadable(
        "wrapped", "save plain tensors, and dequantize() those that are quantised"
    ),
    "torch._utils._rebuild_meta_tensor_no_storage": _unreadable("meta", "they have no values"),
}
ORDERED_DICT = "collections.OrderedDict"
SETS = ("builtins.set", "__builtin__.set")
UNDERSTOOD = {
    *_TENSORS,
    *_STORAGES,
    *_DTYPES,
    *SETS,
    ORDERED_DICT,
    "numpy.dtype",
    "numpy.ndarray",
    "_codecs.encode",
}


def as_tensor(value: Any) -> Tensor | None:
    """The tensor that an unpickled value stands for, if any."""
    for _ in range(limits.NESTING):
        if not (isinstance(value, StandIn) and value.maker in _TENSORS):
            return value if isinstance(value, Tensor) else None
        value = _TENSORS[value.maker](value)
    raise CheckpointError(f"it is wrapped more than the limit of {limits.NESTING} deep")
