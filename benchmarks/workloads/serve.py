"""Requests that differ in size: a ranker on new threads and on a pool of them, and texts of new lengths."""

import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks.harness import Result, compare, duration, limit, workload
from benchmarks.steps import with_state
from benchmarks.tables import anonymous_bytes
from benchmarks.workloads import ctr, encoder

FIELDS, DIM, THREADS, REQUESTS = 12, 16, 4, 1200


def make_head(library):
    linear, relu = library.Linear, library.ReLU
    return library.Sequential(linear(FIELDS * DIM, 128), relu(), linear(128, 64), relu(), linear(64, 1))


class Ranker(nn.Module):
    """Scores candidates, each of which has a key in every table."""

    def __init__(self, tables):
        self.fields, self.head = ctr.Fields(tables), make_head(nn)

    def forward(self, ids):
        return ag.sigmoid(self.head(self.fields(ids)))[:, 0]


@contextlib.contextmanager
def served_ranker(values):
    with tempfile.TemporaryDirectory() as folder:
        with storage.Store(Path(folder, "db")) as store:
            names = [table.name for table in ctr.stored_tables(store, values)]
        with storage.Store(Path(folder, "db"), readonly=True) as store:
            yield Ranker([store.table(name) for name in names])


def requests_of(values, counts):
    ((ids, _),) = ctr.make_batches(values, sum(counts), 1)
    return np.split(ids, np.cumsum(counts)[:-1])


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def slowdown(name, pairs, required):
    """Each pair has the time of a new shape, and of the same shape once it is known."""
    ratio, (new, known) = (
        statistics.median(a / b for a, b in pairs),
        map(statistics.median, zip(*pairs, strict=True)),
    )
    text = f"{ratio:.2f}x the time  {duration(new)}; known {duration(known)}; the {len(pairs)} together "
    text += f"{sum(a for a, _ in pairs) / sum(b for _, b in pairs):.2f}x  [at most {required:g}x]"
    return Result(name, text, ratio <= required)


def new_count():
    """A count of candidates that is new, on a thread that is new, against a known count on a known thread."""
    values, counts = ctr.make_values(FIELDS, DIM), np.random.default_rng(0).permutation(np.arange(100, 301))
    with served_ranker(values) as model:
        rank, pairs = ag.compile(model, training=False, grad=False), []
        # Each count comes twice, with other keys, so that neither call finds its rows in the processor's cache.
        requests = requests_of(values, np.repeat(counts, 2))
        for ids in requests:  # This reads every row from the store, so that only the shape is new.
            model(ag.Graph(training=False, grad=False).constant(ids))
        for ids in requests[:10]:
            rank(ids)
        for first, second in zip(requests[10::2], requests[11::2], strict=True):
            with ThreadPoolExecutor(1) as thread:
                new = thread.submit(seconds_of, rank, first).result()
            pairs.append((new, seconds_of(rank, second)))
        return slowdown("new-shapes", pairs, 1.5)


@workload
def new_length():
    rng = np.random.default_rng(0)
    texts = [
        (rng.integers(1000, 30000, (1, n)), np.ones((1, n), np.float32))
        for n in rng.permutation(range(4, 65))
    ]
    with encoder.our_encoder() as (encode, _):
        for text in texts[:5]:
            encode(*text)
        pairs = [(seconds_of(encode, *text), seconds_of(encode, *text)) for text in texts[5:]]
    yield slowdown("new-length", pairs, 1.15)


@workload
def serve():
    import torch

    rng, values = np.random.default_rng(0), ctr.make_values(FIELDS, DIM)
    requests = requests_of(values, rng.integers(1, 1001, REQUESTS))
    weights = list(map(torch.from_numpy, values))

    def theirs(ids):  # This is what `Embedding` modules do, without the cost of calling them.
        with torch.inference_mode():
            rows = map(torch.embedding, weights, torch.from_numpy(ids).unbind(1))
            return head(torch.cat(list(rows), 1)).sigmoid()[:, 0].numpy()

    with served_ranker(values) as model, ThreadPoolExecutor(THREADS) as pool:
        head, ours = (
            with_state(make_head(torch.nn), model.head.state_dict()),
            ag.compile(model, training=False, grad=False),
        )
        for ids in requests[:20]:
            np.testing.assert_allclose(ours(ids), theirs(ids), atol=1e-5)
        before = anonymous_bytes()
        first = seconds_of(lambda: list(pool.map(ours, requests)))
        after = anonymous_bytes()
        yield compare(
            "serve", lambda: list(pool.map(ours, requests)), lambda: list(pool.map(theirs, requests)),
            peer="PyTorch in memory", required=1.5, goal=3,
            note=lambda _: f"for {REQUESTS} requests; the first time {duration(first)}",
        )  # fmt: skip
        yield limit("  memory that they add", (after - before) / 2**20, at_most=50, unit="MiB")
