"""Files and folders that take their name only when whole, and what a killed process leaves of them."""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from storage.file.permissions import Audience, copy_permissions
from storage.file.system import is_at, sync

_LOCK = "threadgrad-draft.lock"
_FOLDER = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)
_NAME_LENGTH = 40


def is_special(path: Path) -> bool:
    """Whether a path leads to a pipe, a device or a socket."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def drafting(target: Path, *, local: bool = False, audience: Audience | None = None) -> Iterator[Path]:
    """A path at which to make a file or folder, which durably replaces `target` at a clean exit.

    A link goes on leading to the result, and what is replaced passes on its permissions. Whatever is new is
    closed to those outside `audience`.

    The path is in a hidden scratch folder beside the target. First, the scratch folders that killed
    processes left for the same target are removed. `local` says that the file system is not shared over a
    network, so that its locks can be trusted to tell that those of other targets are abandoned too.
    """
    if is_special(target):
        raise OSError(
            f"cannot write to {target}: it is not a regular file; write a file, and copy that there"
        )
    target = target.resolve()
    name = target.name[:_NAME_LENGTH]
    for other in target.parent.glob(".*.partial"):
        match = _FOLDER.fullmatch(other.name)
        with suppress(OSError):  # It is in use, or another user's.
            if match and (match[1] == name or (local and (other / _LOCK).exists())):
                _remove_abandoned(other)
    while True:
        folder = target.with_name(f".{name}.{os.urandom(4).hex()}.partial")
        try:
            folder.mkdir(stat.S_IRWXU)  # Nobody else may read the draft before it has its permissions.
            with _locked(folder) as locked:
                if not locked:
                    continue
                draft = folder / "new"
                yield draft
                if audience is not None:
                    audience.restrict(draft)
                sync(draft)
                if target.exists():
                    copy_permissions(target, draft)
                draft.replace(target)
                break
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    sync(target.parent)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Marks a new scratch folder as in use. False if another process took it for abandoned just before."""
    try:
        lock = open(folder / _LOCK, "ab")  # noqa: SIM115
    except FileNotFoundError:
        yield False
        return
    with lock:
        with suppress(OSError):  # Where there are no locks, nobody can take this one to remove the folder.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield is_at(lock.fileno(), folder / _LOCK)


def _remove_abandoned(folder: Path) -> None:
    if not folder.is_symlink():
        with open(folder / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
