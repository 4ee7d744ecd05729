"""Memory, opening time, file size and throughput of tables far larger than their cache.

The tables have word keys and 64 floats a row. A step reads 4,096 uniformly random rows, which is the worst
case for a cache, and gives them a row-wise Adagrad update. It needs Linux and about 16 GB of disk.
"""

import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import storage
from benchmarks.harness import Result, duration, limit, workload
from benchmarks.workloads.lookup import read_into_page_cache, words
from storage.backend import Column, importing, rows_of

DIM, BATCH, MIB = 64, 4096, 1 << 20
CACHE = 256 * MIB
SMALL, MEDIUM, LARGE = 200_000, 2_000_000, 20_000_000
KEY_BYTES = 9.5  # the mean length of `words`
STEPS, COMMIT_EVERY = 4000, 250
STATE = (Column("sum", 1, np.float32),)


def _apart(function: Callable, *arguments: object):
    """Runs in a new process, whose memory and mappings are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _build(path: Path, rows: int) -> None:
    values = np.random.default_rng(0).random((100_000, DIM), np.float32)
    with storage.Store(path) as store, importing(store, "rows", DIM, key_type="str") as load:
        for start in range(0, rows, len(values)):
            load.add(words(np.arange(start, start + len(values))), values)


def _file_bytes(path: Path) -> int:
    return (path / "data.mdb").stat().st_size


def _drop_from_page_cache(path: Path) -> None:
    with open(path / "data.mdb", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _opening_seconds(paths: list[Path]) -> list[float]:
    def once(path: Path, key: str) -> float:
        start = time.perf_counter()
        with storage.Store(path, readonly=True) as store:
            store.table("rows").get(key)
            return time.perf_counter() - start

    rounds = [[once(path, key) for path in paths] for key in words(np.arange(0, SMALL, 2000))]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _read_rate(path: Path, rows: int, batches: int, warm_up: int) -> float:
    rng = np.random.default_rng(1)
    keys = [words(rng.integers(rows, size=BATCH)) for _ in range(warm_up + batches)]
    with storage.Store(path, readonly=True) as store:
        table = store.table("rows")
        table.get(keys[0][0])
        for batch in keys[:warm_up]:
            table.get(batch)
        start = time.perf_counter()
        for batch in keys[warm_up:]:
            table.get(batch)
        return batches * BATCH / (time.perf_counter() - start)


def _anonymous_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def _train(path: Path, rows: int, steps: int) -> tuple[float, int, int]:
    """Rows per second with commits counted in, peak anonymous memory, and the most bytes between commits."""
    peak, finished = [0], threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            peak[0] = max(peak[0], _anonymous_bytes())

    def adagrad(start: int, slots: np.ndarray, values: np.ndarray, state: tuple[np.ndarray, ...]) -> None:
        gradient = read[start : start + len(slots)]  # of half the squared norm
        state[0][slots, 0] = total = state[0][slots, 0] + np.einsum("ij,ij->i", gradient, gradient) / DIM
        values[slots] -= gradient * (0.01 / np.sqrt(total))[:, None]

    threading.Thread(target=watch, daemon=True).start()
    rng, seconds, done = np.random.default_rng(2), 0.0, 0
    changed, most_changed = np.zeros(rows // 8 + 1, np.uint8), 0
    with storage.Store(path, cache_bytes=CACHE) as store:
        table = rows_of(store.table("rows"))
        for step in range(steps + 1):
            numbers, counts = np.unique(rng.integers(rows, size=BATCH), return_counts=True)
            np.bitwise_or.at(changed, numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
            keys, start = words(numbers), time.perf_counter()
            read, _ = table.fetch(keys, True)
            table.update(keys, counts, STATE, adagrad)
            commits = step % COMMIT_EVERY == 0 or step == steps
            if commits:
                store.commit()
            if step:  # the first step loads the kernels
                seconds, done = seconds + time.perf_counter() - start, done + len(keys)
            if commits:
                most_changed = max(most_changed, int(np.bitwise_count(changed).sum()))
                changed[:] = 0
    finished.set()
    return done / seconds, peak[0], most_changed


def _rate(name: str, rows_per_second: float) -> Result:
    return Result(name, f"{rows_per_second / 1e6:.3g} M rows/s")


def _measure(path: Path, rows: int, peaks: list[int]) -> Iterator[Result]:
    size, row, slack = f"{rows // 1_000_000}M", 4 * DIM + KEY_BYTES, 24 * rows + 8 * MIB
    yield limit(
        f"file-imported-{size}",
        _file_bytes(path) / MIB,
        at_most=(1.25 * rows * row + slack) / MIB,
        unit="MiB",
    )
    _drop_from_page_cache(path)
    yield _rate(f"read-cold-{size}", _apart(_read_rate, path, rows, 5, 0))
    _drop_from_page_cache(path)
    read_into_page_cache(path)
    yield _rate(f"read-{size}", _apart(_read_rate, path, rows, 200, 100))

    rate, peak, changed = _apart(_train, path, rows, STEPS)
    peaks.append(peak)
    yield _rate(f"train-{size}", rate)
    yield limit(f"memory-{size}", peak / MIB, at_most=CACHE / MIB + 400, unit="MiB")
    allowed = (2.5 * rows + changed) * (4 * DIM + 4) + slack
    yield limit(f"file-trained-{size}", _file_bytes(path) / MIB, at_most=allowed / MIB, unit="MiB")
    _drop_from_page_cache(path)
    yield _rate(f"train-cold-{size}", _apart(_train, path, rows, 20)[0])


@workload
def table_limits() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {rows: Path(folder, str(rows)) for rows in (SMALL, MEDIUM, LARGE)}
        for rows, path in paths.items():
            _apart(_build, path, rows)
        small, large = _apart(_opening_seconds, [paths[SMALL], paths[LARGE]])
        text = f"{large / small:.2f}x  {duration(large)} at 20 M rows; {duration(small)} at 200,000  [at most 3x]"
        yield Result("open", text, large <= 3 * small)
        peaks: list[int] = []
        for rows in (MEDIUM, LARGE):
            yield from _measure(paths[rows], rows, peaks)
        yield limit("memory-2M-to-20M", abs(peaks[1] - peaks[0]) / MIB, at_most=64, unit="MiB")
