"""A stored table, as it appears among a module's parameters."""

import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

import storage
from ag.backend import Mutex, Trainable, cell, reads
from storage.backend import Records, access

VERSION_SUFFIX = "_version"  # In a state dict, a table has only its version, under its path and this.
_making = Mutex()
_without_optimizer = weakref.WeakSet["TableParam"]()  # Guarded by `_making`.


class TableParam(Trainable):
    """The entry in `parameters()` for a stored table. All layers over one table share it. It has no `value`."""

    kind = "table"

    def __new__(cls, table: storage.Table) -> "TableParam":
        if not isinstance(table, storage.Table):
            raise TypeError(f"expected a table from store.table(name, dim), got {type(table).__name__}")
        with _making:
            if table._open_table.attachment is None:
                self = super().__new__(cls)
                self._set_up(table)
                table._open_table.attachment = self
            return table._open_table.attachment

    def __init__(self, table: storage.Table) -> None:
        pass  # Python calls this also when `__new__` gives the one that the table already has.

    def _set_up(self, table: storage.Table) -> None:
        super().__init__()
        self.table, self._store, self._open_table = table, table.store, table._open_table
        self._cell = cell.Cell(np.empty(0, self.dtype))  # It has no value, and holds the rows' gradients.
        self._has_optimizer = False
        self._is_left_out = False  # No optimizer has it, though one has been made for dense Params.
        _without_optimizer.add(self)
        # The layers over it whose models are known to have the weights that go with its rows.
        self._checked_layers = weakref.WeakSet[Any]()
        self._is_on_disk = self._open_table.session.router is None
        self._cell.native.trainable = not self._open_table.frozen
        self._open_table.on_freezing = self._follow_freezing

    @property
    def name(self) -> str:
        """The name of its table."""
        return self.table.name

    @property
    def dtype(self) -> np.dtype:
        """The type of the rows in a graph."""
        return np.promote_types(self.table.dtype, np.float32)

    @property
    def requires_grad(self) -> bool:
        """The opposite of `table.frozen`. A frozen table gets no gradients and no new rows."""
        return not self.table.frozen

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.table.frozen = not wanted
        if not wanted:
            self.zero_grad()

    @property
    def has_grad(self) -> bool:
        """Whether some rows have a gradient that no step has used."""
        reads.report(getattr, self, "has_grad")
        return self._cell.has_gradient

    def numel(self) -> int:
        """How many numbers its rows hold now."""
        return len(self.table) * self.table.dim

    def zero_grad(self) -> None:
        """Discards the rows' gradients."""
        self._cell.discard_gradient()

    def clear_payload(self) -> None:
        """Drops the optimizer's state of every row."""
        self._open_table.clear_state()

    def __repr__(self) -> str:
        return f"<TableParam {self.name!r} of {self.table.dim} columns{' frozen' * self.table.frozen}>"

    def __reduce__(self) -> Any:
        return TableParam, (self.table,)

    # For the library: graphs, optimizers and lookups.

    def _follow_freezing(self) -> None:
        self._cell.native.trainable = not self._open_table.frozen
        Trainable._start_generation()

    @property
    def _label(self) -> str:
        return f"table {self.table.name!r}"

    @property
    def _gains_rows(self) -> bool:
        """Whether training creates the rows of unknown keys. Rows that nothing trains would stay random."""
        if not self._has_optimizer:  # Afterwards the answer never changes, and needs no guard.
            reads.report(getattr, self, "_is_left_out")
        return not self._is_left_out

    def _kept_in(self) -> Records:
        return self._store._session.records

    def _version(self) -> str:
        return self._open_table.quick_version()

    def _version_number(self) -> int:
        """The version as an int64, for a state dict or a pickle. A closed store has it too."""
        token = self._open_table.current_token() if self._store.closed else self.table.version
        return int.from_bytes(bytes.fromhex(token), "little", signed=True)

    def _prefetch(self, keys: np.ndarray) -> None:
        access.prefetch(self._open_table, keys.tolist() if keys.dtype == object else keys)


def note_optimizer(entries: Collection[Trainable], is_new: bool) -> None:
    """Tells the tables what an optimizer steps. A new one with dense Params leaves out all that have none yet."""
    tables = [entry for entry in entries if isinstance(entry, TableParam)]
    with _making:
        for table in tables:
            if table._is_left_out and table._cell.has_gradient:
                raise ValueError(
                    f"{table._label} has gradients from passes in which no optimizer had it, and which gave it no "
                    "new rows. Make its optimizer before the first pass, or discard them: layer.zero_grad()"
                )
        for table in tables:
            table._has_optimizer, table._is_left_out = True, False
            _without_optimizer.discard(table)
        if is_new and len(tables) < len(entries):
            for table in _without_optimizer:
                table._is_left_out = True
