"""Plain values that cross the package's boundary."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike


class Column(NamedTuple):
    """Optimizer state that is kept beside each row: `width` values, `fill` until first updated."""

    name: str
    width: int
    dtype: DTypeLike
    fill: float = 0


class Record(NamedTuple):
    """A named entry that is committed with the rows. `meta` must be JSON."""

    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


class PackedKeys(NamedTuple):
    """String keys as UTF-8: key i is `data[offsets[i]:offsets[i + 1]]`, with uint8 and int64 arrays."""

    data: np.ndarray
    offsets: np.ndarray
