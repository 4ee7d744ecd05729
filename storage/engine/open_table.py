"""A table as `Table`, and the layers and optimizers of `nn`, use it."""

import dataclasses
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from storage.engine.descriptor import Descriptor
from storage.errors import StoreError
from storage.format import codec, values
from storage.format import keys as key_forms
from storage.format.account import Blobs, Writer
from storage.format.blobs import View
from storage.format.keys import HashedKeys, KeyList
from storage.format.layout import COUNT_BITS
from storage.format.segments import KeyedRows, RowFormat
from storage.format.settings import Settings, whole_number
from storage.format.types import Column, Record
from storage.rows.budget import Budget
from storage.rows.keylog import KeyLog
from storage.rows.keyspace import Keyspace, Saved
from storage.rows.scan import MOST_COPIED_BYTES, Scan

if TYPE_CHECKING:
    from storage.engine.session import Session

KEYSPACES = ("rows", "sightings")


def _title(name: str) -> str:
    return f"table {reprlib.repr(name)}"


def read_root(view: View, ids: list[int] | None, name: str) -> Record | None:
    """None for a table that is not in the view's commit."""
    return codec.decode(view.read(ids, _title(name))) if ids else None


class OpenTable:
    """A table of an open store. Keys come from `as_keys`. Every method may be called from any thread.

    `keyspaces["rows"]` has the rows. `keyspaces["sightings"]` counts the keys that are not admitted yet, as
    rows without values. Python changes them with the store's lock held, and the table closed for changes by kernels.
    """

    def __init__(
        self, session: "Session", name: str, settings: Settings, budget: Budget | None = None
    ) -> None:
        self.session, self.name, self.settings = session, name, settings
        self.what = _title(name)
        self.attachment: Any = None
        self.on_freezing: Callable[[], None] = lambda: None
        self.budget, self.descriptor = budget or session.budget, Descriptor()
        self.keyspaces: dict[str, Keyspace] = {}
        self.gone = ""
        self._native = self.descriptor.native
        self._rule: str | None = None
        self._token = -1, ""  # The token holds only while the count of changes equals the one beside it.

    @classmethod
    def open(cls, session: "Session", name: str, root: Record) -> "OpenTable":
        table = cls(session, name, Settings(**root.meta["settings"]))
        table.adopt(root, table.open_keyspaces(root, session.blobs))
        table.frozen = root.meta["frozen"]
        return table

    @property
    def frozen(self) -> bool:
        return not self._native.trainable

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._native.trainable = not frozen
        self.on_freezing()

    @property
    def updates(self) -> int:
        return self._native.updates

    @updates.setter
    def updates(self, count: int) -> None:
        self._native.updates = count

    @property
    def changed(self) -> bool:
        """Whether the next commit has to save it. Kernels can change only a table of which this is true."""
        return self in self.session.changed

    @changed.setter
    def changed(self, changed: bool) -> None:
        if changed:
            self.session.changed[self] = None
        else:
            self.session.changed.pop(self, None)

    def reset(self) -> None:
        """Becomes an empty table that is not stored yet."""
        self.use_keyspaces({}, self.settings)
        self.updates, self.changed, self._rule = 0, True, None

    def open_keyspaces(self, root: Record, blobs: Blobs) -> dict[str, Keyspace]:
        parts = [name for name in KEYSPACES if name in root.meta]
        return {name: Keyspace.open(blobs, self.descriptor.lock, root, name, self.what) for name in parts}

    def adopt(self, root: Record, keyspaces: dict[str, Keyspace]) -> None:
        """Becomes the table that a commit holds, given its `open_keyspaces`. It cannot fail."""
        meta = root.meta
        self.use_keyspaces(keyspaces, Settings(**meta["settings"]))
        self.updates, self._rule, self.changed = meta["updates"], meta["rule"], False
        self.set_version(meta["version"])
        self.start_log()

    def start_log(self) -> None:
        """Call this when the table equals the last commit."""
        if "rows" in self.keyspaces:
            self.keyspaces["rows"].log = KeyLog(self.updates, self.session.logged_bytes)

    def use_keyspaces(self, keyspaces: dict[str, Keyspace], settings: Settings | None = None) -> None:
        """Drops the ones that it has, while nothing is being written. With `settings` it goes on as another table."""
        old = self.keyspaces
        with self.descriptor.lock:
            self.descriptor.revoke()
            self.descriptor.new_layout()
            self.keyspaces, self.settings = keyspaces, settings or self.settings
            self._native.changes += settings is not None
        for keyspace in old.values():
            self.budget.leave(keyspace)

    def end(self, reason: str) -> None:
        self.gone, self.changed = reason, False
        self.use_keyspaces({})

    def rename(self, name: str) -> None:
        self.name, self.what, self.changed = name, _title(name), True
        for keyspace in self.keyspaces.values():
            keyspace.what, keyspace.log = self.what, None

    def set_settings(self, settings: Settings) -> None:
        with self.descriptor.lock:
            self.descriptor.revoke()
            self.settings, self.changed = settings, True

    def publish(self) -> None:
        """Lets kernels read the table. Needs the table's lock."""
        self.descriptor.publish(self.settings, self.keyspaces)

    def save(self, writer: Writer) -> tuple[list[int], dict[Keyspace, Saved]]:
        """Gives the blobs of the new root, and what each keyspace is to take on once that is committed."""
        meta = {"settings": vars(self.settings), "frozen": self.frozen, "updates": self.updates}
        root = Record({**meta, "rule": self._rule, "version": self.current_token()}, {})
        parts = {keyspace: keyspace.save(writer, root, name) for name, keyspace in self.keyspaces.items()}
        return writer.add_bytes(codec.encode(root)), parts

    def blob_ids(self) -> list[int]:
        return [blob for keyspace in self.keyspaces.values() for blob in keyspace.blob_ids()]

    @property
    def where(self) -> str:
        return f"{self.what} of the store {self.session.path}"

    def check_open(self) -> None:
        if self.session.closed or self.gone:
            self.session.check_open()
            raise StoreError(f"{self.where} {self.gone}")

    def check_store_writable(self) -> None:
        self.session.check_writable(f"change {self.what}")
        self.check_open()

    def check_writable(self) -> None:
        """Raises unless the table can be trained."""
        self.check_store_writable()
        if self.settings.dtype in ("float16", "int8"):
            raise StoreError(
                f"{self.what} holds {self.settings.dtype} rows, which are for serving and cannot be trained; "
                "set table.frozen = True, or import the vectors as float32"
            )

    def as_keys(self, keys: Any) -> KeyList:
        """Flat keys of the table's type: an int64 array or a list of str."""
        return self.shaped_keys(keys)[0]

    def shaped_keys(self, keys: Any, *, new: bool = False) -> tuple[KeyList, tuple[int, ...]]:
        try:
            flat, shape = key_forms.flatten(keys, new=new)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.what}: {error}") from None
        if not len(flat):
            return [] if self.settings.key_type == "str" else np.empty(0, np.int64), shape
        self.check_type(isinstance(flat, list), flat[0])
        return flat, shape

    def check_type(self, text: bool, example: Any = None) -> None:
        if self.settings.key_type == ("int" if text else "str"):
            shown = "" if example is None else f" {reprlib.repr(str(example) if text else int(example))}"
            got = f"the {'str' if text else 'int'} key{shown}"
            raise TypeError(f"{self.what} has {self.settings.key_type} keys, but got {got}")

    def check_present(self, keys: KeyList, present: np.ndarray) -> None:
        if len(missing := np.flatnonzero(~present)):
            first = str(keys[missing[0]]) if isinstance(keys, list) else int(keys[missing[0]])
            more = (
                f" (and {len(missing) - 1:,} more of the {len(keys):,} asked for)" if len(missing) > 1 else ""
            )
            raise KeyError(f"{self.what} has no key {reprlib.repr(first)}{more}")

    def keyspace_for(self, text: bool, name: str = "rows") -> Keyspace:
        """Closes the table for changes by kernels. Needs the store's lock. The first key fixes the table's type."""
        self.check_store_writable()
        self.check_type(text)
        self.descriptor.close_for_changes()
        self.changed = True
        if name not in self.keyspaces:
            dim, dtype = self.settings.dim, self.settings.dtype
            column = values.column(dim, dtype) if name == "rows" else Column("", 0, dtype)
            keyspace = Keyspace(
                self.session.blobs, self.descriptor.lock, RowFormat.new(column, text), self.what
            )
            with self.descriptor.lock:
                self.descriptor.revoke()
                self.settings = dataclasses.replace(self.settings, key_type="str" if text else "int")
                self.keyspaces = {**self.keyspaces, name: keyspace}
        self.keyspaces[name].is_committed = False
        return self.keyspaces[name]

    def claim_in_pieces(
        self, keys: HashedKeys, name: str = "rows", *, create: bool = False
    ) -> Iterator[tuple[Keyspace, slice, np.ndarray]]:
        """Brings rows into the cache to be changed, as many at a time as fit. Yields which keys, and their slots.

        It needs the store's lock, and at least one key.
        """
        keyspace = self.keyspace_for(len(keys.spans) > 0, name)
        for span, slots in self.budget.claim_in_pieces(keyspace, keys, create=create):
            self._native.changes += name == "rows"
            yield keyspace, span, slots

    def is_padding(self, keys: KeyList) -> np.ndarray:
        padding = self.settings.padding_key
        if padding is None:
            return np.zeros(len(keys), np.bool_)
        return (
            np.array([key == padding for key in keys], np.bool_)
            if isinstance(keys, list)
            else keys == padding
        )

    def stamp(self) -> int:
        """The usage of a row that is set now."""
        return self.updates << (COUNT_BITS + 1)

    def column_numbers(self, keyspace: Keyspace, columns: Sequence[Column]) -> list[int]:
        """Where the keyspace has the columns. Those that it lacks are added."""
        numbers = []
        for column in columns:
            known = keyspace.row_format.columns
            number = next((i for i in range(1, len(known)) if known[i].name == column.name), len(known))
            if number == len(known):
                dtype = np.dtype(column.dtype)
                if dtype.kind not in "biuf" or not dtype.isnative or not column.name:
                    raise TypeError(
                        f"{self.what}: a state column needs a name and a numeric type, got {column}"
                    )
                width = whole_number("a state column's width", column.width, 1, 1 << 25)
                fill = np.array(column.fill, dtype).item()
                self.budget.set_columns(keyspace, (*known, Column(str(column.name), width, dtype.name, fill)))
            elif known[number].width != column.width or keyspace.cache.blanks[number].dtype != column.dtype:
                raise ValueError(
                    f"{self.what} holds the state {known[number]}, not {column}; clear its state first"
                )
            numbers.append(number)
        return numbers

    def lend(self, text: bool, columns: Sequence[Column], rule: str) -> tuple[int, list[int]]:
        """Gives the state to a rule. Returns the table's layout, and the numbers that the columns have in it."""
        with self.session.lock().exclusive:
            self.check_writable()
            numbers = self.column_numbers(self.keyspace_for(text), columns)
            self.rule = rule
            return self.layout, numbers

    @property
    def layout(self) -> int:
        return self._native.layout

    @property
    def rule(self) -> str | None:
        """The name of the optimizer that owns the state."""
        return self._rule

    @rule.setter
    def rule(self, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a rule's name must be a str or None, got {name!r}")
        with self.session.lock().exclusive:
            if name != self._rule:
                self.check_store_writable()
                self.descriptor.close_for_changes()
                self.descriptor.new_layout()
                self._rule, self.changed = name, True

    def clear_state(self) -> None:
        """Drops every state column, and the rule."""
        with self.session.lock().exclusive:
            self.check_open()
            keyspace = self.keyspaces.get("rows")
            self.rule = None
            if keyspace is not None and len(keyspace.row_format.columns) > 1:
                self.keyspace_for(keyspace.row_format.text)
                self.descriptor.new_layout()
                self.budget.set_columns(keyspace, keyspace.row_format.columns[:1])

    def version(self) -> str:
        with self.session.lock().exclusive:
            self.check_open()
            return self.current_token()

    def quick_version(self) -> str:
        """`version`, without a lock unless rows have changed since it was last asked for."""
        changes, token = self._token
        return token if changes == self._native.changes else self.version()

    def set_version(self, token: str) -> None:
        self._token = self._native.changes, token

    def current_token(self) -> str:
        # It is random, since a count would repeat after discarded changes, and in copies that are trained apart.
        if self._token[0] != self._native.changes:
            self.set_version(os.urandom(8).hex())
        return self._token[1]

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """A block in which several reads see the same rows."""
        with self.session.lock().exclusive:
            self.check_open()
            self.descriptor.close_for_changes()
            yield

    def settle(self) -> None:
        """Stops kernels and the background writer from changing it. Needs the store's lock."""
        self.descriptor.close_for_changes()
        self.session.writer.wait()

    def open_scan(
        self,
        name: str = "rows",
        *,
        whole: bool = False,
        columns: int = 1,
        first_blob: int = 0,
    ) -> Scan | None:
        """A keyspace as it is now, with its first `columns` arrays, or `whole`. None if the table lacks it."""
        with self.session.lock().exclusive:
            self.check_open()
            if name not in self.keyspaces:
                return None
            keyspace = self.keyspaces[name]
            self.settle()
            if keyspace.cache.used_bytes + keyspace.frozen.used_bytes > MOST_COPIED_BYTES:
                self.budget.flush([keyspace])
            columns = len(keyspace.row_format.columns) if whole else columns
            return Scan(keyspace, columns=columns, writable=not self.session.readonly, first_blob=first_blob)

    def scan(self, name: str = "rows", **options: Any) -> tuple[RowFormat | None, Iterator[KeyedRows]]:
        """The batches of `open_scan`."""
        if (scan := self.open_scan(name, **options)) is None:
            return None, iter(())

        def step() -> KeyedRows | None:
            with self.session.lock().shared:
                self.session.check_open()
                return scan.next()

        return scan.row_format, iter(step, None)

    @property
    def count(self) -> int:
        return len(self.keyspaces.get("rows", ()))

    @property
    def is_cold(self) -> bool:
        """Whether its rows have lately come from the disk."""
        keyspace = self.keyspaces.get("rows")
        return keyspace is not None and keyspace.is_cold
