"""How a store's changes become a commit. The store must be quiesced."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from storage.engine import history
from storage.engine.history import Identity
from storage.engine.moving import take_over
from storage.engine.open_table import OpenTable
from storage.format import layout
from storage.format.account import Retired, Writer
from storage.format.blobs import MANIFEST, PREVIOUS, Manifest, encode_manifest, tags_of
from storage.format.types import Record
from storage.rows import writing
from storage.rows.keyspace import Keyspace, Saved

if TYPE_CHECKING:
    from storage.engine.session import Session


def commit(
    session: "Session",
    incoming: OpenTable | None = None,
    *,
    identity: Identity | None = None,
    entries: Iterable[Record] | None = None,
    prepare: Callable[[Manifest], None] | None = None,
) -> None:
    """`incoming` is a staged table that takes the place of any with its name, if the commit succeeds.

    A copy of another commit takes on its `identity`. `entries` go into the history instead of this commit's own.
    `prepare` is called when all but the manifest is in the file, and may still refuse the commit by raising.
    """
    changed = {table.name: table for table in session.changed_tables()}
    if incoming is not None:
        changed[incoming.name] = incoming
    for table in changed.values():
        table.descriptor.close_for_changes()
    session.writer.finish()
    for table in changed.values():
        for keyspace in table.keyspaces.values():
            table.budget.trim(keyspace)
    writing.prepare_commit([keyspace for table in changed.values() for keyspace in table.keyspaces.values()])
    if entries is None:
        gone = dict.fromkeys(session.manifest["tables"].keys() - session.roots.keys())
        entries = [history.new_entry(session.view, session.manifest, gone | changed, session.records.pending)]
    _publish(
        session, changed, incoming, identity or history.next_identity(session.manifest), entries, prepare
    )
    session.records.native.stepped = 0


def commit_same_content(session: "Session") -> None:
    """A copy stays at the commit of its source, so that changes from there still apply."""
    if session.manifest.get("copy"):
        commit(session, identity=history.identity_of(session.view, session.manifest), entries=())
    else:
        commit(session)


def _publish(
    session: "Session",
    changed: dict[str, OpenTable],
    incoming: OpenTable | None,
    identity: Identity,
    entries: Iterable[Record],
    prepare: Callable[[Manifest], None] | None,
) -> None:
    old, keep, account = session.manifest, session.records.keep_previous, session.blobs
    retired = list(account.replaced)
    if incoming is not None and (outgoing := session.rows(incoming.name)) is not None:
        retired += outgoing.blob_ids()
    roots, records, saved = dict(session.roots), dict(old["records"]), dict[Keyspace, Saved]()
    with account.writing() as writer:
        for name, table in changed.items():
            retired += roots.get(name, [])
            roots[name], parts = table.save(writer)
            saved |= parts
        for keyspace, part in saved.items():
            retired += set(keyspace.directory.chunks) - set(part.chunks)
        for name, data in session.records.pending.items():
            retired += records.pop(name, [])
            if data is not None:
                records[name] = writer.add_bytes(data)
        pages, dropped = history.extended(session.view, writer, history.pages_of(old), entries)
        listed = account.retire(retired + dropped)
        manifest = {
            "format": layout.FORMAT,
            **identity._asdict(),
            "history": [list(page) for page in pages],
            "next_blob": account.next_id,
            "tables": roots,
            "records": records,
            "tags": tags_of(old),
            "unerased": session.has_unerased,
            "previous": old["next_blob"] if keep else 0,
            "orphans": [
                blob for table in session.staged if table is not incoming for blob in table.blob_ids()
            ],
        }
        if prepare is not None:
            writer.flush()
            prepare(manifest)
        put_manifest(session, writer, manifest, listed, previous=old if keep else None)
    session.manifest, session.roots, session.records.pending = manifest, dict(roots), {}
    account.committed_as(manifest, listed)
    session.logged_bytes.total = 0
    for keyspace, part in saved.items():
        keyspace.committed_as(part)
    for table in changed.values():
        table.changed = False
        table.start_log()
    if incoming is not None:
        session.staged.remove(incoming)
        take_over(session, incoming.name)


def put_manifest(
    session: "Session",
    writer: Writer,
    manifest: Manifest,
    retired: Retired,
    *,
    previous: Manifest | None = None,
) -> None:
    """This is the commit, once the writer's transaction ends."""
    encoded = encode_manifest(manifest)
    transaction = writer.transaction(2 * len(encoded) + 32 * sum(map(len, retired.values())))
    session.blobs.list_retired(transaction, retired)
    if previous is None:
        transaction.delete(PREVIOUS)
    else:
        transaction.put(PREVIOUS, encode_manifest(previous))
    transaction.put(MANIFEST, encoded)
