"""An optimizer's state for one Param, as the update kernels see it."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from ag.backend import address, aligned_bytes
from nn.core.payload import Payload

RULE = 0  # The number of the layout that the arrays were checked against, or 0.
STEP = 1
ROWS = 2  # A dense Param is one row.
BLOCK = 3  # The address of a block: see `block`.

ROW_STEPS = "row_steps"


def block(steps: int, arrays: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """What a rule's kernel needs: an (address, bytes from row to row, width) for the step counts and each array."""
    widths = [array.size // max(rows, 1) for array in arrays]
    parts = (
        x for a, width in zip(arrays, widths, strict=True) for x in (address(a), width * a.itemsize, width)
    )
    return np.array([steps, 8, 1, *parts], np.int64)


def _own(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copy = aligned_bytes(array.size * dtype.itemsize).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OptimizerState:
    """Guarded by its Param's mutex."""

    def __init__(self, payload: Payload) -> None:
        label, step, data = payload
        if not isinstance(label, str) or not isinstance(data, Mapping) or operator.index(step) < 0:
            raise TypeError("a Payload is a str, a step count from 0, and a dict of arrays by name")
        self.label = label
        self.data = {name: np.array(array, order="C") for name, array in data.items()}
        if odd := [
            name for name, x in self.data.items() if not isinstance(name, str) or x.dtype.kind not in "fiub"
        ]:
            raise TypeError(f"a Payload holds arrays of numbers under str names, which {odd[0]!r} is not")
        self.words = np.array([0, step, 0, 0], np.int64)
        self.address = address(self.words)
        self._restored_at: int | None = None

    def mark_restored(self) -> None:
        self._restored_at = int(self.words[STEP])

    @property
    def is_restored(self) -> bool:
        """Whether an optimizer's `load_state_dict` set it, and no step has used it since."""
        return self._restored_at == int(self.words[STEP])

    def payload(self) -> Payload:
        return Payload(self.label, int(self.words[STEP]), {name: x.copy() for name, x in self.data.items()})

    def fit(
        self, rule: int, dtype: np.dtype, rows: int | None, wanted: dict[str, tuple[tuple[int, ...], float]]
    ) -> None:
        """Checks the arrays against the shapes that a rule wants, and makes the missing ones from their fills.

        `rows` is None for a dense Param.
        """
        self.words[RULE] = 0
        if rows is not None:
            wanted = {**wanted, ROW_STEPS: ((rows,), int(self.words[STEP]))}
        for name, (shape, _) in wanted.items():
            if name in self.data and self.data[name].shape != shape and 0 not in shape:
                raise ValueError(f"its payload's {name!r} has shape {self.data[name].shape}, not {shape}")
        arrays = []
        for name, (shape, fill) in wanted.items():
            kind = np.dtype(np.int64) if name == ROW_STEPS else dtype
            if 0 in shape:
                arrays.append(np.empty(shape, kind))
            else:
                self.data[name] = _own(self.data.get(name, np.broadcast_to(fill, shape)), kind)
                arrays.append(self.data[name])
        self._arrays = list(arrays)
        self._block = block(0 if rows is None else address(arrays.pop()), arrays, rows or 1)
        self.words[ROWS], self.words[BLOCK] = 1 if rows is None else rows, address(self._block)
        self.words[RULE] = rule
