"""A row's values as they are stored. An int8 row is a float32 scale, and then the values in units of that scale."""

import numpy as np
from numpy.typing import DTypeLike

from storage.format.types import Column

SCALE_BYTES = 4
_STEPS = 127
_LARGEST_SCALE = np.nextafter(np.finfo(np.float32).max / np.float32(_STEPS), np.float32(0))


def column(dim: int, dtype: str) -> Column:
    return Column("", dim + SCALE_BYTES * (dtype == "int8"), dtype)


def read_type(dtype: DTypeLike) -> np.dtype:
    """The type in which rows are read."""
    return np.promote_types(dtype, np.float32)


def decode(stored: np.ndarray) -> np.ndarray:
    """Stored rows as a C array of the type in which they are read."""
    if stored.dtype == np.int8:
        return stored[:, SCALE_BYTES:] * stored[:, :SCALE_BYTES].copy().view(np.float32)
    return stored.astype(read_type(stored.dtype), order="C", copy=False)


def encode(rows: np.ndarray, dtype: str, what: str) -> np.ndarray:
    """(n, dim) numbers as a C array of stored rows. `what` names the table in errors."""
    try:
        with np.errstate(over="raise", under="ignore"):
            floats = np.require(rows, np.float32 if dtype == "int8" else dtype, ["C", "A", "W", "E"])
    except FloatingPointError:
        largest = np.abs(rows[np.isfinite(rows)]).max()
        raise ValueError(f"{what} holds {dtype}, for which the value {largest:g} is too large") from None
    return _quantize(floats, what) if dtype == "int8" else floats


def _quantize(rows: np.ndarray, what: str) -> np.ndarray:
    largest = np.abs(rows).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        raise ValueError(f"{what} holds int8, which has no room for the value {rows[~np.isfinite(rows)][0]}")
    stored = np.empty((len(rows), SCALE_BYTES + rows.shape[1]), np.int8)
    with np.errstate(under="ignore"):
        scales = np.minimum(largest / np.float32(_STEPS), _LARGEST_SCALE)
        stored[:, :SCALE_BYTES] = scales.view(np.int8)
        stored[:, SCALE_BYTES:] = np.rint(rows / np.where(scales, scales, 1)).clip(-_STEPS, _STEPS)
    return stored
