"""Brings the gradients of rows to their owners, and checks the gradients that only one rank has."""

import math
from collections.abc import Sequence

import numpy as np

from ag.backend import ABSENT, RowGradient, row_gradients
from nn.core.param import Param
from nn.core.table_param import TableParam
from nn.core.tree import Entry
from nn.distributed import keys as wire
from nn.distributed.communicator import Communicator
from nn.optim import Optimizer
from nn.optim.step_kernel import add_power_sum
from storage.backend import new_request, pack

_FIELDS = 5


def is_finite(array: np.ndarray) -> bool:
    return row_gradients.all_finite[array.dtype](array.reshape(1, -1))


def send_rows(communicator: Communicator, entries: Sequence[Entry]) -> list[tuple[Entry, np.ndarray]]:
    """Moves row gradients to their owners: one rank for a table's, all for those of a matrix in memory.

    Returns what this rank's tables now have.
    """
    parcels: list[list[np.ndarray]] = [[] for _ in range(communicator.size)]
    for number, entry in enumerate(entries):
        if (taken := _rows_of(entry)) is None:
            continue
        head, (keys, counts, rows) = np.array([number], np.int64), taken
        if isinstance(entry, Param):
            rows = rows.copy()
            for parcel in parcels:
                parcel += head, np.asarray(keys), head[:0], counts, rows
        else:
            for parcel, (places, packed) in zip(parcels, wire.route(keys, communicator.size), strict=True):
                parcel += head, *packed, counts[places], rows.take(places, 0)
        entry._cell.locked(entry._cell.discard_rows)
    owners: dict[TableParam, None] = {}
    for parcel in communicator.exchange("sending row gradients", parcels):
        for start in range(0, len(parcel), _FIELDS):
            head, numbers, text, counts, rows = parcel[start : start + _FIELDS]
            if len(numbers):
                entry, keys = entries[head.view(np.int64)[0]], wire.arrived(numbers, text)
                width = entry.shape[1] if isinstance(entry, Param) else entry.table.dim
                rows = rows.view(entry.dtype).reshape(len(keys), width)
                # The request points into these two, so they need names that keep them alive.
                hashed, slots = pack(keys), np.full(len(keys), ABSENT, np.int64)
                row_gradients.add(
                    entry._cell, new_request(hashed, slots), counts.view(np.int64), rows, entry._label
                )
                if isinstance(entry, TableParam):
                    owners[entry] = None
    return [(entry, total.rows) for entry in owners if (total := _rows_of(entry))]


def _rows_of(entry: Entry) -> RowGradient | None:
    """Between rounds no thread delivers, so the rows stay where they are."""
    if not entry._cell.native.sparse_gradients:
        return None
    return entry._cell.locked(lambda: row_gradients.read(entry._cell, entry._label))


def check_parts(
    communicator: Communicator, optimizer: Optimizer, parts: Sequence[tuple[Entry, np.ndarray]]
) -> float:
    """For the gradients that only this rank has. Raises on all ranks if any is not finite.

    Gives what those of all ranks add to the sum under the norm's root.
    """
    non_finite = [entry._label for entry, gradient in parts if not is_finite(gradient)]
    share, p = 0.0, float(optimizer.norm_type)
    if optimizer.clip_grad_norm is not None:
        for _, gradient in parts:
            share = add_power_sum(share, gradient, p)
    labels, shares = zip(*communicator.gather("checking gradients", (non_finite, share)), strict=True)
    if any(labels):
        raise FloatingPointError(
            f"the gradient of {max(labels)[0]} is not finite, so no rank has taken this step"
        )
    return max(shares) if p == math.inf else sum(shares)
