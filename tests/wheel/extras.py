"""A short use of an extra, which `check` has installed by itself: `python extras.py EXTRA`."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np

import ag
import nn
import storage

X = np.linspace(-1, 1, 32, dtype="f4").reshape(8, 4)


def trained(**options):
    """The history of a model whose output is the loss."""
    nn.manual_seed(0)
    model = nn.Linear(4, 1)
    trainer = nn.Trainer(model, model, nn.optim.Adam(model), progress=False, **options)
    return trainer.fit(nn.Batches(X, batch_size=1), epochs=2)


def plot():
    trained().plot("loss.png")
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def parquet():
    import pyarrow

    with storage.Store("vectors.db") as store:
        store.table("out", 4).put(list("abcdefgh"), X)
        storage.export_vectors(store.table("out"), "vectors.parquet")
        storage.import_vectors(store, "in", "vectors.parquet")
        assert (store.table("in").get(list("abcdefgh")) == X).all()
    assert len(nn.Bags(pyarrow.array([[1, 2], [], [3]]))) == 3


def onnx():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    nn.onnx.export(model, [X], "model.onnx")
    found, expected = (each(ag.Graph().constant(X)).value for each in (nn.onnx.load("model.onnx"), model))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def mpi():
    comm = nn.distributed.world()
    assert comm.size == 2
    np.testing.assert_allclose(trained(comm=comm)["loss"], trained(threads=2)["loss"], atol=1e-5)


def examples():
    """The server alone needs what no other extra brings."""
    command = [sys.executable, "examples/serve.py", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.search(r"running on (http://127\.0\.0\.1:\d+)", line):
                    break
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{address[1]}/v1/embeddings", b'{"input": "a card"}', timeout=60) as answer:
                assert len(json.load(answer)["data"][0]["embedding"]) == 384
        finally:
            server.terminate()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
