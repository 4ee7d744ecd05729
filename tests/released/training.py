"""Keeps a run that was stopped in mid-epoch, and a pickled Trainer: `python tests/released/training.py FOLDER`."""

import pickle
import sys
from pathlib import Path

import numpy as np

import nn
import storage

X = np.linspace(-1, 1, 32, dtype="f4").reshape(8, 4)
BATCHES = nn.Batches(X, batch_size=1)


def trainer_for(store):
    """The model's output is the loss."""
    model = nn.Linear(4, 1)
    nn.load(model, {"weight": X[:1], "bias": X[0, :1]})
    return nn.Trainer(model, model, nn.optim.Adam(model, lr=0.1), store=store, progress=False)


def log(end):
    return lambda cursor: ((X[k : k + 1], k + 1) for k in range(cursor or 0, end))


def begin(trainer):
    trainer.fit_stream(log(3))
    trainer.fit(BATCHES, 2, callbacks=[lambda history: trainer.stop()], report_every=6)
    return trainer


def finish(trainer):
    return trainer.fit(BATCHES, 2)["loss"] + trainer.fit_stream(log(8))["loss"]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    (folder / "trainer.pickle").write_bytes(pickle.dumps(begin(trainer_for(None)), 0))
    with storage.Store(folder / "store") as store:
        begin(trainer_for(store))
    (folder / "store" / "lock.mdb").unlink()
