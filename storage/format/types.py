"""Plain values that cross the package's boundary."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

# A dense parameter's record has the array VALUE. If it has optimizer state too, `meta[RULE]` names the optimizer.
VALUE, RULE = "value", "label"
LOCAL = "local"  # Files of changes leave out a record that has this in its `meta`.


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

    def without_state(self) -> "Record":
        """Of a dense parameter's record, all but the optimizer's state. Any other record stays as it is."""
        if RULE not in self.meta or VALUE not in self.arrays:
            return self
        meta = {key: x for key, x in self.meta.items() if key not in (RULE, "step")}
        return Record(meta, {VALUE: self.arrays[VALUE]})


class PackedKeys(NamedTuple):
    """String keys as UTF-8: key i is `data[offsets[i]:offsets[i + 1]]`, with uint8 and int64 arrays."""

    data: np.ndarray
    offsets: np.ndarray
