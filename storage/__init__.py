"""Embedding tables on disk: larger than memory, shared by threads and processes, and safe from a kill."""

from storage.errors import CorruptStoreError, StoreError
from storage.store import Store
from storage.table import Table

__all__ = ["CorruptStoreError", "Store", "StoreError", "Table"]
