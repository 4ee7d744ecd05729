"""Training on a table three times as large as the page cache, against gathering and scattering on `np.memmap`.

Another process holds all but 3 GB of the memory meanwhile, so run nothing else. Each round of each side is a new
process, with its file outside the page cache. The store's own threads may use a second core. It needs Linux, and about
20 GB of disk.
"""

import contextlib
import mmap
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nn
import storage
from benchmarks import tables
from benchmarks.harness import Result, duration, judge, limit, workload_by_name

ROWS, DIM, BATCH = 100_000_000, 16, 2000
STEPS, ROUNDS = 400, 5
LR, EPS = 0.01, 1e-10
SPARE_MEMORY = 3_000_000_000
HOLDER = """
import mmap, sys
open("/proc/self/oom_score_adj", "w").write("1000")
available = next(int(line.split()[1]) << 10 for line in open("/proc/meminfo") if line.startswith("MemAvailable"))
held = mmap.mmap(-1, max(available - int(sys.argv[1]), 1), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def little_memory():
    command = [sys.executable, "-c", HOLDER, str(SPARE_MEMORY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        if holder.poll() is not None:
            raise MemoryError("the system ended the process that held its memory")


def hashed(numbers):
    """An odd factor permutes the 64-bit integers."""
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def train(path, halves, name):
    """The seconds of each half with its commit, and the rows of the last batch."""
    seconds = []
    with storage.Store(path, cache_bytes=tables.CACHE) as store:
        model = nn.StoredEmbedding(store.table("rows"))
        optimizer = nn.optim.RowwiseAdagrad(model, lr=LR, eps=EPS)
        for half, numbers in enumerate(halves):
            batches = [(keys,) for keys in hashed(numbers)]
            options = {"store": store, "run": f"{name}-{half}", "progress": False}
            trainer = nn.Trainer(model, lambda keys: (model(keys) ** 2).sum(), optimizer, **options)
            start = time.perf_counter()
            trainer.fit(batches)
            seconds.append(time.perf_counter() - start)
        return seconds, model.table.get(*batches[-1])


def our_round(path, halves, name):
    with tables.peak_memory() as peak:
        with tempfile.TemporaryDirectory() as folder:  # A small table loads the kernels.
            tables.build(Path(folder, "db"), tables.PERIOD, DIM, hashed)
            train(Path(folder, "db"), halves[:, :3] % tables.PERIOD, name)
        tables.drop_from_page_cache(tables.data_file(path))
        return *train(path, halves, name), peak()


def their_round(path, halves):
    """A row lies with its state, and its number is known without an index. Reading ahead would only slow it."""
    tables.drop_from_page_cache(path)
    mapped, seconds = np.memmap(path, np.float32, "r+").reshape(-1, DIM + 1), []
    mapped._mmap.madvise(mmap.MADV_RANDOM)
    for half in halves:
        start = time.perf_counter()
        for numbers in half:
            numbers, counts = np.unique(numbers, return_counts=True)
            rows = np.asarray(mapped[numbers])
            gradients = 2 * counts[:, None].astype(np.float32) * rows[:, :DIM]
            rows[:, DIM] += (gradients**2).mean(axis=1)
            rows[:, :DIM] -= LR * gradients / (np.sqrt(rows[:, DIM:]) + EPS)
            mapped[numbers] = rows
        mapped.flush()
        seconds.append(time.perf_counter() - start)
    return seconds, np.asarray(mapped[halves[-1, -1], :DIM])


@workload_by_name
def past_memory():
    rng, ours, theirs, peaks = np.random.default_rng(0), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        store, plain = Path(folder, "db"), Path(folder, "rows")
        tables.apart(tables.build, store, ROWS, DIM, hashed)
        size = tables.data_file(store).stat().st_size
        with open(plain, "wb") as file:
            file.writelines(np.pad(values, ((0, 0), (0, 1))).data for _, values in tables.blocks(ROWS, DIM))
        for path in (tables.data_file(store), plain):
            tables.drop_from_page_cache(path)
        with little_memory():
            for number in range(ROUNDS + 1):  # The warm-up is short, since every round starts cold.
                halves = rng.integers(ROWS, size=(2, STEPS if number else 5, BATCH))
                our_seconds, our_rows, peak = tables.apart(our_round, store, halves, f"round-{number}")
                their_seconds, their_rows = tables.apart(their_round, plain, halves)
                np.testing.assert_allclose(our_rows, their_rows, atol=1e-5)
                ours.append(our_seconds), theirs.append(their_seconds), peaks.append(peak)
    halves = zip(np.transpose(ours[1:]), np.transpose(theirs[1:]), strict=True)
    for (our, their), name, required in zip(halves, ("past-memory", "  the next steps"), (3, 4), strict=True):
        text = f"{duration(np.median(our))}; np.memmap {duration(np.median(their))}, for {STEPS} steps and a commit"
        yield judge(name, (their / our).tolist(), text, required, goal=8)
    yield Result("  size", f"{ROWS:,} x {DIM}: {size / 1e9:.1f} GB, {size / ROWS:.1f} bytes a row")
    yield limit(
        "memory-past-memory", max(peaks) / tables.MIB, at_most=tables.MEMORY_LIMIT / tables.MIB, unit="MiB"
    )
