"""Writes what changed after some commit as one file."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from storage.engine import erasure, history
from storage.engine.changed_rows import ChangedRows, entries_since
from storage.engine.history import Identity
from storage.engine.maintenance import all_tables, last_commit
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.file.drafts import drafting, is_special
from storage.format import change_file
from storage.format import keys as key_forms
from storage.format.keys import pack
from storage.format.types import LOCAL, Record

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
        changes = _changes(reader, entries_since(reader, since))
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
        elif LOCAL not in record.meta:
            meta, arrays = record.without_state()
            yield Record({"kind": "record", "name": name, "meta": meta}, arrays)


def _table_changes(table: OpenTable, entries: list[Record]) -> Iterator[Record]:
    changed = ChangedRows(table, entries)
    meta = {
        "kind": "table",
        "name": table.name,
        "whole": changed.is_whole,
        "settings": dataclasses.asdict(table.settings),
    }
    yield Record({**meta, "frozen": table.frozen, "updates": table.updates, "version": table.version()}, {})
    if not changed.is_whole and len(erased := erasure.fingerprints_in(entries, table.name)):
        yield Record({"kind": "erased rows"}, {"fingerprints": erased})
    for gone in changed.deletions():
        yield Record({"kind": "no rows"}, key_forms.to_arrays(pack(gone)))
    for batch in changed.batches(columns=1):
        arrays = {**key_forms.to_arrays(batch.keys), "usage": batch.usage, "values": batch.arrays[0]}
        yield Record({"kind": "rows"}, arrays)
