"""An optimizer's state for one Param, as the update kernels see it."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ag.backend import Array, Ref, Struct, address, aligned_bytes, words_of
from nn.core.payload import Payload

ROW_STEPS = "row_steps"


class StateArray(Struct):
    start: int  # The address of its first row, or 0 if there is no such array.
    stride: int  # The bytes from row to row.
    width: int
    column: int  # In a table, the number of the column that holds it, or 0.


class StateArrays(Struct):
    """What a rule's kernel needs to find a row's state."""

    steps: StateArray  # Each row's count of steps.
    array_count: int
    arrays: Array[StateArray]


class NativeState(Struct):
    layout: int  # The number of the rule's layout that the arrays were checked against, or 0.
    step: int
    rows: int  # A dense Param is one row.
    arrays: Ref[StateArrays]


def _describe(steps: Any, arrays: Sequence[Any]) -> np.ndarray:
    return np.array(
        words_of(StateArrays.values(steps=steps, array_count=len(arrays), arrays=arrays)), np.int64
    )


def _in_memory(steps: int, arrays: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """The `StateArrays` of a Param. `steps` is an address, or 0."""

    def at(start: int, width: int, item_bytes: int) -> Any:
        return StateArray.values(start=start, stride=width * item_bytes, width=width, column=0)

    return _describe(at(steps, 1, 8), [at(address(x), x.size // rows, x.itemsize) for x in arrays])


def in_columns(steps: int, columns: Sequence[int], widths: Sequence[int]) -> np.ndarray:
    """The `StateArrays` of a table, given the numbers of its columns. Each step fills in where those lie."""

    def at(column: int, width: int) -> Any:
        return StateArray.values(start=0, stride=0, width=width, column=column)

    return _describe(at(steps, 1), list(map(at, columns, widths)))


def _own(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copy = aligned_bytes(array.size * dtype.itemsize).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OptimizerState:
    """Guarded by its Param's mutex."""

    def __init__(self, payload: Payload) -> None:
        label, step, data = payload
        if (
            not isinstance(label, str)
            or not isinstance(data, Mapping)
            or not 0 <= operator.index(step) < 1 << 63
        ):
            raise TypeError("a Payload is a str, a step count from 0, and a dict of arrays by name")
        self.label = label
        self.data = {name: np.array(array, order="C") for name, array in data.items()}
        if odd := [
            name for name, x in self.data.items() if not isinstance(name, str) or x.dtype.kind not in "fiub"
        ]:
            raise TypeError(f"a Payload holds arrays of numbers under str names, which {odd[0]!r} is not")
        self.native = NativeState.blank()
        self.native.step, self.address = step, self.native.address
        self._restored_at: int | None = None

    def mark_restored(self) -> None:
        self._restored_at = self.native.step

    @property
    def is_restored(self) -> bool:
        """Whether an optimizer's `load_state_dict` set it, and no step has used it since."""
        return self._restored_at == self.native.step

    def payload(self) -> Payload:
        return Payload(self.label, self.native.step, {name: x.copy() for name, x in self.data.items()})

    def fit(
        self, rule: int, dtype: np.dtype, rows: int | None, wanted: dict[str, tuple[tuple[int, ...], float]]
    ) -> None:
        """Checks the arrays against the shapes that a rule wants, and makes the missing ones from their fills.

        `rows` is None for a dense Param.
        """
        self.native.layout = 0
        if rows is not None:
            wanted = {**wanted, ROW_STEPS: ((rows,), self.native.step)}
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
        self._described = _in_memory(0 if rows is None else address(arrays.pop()), arrays, rows or 1)
        self.native.rows, self.native.arrays = 1 if rows is None else rows, address(self._described)
        self.native.layout = rule
