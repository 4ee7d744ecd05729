"""A stream with an unknown key, uncounted lookups, a dict loss and progressive metrics. The ranks run this file."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nn
import storage
from benchmarks.launch import mpiexec
from nn import distributed

pytestmark = pytest.mark.parity


def batch(k):
    rng = np.random.default_rng(k)
    keys, others = np.array(["", *map(str, range(60))])[rng.integers(61, size=(2, 5))]
    return (keys, others, rng.normal(size=5)), k + 1


def train(store, source, **options):
    def errors(keys, others, y):
        return layer(keys).sum(1) - y

    def loss(keys, others, y):
        negatives = layer(others, count=False).square().mean()
        return {"loss": errors(keys, others, y).square().mean() + negatives, "negatives": negatives}

    layer = nn.StoredEmbedding(table := store.table("t", 2, unknown_key="?", padding_key="", dtype="float64"))
    trainer = nn.Trainer(layer, loss, nn.optim.Adagrad(layer, 0.1), store=store, progress=False, **options)
    (report,) = trainer.fit_stream(source, progressive=True, metrics={"median": (np.median, errors)}).epochs
    return report | {"seconds": 0}, {key: [*table.get(key), table.counts(key)] for key in table}


def test_two_ranks_give_what_two_threads_do(tmp_path):
    with subprocess.Popen(**mpiexec(2, "-m", "tests.nn.distributed.test_unknown_rows", tmp_path)) as process:
        try:
            assert process.wait(400) == 0
        finally:
            process.terminate()  # Unlike a kill, this lets mpiexec end its ranks.
    (report, rows), (_, more) = (pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(2))
    with storage.Store(tmp_path / "alone") as store:
        expected_report, expected = train(store, lambda cursor: map(batch, range(20)), threads=2)
    assert report == pytest.approx(expected_report) and {"negatives", "progressive_median"} <= report.keys()
    assert sorted([*rows, *more]) == sorted(expected) and "?" in expected
    np.testing.assert_allclose([(rows | more)[key] for key in expected], list(expected.values()))


if __name__ == "__main__":
    comm, folder = distributed.world(), Path(sys.argv[1])
    with distributed.Shard(folder / "shards", comm) as shard:
        found = train(shard, distributed.Own(lambda cursor: map(batch, range(comm.rank, 20, 2))), comm=comm)
    (folder / str(comm.rank)).write_bytes(pickle.dumps(found))
