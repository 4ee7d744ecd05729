"""Store: tables and dense parameters in one folder, with one commit."""

import contextlib
import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

from ag.native import reads
from ag.native.threads.signals import deferred
from storage.engine import access, copying, maintenance, tags, unclosed
from storage.engine.applying import apply_changes
from storage.engine.exporting import export_changes
from storage.engine.open_table import OpenTable
from storage.engine.session import Session, store_at
from storage.file.temporary import TemporaryFolder
from storage.format import settings
from storage.format.blobs import tags_of
from storage.format.keys import pack
from storage.loading import import_rows
from storage.table import Table


class Store:
    """A folder that holds tables, and the dense parameters that are committed with them.

    Changes become durable, and visible to other Stores, as a unit at `commit()`. `close()` commits, and so
    does the end of a `with` block or of the program, unless an exception ends it, which discards the changes.

    A path has one writable Store at a time, which threads may share. Any number of read-only Stores, in
    any process, each see one commit until `refresh()`. A forked or unpickled Store is read-only.

    `cache_bytes` bounds the memory for changed rows, over all tables. Results do not depend on it.
    `at` is the name of a tag, whose commit a read-only Store then shows in place of the newest.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        readonly: bool = False,
        cache_bytes: int = 256 << 20,
        at: str | None = None,
    ) -> None:
        cache_bytes = settings.whole_number("cache_bytes", cache_bytes, 0)
        if at is not None:
            settings.check_name(at, "tag")
            if not readonly:
                raise ValueError("`at` needs readonly=True; to train on from a tag, call roll_back(name)")
        self._session = Session(as_path(path), readonly=bool(readonly), cache_bytes=cache_bytes, tag=at)
        self._session.name = _as_given(path)
        self._tables: dict[str, Table] = {}
        if not readonly:
            unclosed.commit_at_exit(self._session)

    @property
    def path(self) -> Path:
        """Its folder."""
        return self._session.path

    @property
    def readonly(self) -> bool:
        """Whether it refuses changes."""
        return self._session.readonly

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._session.closed

    def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        key_type: str | None = None,
        dtype: DTypeLike | None = None,
        init: str | None = None,
        init_scale: float | None = None,
        seed: int | None = None,
        padding_key: int | str | None = None,
        admit_after: int | None = None,
        unknown_key: int | str | None = None,
    ) -> Table:
        """Opens a table, or creates it if `dim` is given. The options are stored; None means "as stored".

        key_type: "int" or "str". By default the first stored key decides.
        dtype: float32 (the default), or float64. float16, and int8 with a scale for each row, are for serving
            and cannot be trained.
        init: new rows are "uniform" in (-init_scale, init_scale), which is the default, "normal" with the
            deviation init_scale, or "zeros". init_scale is 1 / dim by default.
        seed: a new row depends on this and its key alone. By default it comes from the table's name.
        padding_key: a key that never has a row and reads as zeros.
        admit_after: training creates a key's row only once it has seen the key this many times.
        unknown_key: a key whose row layers read in place of any that is missing. The keys that await admission
            train it, so `admit_after` is then at least 2.

        `dim`, `key_type`, `dtype` and the two keys must agree with an existing table. The other options
        replace the stored ones, and apply to rows that are created from then on.
        """
        settings.check_name(name)
        given = settings.checked(
            dim=dim,
            key_type=key_type,
            dtype=dtype,
            init=init,
            init_scale=init_scale,
            seed=seed,
            padding_key=padding_key,
            admit_after=admit_after,
            unknown_key=unknown_key,
        )
        session = self._session
        with session.lock().exclusive:
            session.check_open()
            open_table = session.rows(name)
            if open_table is not None:
                _reconcile(open_table, given)
            elif dim is None:
                raise self._no_table(name, "" if self.readonly else "; give `dim` to create it")
            else:
                session.check_writable(
                    f"create table {name!r} (the tables are {reprlib.repr(self.tables())})"
                )
                open_table = session.create_table(name, settings.with_defaults(name, given))
            if name not in self._tables or self._tables[name]._open_table is not open_table:
                self._tables[name] = Table(self, open_table)
            return self._tables[name]

    def _no_table(self, name: str, cure: str = "") -> KeyError:
        return KeyError(
            f"the store {self.path} has no table {name!r}, only {reprlib.repr(self.tables())}{cure}"
        )

    def _rows_to(self, action: str, name: str) -> OpenTable:
        self._session.check_writable(f"{action} table {name!r}")
        if (open_table := self._session.rows(name)) is None:
            raise self._no_table(name)
        return open_table

    def tables(self) -> list[str]:
        """The tables' names, sorted."""
        reads.report(self.tables)
        with self._session.lock().shared:
            self._session.check_open()
            return sorted(self._session.roots)

    def __contains__(self, name: object) -> bool:
        return name in self.tables()

    def delete_table(self, name: str) -> None:
        """Removes a table with its rows. Like any change, this lasts only if it is committed."""
        with self._session.lock().exclusive:
            self._session.delete_table(self._rows_to("delete", name))

    def rename_table(self, name: str, new_name: str) -> None:
        """Gives a table a name that is free. It keeps all that it has, and its layers go on working."""
        settings.check_name(new_name)
        with self._session.lock().exclusive:
            self._session.rename_table(self._rows_to("rename", name), new_name)
            if name in self._tables:
                self._tables[new_name] = self._tables.pop(name)

    def copy_table(
        self, source: str | Table, name: str, *, dim: int | None = None, dtype: DTypeLike | None = None
    ) -> Table:
        """Makes a new table with the options, rows, counts, ages and optimizer state of another.

        `source` is the name of a table in this store, or a table of any store. A larger `dim` adds columns, which
        start as they would in a new row. With another `dim` or `dtype`, the optimizer starts afresh.
        The table appears whole or not at all, and lasts only if it is committed.
        """
        settings.check_name(name)
        table = source if isinstance(source, Table) else self.table(source)
        given = settings.checked(dim=dim, dtype=dtype)
        if given.get("dim", table.dim) < table.dim:
            raise ValueError(
                f"a copy of {table._open_table.what} needs a dim of at least {table.dim}, got {dim}"
            )
        copying.duplicate(table._open_table, self._session, name, **given)
        return self.table(name)

    def import_rows(
        self,
        name: str,
        batches: Iterable[tuple[Any, ArrayLike]],
        *,
        dtype: DTypeLike = "float32",
        replace: bool = False,
        skip_duplicates: bool = False,
    ) -> Table:
        """Streams batches into a new table, in bounded memory, and commits. The table appears whole or not at all.

        A batch is a pair: n keys, all integers or all str, and rows of shape (n, dim).

        replace: allows `name` to exist already.
        skip_duplicates: keeps the first row of a key that repeats, which is otherwise an error.
        """
        import_rows(self._session, name, batches, dtype, replace, skip_duplicates)
        return self.table(name)

    def commit(self) -> None:
        """Makes all changes since the last commit durable, as a unit, between optimizer steps.

        If it raises, as on a full disk, the last commit is whole and the changes are still pending.
        """
        self._session.commit()

    def refresh(self) -> bool:
        """Moves a read-only store to the newest commit, and says whether that is another one.

        If another store has been renamed to its path, or a link in the path leads to another, it moves there.
        A commit that does not fit the layers and attached parameters in use is an error, and nothing moves.
        A store that was opened `at` a tag moves only if that name has been given to another commit.
        """
        return self._session.refresh()

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """A block that no `commit()` or `refresh()` can fall into. Any number of threads can be in one at a time.

        Put it around an eager request that must see one commit, or around changes that must be committed together.
        Signal handlers, Ctrl-C included, also wait until it ends, so keep it short.
        """
        return self._session.records.hold(for_rows=True)

    def tag(self, name: str) -> None:
        """Keeps the last commit under a new name, without copying it. Uncommitted changes are not part of it.

        The tag is durable at once. While it lasts, the space of its rows is not used again.
        """
        settings.check_name(name, "tag")
        tags.add(self._session, name)

    def tags(self) -> list[str]:
        """The tags' names, sorted. `stats()["tags"]` has their commits."""
        with self._session.lock().shared:
            self._session.check_open()
            return sorted(tags_of(self._session.manifest))

    def delete_tag(self, name: str) -> None:
        """Removes a tag, durably and at once, and frees the space that only it kept."""
        settings.check_name(name, "tag")
        tags.delete(self._session, name)

    def roll_back(self, name: str) -> None:
        """Makes a new commit that equals a tagged one, and discards all uncommitted changes.

        Rows, attached parameters, optimizer state and a Trainer's position go back, and all tags stay. Readers and
        files of changes follow as after any commit. If the tag does not fit the layers and attached parameters in
        use, that is an error, and nothing changes.
        """
        settings.check_name(name, "tag")
        tags.roll_back(self._session, name)

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        tables: Iterable[str] | None = None,
        dtype: DTypeLike | None = None,
        state: bool = True,
    ) -> int:
        """Writes a compact copy as a new store, while training goes on. Returns the commit that it copied.

        A writer first commits its changes, and a read-only store copies the commit that it sees. `path` must be
        new or an empty folder. Those who may not read this store may not read the copy.

        tables: the names of the tables to copy. Dense parameters are always copied.
        dtype: the type of all rows, such as "float16", or "int8" with a scale for each row. A table whose type
            changes leaves its optimizer state behind. Dense parameters keep their types.
        state: False leaves out all optimizer state, and the counts of keys that await admission.
        """
        names = None if tables is None else [tables] if isinstance(tables, str) else list(tables)
        for name in names or ():
            settings.check_name(name)
        dtype = settings.checked(dtype=dtype).get("dtype")
        return maintenance.snapshot(
            self._session, as_path(path), names and sorted(set(names)), dtype, bool(state)
        )

    def export_changes(self, path: str | os.PathLike[str], since: int) -> int:
        """Writes what changed from commit `since` on as one file, and returns the commit that it leads to.

        A writer first commits its changes. The file has rows, deletions and dense parameters, and no optimizer
        state. It appears only when whole. `path` may also be a pipe.
        `since` may reach back to `stats()["oldest_since"]`: 1,000 commits, or fewer after very many keys were put
        or deleted. Further back is a StoreError.
        """
        return export_changes(self._session, _as_given(path), settings.whole_number("since", since, 0))

    def apply_changes(self, path: str | os.PathLike[str]) -> int:
        """Brings a copy to the commit that a file from `export_changes` leads to, and returns that commit.

        The store must be a copy of the commit `since`, such as a snapshot, without changes of its own. It keeps
        to the snapshot's `tables` and `dtype`. This is one commit, and attached parameters follow it. A file
        that is damaged, foreign or for another commit is a StoreError, and changes nothing.
        """
        return apply_changes(self._session, _as_given(path))

    def verify(self) -> dict[str, int]:
        """Checks the last commit against its checksums, LMDB's pages, and that each key finds its row.

        Raises CorruptStoreError, or returns the number of "tables", "rows" and "records" checked.
        """
        return maintenance.verify(self._session)

    def compact(self, *, erase: bool = True) -> None:
        """Commits, reclaims all the space of dead rows, and erases deleted rows and their keys from the file.

        If the store has no tags and nobody else has it open, the file is rewritten and shrinks. Otherwise the space
        stays in the file, to be used again, and nothing can be erased. If something was deleted, that is a
        StoreError, unless `erase` is False. Training reclaims space as it goes, and never needs this.
        """
        maintenance.compact(self._session, bool(erase))

    def stats(self) -> dict[str, Any]:
        """Sizes, the cache, readers and tables, as plain values. docs/tables.md lists them."""
        return maintenance.stats(self._session)

    def close(self) -> None:
        """Commits and closes. If the commit fails, the store stays open. Closing twice is harmless."""
        self._session.close(save=True)

    def __enter__(self) -> Self:
        self._session.check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with deferred:
            try:
                if kind is None:
                    self.close()
            finally:
                self._session.close(save=False)

    def _temporary_copy(self, open_table: OpenTable) -> Table:
        if self._session.router is not None:
            raise TypeError(f"{open_table.what} is spread over several ranks, so one of them cannot copy it")
        folder = TemporaryFolder()
        store = Store(folder.path, cache_bytes=self._session.budget.limit)
        session = store._session
        session.temporary, session.commits_unclosed = folder, False
        with self.hold():
            version = open_table.version()
            copy = copying.duplicate(open_table, session, open_table.name)
            if open_table.version() == version:  # Another thread may have trained it meanwhile.
                copy.set_version(version)
        store.commit()
        return store.table(open_table.name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._session.temporary:
            raise TypeError(
                "the rows of a deep copy are in a temporary store, which a pickle would outlast. "
                "Keep them with table.store.snapshot(path), and the dense weights with nn.save"
            )
        return _unpickle, (str(self.path), str(self._session.name), self._session.tag)

    def __repr__(self) -> str:
        state = "closed" if self.closed else "read-only" if self.readonly else "writable"
        return f"<Store {self.path}, {state}>"


def _unpickle(path: str, name: str | None = None, tag: str | None = None) -> Store:
    given = Path(name or path)
    store = Store(store_at(Path(path), given), readonly=True, at=tag)
    session = store._session
    session.name, session.copied_into = given, "a pickled copy"
    return store


def _as_given(path: str | os.PathLike[str]) -> Path:
    """An absolute path that still has its links."""
    if not os.fspath(path):
        raise ValueError("a path cannot be empty")
    return Path(os.fsdecode(path)).expanduser().absolute()


def as_path(path: str | os.PathLike[str]) -> Path:
    return _as_given(path).resolve()


def _reconcile(open_table: OpenTable, given: dict[str, Any]) -> None:
    for option in ("dim", "dtype", "key_type", "padding_key", "unknown_key"):
        stored = getattr(open_table.settings, option)
        if stored is not None and given.get(option, stored) != stored:
            raise ValueError(
                f"{open_table.what} has {option}={stored!r}, but {option}={given[option]!r} was asked for"
            )
    wanted = settings.updated(open_table.settings, given)
    padding = wanted.padding_key
    if (
        padding != open_table.settings.padding_key
        and access.contains(open_table, pack(open_table.as_keys(padding)))[0]
    ):
        raise ValueError(
            f"{open_table.what} has a row for {padding!r}; delete it to make that the padding key"
        )
    if wanted != open_table.settings:
        open_table.set_settings(wanted)
