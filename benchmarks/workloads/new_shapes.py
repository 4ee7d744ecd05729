"""What a request and a compiled training step cost on a shape that they have never met, against one that they have."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import ag
import storage
from benchmarks import fbgemm
from benchmarks.harness import Result, duration, workload
from benchmarks.workloads import bag, ctr, serve

SHAPES = 100
BAG_ROWS, BAGS, LENGTH = 100_000, 256, 20


def race(name, loss, optimizers, whole, cut, sizes):
    """`cut(batch, size)` gives a smaller batch. Each size is used for three batches in turn."""
    compiled = ag.compile(loss)

    def seconds(batch):
        start = time.perf_counter()
        compiled(*batch)
        for optimizer in optimizers:
            optimizer.step()
        return time.perf_counter() - start

    for batch in whole:  # This brings every row into the cache, so that only the shape is new.
        seconds(batch)
    batches = iter(whole)
    times = [[seconds(cut(next(batches), size)) for _ in range(3)] for size in sizes]
    new, _, repeated = (statistics.median(column) for column in zip(*times, strict=True))
    return Result(name, f"{new / repeated:.2f}x the time  {duration(new)}; repeated {duration(repeated)}")


@workload
def new_shapes():
    yield serve.new_count()
    rng = np.random.default_rng(0)

    def sizes_below(size):
        return size - 1 - rng.permutation(SHAPES)

    def fewer_examples(batch, size):
        return [column[:size] for column in batch]

    def fewer_keys(batch, size):
        keys, _, labels = batch
        return keys[:size], np.arange(BAGS) * size // BAGS, labels

    with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as store:
        values = ctr.make_values(ctr.FIELDS, ctr.DIM)
        _, loss, optimizers = ctr.stored_model(ctr.stored_tables(store, values))
        whole = ctr.make_batches(values, ctr.BATCH, 3 * SHAPES)
        yield race("  new batch size, ctr", loss, optimizers, whole, fewer_examples, sizes_below(ctr.BATCH))

    with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as store:
        model = bag.stored_model(store, rng.standard_normal((BAG_ROWS, 64), np.float32), "sum")
        optimizers = fbgemm.our_optimizers(model[0], model[1])
        whole = bag.make_batches(BAG_ROWS, BAGS, LENGTH, 3 * SHAPES)
        sizes = sizes_below(BAGS * LENGTH)
        yield race("  new length, bag", bag.loss_of(model), optimizers, whole, fewer_keys, sizes)
