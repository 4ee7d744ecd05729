"""Fills a new table in bulk, out of sight until it is whole."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from storage.engine import access
from storage.engine.commit import commit
from storage.engine.copying import BUFFER_BYTES, write_whole
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.format import settings
from storage.format.keys import HashedKeys, flatten, pack, pack_bytes
from storage.format.layout import IMPORTED
from storage.format.types import PackedKeys
from storage.rows.budget import Budget, need_of
from storage.table import Table, stored_form


class Load:
    """An import under way. `importing` sets `table` once it has ended."""

    table: Table

    def __init__(self, open_table: OpenTable) -> None:
        self._open_table = open_table
        self._largest = -math.inf  # `_unknown` keeps the largest integer key so far here.
        self.duplicates = 0

    def add(self, keys: Any, rows: ArrayLike) -> None:
        """Adds (n, dim) rows. Of equal keys the first wins, and `duplicates` counts the others."""
        table = self._open_table
        packed = pack_bytes(keys) if isinstance(keys, PackedKeys) else pack(table.as_keys(keys))
        values = stored_form(table, rows, packed.tags.shape)
        with table.session.lock().exclusive:
            table.check_store_writable()
            if not len(values):
                return
            before = table.count
            keyspace = table.keyspace_for(len(packed.spans) > 0)
            for span, piece in table.budget.pieces(keyspace, packed):
                table.budget.reserve([need_of(keyspace, piece)], recurring=True)
                new = self._unknown(piece)  # Claiming the others would move them out of their order.
                slots = keyspace.claim(piece.take(new), create=True, are_new=True)
                keyspace.fill(slots, values[span][new], IMPORTED)
            self.duplicates += len(values) - (table.count - before)

    def _unknown(self, keys: HashedKeys) -> np.ndarray | slice:
        """Integers above all earlier ones need no search of the index, which may have outgrown the memory."""
        if not len(keys.spans):
            earlier, self._largest = self._largest, max(self._largest, int(keys.tags.max()))
            if int(keys.tags.min()) > earlier:
                return slice(None)
        known = access.contains(self._open_table, keys)
        return np.flatnonzero(~known) if known.any() else slice(None)


@contextmanager
def building(
    session: Session, name: str, dim: int, key_type: str, dtype: DTypeLike, replace: bool
) -> Iterator[Load]:
    """Builds a table out of sight. A clean exit commits it, together with the store's other changes.

    After an exception or a kill there is no trace of it, and a table that it was to replace is whole.
    """
    given = settings.checked(dim=dim, key_type=key_type, dtype=dtype)

    def check_free() -> None:
        session.check_writable(f"import table {name!r}")
        if name in session.roots and not replace:
            raise ValueError(
                f"the store {session.path} already has a table {name!r}; pass replace=True to replace it"
            )

    settings.check_name(name)
    open_table = OpenTable(
        session, name, settings.with_defaults(name, given), Budget(BUFFER_BYTES, session.writer, session)
    )
    with session.lock().exclusive:
        check_free()
        session.staged.append(open_table)
    try:
        load = Load(open_table)
        yield load
        with session.lock().exclusive:
            check_free()
            write_whole(open_table)
        with session.quiesced(f"import table {name!r}"):
            check_free()
            commit(session, open_table)
    finally:
        with session.lock().exclusive:
            open_table.settle()
            if open_table in session.staged and not session.closed:
                session.staged.remove(open_table)
                session.blobs.release(open_table.blob_ids())
            open_table.end("is no longer being imported")


def import_rows(
    session: Session,
    name: str,
    batches: Iterable[tuple[Any, ArrayLike]],
    dtype: DTypeLike,
    replace: bool,
    skip_duplicates: bool,
) -> None:
    """The first batch with rows gives the dimension and the type of key."""
    filled = ((keys, rows) for keys, rows in batches if np.size(rows) or len(flatten(keys)[0]))
    if (first := next(filled, None)) is None:
        raise ValueError(f"there are no rows to import as table {name!r}")
    if len(shape := np.shape(first[1])) != 2:
        raise ValueError(f"a batch is n keys and rows of shape (n, dim), but the rows have shape {shape}")
    key_type = "str" if isinstance(flatten(first[0])[0], list) else "int"
    with building(session, name, shape[1], key_type, dtype, replace) as load:
        for keys, rows in chain([first], filled):
            load.add(keys, rows)
            if load.duplicates and not skip_duplicates:
                raise ValueError(f"a key of table {name!r} repeats; skip_duplicates=True keeps its first row")
