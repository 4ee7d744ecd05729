"""What a step does with the row gradients of one Param or table. The step's kernel calls these through its entries."""

from ag.backend import (
    FINITE,
    GRADIENT,
    HAS_GRADIENT,
    ITEM_BYTES,
    NOT_FINITE,
    PAYLOAD,
    ROW_GRADIENTS,
    Linked,
    Words,
    add_to,
    discard_rows,
    pointer,
    real,
    words,
    zero_bytes,
)
from nn.core import state
from nn.core.row_kernels import EXTRA, IS_FINITE, ROW_WIDTH, are_finite, merge, row_of
from nn.optim.entries import (
    CELL,
    COLUMNS,
    FINISH,
    LAYOUT,
    LEND,
    NON_FINITE,
    OK,
    SIZE,
    SUM,
    TABLE,
    TABLE_LAYOUT,
    UNPREPARED,
)
from nn.optim.rule_kernel import BLOCK, COUNT, GRADIENTS, RECORD, SLOTS, VALUES, WIDTH
from storage.backend import KEY_COUNT, KEY_SLOTS, KEY_TAGS, begin_update, column_of, end_update, slot_bytes

_RULE, _STATE_BLOCK = state.RULE, state.BLOCK


def _sum(cell: Words) -> int:
    return merge(cell) or (OK if words(cell[ROW_GRADIENTS])[IS_FINITE] else NON_FINITE)


def _describe(entry: Words, part: Words, slots: int) -> None:
    entry[GRADIENTS], entry[SLOTS], entry[COUNT], entry[WIDTH] = (
        part[EXTRA],
        slots,
        part[KEY_COUNT],
        part[ROW_WIDTH],
    )


def _fold(entry: Words, cell: Words) -> None:
    part, gradient, finite = words(cell[ROW_GRADIENTS]), pointer(cell[GRADIENT], real), True
    if not cell[HAS_GRADIENT]:
        zero_bytes(gradient, entry[SIZE] * ITEM_BYTES)
    for i in range(part[KEY_COUNT]):
        row = gradient + words(part[KEY_TAGS])[i] * part[ROW_WIDTH]
        add_to(row, row_of(part, i), part[ROW_WIDTH])
        finite &= are_finite(row, part[ROW_WIDTH])
    cell[HAS_GRADIENT] = FINITE if finite and cell[HAS_GRADIENT] != NOT_FINITE else NOT_FINITE
    discard_rows(cell)


@Linked
def param_rows(entry: Words, phase: int) -> int:
    """A Param that is also used whole, as a tied output layer is, gets one dense update of the sum."""
    cell = words(entry[CELL])
    if phase == SUM:
        status = _sum(cell)
        if status:
            return status
        payload = words(cell[PAYLOAD])
        if not payload or payload[_RULE] != entry[LAYOUT]:
            return UNPREPARED
        if cell[HAS_GRADIENT] or words(payload[_STATE_BLOCK])[0] == 0:  # Its rows have no step counts.
            _fold(entry, cell)
    elif phase == LEND:
        _describe(entry, words(cell[ROW_GRADIENTS]), words(cell[ROW_GRADIENTS])[KEY_TAGS])
    elif phase == FINISH:
        discard_rows(cell)
    return OK


@Linked
def table_rows(entry: Words, phase: int) -> int:
    cell, table = words(entry[CELL]), words(entry[TABLE])
    part = words(cell[ROW_GRADIENTS])
    if phase == SUM:
        return _sum(cell)
    if phase == LEND:
        status = begin_update(table, part, entry[TABLE_LAYOUT])
        if status:
            return status
        _describe(entry, part, part[KEY_SLOTS])
        entry[VALUES], block, columns = column_of(table, 0), words(entry[BLOCK]), words(entry[COLUMNS])
        entry[RECORD] = slot_bytes(table)
        for k in range(columns[0]):
            block[3 * k], block[3 * k + 1] = (
                column_of(table, columns[k + 1]) if columns[k + 1] else 0,
                entry[RECORD],
            )
        return OK
    end_update(table, part, phase == FINISH)
    if phase == FINISH:
        discard_rows(cell)
    return OK
