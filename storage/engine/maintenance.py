"""Work on a whole store: snapshots, verification, compaction and statistics."""

import itertools
import os
import reprlib
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from storage.engine import access, erasure, history
from storage.engine.commit import commit, commit_same_content
from storage.engine.copying import BUFFER_BYTES, duplicate, write_whole
from storage.engine.history import WHOLE_COPY, Identity
from storage.engine.open_table import OpenTable
from storage.engine.session import COMPACTING, Session
from storage.errors import StoreError
from storage.file.data_file import DATA_FILE
from storage.file.drafts import drafting
from storage.file.permissions import copy_permissions
from storage.format import layout, values
from storage.format.blobs import View, tags_of
from storage.format.directory import live_rows
from storage.format.layout import ID, LIVE, ROWS, SEAL
from storage.format.types import Record
from storage.rows import writing
from storage.rows.keyspace import Keyspace


@contextmanager
def last_commit(session: Session) -> Iterator[Session]:
    """A reader of its own, which neither holds up the session nor moves with it."""
    with session.lock().shared:
        session.check_open()
        view = session.view if session.readonly else View.of_commit(session.view.file)
        reader = Session(session.path, readonly=True, cache_bytes=0, view=view)
    try:
        yield reader
    finally:
        del view
        reader.close(save=False)


def all_tables(session: Session, names: Iterable[str] | None = None) -> list[OpenTable]:
    """Opens the tables, or those with these names."""
    with session.lock().exclusive:
        chosen = sorted(session.roots) if names is None else names
        return [table for name in chosen if (table := session.rows(name)) is not None]


def _write_copy(
    reader: Session, path: Path, identity: Identity, entries: Iterable[Record], *, state: bool = True
) -> None:
    """`identity.copy` says which tables are wanted, and in which type."""
    copy, wanted = Session(path, readonly=False, cache_bytes=BUFFER_BYTES), identity.copy or WHOLE_COPY
    try:
        for source in all_tables(reader, wanted["tables"]):
            target = duplicate(source, copy, source.name, dtype=wanted["dtype"], state=state)
            write_whole(target)
            target.set_version(source.version())
        for name in reader.records.names():
            if (record := reader.records.read(name)) is not None:
                copy.records.write(name, record if state else record.without_state())
        with copy.quiesced("commit"):
            commit(copy, identity=identity, entries=entries)
    finally:
        copy.close(save=False)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or os.listdir(path)):
        raise FileExistsError(f"a snapshot needs a new or empty folder, but {path} is in use")


def snapshot(session: Session, path: Path, tables: list[str] | None, dtype: str | None, state: bool) -> int:
    session.check_open()
    check_unused(path)
    session.commit_changes()
    if not state and (unmatched := sorted(itertools.chain(*session.records.unmatched.values()))):
        raise StoreError(
            f"the snapshot would ship {reprlib.repr(unmatched)}, which the attached model does not have. "
            "Delete them with nn.attach(model, store, drop_unmatched=True), or attach the whole model"
        )
    with last_commit(session) as reader:
        if missing := [name for name in tables or () if name not in reader.roots]:
            raise KeyError(
                f"the store {session.path} has no table {missing[0]!r}, "
                f"only {reprlib.repr(sorted(reader.roots))}"
            )
        identity = history.identity_of(reader.view, reader.manifest)
        earlier = identity.copy or WHOLE_COPY
        wanted = {
            "tables": earlier["tables"] if tables is None else tables,
            "dtype": dtype or earlier["dtype"],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path, local=True, audience=reader.view.file.audience()) as draft:
            _write_copy(reader, draft, identity._replace(copy=wanted), (), state=state)
        return identity.commit


def compact(session: Session, erase: bool) -> None:
    with session.quiesced("compact"):
        session.writer.finish()  # An import may be using it.
        if session.has_changes():
            commit(session)
        # A new file would lose the tags, and what an import has written.
        tags = sorted(tags_of(session.manifest))
        assert session.environment is not None
        alone = not (tags or session.staged) and session.environment.is_alone()
        if alone and _compact_to_new_file(session):
            return
        _compact_in_place(session)
        if erase and session.has_unerased:
            cure = "wait until the import ends" if session.staged else "end its other readers and iterations"
            raise StoreError(
                f"the store {session.path} is committed and compacted, but deleted rows and keys are still in its "
                f"file. To erase them, {f'delete the tags {reprlib.repr(tags)}' if tags else cure}, and compact "
                "again. To reclaim space alone, pass erase=False"
            )


