"""Applies a file of changes to a copy, as one commit.

A second session on the same file takes the changes and commits them. The store itself shows none of them until then,
and moves to the new commit as a reader does. So if anything fails, there is nothing to undo in its tables.
"""

import dataclasses
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from storage.engine import access, erasure, history
from storage.engine.commit import commit
from storage.engine.copying import BUFFER_BYTES, absorb, converted
from storage.engine.history import WHOLE_COPY, Identity
from storage.engine.moving import prepare_move
from storage.engine.open_table import OpenTable
from storage.engine.session import Session
from storage.errors import StoreError
from storage.format import change_file, codec, settings, values
from storage.format import keys as key_forms
from storage.format.blobs import Manifest
from storage.format.layout import COUNT_BITS, EMPTY
from storage.format.segments import KeyedRows
from storage.format.settings import Settings, whole_number
from storage.format.types import Record


def apply_changes(session: Session, path: Path) -> int:
    session.records.applies_changes = True
    with open(path, "rb") as file, session.quiesced("apply changes"):
        if session.has_changes() or session.staged:
            raise StoreError(
                f"the store {session.path} has uncommitted changes of its own, so it is no longer a copy of any "
                "commit; discard them by leaving its `with` block with an exception, or ship a new snapshot"
            )
        frames, own = change_file.read(file, path), history.identity_of(session.view, session.manifest)
        first = next(frames, bytearray())
        with _understood(path):
            head = codec.decode(first).meta
            base = Identity(**head["base"])
            new = Identity(
                whole_number("commit", head["commit"], base.commit), str(head["id"]), own.copy or WHOLE_COPY
            )
        _check_base(session, path, own, base, new)
        with _second_session(session) as second:
            changes = _Changes(second, path, own.copy or WHOLE_COPY)
            for frame in frames:
                changes.take(frame)
            changes.end_table()
            if new.id != own.id:
                _commit(session, second, new)
        return new.commit


def _check_base(session: Session, path: Path, own: Identity, base: Identity, new: Identity) -> None:
    if (own.commit, own.id) != (base.commit, base.id):
        if own.id == new.id:
            cause = "already has them"
        elif own.commit == base.commit:
            cause = (
                "is no copy of that commit: it comes from another store, or has had changes of its own; "
                "ship a new snapshot"
            )
        elif own.copy:
            cause = (
                f"is at commit {own.commit}; export the changes since that one, from the store that it copies"
            )
        else:
            cause = (
                f"is at commit {own.commit}, which came from neither a snapshot nor a file of changes. If it has "
                "had changes of its own, ship a new snapshot. Only an unchanged copy of the source's folder can "
                f"take the changes since commit {own.commit}"
            )
        raise StoreError(
            f"{path} has the changes from commit {base.commit} to {new.commit}, but the store {session.path} {cause}"
        )
    if base.copy not in (None, WHOLE_COPY, own.copy):
        raise StoreError(
            f"{path} comes from a snapshot with other tables or another dtype than the store {session.path}; "
            "export the changes from the original"
        )


