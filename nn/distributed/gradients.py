"""Brings the gradients of rows to their owners, and checks the gradients that only one rank has.

A few small dense gradients travel with them, to every rank, which spares them a collective of their own.
"""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from ag.backend import (
    ITEM_BYTES,
    IntegerMatrix,
    Integers,
    Native,
    NativeCell,
    Ref,
    Request,
    RequestHeader,
    SparseGradient,
    Struct,
    acquire,
    add_gradient,
    add_sparse_gradient,
    address_of,
    discard_rows,
    merge,
    new_gradient,
    pointer,
    real,
    release,
    row_gradients,
    row_of,
    zero_bytes,
)
from nn.core.param import Param
from nn.core.tree import Entry
from nn.distributed.communicator import Communicator
from nn.distributed.messages import (
    ALL_ROWS,
    CLOSING,
    DENSE,
    OWN_ROWS,
    Box,
    Load,
    Message,
    Outbox,
    addresses_of,
    first_section,
    next_section,
    rows_of,
    view_keys,
    write,
)
from nn.optim import Optimizer
from nn.optim.step_kernel import add_power_sum

_LARGE = 1e30  # The sum of smaller numbers from all ranks cannot overflow.


class _Member(Struct):
    cell: Ref[NativeCell]
    item_bytes: int
    rows_kind: int  # That of the sections for its rows.
    is_small: int  # Its dense gradient travels too.
    may_overflow: int


def _has_large(sparse: SparseGradient) -> bool:
    rows, moderate = row_of(sparse, 0), True
    for i in range(sparse.key_count * sparse.width):
        moderate &= abs(rows[i]) < _LARGE
    return not moderate


@Native
def _sum_rows(members: IntegerMatrix) -> tuple[int, int]:
    """For the members of one float type. Returns a status, with the member that is its cause."""
    for k in range(len(members)):
        member = _Member.of(members)[k]
        cell = member.cell
        if member.item_bytes == ITEM_BYTES and cell.sparse_gradients:
            acquire(cell.ref.mutex)
            status = merge(cell)
            release(cell.ref.mutex)
            if status:
                return status, k
            member.may_overflow = member.rows_kind == OWN_ROWS and _has_large(
                SparseGradient.at(cell.sparse_gradients)
            )
    return 0, 0


@Native
def _discard(members: IntegerMatrix) -> None:
    for k in range(len(members)):
        member = _Member.of(members)[k]
        cell, member.may_overflow = member.cell, 0
        acquire(cell.ref.mutex)
        discard_rows(cell)
        if member.is_small:
            cell.has_gradient = 0
        release(cell.ref.mutex)


@Native
def _send(members: IntegerMatrix, loads: IntegerMatrix, boxes: IntegerMatrix, out: int, room: int) -> int:
    """Between rounds no thread delivers, so the gradients stay where they are."""
    count = may_overflow = 0
    for k in range(len(members)):
        member = _Member.of(members)[k]
        cell, sparse = member.cell, SparseGradient.at(member.cell.sparse_gradients)
        if sparse:
            load, count, may_overflow = Load.of(loads)[count], count + 1, may_overflow | member.may_overflow
            load.kind, load.name, load.flag = member.rows_kind, k, sparse.is_finite
            load.keys, load.rows = Request.at(address_of(sparse)), sparse.rows
            load.row_bytes = sparse.width * member.item_bytes
        if member.is_small and cell.has_gradient:
            load, count = Load.of(loads)[count], count + 1
            load.kind, load.name, load.flag = DENSE, k, 0
            load.keys, load.rows, load.row_bytes = Request.at(0), cell.gradient, cell.nbytes
    total = write(CLOSING, Load.of(loads), count, Box.of(boxes), len(boxes), out, room)
    if total <= room:
        for rank in range(len(boxes)):
            Message.at(Box.of(boxes)[rank].start).may_overflow = may_overflow
    return total


@Native
def _receive(members: IntegerMatrix, received: Integers) -> tuple[bool, bool]:
    """For the members of one float type. Returns whether there was memory, and whether sums may overflow."""
    request, may_overflow = Request.on_stack(), False
    for rank in range(len(received)):
        message = Message.at(received[rank])
        section, may_overflow = first_section(message), may_overflow or message.may_overflow != 0
        for _ in range(message.section_count):
            member = _Member.of(members)[section.name]
            cell = member.cell
            if member.item_bytes == ITEM_BYTES and section.kind == DENSE:
                add_gradient(cell, pointer(rows_of(section), real), cell.nbytes // ITEM_BYTES, False)
            elif member.item_bytes == ITEM_BYTES:
                zero_bytes(request, RequestHeader.SIZE)
                view_keys(request, section)
                request.slots = request.counts  # Without an epoch they are never used.
                sparse = new_gradient(request, 0)
                if not sparse:
                    return False, may_overflow
                sparse.rows, sparse.width = rows_of(section), section.row_bytes // ITEM_BYTES
                sparse.is_finite = section.flag
                add_sparse_gradient(cell, sparse)
            section = next_section(section)
    return True, may_overflow


class Gradients:
    """Those of an optimizer's entries. A table's rows go to one rank each, and those of a matrix in memory to all."""

    def __init__(self, ranks: int, entries: Sequence[Entry], small: Collection[Entry]) -> None:
        self._entries, self._outbox = entries, Outbox(ranks)
        members = [
            _Member.values(
                cell=entry._cell.address, item_bytes=entry.dtype.itemsize, is_small=entry in small, may_overflow=0,
                rows_kind=ALL_ROWS if isinstance(entry, Param) else OWN_ROWS,
            )
            for entry in entries
        ]  # fmt: skip
        self._members = np.array(members, np.int64).reshape(-1, len(_Member.FIELDS))
        self._loads = np.empty((2 * len(entries), len(Load.FIELDS)), np.int64)
        self._dtypes = [
            dtype for dtype in dict.fromkeys(entry.dtype for entry in entries) if dtype.kind == "f"
        ]

    def notes_alone(self, notes: Sequence[bytes]) -> list[np.ndarray]:
        return self._outbox.fill(_send.call, notes, self._members[:0], self._loads)

    def take(self, notes: Sequence[bytes]) -> list[np.ndarray]:
        """Moves the gradients into a message for each rank."""
        for dtype in self._dtypes:
            status, cause = _sum_rows[dtype](self._members)
            if status:
                raise row_gradients.error_for(status, self._entries[cause]._label)
        outgoing = self._outbox.fill(_send.call, notes, self._members, self._loads)
        self.discard()
        return outgoing

    def add(self, received: Sequence[np.ndarray]) -> bool:
        """In the order of the ranks. Gives whether a table's sum may overflow on any.

        The rows stay in the messages, which must live until `discard`.
        """
        addresses, may_overflow = addresses_of(received), False
        for dtype in self._dtypes:
            has_memory, may_overflow = _receive[dtype](self._members, addresses)
            if not has_memory:
                raise MemoryError("no memory for the gradients of rows from other ranks")
        return may_overflow

    def discard(self) -> None:
        _discard.call(self._members)

    def of_tables(self) -> list[tuple[Entry, np.ndarray]]:
        """The sums that this rank's tables have."""
        tables = [entry for entry in self._entries if not isinstance(entry, Param)]
        sums = [
            table._cell.locked(functools.partial(row_gradients.read, table._cell, table._label))
            for table in tables
        ]
        return [(table, total.rows) for table, total in zip(tables, sums, strict=True) if total]


def is_finite(array: np.ndarray) -> bool:
    return row_gradients.all_finite[array.dtype](array.reshape(1, -1))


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
