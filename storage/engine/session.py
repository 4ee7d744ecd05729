"""An open store: which commit it shows, and what has changed since."""

import gc
import os
import reprlib
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ag.native.threads.critical import critical
from ag.native.threads.rwlock import RWLock
from storage.engine import commit, tags, unclosed
from storage.engine.moving import depart, move_to_commit, prepare_move
from storage.engine.open_table import OpenTable, read_root
from storage.engine.records import Records
from storage.errors import StoreError
from storage.file import forks
from storage.file.data_file import DATA_FILE, DataFile
from storage.file.environment import LOCK_FILE, Environment
from storage.file.temporary import TemporaryFolder
from storage.format.account import Blobs
from storage.format.blobs import MANIFEST, Manifest, View, encode_manifest
from storage.format.settings import Settings
from storage.rows.background import BackgroundWriter, Prefetcher
from storage.rows.budget import Budget
from storage.rows.keylog import LoggedBytes

FIRST_MANIFEST: Manifest = {"commit": 0, "next_blob": 1, "tables": {}, "records": {}, "orphans": []}
COMPACTING = ".threadgrad-compacting"
LITTER = {DATA_FILE + ".new", LOCK_FILE, "lost+found", ".DS_Store"}
_SWAP_SECONDS = 1.0
_LEFT_IN_PARENT = (
    "had uncommitted rows when this process was forked, which its layers cannot read here; "
    "call commit() before the fork, or refresh() here to move to the newest commit"
)


