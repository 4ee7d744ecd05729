"""Tensors whose shape and type are known before their values are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from storage.inputs import limits
from storage.inputs.elements import Element, convert
from storage.inputs.errors import FileError
from storage.inputs.files import Blob

Shape = tuple[int, ...]
BLOCK_BYTES = 4 * limits.MIB


class Tensor(ABC):
    shape: Shape
    dtype: np.dtype  # `read` gives this type by default.
    stored_as: str  # The file's type may be one that NumPy lacks, such as "bfloat16".
    nbytes: int  # It counts the bytes in the file.

    @abstractmethod
    def read(self, dtype: np.dtype | None = None, rows: slice | None = None) -> np.ndarray:
        """A new array: all of the tensor, or consecutive rows of it."""

    def verify(self, dtype: np.dtype) -> None:
        """Raises now what `read(dtype)` would raise."""
        self.read(dtype)

    def blocks(self, dtype: np.dtype, size: int = BLOCK_BYTES) -> Iterator[np.ndarray]:
        """The rows in order, about `size` bytes at a time."""
        if not self.shape or not math.prod(self.shape):
            yield self.read(dtype)
            return
        step = max(1, size // (math.prod(self.shape[1:]) * dtype.itemsize))
        for start in range(0, self.shape[0], step):
            yield self.read(dtype, slice(start, start + step))

    def transposed(self) -> "Tensor":
        return Computed(self.shape[::-1], self.dtype, lambda: self.read().T)


def sizes(values: Any, what: str) -> Shape:
    """Checks a shape, strides or offsets that came from a file."""
    if type(values) not in (tuple, list):
        raise FileError(f"the {what} is not a list of integers")
    if len(values) > limits.DIMENSIONS:
        raise FileError(f"the {what} has {len(values)} dimensions; the limit is {limits.DIMENSIONS}")
    if not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise FileError(f"the {what} holds something other than a size from 0 to 2**63")
    return tuple(values)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first of a view to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Strided(Tensor):
    """A view of a blob. The offset and strides count elements."""

    def __init__(
        self, blob: Blob, element: Element, shape: Shape, strides: Shape, offset: int = 0, order: str = "<"
    ) -> None:
        if len(strides) != len(shape):
            raise FileError(f"the shape {shape} does not go with the strides {strides}")
        # NumPy refuses such a shape even when another of its sizes is 0.
        if math.prod(n for n in shape if n) >= 2**56:
            raise FileError(f"the shape {shape} is too large for any array")
        span, itemsize = _span(shape, strides), element.raw.itemsize
        if span and (offset + span) * itemsize > blob.size:
            raise FileError(
                f"the shape {shape} with strides {strides} and offset {offset} needs "
                f"{(offset + span) * itemsize:,} bytes of {element.name}, but {blob.size:,} are stored"
            )
        self.shape, self.dtype, self.stored_as = shape, element.dtype, element.name
        self.nbytes = math.prod(shape) * itemsize
        self.repeated_bytes = max(0, self.nbytes - span * itemsize)
        self._blob, self._element, self._offset, self._order = blob, element, offset, order
        self._raw = np.dtype(order + element.raw.str[1:])
        self._strides = tuple(stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True))

    def transposed(self) -> Tensor:
        shape, strides = self.shape[::-1], self._strides[::-1]
        return Strided(self._blob, self._element, shape, strides, self._offset, self._order)

    def verify(self, dtype: np.dtype) -> None:
        self._blob.verify()
        if not np.can_cast(self.dtype, dtype):
            for _ in self.blocks(dtype):
                pass

    def read(self, dtype: np.dtype | None = None, rows: slice | None = None) -> np.ndarray:
        self._blob.verify()
        shape, offset = self.shape, self._offset
        if rows is not None:
            chosen = range(shape[0])[rows]
            shape, offset = (len(chosen), *shape[1:]), offset + chosen.start * self._strides[0]
        out = np.empty(shape, self.dtype if dtype is None else dtype)
        if out.size:
            self._fill(out.reshape(shape or 1), offset, self._strides or (0,))
        return out

    def _fill(self, out: np.ndarray, offset: int, strides: Shape) -> None:
        itemsize, span = self._raw.itemsize, _span(out.shape, strides)
        packed = all(
            n == 1 or a == b for n, a, b in zip(out.shape, strides, row_major(out.shape), strict=True)
        )
        if packed and out.flags.c_contiguous and out.dtype == self._raw and not self._element.decode:
            self._blob.read_into(offset * itemsize, out.reshape(-1).view(np.uint8).data)
        elif max(span, out.size) * itemsize > BLOCK_BYTES or span > max(16 * out.size, 16384):
            # Halve the outermost axis until a piece is small and mostly wanted.
            axis = max((a for a, n in enumerate(out.shape) if n > 1), key=strides.__getitem__)
            half = out.shape[axis] // 2
            first, second = np.split(out, [half], axis)
            self._fill(first, offset, strides)
            self._fill(second, offset + half * strides[axis], strides)
        else:
            raw = np.empty(span * itemsize, np.uint8)
            self._blob.read_into(offset * itemsize, raw.data)
            view: np.ndarray = np.ndarray(out.shape, self._raw, raw, strides=[s * itemsize for s in strides])
            convert(self._element.decode(view) if self._element.decode else view, out)


class Computed(Tensor):
    """The result of a function, which is called for each read so that no result is held."""

    def __init__(self, shape: Shape, dtype: np.dtype, compute: Callable[[], np.ndarray]) -> None:
        self.shape, self.dtype, self.stored_as = shape, dtype, dtype.name
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._compute = compute

    def read(self, dtype: np.dtype | None = None, rows: slice | None = None) -> np.ndarray:
        values = self._compute()
        if rows is None and (dtype is None or dtype == values.dtype):
            return values
        return InMemory(values).read(dtype, rows)

    def blocks(self, dtype: np.dtype, size: int = BLOCK_BYTES) -> Iterator[np.ndarray]:
        return InMemory(self._compute()).blocks(dtype, size)


class InMemory(Tensor):
    def __init__(self, values: np.ndarray) -> None:
        self.shape, self.dtype, self.stored_as = values.shape, values.dtype, values.dtype.name
        self.nbytes = values.nbytes
        self._values = values

    def verify(self, dtype: np.dtype) -> None:
        if not np.can_cast(self.dtype, dtype):
            self.read(dtype)

    def read(self, dtype: np.dtype | None = None, rows: slice | None = None) -> np.ndarray:
        values = self._values if rows is None else self._values[rows]
        out = np.empty(values.shape, self.dtype if dtype is None else dtype)
        convert(values, out)
        return out


class Unreadable(Tensor):
    """A kind of tensor that we cannot read. It is an error only for somebody who wants its values."""

    def __init__(self, kind: str, cure: str) -> None:
        self.shape, self.dtype, self.stored_as, self.nbytes = (), np.dtype(np.void), kind, 0
        self.reason = f"{kind} tensors cannot be read; {cure}"

    def read(self, dtype: np.dtype | None = None, rows: slice | None = None) -> np.ndarray:
        raise FileError(self.reason)
