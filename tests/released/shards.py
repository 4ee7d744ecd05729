"""Writes the shards of two ranks: `mpiexec -n 2 python -m tests.released.shards shards-N`.

The first release wrote shards-1. The later ones have a split layer. Never run it again for an old one.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import nn
import storage
from nn import distributed
from tests.released.make import BATCHES, contents

FOLDER = Path(__file__).parent
MODELS = {
    "shards-1": lambda comm: nn.Linear(4, 5),
    "shards-2": lambda comm: distributed.SplitLinear(4, 5, comm=comm),
    "shards-3": lambda comm: distributed.SplitLinear(4, 5, comm=comm),
}


def model_on(store, last):
    words = store.table("words", 4, admit_after=2, seed=1)
    return nn.Sequential(nn.StoredEmbeddingBag(words), nn.LayerNorm(4), last)


def resume(folder, comm, epochs=2):
    def loss(keys, offsets, labels):
        return nn.cross_entropy(model(keys, offsets), labels)

    nn.manual_seed(0)
    with distributed.Shard(folder, comm) as store:
        model = model_on(store, MODELS[folder.name](comm))
        optimizer = nn.optim.Adam(model, lr=nn.optim.schedules.linear(0.1, 20))
        trainer = nn.Trainer(model, loss, optimizer, store=store, comm=comm, progress=False)
        return trainer.fit(BATCHES, epochs)["steps"]


def merged(folder):
    with tempfile.TemporaryDirectory() as scratch:
        distributed.merge(folder, Path(scratch, "one"))
        with storage.Store(Path(scratch, "one"), readonly=True) as store:
            nn.attach(model := model_on(store, nn.Linear(4, 5)), store)
            return contents(model, store)


if __name__ == "__main__":
    comm, target = distributed.world(), FOLDER / sys.argv[1]
    work = Path(comm.bcast(tempfile.mkdtemp() if comm.rank == 0 else None), target.name)
    for epochs, name in enumerate(("stored", "resumed"), 1):
        resume(work, comm, epochs)
        comm.Barrier()
        if comm.rank == 0:
            if epochs == 1:
                shutil.copytree(
                    work, target, ignore=lambda _, names: {*names} - {"shard-0", "shard-1", "data.mdb"}
                )
            np.savez_compressed(target / name, **merged(work))
        comm.Barrier()
    if comm.rank == 0:
        shutil.rmtree(work.parent)
