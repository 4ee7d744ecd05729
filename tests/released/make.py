"""Writes a store and a checkpoint in today's formats: `python -m tests.released.make format-N`.

Run it once for each new format, and never again for an old one.
"""

import sys
from pathlib import Path

import numpy as np

import nn
import storage

BATCHES = [(["", "é", "rare" * k, "x" * 600], [0, 2], np.array([k % 2, 1])) for k in range(1, 5)]
IDS = [-(2**63), -1, 0, 2**63 - 1]


def model_on(store):
    words = store.table("words", 4, admit_after=2, padding_key="<pad>", seed=1)
    return nn.Sequential(nn.StoredEmbeddingBag(words), nn.BatchNorm1d(4), nn.Linear(4, 2))


def train(model, store, epochs):
    def loss(keys, offsets, labels):
        return nn.cross_entropy(model(keys, offsets), labels)

    optimizer = nn.optim.Adam(model, lr=nn.optim.schedules.linear(0.1, 20))
    return nn.Trainer(model, loss, optimizer, store=store, progress=False).fit(BATCHES, epochs)


def contents(model, store):
    """Everything that users can read, as arrays by name."""
    found = {name: x for name, x in model.state_dict().items() if not name.endswith("_version")}
    for name, param in model.named_parameters(kind=("weight", "bias")):
        found |= {f"{name}:{key}": array for key, array in param.payload.data.items()}
        found[f"{name}:step"] = np.array(param.payload.step)
    for name in store.tables():
        keys = sorted(store.table(name))
        found[f"{name}:keys"], found[f"{name}:rows"] = np.array(keys), store.table(name).get(keys)
    return found


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    nn.manual_seed(0)
    with storage.Store(folder / "work") as store:
        store.table("ids", 3, dtype=np.float16).put([*IDS, 5], np.arange(15).reshape(5, 3))
        store.commit()
        store.table("ids").delete([5])
        store.table("ids").frozen = True
        nn.Param(np.arange(2.0), name="bare", store=store)
        train(model := model_on(store), store, 1)
        store.snapshot(folder / "store")
        nn.save(model, folder / "model.safetensors", payloads=True)
        np.savez_compressed(folder / "stored.npz", **contents(model, store))
        train(model, store, 2)
        np.savez_compressed(folder / "resumed.npz", **contents(model, store))
    for path in [*(folder / "work").iterdir(), *(folder / "store").iterdir()]:
        if path != folder / "store" / "data.mdb":
            path.unlink()
    (folder / "work").rmdir()
