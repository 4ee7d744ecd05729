"""Filling tables in bulk: imports, and copies of whole rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ag.native.signals import check_interrupt
from storage import settings
from storage.cache import Budget
from storage.keys import KeyList, pack, pack_bytes, unpack
from storage.layout import IMPORTED
from storage.rows import SHELVES, Rows
from storage.segments import Batch, Shape
from storage.session import Session
from storage.table import Table, stored_form
from storage.types import PackedKeys

if TYPE_CHECKING:
    from storage.store import Store

# Bulk writes have a buffer of their own, so that their segments are full and in order whatever the cache.
BUFFER_BYTES = 16 << 20

Owner = Callable[[KeyList], np.ndarray]


class Load:
    """An import under way. `table` is there once it has ended."""

    table: Table

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.duplicates = 0

    def add(self, keys: Any, rows: ArrayLike) -> None:
        """Adds (n, dim) rows. Of equal keys the first wins, and `duplicates` counts the others."""
        table = self._rows
        packed = pack_bytes(keys) if isinstance(keys, PackedKeys) else pack(table.as_keys(keys))
        values = stored_form(table, rows, packed.tags.shape)
        with table.session.lock().exclusive:
            table.check_store_writable()
            if not len(values):
                return
            shelf = table.shelf_to_write(packed)
            before = len(shelf)
            for span, piece in shelf.pieces(packed):
                known = shelf.contains(piece)  # claiming these would move them out of their order
                new = np.flatnonzero(~known) if known.any() else slice(None)
                for part, slots in shelf.claim_in_pieces(piece.take(new), create=True):
                    shelf.cache.filling(slots, values[span][new][part], IMPORTED)()
            self.duplicates += len(values) - (len(shelf) - before)


@contextmanager
def importing(
    store: "Store", name: str, dim: int, *, key_type: str, dtype: DTypeLike = "float32", replace: bool = False
) -> Iterator[Load]:
    """Builds a table out of sight. A clean exit commits it, together with the store's other changes.

    After an exception or a kill there is no trace of it, and a table that it was to replace is whole.
    """
    session = store._session
    given = settings.checked(dim=dim, key_type=key_type, dtype=dtype)

    def check_free() -> None:
        session.check_writable(f"import table {name!r}")
        if name in session.roots and not replace:
            raise ValueError(
                f"the store {store.path} already has a table {name!r}; pass replace=True to replace it"
            )

    settings.check_name(name)
    rows = Rows(session, name, settings.with_defaults(name, given), Budget(BUFFER_BYTES))
    with session.lock().exclusive:
        check_free()
        session.staged.append(rows)
    try:
        load = Load(rows)
        yield load
        with session.lock().exclusive:
            check_free()
            for shelf in rows.shelves.values():
                shelf.spill()
                shelf.merge_index(everything=True)
        with session.at_rest(f"import table {name!r}"):
            check_free()
            session.commit_at_rest(rows)
    finally:
        with session.lock().exclusive:
            if rows in session.staged and not session.closed:
                session.staged.remove(rows)
                session.blobs.release(rows.blob_ids())
            rows.gone = "is no longer being imported"
            rows.drop_shelves()
    load.table = store.table(name)


def copy_rows(source: Rows, sessions: Sequence[Session], owner: Owner | None = None) -> list[Rows]:
    """Copies whole rows and sightings into the table of the same name in each session."""
    with source.session.lock().exclusive:
        scans = {part: source.scan(part, whole=True) for part in SHELVES}
        targets = [_counterpart(source, session) for session in sessions]
    for part, (shape, batches) in scans.items():
        for batch in batches:
            assert shape is not None
            check_interrupt()
            if owner is None:
                _absorb(targets[0], part, shape, batch)
                continue
            owners = np.asarray(owner(unpack(batch.keys, shape.text, source.where)))
            if owners.shape != batch.usage.shape or not np.isin(owners, range(len(targets))).all():
                raise ValueError(f"owner must give each key a number below {len(targets)}, got {owners}")
            for number in np.unique(owners).tolist():
                _absorb(targets[number], part, shape, batch.take(owners == number))
    return targets


def _counterpart(source: Rows, session: Session) -> Rows:
    with session.lock().exclusive:
        session.check_writable(f"copy {source.what}")
        target = session.rows(source.name)
        if target is None:
            target = session.create_table(source.name, source.settings)
            target.frozen = source.frozen
        ours, theirs = (rows.settings for rows in (source, target))
        if (ours.dim, ours.dtype, ours.padding_key) != (theirs.dim, theirs.dtype, theirs.padding_key):
            raise ValueError(
                f"{source.what} has {ours} in {source.session.path}, but {theirs} in {session.path}"
            )
        if target.rule is not None and source.rule not in (None, target.rule):
            raise ValueError(f"{source.what} has the state of {source.rule} here and of {target.rule} there")
        target.rule = target.rule or source.rule
        target.updates, target.changed = max(target.updates, source.updates), True
        return target


def _absorb(target: Rows, part: str, shape: Shape, batch: Batch) -> None:
    with target.session.lock().exclusive:
        shelf = target.shelf_to_write(batch.keys, part)
        numbers = target.column_numbers(shelf, shape.columns[1:])
        for span, slots in shelf.claim_in_pieces(batch.keys, create=True):
            cache = shelf.cache
            cache.filling(slots, np.ascontiguousarray(batch.arrays[0][span]), overwrite=True)()
            cache.memory.usage[slots] = batch.usage[span]
            for number, state in zip(numbers, batch.arrays[1:], strict=True):
                cache.arrays[number][slots] = state[span]
