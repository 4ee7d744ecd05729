"""Writes what changed after some commit as one file."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ag.native.threads.signals import check_interrupt
from storage.engine import access, erasure, history
from storage.engine.history import Identity
from storage.engine.maintenance import all_tables, last_commit
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.errors import StoreError
from storage.file.drafts import drafting, is_special
from storage.format import change_file
from storage.format import keys as key_forms
from storage.format.keys import HashedKeys, pack, unpack
from storage.format.types import Record
from storage.rows.keylog import first_usage_after

_DELETIONS_PER_RECORD = 1 << 16
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz")


def export_changes(session: Session, path: Path, since: int) -> int:
    if path.is_dir():
        raise IsADirectoryError(f"changes are written as one file, but {path} is a folder")
    if path.resolve().parent == session.path:
        raise ValueError(f"{path} lies in the store; write the changes elsewhere")
    if path.suffix.lower() in _COMPRESSED:
        raise ValueError(f"changes are not written as {path.suffix}; give a name such as {path.stem}.bin")
    session.commit_changes()
    with last_commit(session) as reader:
        changes = _changes(reader, _entries_since(reader, since))
        if is_special(path):  # The checksums tell the receiver whether all has arrived.
            _write(path, changes)
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            with drafting(path, audience=reader.view.file.audience()) as draft:
                _write(draft, changes)
        return reader.manifest["commit"]


def _write(path: Path, changes: Iterator[Record]) -> None:
    with open(path, "wb") as file:
        change_file.write(file, changes)


def _entries_since(reader: Session, since: int) -> list[Record]:
    newest, oldest = reader.manifest["commit"], history.oldest_since(reader.manifest)
    if since == newest:
        return []
    if not oldest <= since < newest:
        cure = "; start again from a new snapshot" if since < oldest else ""
        raise StoreError(
            f"the store {reader.path} is at commit {newest}, and can export the changes since commit {oldest} "
            f"at the earliest, so not those since {since}{cure}"
        )
    pages = history.pages_of(reader.manifest)
    first = max(number for number, page in enumerate(pages) if page.since <= since)
    entries = [
        entry for entry in history.entries(reader.view, pages[first:]) if entry.meta["commit"] >= since
    ]
    if not entries or entries[0].meta["commit"] != since:
        raise StoreError(
            f"the store {reader.path} is a copy that was never at commit {since}; export from its source"
        )
    return entries


def _changes(reader: Session, entries: list[Record]) -> Iterator[Record]:
    now = history.identity_of(reader.view, reader.manifest)
    base = Identity(*(entries[0].meta[field] for field in Identity._fields)) if entries else now
    yield Record({"kind": "commits", "base": base._asdict(), "commit": now.commit, "id": now.id}, {})
    names = {name for entry in entries for name in entry.meta["tables"]}
    for name in sorted(names - reader.roots.keys()):
        yield Record({"kind": "no table", "name": name}, {})
    for table in all_tables(reader, sorted(names & reader.roots.keys())):
        yield from _table_changes(table, entries)
    for name in sorted({name for entry in entries for name in entry.meta["records"]}):
        if (record := reader.records.read(name)) is None:
            yield Record({"kind": "no record", "name": name}, {})
        else:
            meta, arrays = record.without_state()
            yield Record({"kind": "record", "name": name, "meta": meta}, arrays)


def _table_changes(table: OpenTable, entries: list[Record]) -> Iterator[Record]:
    """A changed row was written after the base commit, and was either trained since, or listed by an entry."""
    updates = [entry.meta["tables"][table.name] for entry in entries if table.name in entry.meta["tables"]]
    whole = None in updates
    meta = {
        "kind": "table",
        "name": table.name,
        "whole": whole,
        "settings": dataclasses.asdict(table.settings),
    }
    yield Record({**meta, "frozen": table.frozen, "updates": table.updates, "version": table.version()}, {})
    parts = [] if whole else [keys for entry in entries if (keys := history.listed_keys(entry, table.name))]
    listed = key_forms.concatenate([pack([]), *parts])
    listed = listed.take(np.argsort(listed.tags))
    if not whole and len(erased := erasure.fingerprints_in(entries, table.name)):
        yield Record({"kind": "erased rows"}, {"fingerprints": erased})
    yield from _deletions(table, listed)
    # A rollback lowers both the count of updates and the first blob.
    first_blob = 0 if whole else min(entry.meta["next_blob"] for entry in entries)
    for batch in table.scan(first_blob=first_blob)[1]:
        check_interrupt()
        if not whole:
            tags = batch.keys.tags  # Two keys may have one tag, and then a row is sent that has not changed.
            is_listed = listed.tags.searchsorted(tags, "right") > listed.tags.searchsorted(tags)
            batch = batch.take(is_listed | (batch.usage >= first_usage_after(min(updates))))
        if len(batch.usage):
            arrays = {**key_forms.to_arrays(batch.keys), "usage": batch.usage, "values": batch.arrays[0]}
            yield Record({"kind": "rows"}, arrays)


def _deletions(table: OpenTable, listed: HashedKeys) -> Iterator[Record]:
    """The keys are sorted by their tags, so those that were listed several times lie together."""
    for start in range(0, len(listed.tags), _DELETIONS_PER_RECORD):
        keys = listed.take(slice(start, start + _DELETIONS_PER_RECORD))
        gone = unpack(keys.take(~access.contains(table, keys)), len(keys.spans) > 0, table.where)
        if len(gone):
            distinct = list(dict.fromkeys(gone)) if isinstance(gone, list) else np.unique(gone)
            yield Record({"kind": "no rows"}, key_forms.to_arrays(pack(distinct)))
