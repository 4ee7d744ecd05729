"""An open store: which commit it stands on, what has changed since, and how that becomes a commit."""

import gc
import os
import reprlib
import shutil
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from storage import blobs, codec, environment, system
from storage.blobs import MANIFEST, PREVIOUS, Blobs, Manifest, View, encode_manifest
from storage.cache import Budget
from storage.environment import DATA_FILE, Environment
from storage.errors import StoreError
from storage.gate import Gate, uninterrupted
from storage.lockfile import LOCK_FILE
from storage.records import Records
from storage.rows import Rows
from storage.settings import Settings
from storage.types import Record

FIRST_MANIFEST: Manifest = {
    "commit": 0,
    "next_blob": 1,
    "tables": {},
    "records": {},
    "retained": [],
    "orphans": [],
}
COMPACTING = ".threadgrad-compacting"
LITTER = {DATA_FILE + ".new", LOCK_FILE, "lost+found", ".DS_Store"}

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    """Locks are taken in the order `records.steps`, `gate()`. Reading shares the gate.

    `roots` has the blobs that describe each table, or none for a table that was never committed.
    `tables` has those that were opened, and `staged` those that an import is filling.
    """

    view: View
    blobs: Blobs
    manifest: Manifest
    roots: dict[str, list[int]]

    def __init__(self, path: Path, *, readonly: bool, cache_bytes: int, view: View | None = None) -> None:
        self.closed = True
        self.path, self.readonly = path, readonly
        self.budget = Budget(cache_bytes)
        self.records = Records(self)
        self.tables: dict[str, Rows] = {}
        self.staged: list[Rows] = []
        self.copied = ""  # why a store is read-only that was not opened so
        self._gate = Gate()
        self._forked = False
        self._lock: int | None = None
        self._environment: Environment | None = None
        try:
            if view is None:
                _check_folder(path, readonly)
            else:
                self._environment = view.environment.share()
            if not readonly:
                self._become_writer()
            self._connect(view)
            if not readonly:  # a compaction may have been killed
                shutil.rmtree(path / COMPACTING, ignore_errors=True)
        except BaseException:
            self._disconnect()
            raise
        self.closed = False
        _sessions.add(self)

    def _become_writer(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files = [self.path / DATA_FILE, self.path / LOCK_FILE]
        if not all(os.access(file if file.exists() else self.path, os.W_OK) for file in files):
            raise PermissionError(f"no permission to write to the store {self.path}; try readonly=True")
        self._lock = system.lock_folder(self.path)
        if self._lock is None:
            gc.collect()  # the holder may be a store that was dropped without closing
            self._lock = system.lock_folder(self.path)
        if self._lock is None:
            ours = any(s.path == self.path and not s.closed and not s.readonly for s in list(_sessions))
            holder, cure = (
                ("this", "share that Store or close it") if ours else ("another", "wait until it ends")
            )
            raise StoreError(
                f"the store {self.path} already has a writer in {holder} process; {cure}, "
                "or open the store with readonly=True"
            )
        if not (self.path / DATA_FILE).exists():
            environment.create(self.path, MANIFEST, encode_manifest(FIRST_MANIFEST))

    def _connect(self, view: View | None = None) -> None:
        if self._environment is None:
            self._environment = environment.acquire(self.path, MANIFEST, writable=not self.readonly)
        self._stand_on(view or View(self._environment, pinned=self.readonly))

    def _stand_on(self, view: View, *, keep_absent: bool = False) -> None:
        """Moves to the commit that a view shows, with every open table. If that fails, nothing moves."""
        manifest = view.manifest()
        if manifest is None:
            raise view.damaged("its manifest is missing")
        roots = {name: _root(view, manifest["tables"].get(name), name) for name in self.tables}
        self.view, self.manifest, self.roots = view, manifest, dict(manifest["tables"])
        self.blobs = Blobs(view, manifest)
        self.records.pending = {}
        for name, root in roots.items():
            rows = self.tables[name]
            if root is not None and _is_alike(rows.settings, root):
                rows.adopt(root)
            elif root is None and keep_absent:
                rows.reset()
                self.roots[name] = []
            else:
                self._forget(name, "is not in this commit" if root is None else "was replaced; open it again")

    def _forget(self, name: str, reason: str) -> None:
        rows = self.tables.pop(name)
        rows.gone = reason
        rows.drop_shelves()

    def gate(self) -> Gate:
        if self._forked:
            self._reconnect()
        return self._gate

    def _reconnect(self) -> None:
        """A forked child opens the store afresh, when it first uses it."""
        with self._gate.alone:
            if self._forked and not self.closed:
                before = None if self.copied else self.manifest
                self._connect()
                self._forked = False
                if self.manifest != before:
                    self.records.load_bound()

    def after_fork(self) -> None:
        self._gate.reset()
        self.records.steps.reset()
        if self._lock is not None:
            os.close(self._lock)
        if not self.readonly:
            self.readonly, self.copied = True, "a forked process"
        self._lock, self._environment, self._forked = None, None, True

    def check_open(self) -> None:
        if self.closed:
            raise StoreError(f"the store {self.path} is closed")

    def check_writable(self, action: str) -> None:
        if self.closed or self.readonly:
            self.check_open()
            reason = f" in {self.copied}, since a store has one writer" if self.copied else ""
            raise StoreError(f"cannot {action}: the store {self.path} is read-only{reason}")

    def rows(self, name: str) -> Rows | None:
        """Opens a table. Needs the gate alone."""
        if name not in self.tables:
            root = _root(self.view, self.roots.get(name), name)
            if root is None:
                return None
            self.tables[name] = Rows.open(self, name, root)
        return self.tables[name]

    def create_table(self, name: str, settings: Settings) -> Rows:
        self.tables[name], self.roots[name] = Rows(self, name, settings), []
        return self.tables[name]

    def delete_table(self, rows: Rows) -> None:
        with uninterrupted():
            self.blobs.release(rows.blob_ids() + self.roots.pop(rows.name))
            self._forget(rows.name, "was deleted")

    def has_changes(self) -> bool:
        tables_differ = self.roots != self.manifest["tables"] or any(r.changed for r in self.tables.values())
        return not self.readonly and (tables_differ or bool(self.records.pending))

    @contextmanager
    def at_rest(self, action: str) -> Iterator[None]:
        """Holds off steps and every other use of the store, with the bound records brought up to date."""
        with self.records.steps.alone:
            self.check_writable(action)
            self.records.collect()  # before the gate: dumping takes its owners' locks
            with self._gate.alone:
                yield

    def commit(self) -> None:
        with self.at_rest("commit"):
            self.commit_at_rest()

    def commit_at_rest(self, incoming: Rows | None = None) -> None:
        """`incoming` is a staged table that takes the place of any with its name, if the commit succeeds."""
        changed = {name: rows for name, rows in self.tables.items() if rows.changed}
        if incoming is not None:
            changed[incoming.name] = incoming
        for rows in changed.values():
            for shelf in rows.shelves.values():
                shelf.settle()
        with uninterrupted():
            self._publish(changed, incoming)
        self.records.steps.used = False

    def _publish(self, changed: dict[str, Rows], incoming: Rows | None) -> None:
        old, keep = self.manifest, bool(self.records.keep_previous)
        retired = list(self.blobs.retired)
        if incoming is not None and (outgoing := self.rows(incoming.name)) is not None:
            retired += outgoing.blob_ids()
        roots, records, chunks = dict(self.roots), dict(old["records"]), {}
        with self.blobs.writing() as writer:
            for name, rows in changed.items():
                retired += roots.get(name, [])
                roots[name], chunks[name] = rows.save(writer)
                for part, shelf in rows.shelves.items():
                    retired += set(shelf.directory.chunks) - set(chunks[name][part])
            for name, data in self.records.pending.items():
                retired += records.pop(name, [])
                if data is not None:
                    records[name] = writer.add_bytes(data)
            manifest = {
                "commit": old["commit"] + 1,
                "next_blob": self.blobs.next_id,
                "tables": roots,
                "records": records,
                "retained": retired if keep else [],
                "orphans": [blob for rows in self.staged if rows is not incoming for blob in rows.blob_ids()],
            }
            encoded = encode_manifest(manifest)
            transaction = writer.transaction(2 * len(encoded))
            blobs.delete(transaction, old["retained"] + ([] if keep else retired))
            if keep:
                transaction.put(PREVIOUS, encode_manifest(old))
            else:
                transaction.delete(PREVIOUS)
            transaction.put(MANIFEST, encoded)
        self.manifest, self.roots, self.records.pending = manifest, dict(roots), {}
        self.blobs.committed, self.blobs.retired = self.blobs.next_id, []
        for name, rows in changed.items():
            rows.changed = False
            for part, shelf in rows.shelves.items():
                shelf.directory.saved(chunks[name][part])
        if incoming is not None:
            self.staged.remove(incoming)
            self._take_over(incoming.name)

    def _take_over(self, name: str) -> None:
        if name in self.tables:
            root = _root(self.view, self.roots[name], name)
            if root is not None and _is_alike(self.tables[name].settings, root):
                self.tables[name].adopt(root)
                self.tables[name].frozen = False
            else:
                self._forget(name, "was replaced; open it again")

    def roll_back(self) -> None:
        with self.at_rest("roll back"), uninterrupted():
            previous = self.view.manifest(PREVIOUS)
            if previous is None:
                raise StoreError(
                    f"the store {self.path} has not kept the commit before {self.manifest['commit']}"
                )
            if self.staged:
                raise StoreError(f"the store {self.path} cannot roll back during an import")
            newer = {
                name: self.records.read(name)
                for name in self.records.bound
                if name not in previous["records"]
            }
            manifest = encode_manifest(
                {**previous, "next_blob": self.blobs.next_id, "retained": [], "orphans": []}
            )
            with self.blobs.transaction(len(manifest)) as transaction:
                blobs.delete(transaction, previous["orphans"])
                blobs.delete_from(transaction, previous["next_blob"])
                transaction.delete(PREVIOUS)
                transaction.put(MANIFEST, manifest)
            self._stand_on(self.view, keep_absent=True)
            self.records.load_bound()
            # These have no earlier value, and their owners believe that they are stored.
            for name, record in newer.items():
                if record is not None:
                    self.records.write(name, record)

    def refresh(self, path: Path) -> bool:
        """`path` is where the name that the store was opened by leads now."""
        with self.gate().alone:
            self.check_open()
            if not self.readonly:
                return False
            if not self.view.environment.is_at(path):
                if (path / DATA_FILE).is_file():
                    self._move_to(path)
                    return True
                text = f"there is no store at {path} any longer; this reader stays on the one that it opened"
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            view = View(self.view.environment, pinned=True)
            moved = view.manifest() != self.manifest
            with uninterrupted():
                if moved:
                    self._stand_on(view)
                    self.records.load_bound()
                else:  # the newer view lets the writer reuse what it has freed since
                    self.view = self.blobs.view = view
                    for rows in self.tables.values():
                        for shelf in rows.shelves.values():
                            shelf.view = view
            return moved

    def _move_to(self, path: Path) -> None:
        """Moves to a store that has taken the place of this one."""
        with uninterrupted():
            old, new = self.view.environment, environment.acquire(path, MANIFEST, writable=False)
            try:
                self._stand_on(View(new, pinned=True))
            except BaseException:
                new.release()
                raise
            self.path, self._environment = path, new
            old.release_after_pins()
            self.records.load_bound()

    def replace_file(self, file: Path) -> bool:
        """Carries on with a copy of the last commit, if nobody else has the store open."""
        with uninterrupted():
            if not self.view.environment.replace_file(file):
                return False
            self._environment = None
            try:
                system.sync(self.path)
                self._connect()
            except BaseException:
                self._disconnect()
                raise
            return True

    def close(self, *, commit: bool) -> None:
        with self.records.steps.alone:
            if commit and not self.closed and not self.readonly:
                with self.at_rest("commit"):
                    if self.has_changes():
                        self.commit_at_rest()
                    self._disconnect()
            with self._gate.alone:
                self._disconnect()

    def _disconnect(self) -> None:
        self.closed = True
        for rows in [*self.tables.values(), *self.staged]:
            rows.shelves = {}
        self.records.pending = {}
        self.records.bound.clear()
        for name in ("view", "blobs"):
            self.__dict__.pop(name, None)
        if self._environment is not None:
            self._environment.release()
        if self._lock is not None:
            system.unlock_folder(self._lock)
        self._environment = self._lock = None

    def __del__(self) -> None:
        if self.closed:
            return
        stepped = not self.readonly and self.records.bound and self.records.steps.used
        lost = stepped or self.has_changes()
        self._disconnect()
        if lost:
            text = f"the store {self.path} was dropped with uncommitted changes; call commit() or close()"
            warnings.warn(text, RuntimeWarning, stacklevel=1)


def _root(view: View, ids: list[int] | None, name: str) -> Record | None:
    return codec.decode(view.read(ids, f"table {reprlib.repr(name)}")) if ids else None


def _is_alike(settings: Settings, root: Record) -> bool:
    """Whether a layer that was built on a table can go on with the stored one."""
    stored = root.meta["settings"]
    return (settings.dim, settings.dtype) == (stored["dim"], stored["dtype"])


def _check_folder(path: Path, readonly: bool) -> None:
    if (path / DATA_FILE).is_file():
        return
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"a store is a folder, but {path} is a file")
    if readonly:
        raise FileNotFoundError(f"there is no store at {path}")
    if path.exists() and (others := sorted(set(os.listdir(path)) - LITTER - {DATA_FILE})):
        raise StoreError(f"{path} is not a store, and not empty: it holds {reprlib.repr(others)}")


def _after_fork() -> None:
    for session in list(_sessions):
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)
