"""Removes the rows that training has seen rarely or long ago."""

from collections.abc import Callable

import numpy as np

from ag.native.hashes import mix
from storage.engine.open_table import OpenTable
from storage.engine.usage import is_unknown
from storage.format.layout import COUNT_BITS, IMPORTED, MAX_COUNT
from storage.format.segments import KeyedRows

PerRow = Callable[[KeyedRows], np.ndarray]


def _count(batch: KeyedRows) -> np.ndarray:
    return batch.usage & MAX_COUNT


def _date(batch: KeyedRows) -> np.ndarray:
    return batch.usage >> (COUNT_BITS + 1)


def _lot(batch: KeyedRows) -> np.ndarray:
    return np.asarray(mix(batch.keys.tags) >> np.uint64(48), np.int64)


# Rows rank by these, in turn. Each takes few values among the rows that tie on those before it.
_RANKS: tuple[PerRow, ...] = _count, _date, _lot, lambda batch: batch.keys.tags


def prune(
    table: OpenTable,
    min_count: int | None,
    max_age: int | None,
    max_rows: int | None,
    include_imported: bool,
    dry_run: bool,
) -> int:
    def may_go(batch: KeyedRows) -> np.ndarray:
        return ~is_unknown(table, batch.keys.tags) & (include_imported or batch.usage & IMPORTED == 0)

    def is_unused(batch: KeyedRows) -> np.ndarray:
        picked = _count(batch) < (min_count or 0)
        if max_age is not None:
            picked |= _date(batch) < table.updates - min(max_age, table.updates)
        return picked & may_go(batch)

    def doomed_rows() -> PerRow:
        if max_rows is None or table.count <= max_rows:
            return is_unused
        left = table.count - (0 if min_count is None and max_age is None else _number_of(table, is_unused))
        is_surplus = _lowest(table, lambda batch: may_go(batch) & ~is_unused(batch), left - max_rows)
        return lambda batch: is_unused(batch) | is_surplus(batch)

    if dry_run:
        return _number_of(table, doomed_rows())
    with table.session.lock().exclusive:
        table.check_store_writable()
        table.descriptor.close_for_changes()
        table.session.writer.finish()
        doomed = doomed_rows()
        table.changed, before = True, table.count
        try:
            for name, keyspace in table.keyspaces.items():
                keyspace.prune(doomed if name == "rows" else is_unused)
        finally:
            table.descriptor.native.changes += table.count != before
        return before - table.count


def _number_of(table: OpenTable, picked: PerRow) -> int:
    return sum(int(np.count_nonzero(picked(batch))) for batch in table.scan(columns=0)[1])


def _lowest(table: OpenTable, among: PerRow, wanted: int) -> PerRow:
    """Picks the `wanted` rows of lowest rank. It keeps a histogram, not a number for each row, and so takes passes."""
    bounds: list[int] = []  # The ranks of the last row that is picked, as far as they are known.

    def compared(batch: KeyedRows) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are below the bounds, and which are on them."""
        below, tied = np.zeros(len(batch.usage), np.bool_), among(batch)
        for rank, bound in zip(_RANKS, bounds, strict=False):
            below, tied = below | tied & (rank(batch) < bound), tied & (rank(batch) == bound)
        return below, tied

    if wanted <= 0:
        return lambda batch: compared(batch)[0]
    for rank in _RANKS:
        values, counts = np.empty((2, 0), np.int64)
        for batch in table.scan(columns=0)[1]:
            found, times = np.unique(rank(batch)[compared(batch)[1]], return_counts=True)
            values, places = np.unique(np.concatenate([values, found]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, times])).astype(np.int64)
        if counts.sum() <= wanted:
            break
        last = counts.cumsum().searchsorted(wanted)
        bounds.append(values[last])
        wanted -= int(counts[:last].sum())
        if counts[last] == wanted:
            break
    return lambda batch: np.logical_or(*compared(batch))
