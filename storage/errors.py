"""The package's own exceptions."""

RESTORE = "restore it from a snapshot or a backup, or copy out what is intact with python -m storage salvage"


class StoreError(RuntimeError):
    """A store cannot do what was asked: it is closed, read-only, in use, foreign or too new."""


class CorruptStoreError(StoreError):
    """A store's file is truncated or does not match its checksums."""
