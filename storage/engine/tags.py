"""Tags, which keep commits under names, and returning to an earlier commit.

A tag is a copy of a manifest, and a pin that lasts.
"""

import contextlib
import reprlib
from typing import TYPE_CHECKING

import numpy as np

from storage.engine import history
from storage.engine.commit import put_manifest
from storage.engine.moving import prepare_move
from storage.engine.open_table import OpenTable, read_root
from storage.errors import CorruptStoreError, StoreError
from storage.format import layout, segments
from storage.format.account import Retired
from storage.format.blobs import MANIFEST, PREVIOUS, Manifest, encode_manifest, tag_key, tags_of
from storage.format.directory import live_rows
from storage.format.layout import DEAD, ID, LIVE
from storage.format.types import Record
from storage.rows.keylog import KeyLog, LoggedBytes
from storage.rows.keyspace import Keyspace

if TYPE_CHECKING:
    from storage.engine.session import Session


def add(session: "Session", name: str) -> None:
    with session.quiesced("add a tag"):
        _check_not_shard(session)
        old = session.manifest
        if name in tags_of(old):
            raise ValueError(f"the store {session.path} already has a tag {name!r}; delete it first")
        tags = {**tags_of(old), name: {"commit": old["commit"], "next_blob": old["next_blob"]}}
        _set_tags(session, tags, name, {**old, "tags": {}, "orphans": []})


def delete(session: "Session", name: str) -> None:
    with session.quiesced("delete a tag"):
        _check_known(session, name)
        tags = {other: tag for other, tag in tags_of(session.manifest).items() if other != name}
        _set_tags(session, tags, name, None)


def _set_tags(session: "Session", tags: dict, name: str, tagged: Manifest | None) -> None:
    """The store stays at its commit, and keeps its uncommitted changes."""
    manifest, key = {**session.manifest, "format": layout.FORMAT, "tags": tags}, tag_key(name)
    encoded = encode_manifest(manifest)
    session.writer.wait()
    session.view.file.check_before_deleting([key])
    with session.blobs.transaction(4 * len(encoded)) as transaction:
        if tagged is None:
            transaction.delete(key)
        else:
            transaction.put(key, encode_manifest(tagged))
        transaction.put(MANIFEST, encoded)
    session.manifest = manifest
    session.blobs.keep_for(manifest)


def roll_back(session: "Session", name: str) -> None:
    with session.quiesced("roll back"):
        _check_known(session, name)
        _check_not_shard(session)
        if session.staged or session.records.active_runs:
            doing = "an import" if session.staged else "a Trainer's run; stop that first"
            raise StoreError(f"the store {session.path} cannot roll back during {doing}")
        session.writer.wait()
        old, view, account = session.manifest, session.view, session.blobs
        target = view.tagged(old, name)
        with account.writing() as writer:
            pages, _ = history.extended(view, writer, history.pages_of(old), [_entry(session, old, target)])
            identity = history.next_identity(old)._asdict()
            manifest, retired = _returning(session, {**target, **identity, "history": list(map(list, pages))})
            move = prepare_move(session, view, manifest, None, load=True)
            frozen = {
                table: root.meta["frozen"]
                for table in [*session.tables.values(), *session.departed]
                if (root := read_root(view, target["tables"].get(table.name), table.name)) is not None
            }
            put_manifest(session, writer, manifest, retired)
        move()
        for table, is_frozen in frozen.items():
            table.frozen = is_frozen
        session.blobs.bytes_written, session.logged_bytes.total = account.bytes_written, 0
        session.records.native.stepped = 0


def undo_commit(session: "Session") -> None:
    with session.quiesced("undo a commit"):
        previous = session.view.manifest(PREVIOUS)
        if previous is None:
            raise StoreError(
                f"the store {session.path} has not kept the commit before {session.manifest['commit']}"
            )
        if session.staged:
            raise StoreError(f"the store {session.path} cannot undo a commit during an import")
        session.writer.wait()
        records = session.records
        newer = {name: records.read(name) for name in records.bound if name not in previous["records"]}
        with session.blobs.writing() as writer:
            manifest, retired = _returning(session, previous)
            move = prepare_move(
                session, session.view, manifest, None, load=True, strict=False, keep_absent=True
            )
            put_manifest(session, writer, manifest, retired)
        move()
        # These have no earlier value, and their owners believe that they are stored.
        for name, record in newer.items():
            if record is not None:
                records.write(name, record)


