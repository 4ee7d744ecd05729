"""Copies rows from one table to others, with their counts, and with their state where that still fits."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ag.native.memory import address
from ag.native.threads.signals import check_interrupt
from storage.engine.open_table import KEYSPACES, OpenTable
from storage.engine.session import Session
from storage.format import values
from storage.format.keys import KeyList, unpack
from storage.format.segments import BATCH_BYTES, KeyedRows
from storage.format.settings import Settings
from storage.format.types import Column
from storage.rows import reading, writing
from storage.rows.scan import resized

# Bulk writes have a buffer of their own, so that their segments are full and in order whatever the cache.
BUFFER_BYTES = 32 << 20

Destination = Callable[[KeyList], np.ndarray]  # It gives each key the number of its store.


def copy_rows(
    source: OpenTable, sessions: Sequence[Session], owner: Destination | None = None
) -> list[OpenTable]:
    """Copies whole rows and sightings into the table of the same name in each session."""
    with source.session.lock().exclusive:
        scans = {part: source.scan(part, whole=True) for part in KEYSPACES}
        targets = [_counterpart(source, session) for session in sessions]
    for part, (shape, batches) in scans.items():
        for batch in batches:
            assert shape is not None
            if owner is None:
                absorb(targets[0], batch, part, shape.columns[1:])
                continue
            owners = np.asarray(owner(unpack(batch.keys, shape.text, source.where)))
            if owners.shape != batch.usage.shape or not np.isin(owners, range(len(targets))).all():
                raise ValueError(f"owner must give each key a number below {len(targets)}, got {owners}")
            for number in np.unique(owners).tolist():
                absorb(targets[number], batch.take(owners == number), part, shape.columns[1:])
    return targets


def _counterpart(source: OpenTable, session: Session) -> OpenTable:
    with session.lock().exclusive:
        session.check_writable(f"copy {source.what}")
        target = session.rows(source.name)
        if target is None:
            target = session.create_table(source.name, source.settings)
            target.frozen = source.frozen
        ours, theirs = (table.settings for table in (source, target))
        if any(
            getattr(ours, x) != getattr(theirs, x) for x in ("dim", "dtype", "padding_key", "unknown_key")
        ):
            raise ValueError(
                f"{source.what} has {ours} in {source.session.path}, but {theirs} in {session.path}"
            )
        if target.rule is not None and source.rule not in (None, target.rule):
            raise ValueError(f"{source.what} has the state of {source.rule} here and of {target.rule} there")
        target.descriptor.close_for_changes()
        target.rule = target.rule or source.rule
        target.updates, target.changed = max(target.updates, source.updates), True
        return target


def duplicate(
    source: OpenTable,
    session: Session,
    name: str,
    *,
    dim: int | None = None,
    dtype: str | None = None,
    state: bool = True,
) -> OpenTable:
    """Makes a new table, which appears only when it is whole. Another `dim` or `dtype` leaves the state behind."""

    def check_free() -> None:
        session.check_writable(f"create table {name!r}")
        session.check_free(name)

    with source.session.lock().exclusive:
        old = source.settings
        target = OpenTable(
            session, name, dataclasses.replace(old, dim=dim or old.dim, dtype=dtype or old.dtype)
        )
        target.frozen, target.updates = source.frozen, source.updates
        rule, keeps_state = source.rule, state and target.settings == old
        parts = KEYSPACES if state else KEYSPACES[:1]
        scans = {part: source.scan(part, whole=keeps_state) for part in parts}
    try:
        with session.lock().exclusive:
            check_free()
            session.staged.append(target)
        target.rule = rule if keeps_state else None
        for part, (shape, batches) in scans.items():
            columns = shape.columns[1:] if shape is not None and keeps_state else ()
            if target.settings.dim > old.dim:  # Wider rows make a larger batch.
                batches = resized(batches, max(1, BATCH_BYTES // (8 * target.settings.dim)))
            for batch in batches:
                absorb(target, converted(batch, old, target) if part == "rows" else batch, part, columns)
        with session.lock().exclusive:
            check_free()
            session.add_table(target)
            session.staged.remove(target)
    finally:
        session.abandon(target)
    return target


def converted(batch: KeyedRows, old: Settings, target: OpenTable) -> KeyedRows:
    """Rows of a table with the settings `old`, as `target` stores them. More columns start as in a new row."""
    new = target.settings
    if (new.dim, new.dtype) == (old.dim, old.dtype):
        return batch
    rows = values.decode(batch.arrays[0])
    if new.dim > old.dim:
        wider = np.empty((len(rows), new.dim), np.float32 if new.dtype == "float32" else np.float64)
        with target.descriptor.lock:
            target.publish()
        reading.initial_rows.call(target.descriptor.address, batch.keys.tags, address(wider))
        wider[:, : old.dim], rows = rows, wider
    return batch._replace(arrays=[values.encode(rows, new.dtype, target.what)])


def absorb(target: OpenTable, batch: KeyedRows, part: str = "rows", columns: Sequence[Column] = ()) -> None:
    """Sets at least one row with its usage. `columns` describes the arrays after the values."""
    check_interrupt()
    with target.session.lock().exclusive:
        numbers = target.column_numbers(target.keyspace_for(len(batch.keys.spans) > 0, part), columns)
        for keyspace, span, slots in target.claim_in_pieces(batch.keys, part, create=True):
            keyspace.fill(slots, np.ascontiguousarray(batch.arrays[0][span]), overwrite=True)
            keyspace.cache.usage[slots] = batch.usage[span]
            for number, state in zip(numbers, batch.arrays[1:], strict=True):
                keyspace.cache.arrays[number][slots] = state[span]


def write_whole(table: OpenTable) -> None:
    """Ends a bulk write, with an index of one run."""
    with table.session.lock().exclusive:
        table.budget.flush(list(table.keyspaces.values()))
        for keyspace in table.keyspaces.values():
            writing.merge_index(keyspace)
