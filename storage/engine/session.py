"""An open store: which commit it shows, what has changed since, and how that becomes a commit."""

import gc
import os
import reprlib
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ag.native.critical import critical
from ag.native.rwlock import RWLock
from storage.engine.records import Records
from storage.engine.table_rows import Rows
from storage.errors import StoreError
from storage.file import environment, registry, system
from storage.file.environment import DATA_FILE, Environment
from storage.file.lockfile import LOCK_FILE
from storage.format import blobs, codec
from storage.format.blobs import MANIFEST, PREVIOUS, Blobs, Manifest, View, encode_manifest
from storage.format.settings import Settings
from storage.format.types import Record
from storage.rows.cache import Budget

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
    """Locks are taken in the order `records.commit_lock`, `lock()`. Reading shares the second.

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
        self.router: Callable[..., Any] | None = (
            None  # If other processes have some rows: how `nn` fetches them.
        )
        self._rwlock = RWLock()
        self._forked = False
        self._lock: int | None = None
        self._environment: Environment | None = None
        try:
            with critical:
                if view is None:
                    _check_folder(path, readonly)
                else:
                    self._environment = registry.share(view.environment)
                if not readonly:
                    self._become_writer()
                self._connect(view)
                if not readonly:  # a compaction may have been killed
                    shutil.rmtree(path / COMPACTING, ignore_errors=True)
                self.closed = False
                _sessions.add(self)
        except BaseException:
            self._disconnect()
            raise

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
        self._move_to_commit(view or self._newest_view())

    def _newest_view(self) -> View:
        if self._environment is None:
            self._environment = registry.acquire(self.path, MANIFEST, writable=not self.readonly)
        return View(self._environment, pinned=self.readonly)

    def _move_to_commit(self, view: View, *, load: bool = False, keep_absent: bool = False) -> None:
        """Moves to the commit that a view shows, with every open table. If that fails, nothing moves.

        With `load`, the owners of records move too.
        """
        manifest = view.manifest()
        if manifest is None:
            raise view.damaged("its manifest is missing")
        account = Blobs(view, manifest)
        roots = {name: _root(view, manifest["tables"].get(name), name) for name in self.tables}
        keyspaces = {
            name: self.tables[name].open_keyspaces(root, view, account)
            for name, root in roots.items()
            if root is not None and _is_alike(self.tables[name].settings, root)
        }
        loads = self.records.prepare_loads(view, manifest) if load else []

        self.view, self.manifest, self.roots, self.blobs = view, manifest, dict(manifest["tables"]), account
        self.records.pending = {}
        for name, root in roots.items():
            rows = self.tables[name]
            if root is not None and name in keyspaces:
                rows.adopt(root, keyspaces[name])
            elif root is None and keep_absent:
                rows.reset()
                self.roots[name] = []
            else:
                self._forget(name, "is not in this commit" if root is None else "was replaced; open it again")
        for take_on in loads:
            take_on()

    def _forget(self, name: str, reason: str) -> None:
        rows = self.tables.pop(name)
        rows.gone = reason
        rows.drop_keyspaces()

    def lock(self) -> RWLock:
        if self._forked:
            self._reconnect()
        return self._rwlock

    def _reconnect(self) -> None:
        """A forked child opens the store afresh, when it first uses it."""
        with self._rwlock.exclusive:
            if self._forked and not self.closed:
                view = self._newest_view()
                self._move_to_commit(view, load=bool(self.copied) or view.manifest() != self.manifest)
                self._forked = False

    def after_fork(self) -> None:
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
        """Opens a table. Needs the lock exclusively."""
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
        self.blobs.release(rows.blob_ids() + self.roots.pop(rows.name))
        self._forget(rows.name, "was deleted")

    def has_changes(self) -> bool:
        tables_differ = self.roots != self.manifest["tables"] or any(r.changed for r in self.tables.values())
        return not self.readonly and (tables_differ or bool(self.records.pending))

    @contextmanager
    def quiesced(self, action: str) -> Iterator[None]:
        """Holds off steps and every other use of the store, with the bound records brought up to date."""
        with self.records.commit_lock.exclusive:
            self.check_writable(action)
            self.records.collect()  # Before the lock, since saving takes its owners' locks
            with self._rwlock.exclusive:
                yield

    def commit(self) -> None:
        with self.quiesced("commit"):
            self.commit_quiesced()

    def commit_quiesced(self, incoming: Rows | None = None) -> None:
        """`incoming` is a staged table that takes the place of any with its name, if the commit succeeds."""
        changed = {name: rows for name, rows in self.tables.items() if rows.changed}
        if incoming is not None:
            changed[incoming.name] = incoming
        for rows in changed.values():
            for keyspace in rows.keyspaces.values():
                keyspace.prepare_commit()
        self._publish(changed, incoming)
        self.records.stepped = False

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
                for part, keyspace in rows.keyspaces.items():
                    retired += set(keyspace.directory.chunks) - set(chunks[name][part])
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
            for part, keyspace in rows.keyspaces.items():
                keyspace.directory.saved(chunks[name][part])
        if incoming is not None:
            self.staged.remove(incoming)
            self._take_over(incoming.name)

    def _take_over(self, name: str) -> None:
        """An open table goes on with the rows that were imported under its name, if they are like its own."""
        if (rows := self.tables.get(name)) is not None:
            self._forget(name, "was replaced; open it again")
            root = _root(self.view, self.roots[name], name)
            if root is not None and _is_alike(rows.settings, root):
                rows.adopt(root, rows.open_keyspaces(root, self.view, self.blobs))
                self.tables[name], rows.gone, rows.frozen = rows, "", False

    def roll_back(self) -> None:
        with self.quiesced("roll back"):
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
            self._move_to_commit(self.view, load=True, keep_absent=True)
            # These have no earlier value, and their owners believe that they are stored.
            for name, record in newer.items():
                if record is not None:
                    self.records.write(name, record)

    def refresh(self, path: Path) -> bool:
        """`path` is where the name that the store was opened by leads now."""
        self.check_open()
        if not self.readonly:
            return False
        with self.records.commit_lock.exclusive, self.lock().exclusive:
            self.check_open()
            if not self.view.environment.is_at(path):
                if (path / DATA_FILE).is_file():
                    self._move_to_store(path)
                    return True
                text = f"there is no store at {path} any longer; this reader stays on the one that it opened"
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            view = self._newest_view()
            if view.manifest() != self.manifest:
                self._move_to_commit(view, load=True)
                return True
            # The newer view lets the writer reuse what it has freed since.
            self.view = self.blobs.view = view
            for rows in self.tables.values():
                for keyspace in rows.keyspaces.values():
                    keyspace.view = view
            return False

    def _move_to_store(self, path: Path) -> None:
        """Moves to a store that has taken the place of this one."""
        old, new = self.view.environment, registry.acquire(path, MANIFEST, writable=False)
        try:
            self._move_to_commit(View(new, pinned=True), load=True)
        except BaseException:
            registry.release(new)
            raise
        self.path, self._environment = path, new
        registry.release_after_pins(old)

    def replace_file(self, file: Path) -> bool:
        """Carries on with a copy of the last commit, if nobody else has the store open. Needs the store quiesced."""
        if not registry.replace_file(self.view.environment, file):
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
        with self.records.commit_lock.exclusive:
            if commit and not self.closed and not self.readonly:
                with self.quiesced("commit"):
                    if self.has_changes():
                        self.commit_quiesced()
                    self._disconnect()
            with self._rwlock.exclusive:
                self._disconnect()

    def _disconnect(self) -> None:
        self.closed = True
        for rows in [*self.tables.values(), *self.staged]:
            rows.keyspaces = {}
        self.records.pending = {}
        self.records.bound.clear()
        for name in ("view", "blobs"):
            self.__dict__.pop(name, None)
        if self._environment is not None:
            registry.release(self._environment)
        if self._lock is not None:
            system.unlock_folder(self._lock)
        self._environment = self._lock = None

    def __del__(self) -> None:
        if self.closed:
            return
        stepped = not self.readonly and self.records.bound and self.records.stepped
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
