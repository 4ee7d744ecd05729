"""What `nn` and the importer use beyond the public interface."""

from collections.abc import Sequence

from storage.copying import Load, Owner, copy_rows, importing
from storage.drafts import drafting
from storage.records import Records
from storage.rows import Rows
from storage.store import Store
from storage.table import Table
from storage.types import Column, PackedKeys, Record
from storage.updates import Update, prepare

__all__ = [
    "Column",
    "Load",
    "PackedKeys",
    "Record",
    "Records",
    "Rows",
    "Update",
    "copy_table",
    "drafting",
    "importing",
    "prepare",
    "records_of",
    "rows_of",
]


def rows_of(table: Table) -> Rows:
    return table._rows


def records_of(store: Store) -> Records:
    return store._session.records


def copy_table(source: Table, stores: Sequence[Store], owner: Owner | None = None) -> list[Table]:
    """Copies a table into other stores in bounded memory: values, optimizer state, counts and sightings.

    `owner(keys)` gives the number of the store for each key; without it there must be one store. A store
    that lacks the table gets one with the same settings, and in one that has it equal keys are replaced.
    So splitting is one call, and merging is one call per shard. Nothing is committed.
    """
    if owner is None and len(stores) != 1:
        raise ValueError(f"copying into {len(stores)} stores needs `owner`")
    copy_rows(source._rows, [store._session for store in stores], owner)
    return [store.table(source.name) for store in stores]