def _returning(session: "Session", earlier: Manifest) -> tuple[Manifest, Retired]:
    """The manifest of a commit with the content of an earlier one, and the blobs that it retires."""
    used = set[int]().union(*earlier["records"].values(), *(page.blobs for page in history.pages_of(earlier)))
    for name, root in earlier["tables"].items():
        if (table := _stored_table(session, earlier, name)) is not None:
            used.update(root, table.blob_ids())
    retired = session.blobs.retire_all_but(used)
    manifest = {
        **earlier,
        "format": layout.FORMAT,
        "next_blob": session.blobs.next_id,
        "tags": tags_of(session.manifest),
        "unerased": session.has_unerased,
        "previous": 0,
        "orphans": [],
    }
    manifest.pop("retained", None)
    return manifest, retired


def _check_known(session: "Session", name: str) -> None:
    if name not in (tags := tags_of(session.manifest)):
        raise KeyError(f"the store {session.path} has no tag {name!r}, only {reprlib.repr(sorted(tags))}")


def _check_not_shard(session: "Session") -> None:
    if session.records.keep_previous:
        raise StoreError(
            f"the shard {session.path} cannot be tagged or rolled back apart from the others; take a snapshot of each"
        )


def _stored_table(session: "Session", manifest: Manifest, name: str) -> OpenTable | None:
    """A table as a commit has it, apart from the one that is open."""
    root = read_root(session.view, manifest["tables"].get(name), name)
    return None if root is None else OpenTable.open(session, name, root)


def _entry(session: "Session", old: Manifest, target: Manifest) -> Record:
    """What a rollback changes, for the history."""

    def differing(part: str) -> list[str]:
        names = sorted(old[part].keys() | target[part].keys())
        return [name for name in names if old[part].get(name) != target[part].get(name)]

    tables: dict[str, OpenTable | None] = dict.fromkeys(differing("tables"))
    for name in tables:
        with contextlib.suppress(CorruptStoreError):  # Damage is a reason to roll back.
            tables[name] = _with_log(_stored_table(session, target, name), _stored_table(session, old, name))
    entry = history.new_entry(session.view, old, tables, differing("records"))
    entry.meta["next_blob"] = 0  # The rows that come back lie in old segments.
    return entry


def _with_log(table: OpenTable | None, before: OpenTable | None) -> OpenTable | None:
    """Logs the keys whose rows are not in the same segment in both tables. None if they cannot be compared."""
    if table is None or before is None or table.settings != before.settings:
        return None
    ours, theirs = table.keyspaces.get("rows"), before.keyspaces.get("rows")
    if ours is None or theirs is None or ours.directory.row_bits != theirs.directory.row_bits:
        return None
    ours.log = log = KeyLog(table.updates, LoggedBytes())
    for one, other in ((ours, theirs), (theirs, ours)):
        log.add(one.cache.live_rows().keys)
        for rows in segments.read(one.view, one.row_format, _rows_not_in(one, other), one.what, columns=0):
            log.add(rows.keys)
            if log.parts is None:
                return None
    return table


def _rows_not_in(keyspace: Keyspace, other: Keyspace) -> np.ndarray:
    """Entries of the directory, in which the rows that both keyspaces have count as dead."""
    ours, theirs = keyspace.loaded_directory().entries, other.loaded_directory().entries
    ours = ours[ours[:, LIVE] > 0]
    _, shared, places = np.intersect1d(ours[:, ID], theirs[:, ID], return_indices=True)
    ours[shared, DEAD:] |= ~theirs[places, DEAD:]
    ours[shared, LIVE] = [len(live_rows(entry)) for entry in ours[shared]]
    return ours[ours[:, LIVE] > 0]
