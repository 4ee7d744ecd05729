"""Copies whole rows, with their state, from one table to others."""

from collections.abc import Callable, Sequence

import numpy as np

from ag.native.signals import check_interrupt
from storage.engine.session import Session
from storage.engine.table_rows import KEYSPACES, Rows
from storage.format.keys import KeyList, unpack
from storage.format.segments import Batch, RowFormat
from storage.rows import writing

# Bulk writes have a buffer of their own, so that their segments are full and in order whatever the cache.
BUFFER_BYTES = 32 << 20

Owner = Callable[[KeyList], np.ndarray]


def copy_rows(source: Rows, sessions: Sequence[Session], owner: Owner | None = None) -> list[Rows]:
    """Copies whole rows and sightings into the table of the same name in each session."""
    with source.session.lock().exclusive:
        scans = {part: source.scan(part, whole=True) for part in KEYSPACES}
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
        target.descriptor.close_for_changes()
        target.rule = target.rule or source.rule
        target.updates, target.changed = max(target.updates, source.updates), True
        return target


def _absorb(target: Rows, part: str, shape: RowFormat, batch: Batch) -> None:
    with target.session.lock().exclusive:
        numbers = target.column_numbers(target.keyspace_for(shape.text, part), shape.columns[1:])
        for keyspace, span, slots in target.claim_in_pieces(batch.keys, part, create=True):
            keyspace.fill(slots, np.ascontiguousarray(batch.arrays[0][span]), overwrite=True)
            keyspace.cache.usage[slots] = batch.usage[span]
            for number, state in zip(numbers, batch.arrays[1:], strict=True):
                keyspace.cache.arrays[number][slots] = state[span]


def write_whole(rows: Rows) -> None:
    """Ends a bulk write, with an index of one run."""
    with rows.session.lock().exclusive:
        rows.budget.flush(list(rows.keyspaces.values()))
        for keyspace in rows.keyspaces.values():
            writing.merge_index(keyspace, everything=True)
