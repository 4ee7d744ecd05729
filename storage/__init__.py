"""Embedding tables on disk: larger than memory, shared by threads and processes, and safe from a kill."""

from ag.version import __version__ as __version__
from storage.engine.changed_rows import Changes
from storage.errors import CorruptStoreError, StoreError
from storage.inputs.columns import CsvColumns, find_column, parse_id
from storage.inputs.delimited import CsvReader, find_columns
from storage.inputs.labelled import read_labelled
from storage.inputs.text import open_text
from storage.search.subset import Subset
from storage.store import Store
from storage.table import Table
from storage.vectors import ImportReport, export_vectors, import_vectors

__all__ = [
    "Changes",
    "CorruptStoreError",
    "CsvColumns",
    "CsvReader",
    "ImportReport",
    "Store",
    "StoreError",
    "Subset",
    "Table",
    "export_vectors",
    "find_column",
    "find_columns",
    "import_vectors",
    "open_text",
    "parse_id",
    "read_labelled",
]


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
