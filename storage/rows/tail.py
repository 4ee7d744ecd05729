"""A keyspace's tail: a few rows that a commit keeps in the table's root.

That spares a small commit a segment, a run of the index, and a second transaction. The rows stay in the writer's cache,
and whoever opens the commit reads them into its own.
"""

from storage.format import keys as key_forms
from storage.format.segments import KeyedRows
from storage.format.types import Record


def write(root: Record, keyspace: str, rows: KeyedRows) -> None:
    columns = {str(number): array for number, array in enumerate(rows.arrays)}
    arrays = {**key_forms.to_arrays(rows.keys), "usage": rows.usage, **columns}
    root.arrays.update({f"{keyspace}.tail.{name}": array for name, array in arrays.items()})


def read(root: Record, keyspace: str) -> KeyedRows | None:
    prefix = f"{keyspace}.tail."
    arrays = {name.removeprefix(prefix): x for name, x in root.arrays.items() if name.startswith(prefix)}
    if not arrays:
        return None
    columns = [arrays[str(number)] for number in range(len(root.meta[keyspace]["columns"]))]
    return KeyedRows(key_forms.from_arrays(arrays), arrays["usage"], columns)
