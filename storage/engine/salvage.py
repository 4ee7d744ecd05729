"""Copies all that is intact in a damaged store into a new one."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from storage.engine.commit import commit
from storage.engine.copying import BUFFER_BYTES, absorb, write_whole
from storage.engine.maintenance import check_unused, last_commit
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.errors import CorruptStoreError
from storage.file.drafts import drafting
from storage.format import segments
from storage.format.checksums import damaged_pages
from storage.format.directory import live_rows
from storage.format.keys import HashedKeys
from storage.format.layout import (
    BLOB_PAGES,
    BYTES_BEFORE_PAYLOAD,
    CHECKSUMS,
    DEAD,
    ID,
    LIVE,
    OFFSET,
    PAGE_BITS,
    SEAL,
    STRIDE,
)
from storage.format.segments import KeyedRows
from storage.rows.keyspace import Keyspace


class Loss(NamedTuple):
    """`keys` are read from the damaged pages, so some of them may be wrong. They may also be unknown."""

    what: str
    keys: list[int | str]


def salvage(session: Session, path: Path) -> list[Loss]:
    """Writes a new store, and says what it lacks. The index is not needed, since the rows have their keys."""
    check_unused(path)
    losses: list[Loss] = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        last_commit(session) as reader,
        drafting(path, local=True, audience=reader.view.file.audience()) as draft,
    ):
        copy = Session(draft, readonly=False, cache_bytes=BUFFER_BYTES)
        try:
            for name in sorted(reader.roots):
                losses += _salvage_table(reader, name, copy)
            for name in reader.records.names():
                try:
                    if (record := reader.records.read(name)) is not None:
                        copy.records.write(name, record)
                except CorruptStoreError:
                    losses.append(Loss(f"the record {name!r}", []))
            with copy.quiesced("commit"):
                commit(copy)
        finally:
            copy.close(save=False)
    return losses


def _salvage_table(reader: Session, name: str, copy: Session) -> list[Loss]:
    try:
        with reader.lock().exclusive:
            source = reader.rows(name)
    except CorruptStoreError:
        return [Loss(f"all of table {name!r}", [])]
    assert source is not None
    with copy.lock().exclusive:
        target = copy.create_table(name, source.settings)
    target.frozen, target.updates, target.rule = source.frozen, source.updates, source.rule
    losses = [loss for part in source.keyspaces if (loss := _salvage_keyspace(source, part, target))]
    write_whole(target)
    if not losses:
        target.set_version(source.version())
    return losses


def _salvage_keyspace(source: OpenTable, part: str, target: OpenTable) -> Loss | None:
    keyspace, saved, keys = source.keyspaces[part], 0, list[int | str]()
    stored = filter(None, (_rows_of(keyspace, entry) for entry in _readable_entries(keyspace)))
    tail = keyspace.cache.live_rows(), np.ones(len(keyspace.cache), np.bool_)
    for rows, intact in itertools.chain(stored, [tail]):
        keys += _shown(rows.keys.take(~intact))
        if intact.any():
            absorb(target, rows.take(intact), part, keyspace.row_format.columns[1:])
            saved += int(intact.sum())
    what = "rows" if part == "rows" else "counts of keys that await admission"
    lost = len(keyspace) - saved
    return Loss(f"{lost:,} of the {len(keyspace):,} {what} in table {source.name!r}", keys) if lost else None


def _readable_entries(keyspace: Keyspace) -> Iterator[np.ndarray]:
    """Without its entry, nothing tells which rows of a segment were deleted or replaced."""
    directory = keyspace.directory
    for segment in range(0, len(directory.entries), directory.chunk_rows):
        try:
            directory.load(keyspace.view, segment)
        except CorruptStoreError:
            continue
    return (directory.entries[n] for n in directory.in_order() if directory.entries[n, LIVE])


def _rows_of(keyspace: Keyspace, entry: np.ndarray) -> tuple[KeyedRows, np.ndarray] | None:
    """A segment's live rows, and which of them are intact. None if it is not in the file."""
    view, shape, size = keyspace.view, keyspace.row_format, int(entry[SEAL] >> 32)
    try:
        payload, is_whole = view.payload(entry, keyspace.what), True
    except CorruptStoreError:
        payload, is_whole = view.file.mapped()[8 * entry[OFFSET] :][:size], False
    if len(payload) < size:
        return None
    rows = segments.rows_in(payload, shape, entry, len(shape.columns))
    if is_whole or not entry[STRIDE]:  # Earlier formats have one checksum for a segment.
        return rows, np.full(len(rows.usage), is_whole)
    damaged = damaged_pages(int(entry[ID]), payload, entry[CHECKSUMS:DEAD])
    damaged_before = np.concatenate([[0], np.cumsum(damaged)])

    def are_intact(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        ends = np.stack([starts, starts + np.maximum(sizes - 1, 0)])
        first, last = np.minimum(ends + BYTES_BEFORE_PAYLOAD >> PAGE_BITS, BLOB_PAGES - 1)
        return damaged_before[first] == damaged_before[last + 1]

    intact = are_intact(live_rows(entry) * entry[STRIDE], entry[STRIDE])
    return rows, intact & are_intact(*rows.keys.spans.T) if shape.text else intact


def _shown(keys: HashedKeys) -> list[int | str]:
    if not len(keys.spans):
        return keys.tags.tolist()
    return [keys.data[start : start + n].tobytes().decode(errors="replace") for start, n in keys.spans]
