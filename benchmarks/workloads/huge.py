"""`bag-spill` on a table larger than memory, which starts each round outside the page cache.

Only one side's file exists at a time, so the sides do not alternate. Both take the same batches, and each round is
a new process. Our loop reads ahead, and the store's own threads may use a second core. It needs Linux.
"""

import mmap
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks import tables
from benchmarks.harness import Result, duration, judge, limit, workload_by_name
from benchmarks.workloads import bag

ROWS, DIM, BAGS, LENGTH = 300_000_000, 16, 256, 20
STEPS, ROUNDS = 100, 5
AHEAD = 4  # Batches.
SPARE_BYTES = 4 << 30  # The disk keeps this much free, for the rows that change and for other programs.
ADVICE = {"MADV_NORMAL": mmap.MADV_NORMAL, "MADV_RANDOM": mmap.MADV_RANDOM}
PRIME = 2_654_435_761  # It is larger than any table, so multiplying by it permutes the rows.


def make_batches(rng, rows):
    """As `bag.make_batches`, without an array as long as the table."""
    ranks = rng.zipf(1.1, (STEPS, BAGS * LENGTH))
    while (beyond := ranks > rows).any():
        ranks[beyond] = rng.zipf(1.1, beyond.sum())
    offsets = np.arange(BAGS) * LENGTH
    return [(keys, offsets, rng.integers(bag.CLASSES, size=BAGS)) for keys in ranks * PRIME % rows]


def new_head(dim):
    """Each round starts from this head, so that only the table has to last between processes."""
    nn.manual_seed(0)
    return nn.Linear(dim, bag.CLASSES)


def timed(step, steps, commit):
    """The seconds and the losses of a round. Its first step compiles, and is not counted."""
    losses = [float(step())]
    start = time.perf_counter()
    losses += [float(step()) for _ in range(steps - 1)]
    commit()
    return time.perf_counter() - start, losses


def our_steps(model, batches):
    """Yields the losses of a loop that reads ahead. The first step is not timed, so it asks only for its own rows."""
    step, optimizer, asked = ag.compile(bag.loss_of(model)), nn.optim.SGD(model, lr=bag.SGD_RATE), 0
    for k, batch in enumerate(batches):
        for coming in batches[asked : k + 1 + (AHEAD if k else 0)]:
            step.prefetch(*coming)
            asked += 1
        loss = step(*batch)
        optimizer.step()
        yield loss


def our_round(path, dim, batches):
    def train(path, batches):
        with storage.Store(path, cache_bytes=tables.CACHE) as store:
            model = nn.Sequential(nn.StoredEmbeddingBag(store.table("rows")), new_head(dim))
            return timed(our_steps(model, batches).__next__, len(batches), store.commit)

    with tables.peak_memory() as peak:
        with tempfile.TemporaryDirectory() as folder:  # A small table loads the kernels of a commit.
            tables.build(Path(folder, "db"), tables.PERIOD, dim)
            train(Path(folder, "db"), [(keys % tables.PERIOD, *rest) for keys, *rest in batches[:3]])
        tables.drop_from_page_cache(tables.data_file(path))
        return *train(path, batches), peak()


def their_round(path, dim, batches, advice):
    import torch

    tables.drop_from_page_cache(path)
    mapped = np.memmap(path, np.float32, "r+")
    mapped.base.madvise(ADVICE[advice])
    step = bag.their_step(torch, mapped.reshape(-1, dim), new_head(dim), bag.their_sgd, batches)
    return timed(step, len(batches), mapped.flush)


@workload_by_name
def huge():
    import torch  # noqa: F401  A missing peer is reported before the table is built.

    free = shutil.disk_usage(tempfile.gettempdir()).free
    row_bytes = 1.25 * (4 * DIM + 8) + 24  # The limit on an imported file. The peer's is smaller.
    rows = min(ROWS, int((free - SPARE_BYTES) / row_bytes))
    if rows < tables.PERIOD:
        raise FileNotFoundError(f"no table fits in {tempfile.gettempdir()}, with {free / 1e9:.1f} GB free")
    rng = np.random.default_rng(0)
    warm_ups, rounds = ([make_batches(rng, rows) for _ in range(count)] for count in (len(ADVICE), ROUNDS))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "db")
        tables.apart(tables.build, path, rows, DIM)
        our_bytes = tables.data_file(path).stat().st_size
        ours = [tables.apart(our_round, path, DIM, batches) for batches in warm_ups + rounds]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows")
        with open(path, "wb") as file:
            file.writelines(values.data for _, values in tables.blocks(rows, DIM))
        # The warm-up finds out whether the peer is quicker with the system's reading ahead, or without.
        tried = {
            advice: tables.apart(their_round, path, DIM, batches, advice)
            for advice, batches in zip(ADVICE, warm_ups, strict=True)
        }
        advice = min(tried, key=tried.get)
        theirs = [tables.apart(their_round, path, DIM, batches, advice) for batches in rounds]

    our_seconds, our_losses, _ = zip(*ours[len(ADVICE) :], strict=True)
    their_seconds, their_losses = zip(*theirs, strict=True)
    np.testing.assert_allclose(our_losses, their_losses, rtol=1e-4)
    text = (
        f"{duration(np.median(our_seconds))}; PyTorch over np.memmap with {advice} "
        f"{duration(np.median(their_seconds))}, for {STEPS - 1} steps and a commit"
    )
    yield judge("huge", np.divide(their_seconds, our_seconds).tolist(), text, required=2, goal=5)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes = f"our file {our_bytes / 1e9:.1f} GB, the peer's {rows * DIM * 4 / 1e9:.1f} GB"
    yield Result("  size", f"{rows:,} x {DIM}: {sizes}, memory {memory / 1e9:.1f} GB")
    peak = max(peak for *_, peak in ours)
    yield limit("memory-huge", peak / tables.MIB, at_most=tables.MEMORY_LIMIT / tables.MIB, unit="MiB")