@contextmanager
def _understood(path: Path) -> Iterator[None]:
    """For a record whose checksums are right, but which export_changes would not write."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError, struct.error) as error:
        raise change_file.damaged(path, f"one of its records makes no sense ({error})") from None


@contextmanager
def _second_session(session: Session) -> Iterator[Session]:
    session.writer.finish()
    second = Session(session.path, readonly=False, cache_bytes=BUFFER_BYTES, view=session.view)
    second.blobs, second.records.keep_previous = session.blobs, session.records.keep_previous
    with session.blobs.undone_unless_committed():
        try:
            yield second
        finally:
            second.close(save=False)


def _commit(session: Session, second: Session, identity: Identity) -> None:
    moves: list[Callable[[], None]] = []

    def prepare(manifest: Manifest) -> None:
        moves.append(prepare_move(session, session.view, manifest, session.manifest, load=True))

    commit(second, identity=identity, prepare=prepare)
    moves[0]()
    for name in session.tables.keys() & second.tables.keys():
        session.tables[name].frozen = second.tables[name].frozen


class _Changes:
    """Takes the records of a file in order. `copy` says which tables the store wants, and in which type."""

    def __init__(self, session: Session, path: Path, copy: dict[str, Any]) -> None:
        self._session, self._path, self._copy = session, path, copy
        # The settings and the version are those of the source's table.
        self._table: tuple[OpenTable, Settings, str] | None = None

    def take(self, frame: bytearray) -> None:
        """Errors of the store itself, such as a value that is too large for it, pass as they are."""
        with _understood(self._path):
            rows = self._read(codec.decode(frame))
        if rows is not None and self._table is not None:
            target, source, _ = self._table
            absorb(target, converted(rows, source, target))

    def _read(self, record: Record) -> KeyedRows | None:
        """Gives rows that are to be set, and makes any other change itself."""
        (meta, arrays), session = record, self._session
        match meta["kind"]:
            case "rows":
                return None if self._table is None else _batch(arrays, self._table[1])
            case "no rows":
                if self._table is not None:
                    access.delete(self._table[0], key_forms.from_arrays(arrays))
            case "erased rows":
                if self._table is not None:
                    erasure.delete_by_fingerprints(self._table[0], arrays["fingerprints"])
            case "table":
                self.end_table()
                if self._copy["tables"] is None or meta["name"] in self._copy["tables"]:
                    self._begin_table(meta)
            case "no table":
                self.end_table()
                self._remove_table(meta["name"])
            case "record":
                session.records.write(meta["name"], Record(dict(meta["meta"]), arrays))
            case "no record":
                session.records.delete(meta["name"])
            case kind:
                raise ValueError(f"its kind is {kind!r}")
        return None

    def _remove_table(self, name: str) -> None:
        with self._session.lock().exclusive:
            if (table := self._session.rows(name)) is not None:
                self._session.delete_table(table)

    def _begin_table(self, meta: dict[str, Any]) -> None:
        name, session = meta["name"], self._session
        settings.check_name(name)
        source = settings.with_defaults(name, settings.checked(**meta["settings"]))
        wanted = dataclasses.replace(source, dtype=self._copy["dtype"] or source.dtype)
        if meta["whole"]:
            self._remove_table(name)
        with session.lock().exclusive:
            table = session.create_table(name, wanted) if meta["whole"] else session.rows(name)
            fixed = ("dim", "dtype", "key_type")
            if table is None or any(
                getattr(table.settings, x) not in (None, getattr(wanted, x)) for x in fixed
            ):
                raise ValueError(f"the store has no table {name!r} with {wanted}")
            table.set_settings(wanted)
            table.frozen = bool(meta["frozen"])
            table.updates = whole_number("updates", meta["updates"], 0, EMPTY >> (COUNT_BITS + 1))
        self._table = table, source, str(meta["version"])

    def end_table(self) -> None:
        if self._table is not None:
            (table, _, version), self._table = self._table, None
            table.set_version(version)


def _batch(arrays: dict[str, np.ndarray], source: Settings) -> KeyedRows:
    """Kernels check nothing, so every size is checked here."""
    keys, usage, stored = key_forms.from_arrays(arrays), arrays["usage"], arrays["values"]
    count, width = len(keys.tags), values.column(source.dim, source.dtype).width
    expected = (count,), np.int64, (count, width), source.dtype
    if (usage.shape, usage.dtype, stored.shape, stored.dtype) != expected:
        raise ValueError(f"{count} keys have rows of {stored.dtype}{list(stored.shape)}")
    if usage.min() < 0 or source.key_type != ("str" if len(keys.spans) else "int"):
        raise ValueError("its rows do not suit their table")
    return KeyedRows(keys, usage, [stored])
