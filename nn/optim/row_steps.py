"""What a step does with the row gradients of one Param or table. The step's kernel calls these through its entries."""

from ag.backend import (
    FINITE,
    ITEM_BYTES,
    NOT_FINITE,
    Linked,
    NativeCell,
    Words,
    add_to,
    discard_rows,
    pointer,
    real,
    words,
    zero_bytes,
)
from nn.core.row_kernels import EXTRA, IS_FINITE, ROW_WIDTH, are_finite, merge, row_of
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
from storage.backend import KEY_COUNT, KEY_SLOTS, KEY_TAGS, begin_update, column_of, end_update, slot_bytes


def _sum(cell: NativeCell) -> int:
    return merge(cell) or (OK if words(cell.sparse_gradients)[IS_FINITE] else NON_FINITE)


def _describe(entry: StepEntry, part: Words, slots: int) -> None:
    entry.gradients, entry.slots, entry.row_count, entry.width = (
        part[EXTRA],
        words(slots),
        part[KEY_COUNT],
        part[ROW_WIDTH],
    )


def _fold(entry: StepEntry, cell: NativeCell) -> None:
    part, gradient, finite = words(cell.sparse_gradients), pointer(cell.gradient, real), True
    if not cell.has_gradient:
        zero_bytes(gradient, entry.size * ITEM_BYTES)
    for i in range(part[KEY_COUNT]):
        row = gradient + words(part[KEY_TAGS])[i] * part[ROW_WIDTH]
        add_to(row, row_of(part, i), part[ROW_WIDTH])
        finite &= are_finite(row, part[ROW_WIDTH])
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
        _describe(entry, words(cell.sparse_gradients), words(cell.sparse_gradients)[KEY_TAGS])
    elif phase == FINISH:
        discard_rows(cell)
    return OK


def _locate(array: StateArray, table: Words) -> None:
    array.start, array.stride = column_of(table, array.column) if array.column else 0, slot_bytes(table)


@Linked
def table_rows(entry: StepEntry, phase: int) -> int:
    cell, table = entry.cell, entry.table
    part = words(cell.sparse_gradients)
    if phase == SUM:
        return _sum(cell)
    if phase == LEND:
        status = begin_update(table, part, entry.table_layout)
        if status:
            return status
        _describe(entry, part, part[KEY_SLOTS])
        entry.rows, entry.slot_bytes = column_of(table, 0), slot_bytes(table)
        _locate(entry.state.steps, table)
        for k in range(entry.state.array_count):
            _locate(entry.state.arrays[k], table)
        return OK
    end_update(table, part, phase == FINISH)
    if phase == FINISH:
        discard_rows(cell)
    return OK
