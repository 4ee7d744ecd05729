"""Brings the ranks' gradients together before a step."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ag.backend import cell
from nn.core import row_gradients
from nn.core.param_impl import ParamImpl
from nn.core.row_gradients import RowGradient
from nn.core.table_param import TableImpl
from nn.core.tree import Impl
from nn.distributed import keys as wire
from nn.distributed.communicator import Communicator
from nn.optim import Optimizer
from nn.optim.step_kernel import add_power_sum

# Smaller gradients are copied into one buffer. For larger ones the copying costs more than a call of their own.
_LARGE_BYTES = 256 << 10
_FIELDS = 5


def dense_flags(params: Sequence[ParamImpl]) -> bytes:
    return bytes([param.cell.words[cell.HAS_GRADIENT] != 0 for param in params])


def add_dense(communicator: Communicator, params: Sequence[ParamImpl], flags: Sequence[bytes]) -> None:
    """Gives all ranks the sum, for each Param that has a gradient on some rank. `flags` has each rank's."""
    due = [param.cell for param, *given in zip(params, *flags, strict=True) if any(given)]
    if not due:
        return
    large, small = list[np.ndarray](), defaultdict[np.dtype, list[np.ndarray]](list)
    for memory in due:
        flat = memory.gradient.reshape(-1)
        if not memory.words[cell.HAS_GRADIENT]:
            flat.fill(0)
        (large if flat.nbytes >= _LARGE_BYTES else small[flat.dtype]).append(flat)
    buffers = [np.concatenate(group) for group in small.values()]
    communicator.add_up("adding up gradients", large + buffers)
    for buffer, group in zip(buffers, small.values(), strict=True):
        start = 0
        for flat in group:
            flat[:] = buffer[start : start + len(flat)]
            start += len(flat)
    all_finite = all(map(_is_finite, large + buffers))
    for memory in due:
        finite = all_finite or _is_finite(memory.gradient)
        memory.words[cell.HAS_GRADIENT] = cell.FINITE if finite else cell.NOT_FINITE


def _is_finite(array: np.ndarray) -> bool:
    return row_gradients.all_finite[array.dtype](array.reshape(1, -1))


def send_rows(communicator: Communicator, entries: Sequence[Impl]) -> list[tuple[TableImpl, RowGradient]]:
    """Moves row gradients to their owners: one rank for a table's, all for those of a matrix in memory.

    Returns what this rank's tables now have.
    """
    parcels: list[list[np.ndarray]] = [[] for _ in range(communicator.size)]
    for number, entry in enumerate(entries):
        if (taken := _rows_of(entry)) is None:
            continue
        head, (keys, counts, rows) = np.array([number], np.int64), taken
        if isinstance(entry, ParamImpl):
            rows = rows.copy()
            for parcel in parcels:
                parcel += head, np.asarray(keys), head[:0], counts, rows
        else:
            for parcel, (places, packed) in zip(parcels, wire.route(keys, communicator.size), strict=True):
                parcel += head, *packed, counts[places], rows.take(places, 0)
        entry.cell.locked(entry.cell.discard_rows)
    owners: dict[TableImpl, None] = {}
    for parcel in communicator.exchange("sending row gradients", parcels):
        for start in range(0, len(parcel), _FIELDS):
            head, numbers, text, counts, rows = parcel[start : start + _FIELDS]
            if len(numbers):
                entry, keys = entries[head.view(np.int64)[0]], wire.arrived(numbers, text)
                width = entry.shape[1] if isinstance(entry, ParamImpl) else entry.table.dim
                rows = rows.view(entry.dtype).reshape(len(keys), width)
                row_gradients.add(entry.cell, RowGradient(keys, counts.view(np.int64), rows), entry.label)
                if isinstance(entry, TableImpl):
                    owners[entry] = None
    return [(entry, total) for entry in owners if (total := _rows_of(entry))]


def _rows_of(entry: Impl) -> RowGradient | None:
    """Between rounds no thread delivers, so the rows stay where they are."""
    if not entry.cell.words[cell.ROW_GRADIENTS]:
        return None
    return entry.cell.locked(lambda: row_gradients.read(entry.cell, entry.label))


def check_tables(
    communicator: Communicator, optimizer: Optimizer, owned: Sequence[tuple[TableImpl, RowGradient]]
) -> float:
    """Raises on all ranks if any has a row gradient that is not finite. Gives all tables' share of the norm."""
    non_finite = [entry.label for entry, gradient in owned if not _is_finite(gradient.rows)]
    share, p = 0.0, float(optimizer.norm_type)
    if optimizer.clip_grad_norm is not None:
        for _, gradient in owned:
            share = add_power_sum(share, gradient.rows, p)
    labels, shares = zip(*communicator.gather("checking row gradients", (non_finite, share)), strict=True)
    if any(labels):
        raise FloatingPointError(
            f"the gradient of {max(labels)[0]} is not finite, so no rank has taken this step"
        )
    return max(shares) if p == math.inf else sum(shares)
