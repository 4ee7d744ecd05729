"""Memory, opening time, file size and throughput of tables far larger than their cache.

The tables have word keys and 64 floats a row. A step reads 4,096 uniformly random rows, which is the worst
case for a cache, and gives them a row-wise Adagrad update. It needs Linux and about 16 GB of disk.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks.harness import Result, duration, limit, workload
from benchmarks.tables import (
    CACHE,
    MEMORY_LIMIT,
    MIB,
    apart,
    build,
    data_file,
    drop_from_page_cache,
    peak_memory,
)
from benchmarks.workloads.lookup import read_into_page_cache, words

DIM, BATCH = 64, 4096
SMALL, MEDIUM, LARGE = 200_000, 2_000_000, 20_000_000
KEY_BYTES = 9.5  # the mean length of `words`
STEPS, COMMIT_EVERY = 4000, 250


def _file_bytes(path: Path) -> int:
    return data_file(path).stat().st_size


def _opening_seconds(paths: list[Path], rows: int) -> list[float]:
    def once(path: Path, key: str) -> float:
        start = time.perf_counter()
        with storage.Store(path, readonly=True) as store:
            store.table("rows").get(key)
            return time.perf_counter() - start

    rounds = [[once(path, key) for path in paths] for key in words(np.arange(0, rows, rows // 100))]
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


def _train(path: Path, rows: int, steps: int, commit_every: int) -> tuple[float, int, int]:
    """Rows per second with commits counted in, peak anonymous memory, and the most rows changed between commits."""
    rng, seconds = np.random.default_rng(2), 0.0
    changed, most_changed = np.zeros(rows // 8 + 1, np.uint8), 0
    with peak_memory() as peak, storage.Store(path, cache_bytes=CACHE) as store:
        model = nn.StoredEmbedding(store.table("rows"))
        optimizer = nn.optim.RowwiseAdagrad(model)
        loss = ag.compile(lambda keys: (model(keys) ** 2).sum())
        for step in range(steps + 1):
            numbers = rng.integers(rows, size=BATCH)
            np.bitwise_or.at(changed, numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
            keys, start = words(numbers), time.perf_counter()
            loss(keys)
            optimizer.step()
            commits = step % commit_every == 0 or step == steps
            if commits:
                store.commit()
            if step:  # the first step loads the kernels
                seconds += time.perf_counter() - start
            if commits:
                most_changed = max(most_changed, int(np.bitwise_count(changed).sum()))
                changed[:] = 0
    return steps * BATCH / seconds, peak(), most_changed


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
    drop_from_page_cache(data_file(path))
    yield _rate(f"read-cold-{size}", apart(_read_rate, path, rows, 5, 0))
    drop_from_page_cache(data_file(path))
    read_into_page_cache(path)
    yield _rate(f"read-{size}", apart(_read_rate, path, rows, 200, 100))

    rate, peak, changed = apart(_train, path, rows, STEPS, COMMIT_EVERY)
    peaks.append(peak)
    yield _rate(f"train-{size}", rate)
    yield limit(f"memory-{size}", peak / MIB, at_most=MEMORY_LIMIT / MIB, unit="MiB")
    allowed = (2.5 * rows + changed) * (4 * DIM + 4) + slack
    yield limit(f"file-trained-{size}", _file_bytes(path) / MIB, at_most=allowed / MIB, unit="MiB")
    drop_from_page_cache(data_file(path))
    yield _rate(f"train-cold-{size}", apart(_train, path, rows, 20, COMMIT_EVERY)[0])


@workload
def table_limits() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {rows: Path(folder, str(rows)) for rows in (SMALL, MEDIUM, LARGE)}
        for rows, path in paths.items():
            apart(build, path, rows, DIM, words)
        small, large = apart(_opening_seconds, [paths[SMALL], paths[LARGE]], SMALL)
        text = f"{large / small:.2f}x  {duration(large)} at 20 M rows; {duration(small)} at 200,000  [at most 3x]"
        yield Result("open", text, large <= 3 * small)
        peaks: list[int] = []
        for rows in (MEDIUM, LARGE):
            yield from _measure(paths[rows], rows, peaks)
        yield limit("memory-2M-to-20M", abs(peaks[1] - peaks[0]) / MIB, at_most=64, unit="MiB")
