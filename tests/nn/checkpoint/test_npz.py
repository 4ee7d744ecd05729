import io
import zipfile

import numpy as np
import pytest

import nn


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_read_as_numpy_reads_them(tmp_path, rng, save):
    values = rng.normal(size=(2, 3, 4))
    arrays = {
        **{code: values.astype(code) for code in ("<f2", ">f8", "i1", "?", "c16")},
        "by columns": np.asfortranarray(values),
        "a.scalar": np.int64(7),
        "empty": values[:0],
        "words": np.array(["a", "café"], ">U7"),
    }
    save(tmp_path / "w.npz", **arrays, pickled=np.array({}))
    with nn.read_checkpoint(tmp_path) as checkpoint:
        for name, array in arrays.items():
            np.testing.assert_array_equal(checkpoint[name], array)
        with pytest.raises(nn.CheckpointError, match="object tensors cannot be read"):
            checkpoint["pickled"]


def test_a_bare_array_has_the_empty_name(tmp_path):
    np.save(tmp_path / "w.npy", np.eye(2, 3, order="F"))
    assert nn.read_checkpoint(tmp_path / "w.npy")[""].tolist() == [[1, 0, 0], [0, 1, 0]]


def test_a_model_loads(tmp_path):
    np.savez(tmp_path / "w.npz", weight=[[1.0, 2.0]], bias=[3.0])
    nn.load(model := nn.Linear(2, 1), tmp_path / "w.npz")
    assert {name: value.tolist() for name, value in model.state_dict().items()} == {
        "weight": [[1, 2]],
        "bias": [3],
    }


def test_a_shape_beyond_the_data_is_refused_before_it_is_allocated(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("weight.npy", buffer.getvalue())
    with pytest.raises(nn.CheckpointError, match="array 'weight'.*but 0 are stored"):
        nn.read_checkpoint(tmp_path / "w.npz")
