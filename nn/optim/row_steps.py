"""What a step does with the row gradients of one Param or table. The step's kernel calls these through its entries."""

from ag.backend import (
    FINITE,
    ITEM_BYTES,
    NOT_FINITE,
    Linked,
    NativeCell,
    SparseGradient,
    Words,
    add_to,
    are_finite,
    discard_rows,
    merge,
    pointer,
    real,
    row_of,
    zero_bytes,
)
from nn.core.state import NativeState, StateArray
from nn.optim.entries import (
    FINISH,
    LEND,
    NON_FINITE,
    OK,
    SUM,
    UNPREPARED,
    StepEntry,
)
from storage.backend import (
    NativeTable,
    begin_update,
    column_of,
    end_update,
    slot_bytes,
)


def _newest(cell: NativeCell) -> SparseGradient:
    return SparseGradient.at(cell.sparse_gradients)


def _sum(cell: NativeCell) -> int:
    return merge(cell) or (OK if _newest(cell).is_finite else NON_FINITE)


def _describe(entry: StepEntry, sparse: SparseGradient, slots: Words) -> None:
    entry.gradients, entry.slots, entry.row_count, entry.width = (
        sparse.rows,
        slots,
        sparse.key_count,
        sparse.width,
    )


def _fold(entry: StepEntry, cell: NativeCell) -> None:
    sparse, gradient, finite = _newest(cell), pointer(cell.gradient, real), True
    if not cell.has_gradient:
        zero_bytes(gradient, entry.size * ITEM_BYTES)
    for i in range(sparse.key_count):
        row = gradient + sparse.tags[i] * sparse.width
        add_to(row, row_of(sparse, i), sparse.width)
        finite &= are_finite(row, sparse.width)
    cell.has_gradient = FINITE if finite and cell.has_gradient != NOT_FINITE else NOT_FINITE
    discard_rows(cell)


@Linked
def param_rows(entry: StepEntry, phase: int) -> int:
    """A Param that is also used whole, as a tied output layer is, gets one dense update of the sum."""
    cell = entry.cell
    if phase == SUM:
        status = _sum(cell)
        if status:
            return status
        payload = NativeState.at(cell.payload)
        if not payload or payload.layout != entry.layout:
            return UNPREPARED
        if cell.has_gradient or not payload.arrays.steps.start:  # Its rows have no step counts.
            _fold(entry, cell)
    elif phase == LEND:
        _describe(entry, _newest(cell), _newest(cell).tags)
    elif phase == FINISH:
        discard_rows(cell)
    return OK


def _locate(array: StateArray, table: NativeTable) -> None:
    array.start, array.stride = column_of(table, array.column) if array.column else 0, slot_bytes(table)


@Linked
def table_rows(entry: StepEntry, phase: int) -> int:
    cell, table = entry.cell, entry.table
    sparse = _newest(cell)
    if phase == SUM:
        return _sum(cell)
    if phase == LEND:
        status = begin_update(table, sparse, entry.table_layout)
        if status:
            return status
        _describe(entry, sparse, sparse.slots)
        entry.rows, entry.slot_bytes = column_of(table, 0), slot_bytes(table)
        _locate(entry.state.steps, table)
        for k in range(entry.state.array_count):
            _locate(entry.state.arrays[k], table)
        return OK
    end_update(table, sparse, phase == FINISH)
    if phase == FINISH:
        discard_rows(cell)
    return OK
