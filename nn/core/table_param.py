"""A stored table, as it appears among a module's parameters."""

import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

import storage
from ag.backend import Handle, Keeper, Mutex, Trainable, cell, reads
from storage.backend import access, records_of, rows_of

VERSION_SUFFIX = "_version"  # In a state dict, a table has only its version, under its path and this.
_making = Mutex()
_without_optimizer = weakref.WeakSet["TableImpl"]()  # Guarded by `_making`.


class TableImpl(Trainable):
    """What lies behind a `TableParam`. Optimizers and lookups work with this."""

    def __init__(self, table: storage.Table) -> None:
        super().__init__()
        self.table, self.store, self.rows = table, table.store, rows_of(table)
        self.cell = cell.Cell(np.empty(0, self.dtype))  # It has no value, and holds the rows' gradients.
        self.has_optimizer = False
        self.is_left_out = False  # No optimizer has it, though one has been made for dense Params.
        _without_optimizer.add(self)
        self.is_on_disk = self.rows.session.router is None
        self.cell.words[cell.TRAINABLE] = not self.rows.frozen
        self.rows.on_freezing = self._follow_freezing

    def _follow_freezing(self) -> None:
        self.cell.words[cell.TRAINABLE] = not self.rows.frozen
        Trainable.start_generation()

    @property
    def label(self) -> str:
        return f"table {self.table.name!r}"

    @property
    def dtype(self) -> np.dtype:
        return np.promote_types(self.table.dtype, np.float32)

    @property
    def requires_grad(self) -> bool:
        return not self.table.frozen

    @property
    def has_grad(self) -> bool:
        reads.report(getattr, self, "has_grad")
        return self.cell.has_gradient

    @property
    def gains_rows(self) -> bool:
        """Whether training creates the rows of unknown keys. Rows that nothing trains would stay random."""
        if not self.has_optimizer:  # Afterwards the answer never changes, and needs no guard.
            reads.report(getattr, self, "is_left_out")
        return not self.is_left_out

    def zero_grad(self) -> None:
        self.cell.discard_gradient()

    def keeper(self) -> Keeper:
        return records_of(self.store)

    def version(self) -> str:
        return self.rows.quick_version()

    def version_number(self) -> int:
        """The version as an int64, for a state dict or a pickle. A closed store has it too."""
        token = self.rows.current_token() if self.store.closed else self.table.version
        return int.from_bytes(bytes.fromhex(token), "little", signed=True)

    def prefetch(self, keys: np.ndarray) -> None:
        access.prefetch(self.rows, keys.tolist() if keys.dtype == object else keys)


def note_optimizer(entries: Collection[Trainable], is_new: bool) -> None:
    """Tells the tables what an optimizer steps. A new one with dense Params leaves out all that have none yet."""
    tables = [entry for entry in entries if isinstance(entry, TableImpl)]
    with _making:
        for table in tables:
            if table.is_left_out and table.cell.has_gradient:
                raise ValueError(
                    f"{table.label} has gradients from passes in which no optimizer had it, and which gave it no "
                    "new rows. Make its optimizer before the first pass, or discard them: layer.zero_grad()"
                )
        for table in tables:
            table.has_optimizer, table.is_left_out = True, False
            _without_optimizer.discard(table)
        if is_new and len(tables) < len(entries):
            for table in _without_optimizer:
                table.is_left_out = True


class TableParam(Handle[TableImpl]):
    """The entry in `parameters()` for a stored table. All layers over one table share it. It has no `value`."""

    kind = "table"
    table: storage.Table

    def __new__(cls, table: storage.Table) -> "TableParam":
        if not isinstance(table, storage.Table):
            raise TypeError(f"expected a table from store.table(name, dim), got {type(table).__name__}")
        with _making:
            if rows_of(table).attachment is None:
                self = super().__new__(cls)
                self.table, self._impl = table, TableImpl(table)
                rows_of(table).attachment = self
            return rows_of(table).attachment

    @property
    def id(self) -> int:
        return self._impl.id

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def dtype(self) -> np.dtype:
        """The type of the rows in a graph."""
        return self._impl.dtype

    @property
    def requires_grad(self) -> bool:
        """The opposite of `table.frozen`. A frozen table gets no gradients and no new rows."""
        return self._impl.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.table.frozen = not wanted
        if not wanted:
            self.zero_grad()

    @property
    def has_grad(self) -> bool:
        return self._impl.has_grad

    def numel(self) -> int:
        """How many numbers its rows hold now."""
        return len(self.table) * self.table.dim

    def zero_grad(self) -> None:
        self._impl.zero_grad()

    def clear_payload(self) -> None:
        """Drops the optimizer's state of every row."""
        self._impl.rows.clear_state()

    def __repr__(self) -> str:
        return f"<TableParam {self.name!r} of {self.table.dim} columns{' frozen' * self.table.frozen}>"

    def __reduce__(self) -> Any:
        return TableParam, (self.table,)
