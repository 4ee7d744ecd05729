"""A stored table, as it appears among a module's parameters."""

import threading
from typing import Any, Self

import numpy as np

import storage
from ag.native import reads
from ag.native.critical import critical
from ag.parameter import Keeper, Trainable
from nn import guards
from nn.sparse.gradient import PendingRows
from storage.backend import records_of, rows_of

_making = threading.Lock()


class TableParam(Trainable):
    """The entry in `parameters()` for a stored table. All layers over one table share it. It has no `value`."""

    kind = "table"
    table: storage.Table
    _id: int
    _rows: PendingRows
    _guard_holders = staticmethod(guards.guard_holders)

    def __new__(cls, table: storage.Table) -> "TableParam":
        if not isinstance(table, storage.Table):
            raise TypeError(f"expected a table from store.table(name, dim), got {type(table).__name__}")
        with critical, _making:
            if rows_of(table).attachment is None:
                entry = rows_of(table).attachment = super().__new__(cls)
                entry.table, entry._rows, entry._id = table, PendingRows(), cls._new_id()
            return rows_of(table).attachment

    @property
    def id(self) -> int:
        return self._id

    @property
    def name(self) -> str:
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
        reads.report(getattr, self, "has_grad")
        return bool(self._rows)

    def zero_grad(self) -> None:
        self._rows.clear()

    def clear_payload(self) -> None:
        """Drops the optimizer's state of every row."""
        with self._rows.stepping:
            rows_of(self.table).clear_state()

    def _keeper(self) -> Keeper:
        return records_of(self.table.store)

    def _version(self) -> str:
        return rows_of(self.table).quick_version()

    @property
    def _label(self) -> str:
        return f"table {self.name!r}"

    def __repr__(self) -> str:
        return f"<TableParam {self.name!r} of {self.table.dim} columns{' frozen' * self.table.frozen}>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # The rows are on disk, and the copy of a model shares them.

    def __reduce__(self) -> Any:
        return TableParam, (self.table,)
