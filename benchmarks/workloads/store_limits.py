"""That writing does not hold up lookups, and that a commit costs what has changed."""

import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np

import storage
from benchmarks.harness import Result, compare, duration, limit, workload

ROWS, DIM, ROUNDS = 900_000, 64, 5
PAUSE = 0.001  # Between lookups, in seconds.
# The longest lookup of version 0.1.0, by the rows in one `put`. Each is the best of five rounds of this code, on two
# cores of a 2.0 GHz Intel Xeon.
RELEASED_SECONDS = {900_000: 1.57, 10_000: 1.25}

FEW_TABLES, MANY_TABLES, CHANGES = 10, 1000, 50


def longest_wait(values, rows_per_put):
    """It is timed from when a lookup is due, so that waiting for the GIL counts too."""
    with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as store:
        table, keys, served = store.table("rows", DIM), np.arange(len(values)), -1 - np.arange(32)
        table.put(served, values[:32])
        store.commit()

        def write():
            for start in range(0, len(keys), rows_per_put):
                table.put(keys[start : start + rows_per_put], values[start : start + rows_per_put])
            store.commit()

        with ThreadPoolExecutor(1) as pool:
            times, writing = [time.perf_counter()], pool.submit(write)
            while len(times) == 1 or not writing.done():
                time.sleep(PAUSE)
                assert np.array_equal(table.get(served), values[:32])
                times.append(time.perf_counter())
            writing.result()
        assert len(table) == len(keys) + len(served)
        return np.diff(times).max() - PAUSE


@workload
def longest_lookup():
    values = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    for rows_per_put, released in RELEASED_SECONDS.items():
        name = "longest-lookup" if rows_per_put >= ROWS else f"  in puts of {rows_per_put:,}"
        waits = [longest_wait(values, rows_per_put) for _ in range(ROUNDS + 1)]
        yield limit(name, 1e3 * statistics.median(waits[1:]), at_most=1e3 * released / 20, unit="ms")


@contextlib.contextmanager
def changing_one_of(count):
    """Gives a function that changes one table and times each call. The writer and the reader use every table."""
    keys, rng = np.arange(100), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as writer:
        written = [writer.table(f"table-{k}", 16) for k in range(count)]
        for table in written:
            table.put(keys, np.zeros((len(keys), 16), np.float32))
        writer.commit()
        with storage.Store(writer.path, readonly=True) as reader:
            read = [reader.table(table.name) for table in written]
            assert not any(table.get(keys).any() for table in read)

            def change():
                k, rows = rng.integers(count), rng.random((10, 16), np.float32)
                times = [time.perf_counter()]
                for call in (lambda: written[k].put(keys[:10], rows), writer.commit, reader.refresh):
                    call()
                    times.append(time.perf_counter())
                np.testing.assert_array_equal(read[k].get(keys[:10]), rows)
                return np.diff(times)

            yield change


@workload
def many_tables():
    with changing_one_of(FEW_TABLES) as among_few, changing_one_of(MANY_TABLES) as among_many:
        times = [(among_few(), among_many()) for _ in range(CHANGES + 1)]
    for call, few, many in zip(("put", "commit", "refresh"), *np.median(times[1:], axis=0), strict=True):
        text = f"{duration(many)} with {MANY_TABLES:,} tables; {duration(few)} with {FEW_TABLES}"
        yield Result(
            f"many-tables, {call}", f"{many / few:.2f}x  {text}  [at most 4x]", bool(many <= 4 * few)
        )


def race_commit(name, rows):
    values, rng = np.ones((rows, 16), np.float32), np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        storage.Store(Path(folder, "db")) as store,
        lmdb.open(str(Path(folder, "plain")), map_size=1 << 32) as plain,
    ):
        table = store.table("rows", 16)
        table.put(np.arange(rows), values)
        store.commit()
        with plain.begin(write=True) as transaction:
            transaction.cursor().putmulti((key.to_bytes(8), values[0].data) for key in range(rows))

        def ours():
            table.put(int(rng.integers(rows)), values[0])
            store.commit()

        def theirs():
            with plain.begin(write=True) as transaction:
                transaction.put(int(rng.integers(rows)).to_bytes(8), values[0].data)

        return compare(name, ours, theirs, peer="LMDB", required=0.25)


@workload
def commit_one():
    yield race_commit("commit-one", 1_000_000)
    yield race_commit("  1,000 rows", 1000)


@workload
def tag():
    def seconds_and_bytes(rows):
        with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as store:
            store.table("rows", 16).put(np.arange(rows), np.ones((rows, 16), np.float32))
            store.commit()
            before, times = store.stats()["file_bytes"], []
            for number in range(20):
                start = time.perf_counter()
                store.tag(str(number))
                times.append(time.perf_counter() - start)
            return statistics.median(times), (store.stats()["file_bytes"] - before) // len(times)

    small, large = seconds_and_bytes(10_000), seconds_and_bytes(5_000_000)
    text = f"{duration(large[0])} and {large[1]:,} bytes at 5 M rows; {duration(small[0])} and {small[1]:,} at 10,000"
    yield Result("tag", f"{large[0] / small[0]:.2f}x  {text}  [at most 3x]", large[0] <= 3 * small[0])
