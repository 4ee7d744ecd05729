"""Which commit a store is at, and what its recent commits changed.

Each commit leaves an entry about the step from the one before. An entry lists no row whose usage says that it has
changed since. Entries are kept in pages, so that a commit rewrites only the last page.
"""

import contextlib
import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from storage.engine.open_table import OpenTable
from storage.errors import CorruptStoreError
from storage.format import codec
from storage.format import keys as key_forms
from storage.format.account import Writer
from storage.format.blobs import Manifest, View
from storage.format.keys import HashedKeys
from storage.format.types import Record

COMMITS = 1000
LEAST_BYTES, MOST_BYTES, SHARE_OF_FILE = 4 << 20, 64 << 20, 16
PAGE_BYTES = 4 << 10  # A page takes more entries until it has this size.

_LENGTH = struct.Struct("<Q")


class Identity(NamedTuple):
    """A commit, in whichever store. In a copy that has no changes of its own, `copy` says what was left out."""

    commit: int
    id: str
    copy: dict[str, Any] | None


WHOLE_COPY: dict[str, Any] = {"tables": None, "dtype": None}


class Page(NamedTuple):
    since: int  # Its first entry describes the change from this commit to the next.
    entries: int
    size: int
    blobs: list[int]


def identity_of(view: View, manifest: Manifest) -> Identity:
    """A commit of an earlier release has no id, so it gets one from what its snapshots have in common with it."""
    if "id" in manifest:
        return Identity(manifest["commit"], manifest["id"], manifest.get("copy"))
    versions = {}
    for name, blobs in manifest["tables"].items():
        with contextlib.suppress(CorruptStoreError):  # Damage to one table must not stop a commit of others.
            versions[name] = codec.decode(view.read(blobs, f"table {name!r}")).meta["version"]
    text = json.dumps([manifest["commit"], versions, sorted(manifest["records"])], sort_keys=True)
    return Identity(manifest["commit"], hashlib.sha256(text.encode()).hexdigest()[:16], None)


def next_identity(manifest: Manifest) -> Identity:
    return Identity(manifest["commit"] + 1, os.urandom(8).hex(), None)


def pages_of(manifest: Manifest) -> list[Page]:
    return [Page(*page) for page in manifest.get("history", ())]


def oldest_since(manifest: Manifest) -> int:
    return min([manifest["commit"], *(page.since for page in pages_of(manifest))])


def new_entry(
    view: View, old: Manifest, changed: Mapping[str, OpenTable | None], records: Iterable[str]
) -> Record:
    """`changed` has None for a table that is gone. The others' logs must be complete.

    A table is listed with its count of updates at the old commit, or with None if any row may have changed.
    """
    entry = Record({**identity_of(view, old)._asdict(), "next_blob": old["next_blob"]}, {})
    entry.meta.update(tables=dict.fromkeys(changed), records=list(records))
    for name, table in changed.items():
        keyspace = None if table is None else table.keyspaces.get("rows")
        if keyspace is None or (log := keyspace.log) is None or log.parts is None:
            continue
        # Keys that take more room than the whole table are not worth listing.
        if log.bytes <= len(keyspace) * keyspace.row_format.stored_bytes:
            entry.meta["tables"][name] = log.updates
            if log.parts:
                entry.arrays.update(key_arrays(key_forms.concatenate(log.parts), name))
    return entry


def key_arrays(keys: HashedKeys, table: str) -> dict[str, np.ndarray]:
    return {f"{part} {table}": array for part, array in key_forms.to_arrays(keys).items()}


def listed_keys(entry: Record, table: str) -> HashedKeys | None:
    names = {part: f"{part} {table}" for part in key_forms.ARRAYS}
    arrays = {part: entry.arrays[name] for part, name in names.items() if name in entry.arrays}
    return key_forms.from_arrays(arrays) if arrays else None


def entries(view: View, pages: Iterable[Page]) -> Iterator[Record]:
    for page in pages:
        data, at = view.read(page.blobs, "the history"), 0
        while at < len(data):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            yield codec.decode(data[start:at])


def extended(
    view: View, writer: Writer, pages: list[Page], new: Iterable[Record]
) -> tuple[list[Page], list[int]]:
    """The pages with more entries and without the oldest, and the blobs that are no longer needed."""
    pages, dropped = list(pages), list[int]()
    groups: list[tuple[int, int, bytearray]] = []
    if pages and pages[-1].size < PAGE_BYTES:
        with contextlib.suppress(CorruptStoreError):  # Damage to the history must not stop a commit.
            data = view.read(pages[-1].blobs, "the history", writer.transaction(0))
            groups.append((pages[-1].since, pages[-1].entries, data))
            dropped += pages.pop().blobs
    for entry in new:
        encoded = codec.encode(entry)
        fits = groups and len(groups[-1][2]) + len(encoded) < 2 * PAGE_BYTES
        since, count, data = groups.pop() if fits else (entry.meta["commit"], 0, bytearray())
        groups.append((since, count + 1, data + _LENGTH.pack(len(encoded)) + encoded))
    pages += [Page(since, count, len(data), writer.add_bytes(data)) for since, count, data in groups]
    room = min(max(LEAST_BYTES, view.file.size() // SHARE_OF_FILE), MOST_BYTES)
    count, size = sum(page.entries for page in pages), sum(page.size for page in pages)
    while len(pages) > 1 and (count - pages[0].entries >= COMMITS or size > room):
        oldest = pages.pop(0)
        count, size, dropped = count - oldest.entries, size - oldest.size, dropped + oldest.blobs
    return pages, dropped
