"""Python's access to the row gradients that wait in a cell. Training in one process never needs it."""

from typing import NamedTuple

import numpy as np

from ag.native.jit.builtin import Matrix, Native
from ag.native.jit.intrinsics import copy_bytes, data_of
from ag.native.jit.specialize import ITEM_BYTES
from ag.native.memory import address, copy_from, view_of
from ag.runtime import cell as cells
from ag.runtime.cell import NativeCell
from ag.sparse import kernels
from ag.sparse.kernels import SparseGradient, add_sparse_gradient, are_finite, complete, merge, new_gradient
from ag.sparse.requests import KeyList, Request, RequestHeader, keys_at


class RowGradient(NamedTuple):
    """`rows[i]` is the gradient for `keys[i]`, which was seen `counts[i]` times. No key repeats."""

    keys: KeyList
    counts: np.ndarray
    rows: np.ndarray


def error_for(status: int, label: str) -> Exception:
    if status == kernels.MIXED_KEYS:
        return TypeError(f"{label} has gradients for both integer and string keys; call zero_grad()")
    return MemoryError(f"no memory for the rows of {label}")


@Native
def _merge(cell: NativeCell) -> int:
    return merge(cell)


@Native
def _add(cell: NativeCell, request: Request, rows: Matrix) -> bool:
    sparse = new_gradient(request, rows.shape[1])
    if sparse:
        copy_bytes(sparse.rows, data_of(rows), rows.size * ITEM_BYTES)
        complete(sparse)
        add_sparse_gradient(cell, sparse)
    return bool(sparse)


@Native
def all_finite(rows: Matrix) -> bool:
    return are_finite(data_of(rows), rows.size)


def newest(cell: cells.Cell) -> SparseGradient | None:
    """A copy of the struct, whose addresses hold for as long as the caller has the cell's mutex."""
    at = cell.native.sparse_gradients
    return SparseGradient.at(at).copy() if at else None


def read(cell: cells.Cell, label: str) -> RowGradient | None:
    """Their sum. The caller has the cell's mutex. The rows are not copied, and last until the gradients change."""
    if cell.native.sparse_gradients and (status := _merge[cell.dtype](cell.address)):
        raise error_for(status, label)
    if (sparse := newest(cell)) is None:
        return None
    count, width = sparse.key_count, sparse.width
    rows = view_of(sparse.rows, count * width * cell.dtype.itemsize).view(cell.dtype)
    counts = copy_from(sparse.counts, 8 * count).view(np.int64)
    return RowGradient(keys_at(sparse), counts, rows.reshape(count, width))


def add(cell: cells.Cell, request: np.ndarray, counts: np.ndarray, rows: np.ndarray, label: str) -> None:
    """Adds a row for each key of a `Request`, which was seen so many times. No key may repeat."""
    counts = np.ascontiguousarray(counts, np.int64)
    RequestHeader.of(request).counts = address(counts)
    if len(counts) and not _add[cell.dtype](
        cell.address, address(request), np.require(rows, None, ("C", "A"))
    ):
        raise error_for(kernels.NO_MEMORY, label)
