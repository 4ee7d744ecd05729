"""Maps and syncs, as the operating system provides them."""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(descriptor: int, size: int) -> np.ndarray:
    """Maps a file read-only, with room to grow, for as long as an array refers to the mapping.

    This is apart from LMDB's own map, so neither closing nor resizing that one can pull memory from
    under a kernel. Python's `mmap` cannot reach past the end of a file.
    """
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), f"no address space is left to map {size:,} bytes of a store")
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(buffer), np.uint8)


def can_map(size: int) -> bool:
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0).close()
    except OSError:
        return False
    return True


def sync(path: Path) -> None:
    """Returns when a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether a path still names an open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False
