import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file

import ag
import nn
from tests.nn.checkpoint import writers as w
from tests.nn.checkpoint.models import Net, copied, mlp, refused, tied
from tests.nn.checkpoint.test_damaged import mutated


def test_round_trip(path):
    def make(value):
        scalar, empty = nn.Param(np.float64(value)), nn.Param(np.zeros((0, 2)))
        return Net(net=mlp(), count=nn.Buffer(value), scalar=scalar, empty=empty)

    model, other = make(1), make(2)
    nn.save(model, path, metadata={"note": "größe"})
    w.assert_same(load_file(path), model.state_dict())
    assert nn.read_checkpoint(path).metadata["note"] == "größe"
    nn.load(other, path)
    w.assert_same(other.state_dict(), model.state_dict())


def test_a_tied_weight_is_saved_once_and_loads_under_either_name(path):
    model = tied()
    nn.save(model, path)
    assert list(load_file(path)) == ["words.weight"]
    apart = Net(words=nn.Embedding(5, 3), out=nn.Linear(3, 5, bias=False))
    for other in (tied(), apart, Net(out=nn.Linear(3, 5, bias=False)), Net(words=nn.Embedding(5, 3))):
        nn.load(other, path)
        assert all(np.array_equal(value, model.out.weight.value) for value in other.state_dict().values())


def test_a_part_of_a_file_keeps_its_ties_and_payloads(path):
    model, other = tied(), nn.Linear(3, 5, bias=False)
    model.out.weight.set_payload(nn.Payload("sgd", 2, {"velocity": np.ones((5, 3), np.float32)}))
    nn.save(Net(inner=Net(model=model)), path, payloads=True)
    nn.load(other, nn.read_checkpoint(path, key="inner"), key="model.out")
    w.assert_same(other.state_dict(), model.out.state_dict())
    assert other.weight.payload.step == 2


def test_half_precision_leaves_what_it_would_spoil(path):
    norm = nn.BatchNorm1d(2)
    norm.running_var.replace_value([1e-9, 1.0])
    model = Net(norm=norm, usual=nn.Param([0.1, 1e-9]), large=nn.Param([1e6, 1.0]), small=nn.Param([1e-9]))
    nn.save(model, path, half=True)
    saved = load_file(path)
    assert {name for name in saved if saved[name].dtype == np.float16} == {
        "usual",
        "norm.weight",
        "norm.bias",
    }
    nn.load(model, path)
    assert norm.running_var.value[0] == np.float32(1e-9)
    np.testing.assert_array_equal(model.usual.value, np.float16([0.1, 0]))


def test_training_resumes_exactly_with_payloads(path):
    def train(model, steps):
        optimizer = nn.optim.Adam(model, lr=0.1)
        for step in steps:
            g = ag.Graph()
            y = model.out(model.words(g.constant([step % 5, 1])))
            g.backward((y * y).sum())
            optimizer.step()
        return copied(model)

    model, resumed, restarted = (Net(words=nn.Embedding(5, 3), out=nn.Linear(3, 2)) for _ in range(3))
    train(model, range(3))
    nn.save(model, path, payloads=True)
    nn.load(resumed, path)
    nn.load(restarted, path, payloads=False)
    assert restarted.out.weight.payload is None and resumed.out.weight.payload.step == 3
    w.assert_same(train(resumed, range(3, 9)), train(model, range(3, 9)))
    nn.save(model, path)
    assert sorted(load_file(path)) == sorted(model.state_dict())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    resource = pytest.importorskip("resource")
    nn.save(mlp(), path)
    before, large, limits = (
        path.read_bytes(),
        nn.Linear(1000, 1000),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    large.state_dict()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot save .*checkpoint"):
            nn.save(large, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_the_data_is_synced_before_it_takes_the_name(path, monkeypatch):
    existed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: existed.append(path.exists()))
    nn.save(mlp(), path)
    assert existed == [False, True]  # the file, and then its folder


def test_permissions_and_links_are_kept(path, tmp_path):
    (tmp_path / "usual").touch()
    nn.save(mlp(), path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    (tmp_path / "latest").symlink_to(path)
    nn.save(nn.Linear(1, 1), tmp_path / "latest")
    assert path.stat().st_mode & 0o777 == 0o640 and len(load_file(path)) == 2


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder .*absent does not exist"):
        nn.save(mlp(), tmp_path / "absent" / "model")
    with pytest.raises(OSError, match="not a regular file"):
        nn.save(mlp(), tmp_path)
    with pytest.raises(TypeError, match="metadata maps str to str, got 'epoch': 3"):
        nn.save(mlp(), tmp_path / "model", metadata={"epoch": 3})
    with pytest.raises(TypeError, match="must be an nn.Module, got dict"):
        nn.save(mlp().state_dict(), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_newer_format_is_named(path):
    model = mlp()
    w.write_safetensors(path, model.state_dict(), {"threadgrad": json.dumps({"version": 2})})
    with refused(model, "format version 2.*upgrade"):
        nn.load(model, path)


def test_a_mutated_file_loads_whole_or_not_at_all(path, rng):
    model = Net(tied=tied(), net=mlp())
    model.net.head.bias.set_payload(nn.Payload("adam", 3, {"m": np.ones(2, np.float32)}))
    nn.save(model, path, payloads=True)
    data, errors = path.read_bytes(), 0
    for _ in range(300):
        path.write_bytes(mutated(data, rng))
        model.map_parameters(np.zeros_like)
        try:
            nn.load(model, path)
        except nn.CheckpointError:
            errors += 1
            assert not any(value.any() for value in model.state_dict().values())
        else:
            assert all(value.view(np.uint8).any() for value in model.state_dict().values())
    assert 100 < errors < 300
