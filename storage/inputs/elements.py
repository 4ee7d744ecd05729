"""The element types that files hold, and how each becomes a NumPy type without loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from storage.inputs.errors import FileError


@dataclass(frozen=True)
class Element:
    name: str  # PyTorch spells it so.
    code: str  # safetensors spells it so.
    storage: str  # It is empty if PyTorch has no typed storage class for it.
    raw: np.dtype  # The bytes are read as this type.
    dtype: np.dtype  # The reader hands out this type.
    decode: Callable[[np.ndarray], np.ndarray] | None = None  # It is None where a cast is enough.


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _from_float8_e5m2(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint16) << 8).view(np.float16)


def _from_float8_e4m3fn(bits: np.ndarray) -> np.ndarray:
    # Placed in a float16, whose exponent bias is 8 more, the same bits are worth 2**-8 as much.
    wide = bits.astype(np.uint16)
    values = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(np.float16) * np.float32(256)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)


def _plain(name: str, code: str, storage: str = "") -> Element:
    return Element(name, code, storage, np.dtype(name), np.dtype(name))


_FLOAT32 = np.dtype(np.float32)
_BYTE = np.dtype(np.uint8)
_ELEMENTS = [
    _plain("float64", "F64", "DoubleStorage"),
    _plain("float32", "F32", "FloatStorage"),
    Element("float16", "F16", "HalfStorage", np.dtype(np.float16), _FLOAT32),
    Element("bfloat16", "BF16", "BFloat16Storage", np.dtype(np.uint16), _FLOAT32, _from_bfloat16),
    Element("float8_e5m2", "F8_E5M2", "", _BYTE, _FLOAT32, _from_float8_e5m2),
    Element("float8_e4m3fn", "F8_E4M3", "", _BYTE, _FLOAT32, _from_float8_e4m3fn),
    _plain("complex128", "C128", "ComplexDoubleStorage"),
    _plain("complex64", "C64", "ComplexFloatStorage"),
    _plain("int64", "I64", "LongStorage"),
    _plain("int32", "I32", "IntStorage"),
    _plain("int16", "I16", "ShortStorage"),
    _plain("int8", "I8", "CharStorage"),
    _plain("uint64", "U64"),
    _plain("uint32", "U32"),
    _plain("uint16", "U16"),
    _plain("uint8", "U8", "ByteStorage"),
    Element("bool", "BOOL", "BoolStorage", _BYTE, np.dtype(bool), lambda bits: bits != 0),
]
BY_NAME = {element.name: element for element in _ELEMENTS}
BY_CODE = {element.code: element for element in _ELEMENTS}
BY_STORAGE = {element.storage: element for element in _ELEMENTS if element.storage}


def convertible(source: np.dtype, target: np.dtype) -> bool:
    """Floats load into floats and integers into integers, of any width. A Buffer keeps bools as integers."""
    return source.kind == target.kind or (source.kind in "biu" and target.kind in "iu")


def convert(values: np.ndarray, out: np.ndarray) -> None:
    """Copies `values` into `out`. Rounding is fine; a value out of range is an error."""
    if out.dtype.kind in "iu" and values.size and not np.can_cast(values.dtype, out.dtype):
        bounds = np.iinfo(out.dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not bounds.min <= extreme <= bounds.max:
                raise FileError(f"the value {extreme} does not fit in {out.dtype}")
    try:
        with np.errstate(all="ignore", over="raise"):
            np.copyto(out, values, casting="unsafe")
    except FloatingPointError:
        largest = np.abs(values[np.isfinite(values)]).max()
        raise FileError(f"a value of size {largest:g} does not fit in {out.dtype}") from None
