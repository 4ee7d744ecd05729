"""A table's rows, as `Table` and the layers and optimizers of `nn` use them."""

import dataclasses
import os
import reprlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from storage.errors import StoreError
from storage.format import codec
from storage.format import keys as key_forms
from storage.format.blobs import Blobs, View, Writer
from storage.format.keys import HashedKeys, KeyList, pack
from storage.format.layout import COUNT_BITS, IMPORTED, MAX_COUNT
from storage.format.segments import Batch, RowFormat
from storage.format.settings import Settings, whole_number
from storage.format.types import Column, Record
from storage.rows.cache import Budget
from storage.rows.keyspace import Keyspace
from storage.rows.scan import Scan

if TYPE_CHECKING:
    from storage.engine.session import Session

KEYSPACES = ("rows", "sightings")


class Rows:
    """Keys come from `as_keys`. Every method may be called from any thread.

    `keyspaces["rows"]` has the rows. `keyspaces["sightings"]` counts the keys that are not admitted yet, as
    rows without values.
    """

    def __init__(
        self, session: "Session", name: str, settings: Settings, budget: Budget | None = None
    ) -> None:
        self.session, self.name, self.settings = session, name, settings
        self.what = f"table {reprlib.repr(name)}"
        self.attachment: Any = None
        self.frozen = False
        self.keyspaces: dict[str, Keyspace] = {}
        self.gone = ""
        self._budget = budget
        self.reset()

    @classmethod
    def open(cls, session: "Session", name: str, root: Record) -> "Rows":
        rows = cls(session, name, Settings(**root.meta["settings"]))
        rows.adopt(root, rows.open_keyspaces(root, session.view, session.blobs))
        rows.frozen = root.meta["frozen"]
        return rows

    def reset(self) -> None:
        """Becomes an empty table that is not stored yet."""
        self.drop_keyspaces()
        self.updates, self.changed = 0, True
        self._rule: str | None = None
        self.token: str | None = None

    def open_keyspaces(self, root: Record, view: View, blobs: Blobs) -> dict[str, Keyspace]:
        parts = [name for name in KEYSPACES if name in root.meta]
        return {
            name: Keyspace.open(view, blobs, self.session.budget, root, name, self.what) for name in parts
        }

    def adopt(self, root: Record, keyspaces: dict[str, Keyspace]) -> None:
        """Becomes the table that a commit holds, given its `open_keyspaces`. It cannot fail."""
        meta = root.meta
        self.drop_keyspaces()
        self.settings, self.keyspaces = Settings(**meta["settings"]), keyspaces
        self.updates, self._rule, self.token, self.changed = (
            meta["updates"],
            meta["rule"],
            meta["version"],
            False,
        )

    def drop_keyspaces(self) -> None:
        for keyspace in self.keyspaces.values():
            keyspace.leave()
        self.keyspaces = {}

    def save(self, writer: Writer) -> tuple[list[int], dict[str, list[int]]]:
        """Gives the blobs of the new root, and each keyspace's chunks."""
        meta = {"settings": dataclasses.asdict(self.settings), "frozen": self.frozen, "updates": self.updates}
        root = Record({**meta, "rule": self._rule, "version": self._token()}, {})
        chunks = {name: keyspace.save(writer, root, name) for name, keyspace in self.keyspaces.items()}
        return writer.add_bytes(codec.encode(root)), chunks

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
        """Raises what `update` would raise about the table."""
        self.check_store_writable()
        if self.settings.dtype == "float16":
            raise StoreError(
                f"{self.what} holds float16 rows, which are for serving and cannot be trained; "
                "set table.frozen = True, or import the vectors as float32"
            )

    def as_keys(self, keys: Any) -> KeyList:
        """Flat keys of the table's type: an int64 array or a list of str."""
        return self.shaped_keys(keys)[0]

    def shaped_keys(self, keys: Any) -> tuple[KeyList, tuple[int, ...]]:
        try:
            flat, shape = key_forms.flatten(keys)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.what}: {error}") from None
        if not len(flat):
            return [] if self.settings.key_type == "str" else np.empty(0, np.int64), shape
        self._check_type(isinstance(flat, list), flat[0])
        return flat, shape

    def _check_type(self, text: bool, example: Any = None) -> None:
        if self.settings.key_type == ("int" if text else "str"):
            shown = "" if example is None else f" {reprlib.repr(str(example) if text else int(example))}"
            got = f"the {'str' if text else 'int'} key{shown}"
            raise TypeError(f"{self.what} has {self.settings.key_type} keys, but got {got}")

    def keyspace_to_read(self, keys: HashedKeys) -> Keyspace | None:
        """Needs the lock. The keys' type is checked here again, since the kernels rely on it."""
        self.check_open()
        if len(keys.tags):
            self._check_type(len(keys.spans) > 0)
        return self.keyspaces.get("rows")

    def keyspace_to_write(self, keys: HashedKeys, name: str = "rows") -> Keyspace:
        """Needs the lock exclusively, and at least one key. The first key ever fixes the table's type."""
        self.check_store_writable()
        text = len(keys.spans) > 0
        self._check_type(text)
        self.changed = True
        if name not in self.keyspaces:
            session = self.session
            self.settings = dataclasses.replace(self.settings, key_type="str" if text else "int")
            shape = RowFormat.new(
                Column("", self.settings.dim if name == "rows" else 0, self.settings.dtype), text
            )
            self.keyspaces[name] = Keyspace(
                session.view, session.blobs, self._budget or session.budget, shape, self.what
            )
        if name == "rows":
            self.token = None
        return self.keyspaces[name]

    def is_padding(self, keys: KeyList) -> np.ndarray:
        padding = self.settings.padding_key
        if padding is None:
            return np.zeros(len(keys), np.bool_)
        return (
            np.array([key == padding for key in keys], np.bool_)
            if isinstance(keys, list)
            else keys == padding
        )

    def fetch(self, keys: KeyList, create: bool) -> tuple[np.ndarray, np.ndarray]:
        """A fresh (n, dim) array, with zeros for absent keys, and the (n,) mask of those present.

        With `create`, unknown keys get their initial rows, unless the table is frozen or admits keys
        only after several sightings.
        """
        packed = pack(keys)
        with self.session.lock().shared:
            keyspace = self.keyspace_to_read(packed)
            settings = self.settings
            if keyspace is None:
                rows, present = (
                    np.zeros((len(keys), settings.dim), settings.dtype),
                    np.zeros(len(keys), np.bool_),
                )
            else:
                rows, present = keyspace.read(packed)
        if create and not self.frozen and settings.admit_after <= 1 and np.count_nonzero(present) < len(keys):
            self._create(keys, packed, rows, present)
        return rows.astype(np.float32) if rows.itemsize == 2 else rows, present

    def _create(self, keys: KeyList, packed: HashedKeys, rows: np.ndarray, present: np.ndarray) -> None:
        missing = np.flatnonzero(~(present | self.is_padding(keys)))
        if not len(missing):
            return
        if self.session.readonly:
            self.session.check_writable(
                f"create rows in {self.what} (to read unknown keys as zeros, use a graph with training=False)"
            )
        packed = packed.take(missing)
        initial = self.settings.initial_rows(packed.tags)
        with self.session.lock().exclusive:
            self.check_writable()
            keyspace = self.keyspace_to_write(packed)
            for span, slots in keyspace.claim_in_pieces(packed, create=True):
                keyspace.cache.filling(slots, initial[span], self.stamp())()
                rows[missing[span]] = keyspace.cache.arrays[0].take(
                    slots, 0
                )  # Another thread may have come first.
        present[missing] = True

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
                keyspace.set_columns((*known, Column(str(column.name), width, dtype.name, fill)))
            elif known[number].width != column.width or keyspace.cache.blanks[number].dtype != column.dtype:
                raise ValueError(
                    f"{self.what} holds the state {known[number]}, not {column}; clear its state first"
                )
            numbers.append(number)
        return numbers

    @property
    def rule(self) -> str | None:
        """The name of the optimizer that owns the state."""
        with self.session.lock().shared:
            return self._rule

    @rule.setter
    def rule(self, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a rule's name must be a str or None, got {name!r}")
        with self.session.lock().exclusive:
            if name != self._rule:
                self.check_store_writable()
                self._rule, self.changed = name, True

    def clear_state(self) -> None:
        """Drops every state column, and the rule."""
        with self.session.lock().exclusive:
            self.check_open()
            keyspace = self.keyspaces.get("rows")
            self.rule = None
            if keyspace is not None and len(keyspace.row_format.columns) > 1:
                self.check_store_writable()
                self.changed = True
                keyspace.set_columns(keyspace.row_format.columns[:1])

    def read_state(self, keys: Any) -> dict[str, np.ndarray]:
        """Each state column, (n, width). A row that is absent or has no state yet shows the fill."""
        packed = pack(self.as_keys(keys))
        with self.session.lock().shared:
            keyspace = self.keyspace_to_read(packed)
            if keyspace is None:
                return {}
            return {
                c.name: keyspace.read(packed, i)[0] for i, c in enumerate(keyspace.row_format.columns) if i
            }

    def version(self) -> str:
        with self.session.lock().exclusive:
            self.check_open()
            return self._token()

    def quick_version(self) -> str:
        """`version`, without a lock unless rows have changed since it was last asked for."""
        return self.token or self.version()

    def _token(self) -> str:
        # Random, since a count would repeat after discarded changes, and in copies that go separate ways.
        if self.token is None:
            self.token = os.urandom(8).hex()
        return self.token

    def scan(
        self, name: str = "rows", *, whole: bool = False, columns: int = 1
    ) -> tuple[RowFormat | None, Iterator[Batch]]:
        """A keyspace as it is now, with its first `columns` arrays, or `whole` and checked against damage."""
        with self.session.lock().exclusive:
            self.check_open()
            if name not in self.keyspaces:
                return None, iter(())
            keyspace = self.keyspaces[name]
            columns = len(keyspace.row_format.columns) if whole else columns
            scan = Scan(keyspace, columns=columns, writable=not self.session.readonly, verify=whole)

        def step() -> Batch | None:
            with self.session.lock().shared:
                self.session.check_open()
                return scan.next()

        return scan.row_format, iter(step, None)

    def prune(self, min_count: int | None, max_age: int | None, include_imported: bool) -> int:
        def doomed(usage: np.ndarray) -> np.ndarray:
            picked = usage & MAX_COUNT < (min_count or 0)
            if max_age is not None:
                picked |= usage >> (COUNT_BITS + 1) < self.updates - min(max_age, self.updates)
            return picked if include_imported else picked & (usage & IMPORTED == 0)

        with self.session.lock().exclusive:
            self.check_store_writable()
            token, self.token, self.changed = self.token, None, True
            removed = {name: keyspace.prune(doomed) for name, keyspace in self.keyspaces.items()}.get(
                "rows", 0
            )
            if not removed:
                self.token = token
            return removed
