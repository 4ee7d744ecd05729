"""Released int8 models, models from ONNX and ragged batches give what they gave."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import nn
import storage
from tests.released.layers import first_batch, output, plain
from tests.released.test_released import assert_holds


@pytest.fixture(params=sorted(Path(__file__).parent.glob("layers-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def assert_gives(model, folder, name):
    np.testing.assert_allclose(output(model), np.load(folder / "outputs.npz")[name], atol=1e-5)


def test_the_pickles_load(folder):
    int8, from_onnx, batches = pickle.loads((folder / "all.pickle").read_bytes())
    assert_gives(int8, folder, "int8")
    assert_gives(from_onnx, folder, "onnx")
    assert_holds(first_batch(batches), folder / "batch.npz")


def test_the_int8_weights_load_from_their_checkpoint_and_their_store(folder):
    nn.load(loaded := nn.quantize(plain()), folder / "int8.safetensors")
    assert_gives(loaded, folder, "int8")
    with storage.Store(folder / "store", readonly=True) as store:
        nn.attach(attached := nn.quantize(plain()), store)
        assert_gives(attached, folder, "int8")


def test_the_exported_file_loads(folder):
    assert_gives(nn.onnx.load(folder / "model.onnx"), folder, "onnx")
