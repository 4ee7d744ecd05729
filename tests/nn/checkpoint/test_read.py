import io
import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nn
from nn.__main__ import main
from storage.inputs import tensors
from tests.nn.checkpoint import writers as w

W = np.arange(12, dtype=np.float32).reshape(3, 4)
ARRAYS = {
    "a.weight": W,
    "count": np.array(7),
    "double": np.array([0.1, np.inf]),
    "empty": np.zeros((2, 0), np.float32),
    "mask": np.array([True, False]),
    "größe": np.ones(1, np.float32),
}
each_pickle_format = pytest.mark.parametrize("write", w.PICKLE_FORMATS)


@pytest.mark.parametrize("write", w.FORMATS)
def test_format_is_told_by_content(write, tmp_path):
    with nn.read_checkpoint(write(tmp_path / "misleading.safetensors", ARRAYS)) as checkpoint:
        w.assert_same(checkpoint, ARRAYS)
        assert checkpoint.info("a.weight") == ((3, 4), "float32", 48)
        np.testing.assert_array_equal(checkpoint.rows("a.weight", 1, 99), W[1:])
        assert checkpoint.rows("a.weight", 5, 9).shape == (0, 4)
        assert "absent" not in checkpoint and checkpoint.get("absent") is None
    with pytest.raises(nn.CheckpointError, match="closed"):
        checkpoint["count"]


def test_bare_tensors_of_every_type_and_protocol(data):
    paths = sorted(data.glob("checkpoints/gopickle/*.pt"))
    assert len(paths) == 100
    floats = np.array([1.2, -3.4, 5.6, -7.8])
    special = {
        "bool": np.array([True, False, True, False]),
        "uint8": np.array([1, 10, 100, 255], np.uint8),
        "float16": floats.astype(np.float16).astype(np.float32),
        "bfloat16": np.array([1.203125, -3.40625, 5.59375, -7.8125], np.float32),
    }
    for path in paths:
        kind = path.name.split("_")[1]
        expected = (
            special[kind]
            if kind in special
            else np.array(floats if "float" in kind else [1, -2, 3, -4], kind)
        )
        w.assert_same(nn.read_checkpoint(path), {"": expected})


def test_reading_never_imports_torch(data):
    script = (
        "import sys; sys.modules['torch'] = None; import nn; "
        "print(sum(bool(dict(nn.read_checkpoint(path))) for path in sys.argv[1:]))"
    )
    paths = [path for path in data.glob("checkpoints/**/*") if path.suffix in (".pt", ".safetensors")]
    command = [sys.executable, "-c", script, *(path.resolve() for path in paths)]
    output = subprocess.check_output(command, cwd=Path(nn.__file__).parents[1])
    assert int(output) == len(paths) > 120


