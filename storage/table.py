"""Table: rows of floats by key."""

import numbers
import reprlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ag.native import reads
from storage.engine import access, pruning, usage
from storage.engine.changed_rows import Changes, changed_keys
from storage.engine.open_table import OpenTable
from storage.format import values
from storage.format.keys import KeyList, pack, unpack
from storage.format.layout import IMPORTED, MAX_COUNT
from storage.format.settings import whole_number
from storage.rows.scan import resized
from storage.search.nearest import nearest
from storage.search.queries import search
from storage.search.rows import Selection
from storage.search.subset import Subset

if TYPE_CHECKING:
    from storage.store import Store


class Table:
    """Rows of `dim` floats, by keys that are all 64-bit integers or all str. `Store.table` makes one.

    Wherever keys are taken, they can be one key, a list or other iterable, or an array of any shape.
    A table may be shared by threads, and pickles as its store and name. A deep copy has rows of its own, in a
    temporary store that lasts as long as the copy does.
    """

    def __init__(self, store: "Store", open_table: OpenTable) -> None:
        self._store, self._open_table = store, open_table
        self._all_rows = Selection(open_table)

    @property
    def store(self) -> "Store":
        """The store that it belongs to."""
        return self._store

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._open_table.name

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._open_table.settings.dim

    @property
    def dtype(self) -> np.dtype:
        """The type in which rows are stored. float16 and int8 rows are read as float32."""
        return np.dtype(self._open_table.settings.dtype)

    @property
    def key_type(self) -> str | None:
        """ "int" or "str", or None until the first key is stored."""
        reads.report(getattr, self, "key_type")
        return self._open_table.settings.key_type

    @property
    def padding_key(self) -> int | str | None:
        """A key that never has a row, and always reads as zeros."""
        return self._open_table.settings.padding_key

    @property
    def unknown_key(self) -> int | str | None:
        """A key whose row layers read in place of any that is missing. It is never found, drawn or pruned."""
        reads.report(getattr, self, "unknown_key")
        return self._open_table.settings.unknown_key

    @property
    def frozen(self) -> bool:
        """Training neither changes nor creates rows of a frozen table. `put` and `delete` still work."""
        reads.report(getattr, self, "frozen")
        return self._open_table.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        open_table = self._open_table
        with open_table.session.lock().exclusive:
            open_table.check_open()
            if open_table.frozen != bool(frozen):
                open_table.frozen, open_table.changed = bool(frozen), True

    @property
    def version(self) -> str:
        """A token that differs whenever rows have changed. Commits, reopening and snapshots keep it."""
        reads.report(self._open_table.quick_version)
        return self._open_table.version()

    def get(self, keys: Any, default: ArrayLike | None = None) -> np.ndarray:
        """A copy of the keys' rows, of shape `keys.shape + (dim,)`.

        A missing key is a KeyError, or reads as `default`: a number or a row.
        """
        reads.report(self._open_table.quick_version)
        flat, shape = self._open_table.shaped_keys(keys)
        if default is not None and np.shape(default) not in ((), (self.dim,)):
            raise ValueError(f"default must be a number or have shape ({self.dim},), got {np.shape(default)}")
        rows, present = access.read(self._open_table, pack(flat))
        if np.count_nonzero(present) < len(flat):
            present |= self._open_table.is_padding(flat)
            if default is None:
                self._open_table.check_present(flat, present)
            else:
                rows[~present] = default
        return rows.reshape(*shape, self.dim)

    def put(self, keys: Any, rows: ArrayLike) -> None:
        """Sets the keys' rows, of shape `keys.shape + (dim,)`, and clears their optimizer state.

        If a key repeats, its last row wins. Where training has not seen a key, its row counts as imported for `prune`.
        """
        table = self._open_table
        flat, shape = table.shaped_keys(keys, new=True)
        stored = stored_form(table, rows, shape)
        if table.is_padding(flat).any():
            raise ValueError(
                f"{self.padding_key!r} is the padding key of {table.what}, and cannot have a row"
            )
        packed = pack(flat)
        with table.session.lock().exclusive:
            table.check_store_writable()
            if not len(flat):
                return
            for keyspace, span, slots in table.claim_in_pieces(packed, create=True):
                keyspace.fill(slots, stored[span], table.stamp() | IMPORTED, overwrite=True)

    def delete(self, keys: Any) -> int:
        """Removes the keys' rows, and returns how many there were. Missing keys are ignored.

        A key that awaits admission is forgotten too. `Store.compact` then erases them from the file.
        """
        return access.delete(self._open_table, pack(self._open_table.as_keys(keys)))

    def prefetch(self, keys: Any) -> None:
        """Starts to read the keys' rows from the disk, and returns at once. It never changes a result.

        Call it a few batches ahead, for a table that is not in memory. A Trainer does so by itself.
        """
        access.prefetch(self._open_table, self._open_table.as_keys(keys).copy())

    def counts(self, keys: Any) -> np.ndarray:
        """How often training has seen each key, also one that awaits admission. An unknown key gives 0."""
        reads.report(self._open_table.quick_version)
        flat, shape = self._open_table.shaped_keys(keys)
        return usage.counts(self._open_table, flat).reshape(shape)

    def ages(self, keys: Any) -> np.ndarray:
        """How many optimizer steps have updated the table since each row was put, or trained by a counted lookup.

        A missing key is a KeyError.
        """
        reads.report(self._open_table.quick_version)
        flat, shape = self._open_table.shaped_keys(keys)
        return usage.ages(self._open_table, flat).reshape(shape)

    def optimizer_state(self, keys: Any) -> dict[str, np.ndarray]:
        """A copy of the rows' state by name, each of shape `keys.shape + (width,)`. A missing key is a KeyError."""
        reads.report(self._open_table.quick_version)
        flat, shape = self._open_table.shaped_keys(keys)
        state = usage.optimizer_state(self._open_table, flat)
        return {name: array.reshape(*shape, array.shape[1]) for name, array in state.items()}

    def most_frequent(self, k: int = 10) -> list[tuple[Any, int]]:
        """The `k` rows that training has seen most often, as (key, count) pairs with the highest count first."""
        reads.report(self._open_table.quick_version)
        return usage.most_frequent(self._open_table, whole_number("k", k, 0))

    def sampler(self, power: float = 0.0, seed: Any = None) -> usage.Sampler:
        """A function `draw(size, seed=None)` that gives an array of random keys, as for negative sampling.

        A key's chance is proportional to `count ** power`, for a power from 0 to 10: 0 is uniform, and word2vec
        uses 0.75. The keys and counts are read now, so make a new sampler as the table grows. A `seed` is
        whatever `np.random.default_rng` takes, and that of a draw makes it independent of earlier draws.
        `draw.probabilities(keys)` gives the chance that one draw is each key.
        """
        if not isinstance(power, numbers.Real) or not 0 <= float(power) <= 10:
            raise ValueError(f"power must be a number from 0 to 10, got {reprlib.repr(power)}")
        reads.report(self._open_table.quick_version)
        return usage.sampler(self._open_table, float(power), seed)

    def prune(
        self,
        *,
        min_count: int | None = None,
        max_age: int | None = None,
        max_rows: int | None = None,
        include_imported: bool = False,
        dry_run: bool = False,
    ) -> int:
        """Removes rare or stale rows, and returns how many.

        A row goes if training has seen its key fewer than `min_count` times, or if its age is above `max_age`
        optimizer steps. The sightings of keys that await admission are forgotten by the same rule. If more than
        `max_rows` are left then, the rarest go too, and among equally rare ones the oldest.

        Rows that training did not make, but `put`, `nn.load` or an import, stay unless `include_imported`, and count
        towards `max_rows`. With `dry_run` nothing is removed, and the store may be read-only.
        """
        if min_count is None and max_age is None and max_rows is None:
            raise ValueError("prune needs min_count, max_age or max_rows")
        if max_rows is not None:
            max_rows = whole_number("max_rows", max_rows, 0)
        if min_count is not None:
            min_count = whole_number("min_count", min_count, 0, MAX_COUNT)
        if max_age is not None:
            max_age = whole_number("max_age", max_age, 0)
        return pruning.prune(self._open_table, min_count, max_age, max_rows, include_imported, dry_run)

    def changes(self, since: int | None) -> Changes:
        """The keys that were changed or deleted after the commit `since`, as for updating an index. None gives all.

        A writer commits first, if the table has changes. A reader answers for the commit that it is at.
        """
        reads.report(self._open_table.quick_version)
        return changed_keys(self._open_table, None if since is None else whole_number("since", since, 0))

    def keys(self) -> KeyList:
        """All keys, as an int64 array or a list. Iterating over the table streams them instead."""
        parts = list(self._key_batches())
        if self.key_type == "str":
            return [key for part in parts for key in part]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _key_batches(self) -> Iterator[KeyList]:
        reads.report(self._open_table.quick_version)
        shape, batches = self._open_table.scan(columns=0)
        return (
            unpack(batch.keys, shape is not None and shape.text, self._open_table.where) for batch in batches
        )

    def __iter__(self) -> Iterator[Any]:
        return (
            key for part in self._key_batches() for key in (part if isinstance(part, list) else part.tolist())
        )

    def batches(self, size: int = 4096) -> Iterator[tuple[KeyList, np.ndarray]]:
        """Streams (keys, rows) with rows of shape (size, dim), and fewer in the last, in bounded memory.

        It shows the table as it was at the call, whatever changes later. An imported table comes in the
        order of its file, until rows are changed or deleted.
        """
        size = whole_number("size", size, 1)
        reads.report(self._open_table.quick_version)
        shape, batches = self._open_table.scan()
        text = shape is not None and shape.text
        return (
            (unpack(batch.keys, text, self._open_table.where), values.decode(batch.arrays[0]))
            for batch in resized(batches, size)
        )

    def search(
        self, queries: ArrayLike, k: int, *, metric: str = "cosine", exclude: Iterable[Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The exact `k` best rows for each of (n, dim) queries, as (keys, scores), both (n, k) and best first.

        `metric` is "cosine", "dot", or "l2" for the squared distance, as in faiss. `exclude` has a list of keys for
        each query, which are left out of its answer. So are rows that are not finite, and for a cosine, zero rows.
        Scores are float64, and equal ones come in the order of their keys. A short answer is padded with the key
        -1, or None for strings, and the score -inf, or inf for "l2". A query of zeros has no answer by cosine.
        """
        reads.report(self._open_table.quick_version)
        return search(self._all_rows, queries, k, metric, exclude)

    def subset(self, keys: Any) -> Subset:
        """Some keys to `search` among, such as the items in stock. They need not have rows yet.

        Make it once and keep it: it finds their rows at its first search, and again only after the table has changed.
        """
        return Subset(self, keys)

    def nearest(self, key_or_vector: Any, k: int = 10) -> Any:
        """The `k` rows most similar by cosine to a key's row or to a vector, as (key, similarity) pairs."""
        reads.report(self._open_table.quick_version)
        return nearest(self._all_rows, key_or_vector, k)

    def __len__(self) -> int:
        reads.report(len, self)
        self._open_table.session.reconnect()
        count = self._open_table.count
        self._open_table.check_open()
        return count

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: object) -> bool:
        table = self._open_table
        flat, shape = table.shaped_keys(key)
        if shape:
            raise TypeError(f"`in` takes one key, got {reprlib.repr(key)}")
        reads.report(self.__contains__, flat[0])
        return bool(access.contains(table, pack(flat))[0])

    def __deepcopy__(self, memo: Any) -> "Table":
        return self._store._temporary_copy(self._open_table)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._store.table, (self.name,)

    def __repr__(self) -> str:
        table = self._open_table
        if self._store.closed or table.gone:
            rows = "closed" if self._store.closed else "gone"
        else:
            rows = f"{table.count:,} {self.key_type} keys" if self.key_type else "no keys yet"
        return f"<Table {self.name!r} of {self._store.path}: {rows}, {self.dim} x {self.dtype}>"


def stored_form(table: OpenTable, rows: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Checks rows for keys of a shape, and gives them as a flat C array of stored rows."""
    array, dim, dtype = np.asarray(rows), table.settings.dim, table.settings.dtype
    if array.dtype.kind not in "biuf":
        raise TypeError(f"rows for {table.what} must be real numbers, got {array.dtype}")
    if array.shape != (*shape, dim) and not (array.shape == shape == (0,)):
        raise ValueError(
            f"{table.what} has dimension {dim}, so keys of shape {shape} need rows of shape {(*shape, dim)}, "
            f"got {array.shape}"
        )
    return values.encode(array.reshape(-1, dim), dtype, table.what)