class Session:
    """Locks are taken in the order `records.commit_lock`, `lock()`, a table's. Lookups take only the last.

    `roots` has the blobs that describe each table, or none for a table that was never committed.
    `tables` has those that were opened, and `staged` those that an import or a copy is filling.
    `departed` has the open tables that the present commit lacks, and that a later one may bring back.
    A session that is given a `view` works for the one that the view comes from. One with a `tag` reads that commit.
    """

    view: View
    blobs: Blobs
    manifest: Manifest
    roots: dict[str, list[int]]

    def __init__(
        self,
        path: Path,
        *,
        readonly: bool,
        cache_bytes: int,
        view: View | None = None,
        tag: str | None = None,
    ) -> None:
        self.closed = True
        forks.notice()
        self.path, self.readonly, self.tag = path, readonly, tag
        self.name = path  # The path as the user gave it, whose links may come to lead to another store.
        self.commits_unclosed = False
        self.has_deleted = False  # Since the file was last written anew. A commit notes it as `unerased`.
        self.temporary: TemporaryFolder | None = None  # The folder of a deep copy, which goes when this does.
        self.writer, self.prefetcher = BackgroundWriter(), Prefetcher()
        self.budget = Budget(cache_bytes, self.writer, self)
        self.records, self.logged_bytes = Records(self), LoggedBytes()
        self.tables: dict[str, OpenTable] = {}
        self.staged: list[OpenTable] = []
        self.departed: list[OpenTable] = []
        self.changed: dict[OpenTable, None] = {}  # It serves as an ordered set: see `OpenTable.changed`.
        self.copied_into = ""  # A writer becomes read-only in a forked process or a pickled copy.
        # If other processes hold some of the rows, `nn` fetches them with this.
        self.router: Callable[..., Any] | None = None
        self._rwlock = RWLock()
        # A lookup shares it while it loads a part of a directory, so that the view cannot change meanwhile.
        self.view_lock = RWLock()
        self._forked = self._was_writer = False
        self.environment: Environment | None = None  # Only the writer has one.
        self._file: DataFile | None = None
        try:
            with critical:
                if view is not None:
                    self._file = view.file.share()
                else:
                    _check_folder(path, readonly)
                    view = self._open_to_read(path) if readonly else self._become_writer()
                    self._file = view.file
                move_to_commit(self, view)
                if not readonly:  # A compaction that was killed leaves its draft behind.
                    shutil.rmtree(path / COMPACTING, ignore_errors=True)
                self.closed = False
                unclosed.sessions.add(self)
        except BaseException:
            self._disconnect()
            raise

    def _become_writer(self) -> View:
        self.path.mkdir(parents=True, exist_ok=True)
        files = [self.path / DATA_FILE, self.path / LOCK_FILE]
        if not all(os.access(file if file.exists() else self.path, os.W_OK) for file in files):
            raise PermissionError(f"no permission to write to the store {self.path}; try readonly=True")
        first = encode_manifest(FIRST_MANIFEST)
        self.environment = Environment.take(self.path, MANIFEST, first)
        if self.environment is None:
            for writer in [other.writer for other in unclosed.sessions if other.path == self.path]:
                writer.wait()
            gc.collect()  # The holder may be a store that was dropped without closing.
            unclosed.close_dropped(self.path)
            self.environment = Environment.take(self.path, MANIFEST, first)
        if self.environment is None:
            ours = any(
                s.path == self.path and not s.closed and not s.readonly for s in list(unclosed.sessions)
            )
            holder = "this" if ours else "another"
            cure = "share that Store or close it" if ours else "wait until it ends"
            raise StoreError(
                f"the store {self.path} already has a writer in {holder} process; {cure}, "
                "or open the store with readonly=True"
            )
        return View(self.environment.file)

    def _open_to_read(self, path: Path) -> View:
        while True:
            view = View.of_commit(DataFile(path, MANIFEST), self.tag)
            if view.file.is_at(path):  # Otherwise a compaction or a swap came before the pin.
                return view

    def lock(self) -> RWLock:
        self.reconnect()
        return self._rwlock

    def reconnect(self) -> None:
        """A forked child opens the store afresh, when it first uses it."""
        forks.notice()
        if not self._forked:
            return
        with self._rwlock.exclusive:
            if self._forked and not self.closed:
                self._move_to_store(store_at(self.path, self.name), forked=True)
                self._forked = False

    def after_fork(self) -> None:
        if not self.readonly:
            self.readonly, self.copied_into, self._was_writer = True, "a forked process", True
        self.environment, self._file, self._forked = None, None, True
        self.records.native.refuses_steps = 1
        self.writer.forget()
        self.prefetcher.forget()
        for table in [*self.tables.values(), *self.staged]:
            table.descriptor.revoke()
            table.descriptor.lock.reset()

    def check_open(self) -> None:
        if self.closed:
            raise StoreError(f"the store {self.path} is closed")

    def check_writable(self, action: str) -> None:
        if self.closed or self.readonly:
            self.check_open()
            reason = f" in {self.copied_into}, since a store has one writer" if self.copied_into else ""
            raise StoreError(f"cannot {action}: the store {self.path} is read-only{reason}")

    def rows(self, name: str) -> OpenTable | None:
        """Opens a table. Needs the lock exclusively."""
        if name not in self.tables:
            root = read_root(self.view, self.roots.get(name), name)
            if root is None:
                return None
            self.tables[name] = OpenTable.open(self, name, root)
        return self.tables[name]

    def check_free(self, name: str) -> None:
        if name in self.roots:
            raise ValueError(f"the store {self.path} already has a table {name!r}; delete or rename it first")

    def create_table(self, name: str, settings: Settings) -> OpenTable:
        return self.add_table(OpenTable(self, name, settings))

    def add_table(self, table: OpenTable) -> OpenTable:
        self.tables[table.name], self.roots[table.name], table.changed = table, [], True
        return table

    def rename_table(self, table: OpenTable, name: str) -> None:
        self.check_free(name)
        self.tables[name], self.roots[name] = self.tables.pop(table.name), self.roots.pop(table.name)
        table.rename(name)

    def abandon(self, table: OpenTable) -> None:
        """Gives up a table that is being filled out of sight, unless it is no longer staged."""
        with self.lock().exclusive:
            if table in self.staged:
                table.settle()
                self.staged.remove(table)
                if not self.closed:
                    self.blobs.release(table.blob_ids())
                table.end("was given up")

    def delete_table(self, table: OpenTable) -> None:
        table.settle()
        self.has_deleted = True
        self.blobs.release(table.blob_ids() + self.roots.pop(table.name))
        self.tables.pop(table.name).end("was deleted")

    def changed_tables(self) -> list[OpenTable]:
        return [table for table in self.changed if self.tables.get(table.name) is table]

    @property
    def has_unerased(self) -> bool:
        """Whether the file may still have rows or keys that were deleted."""
        return self.has_deleted or self.manifest.get("unerased", False)

    def has_changes(self) -> bool:
        return not self.readonly and bool(
            self.changed_tables() or self.records.pending or self.roots != self.manifest["tables"]
        )

    @contextmanager
    def quiesced(self, action: str, *, anywhere: bool = False) -> Iterator[None]:
        """Holds off steps and every other use of the store, with the bound records brought up to date.

        A commit in the block is an error afterwards if the store has left its path, unless it may be `anywhere`.
        """
        forks.notice()
        with self.records.commit_lock.exclusive, self.records.step_lock:
            self.check_writable(action)
            self.records.collect()  # It comes before the lock, since saving takes the owners' locks.
            with self._rwlock.exclusive:
                before = self.manifest
                yield
                if self.manifest is not before and not anywhere:
                    self._check_place()

    def _check_place(self) -> None:
        if not self.view.file.is_at(self.path):
            raise StoreError(
                f"the store {self.path} was moved, removed or replaced while this writer had it open, so the "
                "commit is not at that path. Before you close it, save it with store.snapshot(new_path)"
            )

    def commit(self) -> None:
        with self.quiesced("commit"):
            (commit.commit if self.has_changes() else commit.commit_same_content)(self)

    def commit_changes(self) -> None:
        """Commits a writer that has changes, for a caller that did not ask for a commit in so many words."""
        forks.notice()
        if self.readonly:
            return
        with self.quiesced("commit", anywhere=True):
            if not self.has_changes():
                return
            if self.records.keep_previous:  # A commit of one shard alone would part it from the others.
                raise StoreError(
                    f"the shard {self.path} has uncommitted changes; call commit() on all ranks first"
                )
            commit.commit(self)

    def commit_unclosed(self) -> None:
        """For a store that was dropped, or whose program ends."""
        forks.notice()
        with self.records.commit_lock.exclusive:
            # A temporary folder is often removed with its store still open, and nothing is to be kept of it.
            if (
                self.commits_unclosed
                and not self.closed
                and not self.readonly
                and not self.view.file.is_removed()
            ):
                self.commit_changes()

    def undo_commit(self) -> None:
        tags.undo_commit(self)

    def refresh(self) -> bool:
        forks.notice()
        self.check_open()
        if not self.readonly:
            return False
        path = self._wait_for_store()
        with self.records.commit_lock.exclusive, self.lock().exclusive:
            self.check_open()
            if not self.view.file.is_at(path):
                self._move_to_store(path)
                return True
            view = View.of_commit(self.view.file, self.tag)
            manifest, old = view.commit(), self.manifest
            prepare_move(self, view, manifest, old, load=True)()
            return not _is_same_commit(manifest, old)

    def _wait_for_store(self) -> Path:
        """The folder that the store's name leads to. There is none between the two renames of a swap."""
        deadline = time.monotonic() + _SWAP_SECONDS
        while not ((path := self.name.resolve()) / DATA_FILE).is_file():
            if time.monotonic() > deadline:
                raise StoreError(
                    f"there is no store at {path} any longer; this reader stays on the one that it opened"
                )
            time.sleep(0.01)
        return path

    def _move_to_store(self, path: Path, *, forked: bool = False) -> None:
        """Moves to a store that has taken the place of this one. In a forked child it may be the same one."""
        view = self._open_to_read(path)
        # The child of a writer loses what was never committed, and that must not keep it from all the rest.
        of_writer = forked and self._was_writer
        load = not forked or of_writer or not _is_same_commit(view.commit(), self.manifest)
        layers = [table for table in self.changed_tables() if of_writer and table.attachment is not None]
        trained = {table: table.current_token() for table in layers}
        try:
            move_to_commit(self, view, load=load, strict=not of_writer)
        except BaseException:
            view.file.release()
            raise
        # The old file is not released, so that iterations under way can finish. It closes with the last of them.
        self.path, self._file = path, view.file
        for table, version in trained.items():
            if not table.gone and table.current_token() != version:
                depart(self, table, _LEFT_IN_PARENT)

    def replace_file(self, file: Path) -> bool:
        """Carries on with a copy of the last commit, if nobody else reads the store. Needs the store quiesced."""
        assert self.environment is not None
        with self.view_lock.exclusive:
            if not self.environment.replace_file(file):
                return False
            try:
                self.environment.reopen()
                self._file, self.has_deleted = self.environment.file, False
                move_to_commit(self, View(self._file))
            except BaseException:
                self._disconnect()
                raise
        return True

    def close(self, *, save: bool) -> None:
        forks.notice()
        if self.writer.is_this_thread:
            return threading.Thread(target=self.close, kwargs={"save": save}, daemon=False).start()
        with self.records.commit_lock.exclusive:
            if save and not self.closed and not self.readonly:
                with self.quiesced("commit", anywhere=True):
                    if self.has_changes():
                        commit.commit(self)
                        self._check_place()
                    self._disconnect()
            with self._rwlock.exclusive:
                self._disconnect()

    def _disconnect(self) -> None:
        self.closed, self.records.native.refuses_steps = True, 1
        self.prefetcher.forget()
        self.writer.wait()
        self.writer.forget()
        for table in [*self.tables.values(), *self.staged]:
            table.use_keyspaces({})
        self.records.pending = {}
        self.records.bound.clear()
        for name in ("view", "blobs"):
            self.__dict__.pop(name, None)
        if self._file is not None:
            self._file.release()
        if self.environment is not None:
            self.environment.close()
        self._file = self.environment = None

    def __del__(self) -> None:
        if self.closed:
            return
        unclosed.sessions.add(self)  # The collector has already taken it out, and a fork must reach it.
        forks.notice()
        if self.readonly or not self.commits_unclosed:
            self._disconnect()
        elif not sys.is_finalizing():
            unclosed.close_later(self)
        else:
            lost = self.has_changes() or (self.records.bound and self.records.native.stepped)
            self._disconnect()
            if lost:
                text = f"the program has ended without committing its last changes to the store {self.path}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)


def _is_same_commit(manifest: Manifest, other: Manifest) -> bool:
    """A new tag changes the manifest, and may give it today's format."""
    ignored = dict.fromkeys(("tags", "format"))
    return manifest | ignored == other | ignored


def store_at(path: Path, name: Path) -> Path:
    """The folder in which a store was open, or if that is gone, the one that its name leads to now."""
    return path if (path / DATA_FILE).is_file() else name.resolve()


def _check_folder(path: Path, readonly: bool) -> None:
    if (path / DATA_FILE).is_file():
        return
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"a store is a folder, but {path} is a file")
    if readonly:
        raise FileNotFoundError(f"there is no store at {path}")
    if path.exists() and (others := sorted(set(os.listdir(path)) - LITTER - {DATA_FILE})):
        raise StoreError(f"{path} is not a store, and not empty: it holds {reprlib.repr(others)}")
