"""Which rows of a table have changed since some commit, by the store's history."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ag.native.threads.signals import check_interrupt
from storage.engine import access, erasure, history
from storage.engine.maintenance import all_tables, last_commit
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.errors import CorruptStoreError, StoreError
from storage.format import keys as key_forms
from storage.format.keys import KeyList, pack, unpack
from storage.format.segments import KeyedRows
from storage.format.types import Record
from storage.rows.keylog import first_usage_after

_DELETIONS_AT_ONCE = 1 << 16


class Changes(NamedTuple):
    """What `Table.changes` gives. The keys are sorted, in an int64 array or a list.

    Attributes:
        commit: The commit that they lead to, which is the next call's `since`.
        changed: The keys whose rows were trained, put or created.
        deleted: The keys that lost their rows. Some may have come and gone meanwhile.
        is_whole: The history cannot tell. `changed` then has all the keys, and any other is gone.
    """

    commit: int
    changed: KeyList
    deleted: KeyList
    is_whole: bool


def entries_since(reader: Session, since: int) -> list[Record]:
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


class ChangedRows:
    """A changed row was written after the first entry's commit, and was either trained since, or listed by an entry.

    At least one entry must name the table. With None for the entries, all rows count as changed.
    """

    def __init__(self, table: OpenTable, entries: list[Record] | None) -> None:
        self._table, self._entries = table, entries or []
        self._updates = [
            x.meta["tables"][table.name] for x in self._entries if table.name in x.meta["tables"]
        ]
        self.is_whole = entries is None or None in self._updates
        parts = (history.listed_keys(entry, table.name) for entry in self._entries if not self.is_whole)
        listed = key_forms.concatenate([pack([]), *filter(None, parts)])
        self._listed = listed.take(np.argsort(listed.tags))

    def deletions(self) -> Iterator[KeyList]:
        """The keys are sorted by their tags, so those that were listed several times lie together."""
        for start in range(0, len(self._listed.tags), _DELETIONS_AT_ONCE):
            keys = self._listed.take(slice(start, start + _DELETIONS_AT_ONCE))
            gone = unpack(
                keys.take(~access.contains(self._table, keys)), len(keys.spans) > 0, self._table.where
            )
            if len(gone):
                yield list(dict.fromkeys(gone)) if isinstance(gone, list) else np.unique(gone)

    def batches(self, columns: int) -> Iterator[KeyedRows]:
        # A rollback lowers both the count of updates and the first blob.
        first_blob = 0 if self.is_whole else min(entry.meta["next_blob"] for entry in self._entries)
        for batch in self._table.scan(columns=columns, first_blob=first_blob)[1]:
            check_interrupt()
            if not self.is_whole:
                # Two keys may have one tag, and then a row is given that has not changed.
                listed, tags = self._listed.tags, batch.keys.tags
                is_listed = listed.searchsorted(tags, "right") > listed.searchsorted(tags)
                batch = batch.take(is_listed | (batch.usage >= first_usage_after(min(self._updates))))
            if len(batch.usage):
                yield batch


def changed_keys(open_table: OpenTable, since: int | None) -> Changes:
    session, name = open_table.session, open_table.name
    session.reconnect()
    open_table.check_open()
    if open_table.changed:
        session.commit_changes()
    has_text = open_table.settings.key_type == "str"
    with last_commit(session) as reader:
        commit, entries, nothing = (
            reader.manifest["commit"],
            _known_entries(reader, name, since),
            _sorted([], has_text),
        )
        if entries is not None and not any(name in entry.meta["tables"] for entry in entries):
            return Changes(commit, nothing, nothing, False)
        for table in all_tables(reader, [name]):
            rows, has_text = ChangedRows(table, entries), table.settings.key_type == "str"
            changed = (unpack(batch.keys, has_text, table.where) for batch in rows.batches(columns=0))
            return Changes(
                commit, _sorted(changed, has_text), _sorted(rows.deletions(), has_text), rows.is_whole
            )
        return Changes(commit, nothing, nothing, True)


def _known_entries(reader: Session, name: str, since: int | None) -> list[Record] | None:
    """None if the history does not reach the commit, or has only the fingerprints of some deleted keys."""
    if since is None:
        return None
    try:
        entries = entries_since(reader, since)
    except CorruptStoreError:
        raise
    except StoreError:
        return None
    return None if len(erasure.fingerprints_in(entries, name)) else entries


def _sorted(parts: Iterable[KeyList], has_text: bool) -> KeyList:
    if has_text:
        return sorted(set(itertools.chain.from_iterable(parts)))
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))