def _compact_to_new_file(session: Session) -> bool:
    draft = session.path / COMPACTING
    try:
        draft.mkdir(stat.S_IRWXU)
        with last_commit(session) as reader:
            entries = erasure.erased_history(reader)
            # The new file numbers its blobs anew, so their ids no longer tell which are older than an entry.
            entries = (Record({**meta, "next_blob": 0}, arrays) for meta, arrays in entries)
            _write_copy(reader, draft, history.identity_of(reader.view, reader.manifest), entries)
        copy_permissions(session.path / DATA_FILE, draft / DATA_FILE)
        return session.replace_file(draft / DATA_FILE)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _compact_in_place(session: Session) -> None:
    for table in all_tables(session):
        for keyspace in table.keyspaces.values():
            directory = keyspace.loaded_directory()
            numbers = directory.in_order()
            entries = directory.entries[numbers]
            stale_state = (entries[:, ID] < keyspace.row_format.state_since) & (
                entries[:, layout.COLUMNS] > 0
            )
            wasteful = (entries[:, LIVE] < entries[:, ROWS]) | stale_state | (entries[:, layout.STRIDE] == 0)
            table.changed = True
            if wasteful.any():  # All later segments are rewritten too, so that the rows keep their order.
                writing.rewrite(keyspace, numbers[wasteful.argmax() :], interruptible=True)
            writing.merge_index(keyspace)
    commit_same_content(session)


def verify(session: Session) -> dict[str, int]:
    with last_commit(session) as reader:
        file = reader.view.file
        file.check_length()
        file.check_pages()
        file.on_newest(lambda _: _verify_tags(View(file)))  # Only the newest transaction has their manifests.
        tables, names = all_tables(reader), reader.records.names()
        for name in names:
            reader.records.read(name)
        for page in history.pages_of(reader.manifest):
            reader.view.read(page.blobs, "the history")
        for table in tables:
            for part, keyspace in table.keyspaces.items():
                _verify_keyspace(table, part, keyspace)
        count = sum(table.count for table in tables)
        return {"tables": len(tables), "rows": count, "records": len(names)}


def _verify_tags(view: View) -> None:
    for name in tags_of(manifest := view.commit()):
        view.tagged(manifest, name)


def _verify_keyspace(table: OpenTable, part: str, keyspace: Keyspace) -> None:
    view, directory = keyspace.view, keyspace.loaded_directory()
    for block in keyspace.index.blocks:
        view.payload(block, f"the index of {keyspace.what}")
    for entry in directory.entries[directory.in_order()]:
        if len(live_rows(entry)) != entry[LIVE]:
            raise view.damaged(f"the directory of {keyspace.what} miscounts the rows of blob {entry[ID]}")
    count = 0
    for batch in table.scan(part, whole=True)[1]:
        found, present = access.read(table, batch.keys, part)
        if not present.all() or (found.size and found.tobytes() != values.decode(batch.arrays[0]).tobytes()):
            raise view.damaged(f"the index of {keyspace.what} does not lead to all of its rows")
        count += len(present)
    if count != len(keyspace):
        raise view.damaged(f"{keyspace.what} should have {len(keyspace):,} rows, and has {count:,}")


def stats(session: Session) -> dict[str, Any]:
    with session.lock().exclusive:
        session.check_open()
        session.writer.wait()
        tables = {open_table.name: _table_stats(open_table) for open_table in all_tables(session)}
        readers = session.view.file.readers()
        oldest = max(readers, default=None)
        return {
            "format": session.manifest["format"],
            "commit": session.manifest["commit"],
            "tags": {name: tag["commit"] for name, tag in sorted(tags_of(session.manifest).items())},
            "oldest_since": history.oldest_since(session.manifest),
            "uncommitted": session.has_changes(),
            "file_bytes": session.view.file.size(),
            "live_bytes": sum(table["live_bytes"] for table in tables.values()),
            "cache_bytes": session.budget.limit,
            "cache_used_bytes": session.budget.used,
            "spills": session.budget.flushes,
            "written_bytes": session.blobs.bytes_written,
            "readers": len(readers),
            "oldest_reader": oldest and {"pid": oldest[1], "transactions_behind": oldest[0]},
            "records": len(session.records.names()),
            "tables": tables,
        }


def _table_stats(table: OpenTable) -> dict[str, Any]:
    settings, keyspace = table.settings, table.keyspaces.get("rows")
    live = stored = segments = 0
    for each in table.keyspaces.values():
        entries = each.loaded_directory().entries
        sizes = entries[:, SEAL] >> 32
        live += int((sizes * entries[:, LIVE] // np.maximum(entries[:, ROWS], 1)).sum())
        live += (len(each.cache) + len(each.frozen)) * each.row_format.stored_bytes
        stored += int(sizes.sum() + (each.index.blocks[:, SEAL] >> 32).sum())
        stored += len(each.cache.committed.usage) * each.row_format.stored_bytes
        segments += int(np.count_nonzero(sizes))
    return {
        "rows": table.count,
        "dim": settings.dim,
        "dtype": settings.dtype,
        "key_type": settings.key_type,
        "frozen": table.frozen,
        "optimizer": table.rule,
        "state": [] if keyspace is None else [column.name for column in keyspace.row_format.columns[1:]],
        "updates": table.updates,
        "awaiting_admission": len(table.keyspaces.get("sightings", ())),
        "cached_rows": 0 if keyspace is None else len(keyspace.cache) + len(keyspace.frozen),
        "live_bytes": live,
        "stored_bytes": stored,
        "segments": segments,
        "index_runs": 0 if keyspace is None else len(keyspace.index.runs),
    }
