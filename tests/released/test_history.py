"""A released store keeps its past: its tags, its history of changes, and its place in a stream."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
import storage
from tests.released.history import ERASED, figures, held, model_on, stream
from tests.released.make import contents
from tests.released.test_released import assert_holds


@pytest.fixture(params=sorted(Path(__file__).parent.glob("history-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.parametrize(("tag", "expected"), [(None, "stored.npz"), ("monday", "tagged.npz")])
def test_the_last_commit_and_the_tagged_one_open_whole(folder, tag, expected):
    with storage.Store(folder / "store", readonly=True, at=tag) as store:
        store.verify()
        assert_holds(held(store), folder / expected)
        assert store.table("codes").dtype == "int8"
        words = store.table("words")
        found = ag.compile(nn.StoredEmbedding(words), training=False, grad=False)(["never seen"])
        assert found.any() and (found == words.get(["<unknown>"])).all()


def test_the_tag_outlasts_further_commits_and_is_rolled_back_to(folder):
    with storage.Store(folder / "store") as store:
        stream(model := model_on(store), store, 20)
        store.roll_back("monday")
        store.verify()
        assert_holds(contents(model, store), folder / "tagged.npz")


def test_the_retired_blobs_go_with_the_tag(folder):
    with storage.Store(folder / "store") as store:
        blobs = store._session.blobs
        retired = {blob for listed in blobs.retired().values() for blob in listed}
        assert retired and retired <= set(blobs.stored())
        store.delete_tag("monday")
        store.table("more", 1)
        store.commit()
        assert not retired & set(blobs.stored())
        store.verify()


def test_the_stream_goes_on_with_its_history(folder):
    with storage.Store(folder / "store") as store:
        assert_holds(figures(stream(model := model_on(store), store, 10)), folder / "figures.npz", 1e-4)
        assert_holds(contents(model, store), folder / "resumed.npz", 1e-4)


@pytest.mark.parametrize("exported_now", [False, True])
def test_the_replica_takes_its_changes_and_loses_the_erased_key(folder, exported_now):
    assert ERASED.encode() not in (folder / "store/data.mdb").read_bytes() + (folder / "changes").read_bytes()
    with storage.Store(folder / "replica") as replica:
        assert ERASED in replica.table("users")
        if exported_now:
            with storage.Store(folder / "store", readonly=True) as store:
                store.export_changes(folder / "changes", replica.stats()["commit"])
        replica.apply_changes(folder / "changes")
        replica.verify()
        expected = np.load(folder / "stored.npz")
        for name in "codes", "users", "words":
            keys = sorted(table := replica.table(name))
            assert keys == expected[f"{name}:keys"].tolist()
            np.testing.assert_array_equal(table.get(keys), expected[f"{name}:rows"])
        nn.attach(model := model_on(replica), replica)
        np.testing.assert_array_equal(model[1].weight.value, expected["1.weight"])
