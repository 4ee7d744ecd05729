"""An open store: which commit it shows, and what has changed since."""

import gc
import os
import reprlib
import shutil
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ag.native.threads.critical import critical
from ag.native.threads.rwlock import RWLock
from storage.engine import commit
from storage.engine.moving import manifest_of, move_to_commit, prepare_move
from storage.engine.records import REFUSES_STEPS, STEPPED, Records
from storage.engine.table_rows import Rows, read_root
from storage.errors import StoreError
from storage.file import environment, registry, system
from storage.file.environment import DATA_FILE, Environment
from storage.file.lockfile import LOCK_FILE
from storage.format.blobs import MANIFEST, Blobs, Manifest, View, encode_manifest
from storage.format.settings import Settings
from storage.rows.background import BackgroundWriter, Prefetcher
from storage.rows.budget import Budget
from storage.rows.keylog import LoggedBytes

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
    """Locks are taken in the order `records.commit_lock`, `lock()`, a table's. Lookups take only the last.

    `roots` has the blobs that describe each table, or none for a table that was never committed.
    `tables` has those that were opened, and `staged` those that an import or a copy is filling.
    A session that is given a `view` works for the one that the view comes from.
    """

    view: View
    blobs: Blobs
    manifest: Manifest
    roots: dict[str, list[int]]

    def __init__(self, path: Path, *, readonly: bool, cache_bytes: int, view: View | None = None) -> None:
        self.closed = True
        self.path, self.readonly = path, readonly
        self.writer, self.prefetcher = BackgroundWriter(), Prefetcher()
        self.budget = Budget(cache_bytes, self.writer, self)
        self.records, self.logged_bytes = Records(self), LoggedBytes()
        self.tables: dict[str, Rows] = {}
        self.staged: list[Rows] = []
        self.changed: dict[Rows, None] = {}  # It serves as an ordered set: see `Rows.changed`.
        self.copied_into = ""  # A writer becomes read-only in a forked process or a pickled copy.
        # If other processes hold some of the rows, `nn` fetches them with this.
        self.router: Callable[..., Any] | None = None
        self._rwlock = RWLock()
        # A lookup shares it while it loads a part of a directory, so that the view cannot change meanwhile.
        self.view_lock = RWLock()
        self._forked = False
        self._folder_lock: int | None = None
        self._environment: Environment | None = None
        try:
            with critical:
                if view is None:
                    _check_folder(path, readonly)
                    if not readonly:
                        self._become_writer()
                else:
                    self._environment = registry.share(view.environment)
                move_to_commit(self, view or self._newest_view())
                if not readonly:  # A compaction that was killed leaves its draft behind.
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
        self._folder_lock = system.lock_folder(self.path)
        if self._folder_lock is None:
            for writer in [other.writer for other in _sessions if other.path == self.path]:
                writer.wait()
            gc.collect()  # The holder may be a store that was dropped without closing.
            self._folder_lock = system.lock_folder(self.path)
        if self._folder_lock is None:
            ours = any(s.path == self.path and not s.closed and not s.readonly for s in list(_sessions))
            holder = "this" if ours else "another"
            cure = "share that Store or close it" if ours else "wait until it ends"
            raise StoreError(
                f"the store {self.path} already has a writer in {holder} process; {cure}, "
                "or open the store with readonly=True"
            )
        if not (self.path / DATA_FILE).exists():
            environment.create(self.path, MANIFEST, encode_manifest(FIRST_MANIFEST))

    def _newest_view(self) -> View:
        if self._environment is None:
            self._environment = registry.acquire(self.path, MANIFEST, writable=not self.readonly)
        return self._view_of(self._environment)

    def _view_of(self, opened: Environment) -> View:
        return View(opened, pinned=self.readonly, on_loss=weakref.WeakMethod(self._revoke_tables))

    def _revoke_tables(self) -> None:
        for rows in [*self.tables.values(), *self.staged]:
            rows.descriptor.revoke()

    def lock(self) -> RWLock:
        self.reconnect()
        return self._rwlock

    def reconnect(self) -> None:
        """A forked child opens the store afresh, when it first uses it."""
        if not self._forked:
            return
        with self._rwlock.exclusive:
            if self._forked and not self.closed:
                view = self._newest_view()
                move_to_commit(self, view, load=bool(self.copied_into) or view.manifest() != self.manifest)
                self._forked = False

    def after_fork(self) -> None:
        if self._folder_lock is not None:
            os.close(self._folder_lock)
        if not self.readonly:
            self.readonly, self.copied_into = True, "a forked process"
        self._folder_lock, self._environment, self._forked = None, None, True
        self.records.words[REFUSES_STEPS] = 1
        self.writer.forget()
        self.prefetcher.forget()
        self._revoke_tables()
        for rows in [*self.tables.values(), *self.staged]:
            rows.descriptor.lock.reset()

    def check_open(self) -> None:
        if self.closed:
            raise StoreError(f"the store {self.path} is closed")

    def check_writable(self, action: str) -> None:
        if self.closed or self.readonly:
            self.check_open()
            reason = f" in {self.copied_into}, since a store has one writer" if self.copied_into else ""
            raise StoreError(f"cannot {action}: the store {self.path} is read-only{reason}")

    def rows(self, name: str) -> Rows | None:
        """Opens a table. Needs the lock exclusively."""
        if name not in self.tables:
            root = read_root(self.view, self.roots.get(name), name)
            if root is None:
                return None
            self.tables[name] = Rows.open(self, name, root)
        return self.tables[name]

    def check_free(self, name: str) -> None:
        if name in self.roots:
            raise ValueError(f"the store {self.path} already has a table {name!r}; delete or rename it first")

    def create_table(self, name: str, settings: Settings) -> Rows:
        return self.add_table(Rows(self, name, settings))

    def add_table(self, rows: Rows) -> Rows:
        self.tables[rows.name], self.roots[rows.name], rows.changed = rows, [], True
        return rows

    def rename_table(self, rows: Rows, name: str) -> None:
        self.check_free(name)
        self.tables[name], self.roots[name] = self.tables.pop(rows.name), self.roots.pop(rows.name)
        rows.rename(name)

    def abandon(self, rows: Rows) -> None:
        """Gives up a table that is being filled out of sight, unless it is no longer staged."""
        with self.lock().exclusive:
            if rows in self.staged:
                rows.settle()
                self.staged.remove(rows)
                if not self.closed:
                    self.blobs.release(rows.blob_ids())
                rows.end("was given up")

    def delete_table(self, rows: Rows) -> None:
        rows.settle()
        self.blobs.release(rows.blob_ids() + self.roots.pop(rows.name))
        self.tables.pop(rows.name).end("was deleted")

    def changed_tables(self) -> list[Rows]:
        return [rows for rows in self.changed if self.tables.get(rows.name) is rows]

    def has_changes(self) -> bool:
        return not self.readonly and bool(
            self.changed_tables() or self.records.pending or self.roots != self.manifest["tables"]
        )

    @contextmanager
    def quiesced(self, action: str) -> Iterator[None]:
        """Holds off steps and every other use of the store, with the bound records brought up to date."""
        with self.records.commit_lock.exclusive, self.records.step_lock:
            self.check_writable(action)
            self.records.collect()  # It comes before the lock, since saving takes the owners' locks.
            with self._rwlock.exclusive:
                yield

    def commit(self) -> None:
        with self.quiesced("commit"):
            (commit.commit if self.has_changes() else commit.commit_same_content)(self)

    def roll_back(self) -> None:
        with self.quiesced("roll back"):
            commit.roll_back(self)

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
            manifest, old = manifest_of(view), self.manifest
            # Even on the same commit, the newer view lets the writer reuse what it has freed since.
            prepare_move(self, view, manifest, old, load=True)()
            return manifest != old

    def _move_to_store(self, path: Path) -> None:
        """Moves to a store that has taken the place of this one."""
        old, new = self.view.environment, registry.acquire(path, MANIFEST, writable=False)
        try:
            move_to_commit(self, self._view_of(new), load=True)
        except BaseException:
            registry.release(new)
            raise
        self.path, self._environment = path, new
        registry.release_after_pins(old)

    def replace_file(self, file: Path) -> bool:
        """Carries on with a copy of the last commit, if nobody else has the store open. Needs the store quiesced."""
        with self.view_lock.exclusive:
            if not registry.replace_file(self.view.environment, file):
                return False
            self._environment = None
            try:
                system.sync(self.path)
                move_to_commit(self, self._newest_view())
            except BaseException:
                self._disconnect()
                raise
        return True

    def close(self, *, save: bool) -> None:
        if self.writer.is_this_thread:
            return threading.Thread(target=self.close, kwargs={"save": save}, daemon=False).start()
        with self.records.commit_lock.exclusive:
            if save and not self.closed and not self.readonly:
                with self.quiesced("commit"):
                    if self.has_changes():
                        commit.commit(self)
                    self._disconnect()
            with self._rwlock.exclusive:
                self._disconnect()

    def _disconnect(self) -> None:
        self.closed, self.records.words[REFUSES_STEPS] = True, 1
        self.prefetcher.forget()
        self.writer.wait()
        self.writer.forget()
        for rows in [*self.tables.values(), *self.staged]:
            rows.use_keyspaces({})
        self.records.pending = {}
        self.records.bound.clear()
        for name in ("view", "blobs"):
            self.__dict__.pop(name, None)
        if self._environment is not None:
            registry.release(self._environment)
        if self._folder_lock is not None:
            system.unlock_folder(self._folder_lock)
        self._environment = self._folder_lock = None

    def __del__(self) -> None:
        if self.closed:
            return
        stepped = not self.readonly and self.records.bound and self.records.words[STEPPED]
        lost = stepped or self.has_changes()
        self._disconnect()
        if lost:
            text = f"the store {self.path} was dropped with uncommitted changes; call commit() or close()"
            warnings.warn(text, RuntimeWarning, stacklevel=1)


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
