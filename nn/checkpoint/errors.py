"""The one error type of checkpoints, and what its messages share."""

from contextlib import AbstractContextManager

from storage.backend import FileError, printable, some
from storage.backend import prefixed as prefixed_as

__all__ = ["CheckpointError", "prefixed", "printable", "some"]


class CheckpointError(FileError):
    """A checkpoint is damaged, is past a limit, or does not fit the model."""


def prefixed(subject: object) -> AbstractContextManager[None]:
    """Names the file or tensor in errors from code that does not know it, and makes them `CheckpointError`."""
    return prefixed_as(subject, CheckpointError)