@each_pickle_format
@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
def test_random_views_agree_with_numpy(write, block_bytes, path, rng, monkeypatch):
    """Transposed, channels-last, sliced, expanded and empty tensors, read whole and in pieces."""
    monkeypatch.setattr(tensors, "BLOCK_BYTES", block_bytes)
    values = rng.normal(size=2 * 3 * 4 * 5).astype(np.float32)
    storage, saved, expected = w.Storage(values), {}, {}
    for number in range(60):
        array = values.reshape(2, 3, 4, 5).transpose(rng.permutation(4))
        array = array[tuple(slice(rng.integers(2), rng.integers(1, 9), rng.integers(1, 3)) for _ in range(4))]
        array = np.broadcast_to(array, (2, *array.shape)) if number % 3 == 0 else array
        offset = (array.ctypes.data - values.ctypes.data) // 4
        saved[str(number)] = w.view(storage, offset, array.shape, tuple(s // 4 for s in array.strides))
        expected[str(number)] = array
    checkpoint = nn.read_checkpoint(write(path, saved))
    w.assert_same(checkpoint, expected)
    assert any(array.size == 0 for array in expected.values())
    for name, array in expected.items():
        np.testing.assert_array_equal(checkpoint.rows(name, 1, 3), array[1:3], strict=True)


@each_pickle_format
def test_tensors_that_share_a_storage_are_independent(write, path):
    shared = w.tensor(W)
    checkpoint = nn.read_checkpoint(write(path, {"a": shared, "b": shared}))
    a, b = checkpoint["a"], checkpoint["b"]
    a[:] = -1
    w.assert_same({"a": checkpoint["a"], "b": b}, {"a": W, "b": W})


@each_pickle_format
@pytest.mark.parametrize("device", ["cuda:1", "mps"])
def test_half_precision_widens_exactly_from_any_device(write, device, path):
    bits = np.arange(2**16, dtype=np.uint16)
    saved = {
        "b": w.tensor(bits, kind="BFloat16", device=device),
        "h": w.tensor(bits, kind="Half", device=device),
    }
    checkpoint = nn.read_checkpoint(write(path, saved))
    np.testing.assert_array_equal(checkpoint["b"].view(np.uint32), bits.astype(np.uint32) * 2**16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(checkpoint["h"], bits.view(np.float16).astype(np.float32), strict=True)
    assert checkpoint.info("b").dtype == "bfloat16"


def test_what_early_versions_of_pytorch_wrote_from_python_2(path):
    """Keys as byte strings, an OrderedDict made from pairs, and a tensor in a view of its storage."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x011U\x03cpuK\x0c(U\x012K\x04K\x08ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x00K\x02K\x04\x86K\x04K\x01\x86tR"
    data = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    w.assert_same(nn.read_checkpoint(w.write_legacy(path, w.Pickled(data, {"1": W}))), {"w": W[1:]})


def test_big_endian_archive(path):
    w.assert_same(nn.read_checkpoint(w.write_zip(path, ARRAYS, order="big")), ARRAYS)


def test_zip_over_4_gib(path):
    """The tensor lies past a hole, which takes no room on disk."""
    content = w.pickled({"far": W})
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", content.data)
        archive.start_dir = file.seek(5 << 30)
        archive.writestr("archive/data/0", W.tobytes())
    assert path.stat().st_size > 5 << 30
    w.assert_same(nn.read_checkpoint(path), {"far": W})


@each_pickle_format
def test_weights_beside_metadata_of_any_type(write, path):
    loop = []
    loop.append(loop)
    saved = {
        "epoch": 3,
        "options": w.Call(
            "argparse.Namespace", state={"lr": 0.1, "out": w.Call("pathlib.PosixPath", ("a",))}
        ),
        "odd": {(1, (2, 3)): {4, 5}, None: b"\xff", 2**80: loop},
        "model": {"fc": {"weight": W}, "more": [W]},
    }
    write(path, saved)
    assert list(nn.read_checkpoint(path)) == ["model.fc.weight", "model.more.0"]
    assert nn.read_checkpoint(path).metadata == {"epoch": 3}
    w.assert_same(nn.read_checkpoint(path, key="model.fc"), {"weight": W})
    w.assert_same(nn.read_checkpoint(path, key="model.fc.weight"), {"": W})
    with pytest.raises(nn.CheckpointError, match="key 'mod'; the candidates are 'model', 'model.fc'"):
        nn.read_checkpoint(path, key="mod")


@each_pickle_format
def test_whole_model_reads_as_its_state_dict(write, path):
    layer = w.module(
        "absent.Layer",
        {"weight": w.Call("torch._utils._rebuild_parameter", (W, True, {})), "bias": None},
        {"mean": W[0], "cache": W[1]},
        _non_persistent_buffers_set={"cache"},
        plain_attribute=W,
    )
    model = w.module("__main__.Net", modules={"first": layer, "again": layer})
    expected = {"first.weight": W, "first.mean": W[0], "again.weight": W, "again.mean": W[0]}
    w.assert_same(nn.read_checkpoint(write(path, model)), expected)


def test_two_tensors_with_one_dotted_name(path):
    with pytest.raises(nn.CheckpointError, match="two tensors have the dotted name 'a.b'"):
        nn.read_checkpoint(w.write_zip(path, {"a.b": W, "a": {"b": W}}))


def test_an_unreadable_tensor_spoils_only_itself(path):
    checkpoint = nn.read_checkpoint(
        w.write_zip(path, {"s": w.Call("torch._utils._rebuild_sparse_tensor"), "w": W})
    )
    np.testing.assert_array_equal(checkpoint["w"], W)
    with pytest.raises(nn.CheckpointError, match="tensor 's': sparse.*to_dense"):
        checkpoint["s"]


@pytest.mark.parametrize("write", [w.write_safetensors, w.write_zip, w.write_legacy])
def test_shards_by_folder(write, tmp_path):
    w.write_shards(tmp_path / "weights.index.json", ARRAYS, write)
    w.assert_same(nn.read_checkpoint(tmp_path), ARRAYS)
    (tmp_path / "part-1").unlink()
    with pytest.raises(nn.CheckpointError, match="shard 'part-1': it cannot be opened"):
        nn.read_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_as_windows_saves_it(encoding, path):
    text = w.write_shards(path, ARRAYS).read_text()
    path.write_text("\n" + text, encoding, newline="\r\n")
    w.assert_same(nn.read_checkpoint(path), ARRAYS)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("../part-0", "inside the index's folder"),
        ("/part-0", "inside the index's folder"),
        ("..\\part-0", "inside the index's folder"),
        ("checkpoint", "not a safetensors or PyTorch"),
        ("part-1", "puts 'a.weight' in 'part-1', which does not have it"),
        ("a\0b", "cannot be opened"),
    ],
)
def test_wrong_index(place, message, path):
    w.write_shards(path, ARRAYS).write_text(json.dumps({"weight_map": {"a.weight": place}}))
    with pytest.raises(nn.CheckpointError, match=message):
        nn.read_checkpoint(path)


def test_folder_with_none_or_several(tmp_path):
    with pytest.raises(nn.CheckpointError, match="no checkpoint"):
        nn.read_checkpoint(tmp_path)
    w.write_zip(tmp_path / "a.pt", W), w.write_zip(tmp_path / "b.pt", W)
    with pytest.raises(nn.CheckpointError, match="name one of 'a.pt', 'b.pt'"):
        nn.read_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="c.pt"):
        nn.read_checkpoint(tmp_path / "c.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"\x80\x04N.", "plain pickle"),
        (b'{"hidden_size": 384}', "weight_map"),
        (b"hello", "begins with b'hello'"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, message, path):
    path.write_bytes(content)
    with pytest.raises(nn.CheckpointError, match=f"checkpoint: .*{message}"):
        nn.read_checkpoint(path)


def test_a_replaced_file_stays_readable_and_an_overwritten_one_is_an_error(path, tmp_path):
    checkpoint = nn.read_checkpoint(w.write_zip(path, {"w": W}))
    os.replace(w.write_zip(tmp_path / "new", {"w": -W}), path)
    np.testing.assert_array_equal(checkpoint["w"], W)
    checkpoint = nn.read_checkpoint(path)
    w.write_zip(path, {"longer": W})
    with pytest.raises(nn.CheckpointError, match="overwritten"):
        checkpoint["w"]


@pytest.mark.parametrize("write", [w.write_zip, w.write_deflated])
def test_threads_share_a_checkpoint(write, path, rng, jumpy_threads):
    arrays = {str(number): rng.normal(size=3000) for number in range(8)}
    checkpoint, names = nn.read_checkpoint(write(path, arrays)), list(arrays) * 20
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda name: np.array_equal(checkpoint[name], arrays[name]), names))


def test_inspect(path, capsys):
    w.write_zip(
        path, {"model": {"w": W, "\x1b[2J": np.zeros(512, np.float16)}, "epoch": 3, "f": w.Call("a.b")}
    )
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "name           shape   dtype       size",
        "model.w        (3, 4)  float32     48 B",
        r"model.\x1b[2J  (512,)  float16  1.0 KiB",
        "",
        "PyTorch zip: 2 tensors, 524 elements, 1.0 KiB",
        "keys: 'model'",
        "metadata: epoch = 3",
        "named in the pickle, never imported or called: 'a.b'",
    ]
    assert main(["inspect", str(path), "--key", "net"]) == 1
    assert "the candidates are 'model'" in capsys.readouterr().err


def test_inspect_on_an_ascii_terminal(path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["inspect", str(w.write_zip(path, ARRAYS))]) == 0
    assert rb"gr\xf6\xdfe" in sys.stdout.buffer.getvalue()
