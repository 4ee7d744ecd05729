"""Examples per second through the Trainer: two threads on one shared model, against one thread.

Two threads on separate models share nothing but the GIL and the machine, and so show the ceiling.
"""

import concurrent.futures
import contextlib
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nn
import storage
from benchmarks.harness import judge, workload
from benchmarks.workloads import bag, mlp, recurrent

ROUNDS = 20
SECONDS = 0.25  # For one side of one round.
BAG_ROWS = 1_000_000


class Task(NamedTuple):
    model: nn.Module
    loss: Callable
    batches: list
    examples: int  # In a batch.

    def trainer(self, **options):
        return nn.Trainer(self.model, self.loss, nn.optim.Adam(self.model), progress=False, **options)

    def take(self, count):
        return list(itertools.islice(itertools.cycle(self.batches), count))


def classification(model, batches):
    return Task(
        model, lambda *batch: nn.cross_entropy(model(*batch[:-1]), batch[-1]), batches, len(batches[0][-1])
    )


def perceptron(sizes, batch):
    nn.manual_seed(0)
    return classification(mlp.layers(nn, sizes), mlp.make_batches(sizes, batch))


def lstm():
    model = nn.LSTM(64, 64)
    batches = list(map(tuple, recurrent.make_batches(64, 25, 32)))
    return Task(model, lambda x, y: nn.mse_loss(model(x)[0], y), batches, 32)


def rate(trainers, batches):
    """Batches per second, with each trainer taking all of `batches` at the same time."""
    with concurrent.futures.ThreadPoolExecutor(len(trainers)) as pool:
        histories = list(pool.map(lambda trainer: trainer.fit(batches), trainers))
    assert all(np.isfinite(history["loss"]).all() for history in histories)
    return len(trainers) * len(batches) / max(history["seconds"][0] for history in histories)


def race(name, build, modes, required=None, goal=None):
    task, other = build(), build()
    # Each side's trainers and threads. One thread is quickest without the barrier of sync mode.
    sides = {"one": ([task.trainer(mode="async")], 1)}
    sides |= {mode: ([task.trainer(threads=2, mode=mode)], 2) for mode in modes}
    sides["separate models"] = [task.trainer(mode="async"), other.trainer(mode="async")], 1
    rate(sides["separate models"][0], task.batches)  # Compiles, and fills the cache of a table.
    count = max(4, round(SECONDS * rate(sides["one"][0], task.take(50))))
    rates = {side: [] for side in sides}
    for _ in range(ROUNDS + 1):
        for side, (trainers, threads) in sides.items():
            rates[side].append(task.examples * rate(trainers, task.take(count * threads)))
    one = rates.pop("one")[1:]
    for side, (_, *found) in rates.items():
        text = f"{statistics.median(found):,.0f} examples/s; one thread {statistics.median(one):,.0f}"
        if side in modes:
            yield judge(f"{name}, {side}", np.divide(found, one).tolist(), text, required, goal)
        else:
            yield judge(f"  {side}", np.divide(found, one).tolist(), text)


@workload
def threads_mlp_medium():
    yield from race("mlp-medium", lambda: perceptron((784, 256, 128, 10), 128), ("sync", "async"), 1.5, 1.9)


@workload
def threads_lstm_32():
    yield from race("lstm-32", lstm, ("sync", "async"), 1.5, 1.9)


@workload
def threads_mlp_small():
    yield from race("mlp-small", lambda: perceptron((64, 64, 64, 10), 32), ("async",), 1.5, 1.9)


@workload
def threads_bag():
    values = np.random.default_rng(1).standard_normal((BAG_ROWS, 64), np.float32)
    batches = bag.make_batches(BAG_ROWS, 256, 20, 1000)
    with contextlib.ExitStack() as stack:

        def build():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            store = stack.enter_context(storage.Store(Path(folder, "db"), cache_bytes=2 << 30))
            return classification(bag.stored_model(store, values), batches)

        yield from race("bag", build, ("sync", "async"))
