"""Subset: some of a table's keys, to search among."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ag.native import reads
from storage.format.keys import pack, unpack
from storage.search.queries import search
from storage.search.rows import Selection

if TYPE_CHECKING:
    from storage.table import Table


class Subset:
    """Some keys of a table, such as the items in stock. `Table.subset` makes one, and threads may share it.

    It follows the table: a search sees the rows that its keys have at that moment.
    """

    def __init__(self, table: "Table", keys: Any) -> None:
        flat = table._open_table.as_keys(keys)
        self._table, self._keys = table, pack(flat.copy())
        self._selection = Selection(table._open_table, self._keys)

    @property
    def table(self) -> "Table":
        """The table that its keys belong to."""
        return self._table

    def search(
        self, queries: ArrayLike, k: int, *, metric: str = "cosine", exclude: Iterable[Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Table.search`, among these keys' rows."""
        reads.report(self._selection.table.quick_version)
        return search(self._selection, queries, k, metric, exclude)

    def __len__(self) -> int:
        """How many of its keys have a row now."""
        reads.report(self._selection.table.quick_version)
        return self._selection.rows()[0].count

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self._table, unpack(self._keys, len(self._keys.spans) > 0, self._table.name))

    def __repr__(self) -> str:
        return f"<Subset of {len(self._keys.tags):,} keys of table {self._table.name!r}>"
