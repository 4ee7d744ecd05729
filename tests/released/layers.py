"""Keeps an int8 model, a model from ONNX, and ragged batches: `python -m tests.released.layers layers-N`."""

import pickle
import sys
from pathlib import Path

import numpy as np

import ag
import nn
import storage

X = np.linspace(-1, 1, 64, dtype="f4").reshape(2, 4, 8)


def plain():
    return nn.Sequential(nn.Linear(8, 4), nn.TransformerEncoderLayer(4, 2, 8))


def output(model):
    return model(ag.Graph(training=False).constant(X)).value


def first_batch(batches):
    return {f"column {k}": np.asarray(column) for k, column in enumerate(next(iter(batches)))}


if __name__ == "__main__":
    (folder := Path(__file__).parent / sys.argv[1]).mkdir()
    nn.manual_seed(0)
    nn.onnx.export(model := plain(), [X], folder / "model.onnx")
    from_onnx = nn.onnx.load(folder / "model.onnx")
    nn.save(int8 := nn.quantize(model), folder / "int8.safetensors")
    keys = [[1, 2], [], [3]]
    columns = nn.Bags(keys, weights=[[0.5, 2], [], [1]]), nn.Padded(keys, value=-1)
    batches = nn.Batches(*columns, batch_size=2, group_by_length=True)
    (folder / "all.pickle").write_bytes(pickle.dumps((int8, from_onnx, batches)))
    np.savez_compressed(folder / "outputs.npz", int8=output(int8), onnx=output(from_onnx))
    np.savez_compressed(folder / "batch.npz", **first_batch(batches))
    with storage.Store(folder / "store") as store:
        nn.attach(int8, store)
    (folder / "store" / "lock.mdb").unlink()
