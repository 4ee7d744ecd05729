"""Keeps a copy as private as its source, and a replacement as private as what it replaces."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Audience(NamedTuple):
    """Who may read a store beside its owner. `closed` has the permission bits of those who may not."""

    group: int
    closed: int

    @classmethod
    def of(cls, file: os.stat_result, folder: os.stat_result) -> "Audience":
        def reads(read: int, enter: int) -> bool:
            return bool(file.st_mode & read and folder.st_mode & enter)

        # A folder of another group treats the members of the file's group as it treats everybody.
        group_enters = stat.S_IXGRP if folder.st_gid == file.st_gid else stat.S_IXOTH
        closed = 0 if reads(stat.S_IROTH, stat.S_IXOTH) else stat.S_IRWXO
        return cls(file.st_gid, closed if reads(stat.S_IRGRP, group_enters) else closed | stat.S_IRWXG)

    def restrict(self, path: Path) -> None:
        """Closes a new file, or a new folder with all that it holds, to everybody else."""
        if self.closed:
            for each in [path, *path.rglob("*")]:
                _set(each, stat.S_IMODE(each.stat().st_mode) & ~self.closed, self.group)


def copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(OSError):  # Only root can give a file away.
        os.chown(new, status.st_uid, -1)
    _set(new, stat.S_IMODE(status.st_mode), status.st_gid)


def _set(path: Path, mode: int, group: int) -> None:
    if path.stat().st_gid != group:
        try:
            os.chown(path, -1, group)
        except OSError:  # This user is not in the group, and another group gets only what everybody has.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    # Some file systems have one mode for all, and refuse others.
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)
