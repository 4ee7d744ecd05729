"""What the workloads on large tables share. It needs Linux."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import storage
from storage.backend import importing

MIB = 1 << 20
CACHE = 256 * MIB
MEMORY_LIMIT = CACHE + 400 * MIB  # On anonymous memory, while a table of any size trains.
PERIOD = 100_000  # The rows of a large table repeat after this many, so that it is quick to make.


def apart(function: Callable, *arguments: object):
    """Runs in a new process, whose memory and mappings are its own. Pass it every size that it needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_rows(dim: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((PERIOD, dim), np.float32)


def blocks(rows: int, dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers and values of a large table's rows, a block at a time."""
    values = first_rows(dim)
    for start in range(0, rows, PERIOD):
        yield np.arange(start, min(start + PERIOD, rows)), values[: rows - start]


def build(path: Path, rows: int, dim: int, keys_of: Callable = lambda numbers: numbers) -> None:
    """Makes a store with the table "rows". A row's key is what `keys_of` makes of its number."""
    key_type = "str" if isinstance(keys_of(np.arange(1))[0], str) else "int"
    with storage.Store(path) as store, importing(store, "rows", dim, key_type=key_type) as load:
        for numbers, values in blocks(rows, dim):
            load.add(keys_of(numbers), values)


def data_file(store: Path) -> Path:
    return store / "data.mdb"


def drop_from_page_cache(path: Path) -> None:
    """Pages that a process has mapped stay, so nobody may have the file open."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # Dirty pages would stay too.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def anonymous_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


@contextlib.contextmanager
def peak_memory() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the most anonymous memory seen in the block, in bytes."""
    peak, finished = anonymous_bytes(), threading.Event()

    def sample() -> None:
        nonlocal peak
        while not finished.wait(0.005):
            peak = max(peak, anonymous_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield lambda: peak
    finally:
        finished.set()
        thread.join()
