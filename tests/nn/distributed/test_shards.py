"""What needs no MPI: owners, finding the last whole commit, merging and splitting."""

import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

import nn
import storage
from nn import distributed
from nn.distributed import cores, keys
from nn.distributed.__main__ import main
from nn.distributed.checkpoints import Stamp, last_whole_commit
from tests.nn.training.models import Classifier, assert_same, contents, linear, texts
from tests.released import shards
from tests.released.test_released import assert_holds


@pytest.mark.parametrize(
    "given", [np.arange(6000) << 20, [f"w{k}" for k in range(5996)] + ["", "\0", "é", "\udc80"]]
)
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_keys_are_spread_evenly(given, ranks):
    assert np.bincount(keys.owners(given, ranks)) == pytest.approx([6000 / ranks] * ranks, rel=0.15)


def test_owners_follow_the_documented_hash():
    def owner(key):
        x = key % 2**64 if isinstance(key, int) else zlib.crc32(key.encode())
        x = (x ^ x >> 33) * 0xFF51AFD7ED558CCD % 2**64
        x = (x ^ x >> 33) * 0xC4CEB9FE1A85EC53 % 2**64
        return (x >> 32) * 1000 >> 32

    assert keys.owners(np.array([0, 1, -5, 2**62]), 1000).tolist() == list(map(owner, [0, 1, -5, 2**62]))
    assert keys.owners(["", "a", "naïve"], 1000).tolist() == list(map(owner, ["", "a", "naïve"]))


def stamps(*commits):
    return [pair and Stamp(rank, len(commits), pair[-1], pair[:-1]) for rank, pair in enumerate(commits)]


@pytest.mark.parametrize(
    ("commits", "whole"),
    [
        (["ab", "ab"], "b"),
        (["bc", "ab", "bc"], "b"),
        (["ab", "bc"], "b"),
        ([None, None], ""),
        (["a", None], ""),
    ],
)
def test_the_last_whole_commit_is_found(tmp_path, commits, whole):
    assert last_whole_commit(tmp_path, stamps(*commits)) == whole


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (stamps("ab", None), "shard-1 is missing"),
        (stamps("ab", "cd"), "share no commit"),
        ([*stamps("ab", "ab"), None], "for 2 ranks, but there are 3"),
        (stamps("ab", "ab")[::-1], "rank 0 finds the shard of rank 1"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, found, message):
    with pytest.raises(storage.StoreError, match=message):
        last_whole_commit(tmp_path, found)


def train(path, epochs):
    with storage.Store(path) as store:
        model = Classifier(store)
        trainer = nn.Trainer(model, model.loss, nn.optim.Adam(model), store=store, progress=False)
        trainer.fit(texts(64), epochs)
    with storage.Store(path, readonly=True) as store:
        return contents(store)


def test_splitting_and_merging_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("one", 1)
    for command in ("split one three --ranks 3", "split three two --ranks 2", "merge two again"):
        assert main(command.split()) == 0
    assert_same(train("again", 2), train("one", 2))  # which also needs the sightings and the run's position
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "one", "three", "two"]


@pytest.mark.parametrize("name", shards.MODELS)
def test_released_shards_merge_and_split_whole(tmp_path, name):
    shutil.copytree(shards.FOLDER / name, tmp_path / "two")
    distributed.split(tmp_path / "two", tmp_path / "three", 3)
    for folder in ("two", "three"):
        assert_holds(shards.merged(tmp_path / folder), tmp_path / "two" / "stored.npz")


def test_a_shard_holds_only_its_rows_of_a_split_layer(tmp_path):
    shutil.copytree(shards.FOLDER / "shards-2", tmp_path / "two")
    distributed.split(tmp_path / "two", tmp_path / "three", 3)
    expected = np.load(tmp_path / "two" / "stored.npz")["2.weight:exp_avg"]
    with storage.Store(tmp_path / "three" / "shard-1") as store:
        found = store._session.records.read("model.2.weight").arrays["state.exp_avg"]
        np.testing.assert_array_equal(found, expected[1:3])
        with pytest.raises(ValueError, match=r"a SplitLinear's share of float32\[5, 4\] there"):
            nn.Param(found, name="model.2.weight", store=store)
    for rank in range(3):
        with storage.Store(tmp_path / "three" / f"shard-{rank}") as store:
            store.snapshot(tmp_path / "serving" / f"shard-{rank}", state=False)
    distributed.merge(tmp_path / "serving", tmp_path / "one")
    with storage.Store(tmp_path / "one") as store:
        assert store._session.records.read("model.2.weight").arrays["value"].shape == (5, 4)


@pytest.mark.parametrize(
    ("allowed", "shares"),
    [([range(8)] * 3, [2, 2, 2]), ([range(2)] * 3, [1, 1, 1]), ([range(6), range(6), [6, 7]], [3, 3, 2])],
)
def test_ranks_share_the_cores_that_they_may_use(allowed, shares):
    on_machine = list(map(set, allowed))
    assert [cores.share_of_cores(own, on_machine) for own in on_machine] == shares


def test_merging_takes_each_row_from_its_owner(tmp_path):
    storage.Store(tmp_path / "empty").close()
    distributed.split(tmp_path / "empty", tmp_path / "shards", 3)
    for rank in range(3):
        with storage.Store(tmp_path / "shards" / f"shard-{rank}") as store:
            store.table("t", 1).put(range(50), np.full((50, 1), rank))
            store.table("none", 2)
    distributed.merge(tmp_path / "shards", tmp_path / "one")
    with storage.Store(tmp_path / "one") as store:
        assert store.tables() == ["none", "t"]
        assert store.table("t").get(range(50))[:, 0].tolist() == keys.owners(np.arange(50), 3).tolist()


def test_bad_commands_say_why_and_leave_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    storage.Store("one").close()
    distributed.split("one", "two", 2)
    distributed.split("one", "short", 2)
    shutil.rmtree("short/shard-1")
    for command, message in [
        ("merge nowhere new", "holds no shard-0"),
        ("merge short new", "shard-1 is missing"),
        ("merge two/shard-0 new", "is one shard"),
        ("merge two one", "is in use"),
        ("split one new --ranks 0", "from 1 to 4096, got 0"),
    ]:
        assert main(command.split()) == 1 and message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "short", "two"]
    with storage.Store("two/shard-0") as store, pytest.raises(ValueError, match="one shard of several"):
        model, loss = linear()
        nn.Trainer(model, loss, nn.optim.SGD(model, lr=1), store=store)


def test_without_mpi4py_the_library_imports_and_says_what_is_missing():
    program = "import sys; sys.modules['mpi4py'] = None; import nn.distributed; nn.distributed.world()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("ImportError: training on MPI needs mpi4py")
