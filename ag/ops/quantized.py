"""Weights in int8, as operators take them."""

from typing import Any

from ag.kernels.int8 import packed_shape
from ag.runtime.spec import FLOAT32, Shape, Spec, spec


class Int8Matrix:
    """A weight of this shape, or only some `rows` of it. `packed`, a Param or a node, is from `int8.pack_weight`."""

    def __init__(self, packed: Any, shape: Shape, rows: range | None = None) -> None:
        self.packed, self.shape, self.rows = packed, shape, range(shape[0]) if rows is None else rows

    def chunk(self, count: int) -> list["Int8Matrix"]:
        """Equal runs of its rows, for `linear`."""
        n = len(self.rows) // count
        return [Int8Matrix(self.packed, self.shape, self.rows[i * n : (i + 1) * n]) for i in range(count)]


def unpacked(x: Spec, packed: Spec, shape: Shape) -> Spec:
    """For a planning function: the float weight that `packed` stands for, in a product with x."""
    if x.dtype != FLOAT32:
        raise TypeError(f"a quantized weight takes float32, got {x.dtype}; convert with .to(np.float32)")
    if packed.shape != packed_shape(*shape):
        raise ValueError(f"an array of shape {packed.shape} is no quantized weight of shape {shape}")
    return spec(shape, FLOAT32)
