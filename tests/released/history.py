"""Writes a store with a past: `python -m tests.released.history history-N`.

It has a tag, retired blobs, a tail, an int8 table, an unknown key, an erased key in its history, and a stream. Beside
it are a replica from before the key was erased, and the file of changes since.
"""

import sys
from pathlib import Path

import numpy as np

import nn
import storage
from tests.released.make import BATCHES, contents

ERASED = "ann@example.com"


def model_on(store):
    words = store.table("words", 4, admit_after=2, unknown_key="<unknown>", seed=1)
    return nn.Sequential(nn.StoredEmbeddingBag(words), nn.Linear(4, 2))


def stream(model, store, end):
    def loss(keys, offsets, labels):
        scores = model(keys, offsets)
        return {"loss": nn.cross_entropy(scores, labels), "size": scores.square().mean()}

    def source(cursor):
        return ((BATCHES[k % 4], {"next": k + 1}) for k in range(cursor["next"] if cursor else 0, end))

    trainer = nn.Trainer(model, loss, nn.optim.FTRL(model, l1=1e-3), store=store, progress=False)
    return trainer.fit_stream(source, report_every=2, progressive=True)


def held(store):
    nn.attach(model := model_on(store), store)
    return contents(model, store)


def figures(history):
    return {name: np.array(history[name]) for name in ("steps", "loss", "size", "progressive_loss")}


if __name__ == "__main__":
    (folder := Path(__file__).parent / sys.argv[1]).mkdir()
    nn.manual_seed(0)
    with storage.Store(folder / "store") as store:
        users = store.table("users", 3)
        users.put([ERASED, "é", "x" * 600], np.arange(9).reshape(3, 3))
        store.table("codes", 3, dtype="int8").put([-1, 7], [[1, -2, 3], [0.5, 0, 0.25]])
        stream(model := model_on(store), store, 3)
        since = store.snapshot(folder / "replica", state=False)
        users.delete([ERASED])
        store.compact()
        store.tag("monday")
        np.savez_compressed(folder / "tagged.npz", **contents(model, store))
        users.delete(["é"])
        stream(model, store, 7)
        store.export_changes(folder / "changes", since)
        np.savez_compressed(folder / "stored.npz", **contents(model, store))
        store.snapshot(folder / "work")
    with storage.Store(folder / "work") as store:
        np.savez_compressed(folder / "figures.npz", **figures(stream(model := model_on(store), store, 10)))
        np.savez_compressed(folder / "resumed.npz", **contents(model, store))
    for path in [*folder.glob("*/lock.mdb"), folder / "work" / "data.mdb"]:
        path.unlink()
    (folder / "work").rmdir()
