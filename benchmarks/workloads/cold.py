"""Training rows that are not in memory, against the rate at which the disk reads random pages.

A round is a new process that opens the store, trains and commits. The store's own threads may use a second core.
It needs Linux, the program fio, and about 10 GB of disk.
"""

import json
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import nn
import storage
from benchmarks import tables
from benchmarks.harness import Result, judge, workload

ROWS, DIM, BATCH = 30_000_000, 64, 4096
STEPS, ROUNDS, FIO_SECONDS = 100, 5, 5
LR = 0.01


def fit(path, keys, run):
    """The seconds that the Trainer takes for these batches of keys and its commit."""
    with storage.Store(path, cache_bytes=tables.CACHE) as store:
        model = nn.StoredEmbedding(store.table("rows"))
        optimizer = nn.optim.RowwiseAdagrad(model, lr=LR)
        trainer = nn.Trainer(
            model, lambda batch: (model(batch) ** 2).sum(), optimizer, store=store, run=run, progress=False
        )
        start = time.perf_counter()
        trainer.fit([(batch,) for batch in keys])
        return time.perf_counter() - start


def our_round(path, dim, keys, run):
    """The seconds, and the pages of 4 KiB that all threads have read from the disk."""
    with tempfile.TemporaryDirectory() as folder:  # A small table loads the kernels.
        tables.build(Path(folder, "db"), tables.PERIOD, dim)
        fit(Path(folder, "db"), keys[:3] % tables.PERIOD, run)
    tables.drop_from_page_cache(tables.data_file(path))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock  # It counts blocks of 512 bytes.
    seconds = fit(path, keys, run)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) / 8


def check_first_round(path, dim, keys):
    """The first update of row-wise Adagrad moves a row by `LR`, in root mean square, against its gradient."""
    seen, counts = np.unique(keys, return_counts=True)
    once = seen[counts == 1][::100]
    before = tables.first_rows(dim)[once % tables.PERIOD]
    expected = before - LR * before / np.sqrt((before**2).mean(axis=1, keepdims=True))
    with storage.Store(path, readonly=True) as store:
        np.testing.assert_allclose(store.table("rows").get(once), expected, atol=1e-5)


def reads_per_second(file):
    options = "--readonly --rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=128 --norandommap"
    command = ["fio", "--name=cold", f"--filename={file.name}", *options.split(), "--randrepeat=0"]
    command += ["--time_based", f"--runtime={FIO_SECONDS}", "--output-format=json"]
    report = subprocess.run(command, cwd=file.parent, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(report)["jobs"][0]["read"]["iops"]


@workload
def cold():
    if shutil.which("fio") is None:
        raise FileNotFoundError("there is no program fio; install the system's package of that name")
    rng, rates = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "db")
        tables.apart(tables.build, path, ROWS, DIM)
        for number in range(ROUNDS + 1):
            keys = rng.integers(ROWS, size=(STEPS, BATCH))
            seconds, pages = tables.apart(our_round, path, DIM, keys, f"round-{number}")
            if number == 0:
                tables.apart(check_first_round, path, DIM, keys)
            rates.append((keys.size / seconds, reads_per_second(tables.data_file(path)), pages / keys.size))
    ours, theirs, pages = np.transpose(rates[1:])
    text = f"{np.median(ours):,.0f} rows/s; fio {np.median(theirs):,.0f} reads/s"
    yield judge("cold", (ours / theirs).tolist(), text, required=0.5, goal=0.8)
    yield Result("  pages", f"{np.median(pages):.2f} read for each row, with those of the index")
