"""Tags, reading at one, and rolling back."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import nn
from storage import CorruptStoreError, Store, StoreError
from storage.__main__ import main
from storage.backend import importing
from tests.released import make
from tests.storage.helpers import add, assert_no_blob_is_leaked, contents, in_child, make_keys, rows_for
from tests.storage.test_shipping import copy_of, everything, ship


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "db") as store:
        store.table("t", 4).put(range(20_000), rows_for(range(20_000)))
        store.commit()
        yield store


def test_a_tag_keeps_the_last_commit_and_copies_nothing(store):
    table, before = store.table("t"), store.stats()
    table.put(0, np.ones(4))
    with Store(store.path, readonly=True) as reader:
        store.tag("é" * 600)
        assert not reader.refresh() and reader.tags() == store.tags() == ["é" * 600]
    after = store.stats()
    assert after["tags"] == {"é" * 600: before["commit"]} and after["commit"] == before["commit"]
    assert after["uncommitted"] and after["file_bytes"] - before["file_bytes"] < 40_000
    for _ in range(4):
        add(table, range(20_000))
        store.compact()
    with Store(store.path, readonly=True, at="é" * 600) as tagged:
        assert tagged.verify()["rows"] == 20_000 and tagged.stats()["commit"] == before["commit"]
        assert (tagged.table("t").get(range(20_000)) == rows_for(range(20_000))).all()
    assert (table.get(0) == 5).all()
    store.delete_tag("é" * 600)
    assert_no_blob_is_leaked(store)


def test_a_reader_stays_at_its_tag_in_every_copy(store, tmp_path):
    def first_value(reader):
        return reader.table("t").get(1)[0]

    store.tag("live")
    with Store(store.path, readonly=True, at="live") as reader:
        add(store.table("t"), [1])
        store.commit()
        assert not reader.refresh() and in_child(lambda: first_value(reader)) == 8
        reader.snapshot(tmp_path / "copy")
        with pickle.loads(pickle.dumps(reader)) as loaded, Store(tmp_path / "copy") as copy:
            assert (first_value(loaded), first_value(copy), copy.tags()) == (8, 8, [])
        store.delete_tag("live")
        with pytest.raises(StoreError, match="no tag 'live'"):
            reader.refresh()
        assert first_value(reader) == 8
        store.tag("live")
        assert reader.refresh() and first_value(reader) == 9


def test_mistakes_change_nothing(store):
    store.tag("a")
    store.table("t").put(1, np.ones(4))
    with Store(store.path, readonly=True) as reader:
        for call, error, text in [
            (lambda: store.tag("a"), ValueError, "already has a tag"),
            (lambda: store.tag(""), ValueError, "a tag's name"),
            (lambda: store.roll_back(1), TypeError, "a tag's name"),
            (lambda: store.roll_back("b"), KeyError, r"no tag 'b', only \['a'\]"),
            (lambda: store.delete_tag("b"), KeyError, "no tag 'b'"),
            (lambda: Store(store.path, at="a"), ValueError, "readonly=True"),
            (lambda: Store(store.path, readonly=True, at="b"), StoreError, "no tag 'b'"),
            (lambda: reader.tag("b"), StoreError, "read-only"),
            (lambda: reader.roll_back("a"), StoreError, "read-only"),
        ]:
            with pytest.raises(error, match=text):
                call()
    with importing(store, "u", 1, key_type="int") as load:
        load.add([1], [[1]])
        with pytest.raises(StoreError, match="during an import"):
            store.roll_back("a")
    late = nn.Param(np.ones(2), name="late", store=store)
    with pytest.raises(StoreError, match="lacks.*late.*Nothing has moved"):
        store.roll_back("a")
    store.commit()
    assert_no_blob_is_leaked(store)
    assert (store.table("t").get(1) == 1).all() and (late.value == 1).all() and store.tables() == ["t", "u"]


@pytest.mark.parametrize("epochs", [0, 1])
def test_training_after_a_rollback_is_as_if_the_bad_day_had_not_been(tmp_path, epochs):
    def trainer_on(store):
        nn.manual_seed(0)
        nn.attach(model := make.model_on(store), store)
        optimizer = nn.optim.Adam(model, lr=nn.optim.schedules.linear(0.1, 20))
        loss = lambda keys, offsets, labels: nn.cross_entropy(model(keys, offsets), labels)  # noqa: E731
        return model, nn.Trainer(model, loss, optimizer, store=store, progress=False)

    def refuse(*_):
        with pytest.raises(StoreError, match="during a Trainer's run"):
            store.roll_back("good")
        yield from ((flipped, n) for n, flipped in enumerate(bad))

    bad = [(keys, offsets, 1 - labels) for keys, offsets, labels in make.BATCHES]
    with Store(tmp_path / "calm") as calm, Store(tmp_path / "db") as store:
        (expected, undisturbed), (model, trainer) = trainer_on(calm), trainer_on(store)
        losses = undisturbed.fit(make.BATCHES, 3)["loss"]
        if epochs:
            trainer.fit(make.BATCHES, epochs)
        store.commit()
        store.tag("good")
        trainer.fit(make.BATCHES, 2)
        trainer.fit_stream(refuse)
        store.roll_back("good")
        assert not store.stats()["uncommitted"]
        assert trainer.fit(make.BATCHES, 3)["loss"] == losses
        np.testing.assert_equal(make.contents(model, store), make.contents(expected, calm))


def test_tables_come_back_and_go(store):
    store.table("frozen", 1).frozen = True
    store.commit()
    store.tag("a")
    before, thawed = everything(store), store.table("frozen")
    thawed.frozen = False
    store.delete_table("t")
    store.table("t", 2).put("word", [1, 2])
    late = store.table("late", 1)
    store.commit()
    store.tag("b")
    after = everything(store)
    store.roll_back("a")
    assert everything(store) == before | {"commit": after["commit"] + 1} and thawed.frozen
    with pytest.raises(StoreError, match="not in this commit"):
        late.put(1, [1])
    store.roll_back("b")
    assert everything(store) == after | {"commit": after["commit"] + 2}
    assert_no_blob_is_leaked(store)


@pytest.mark.parametrize("kind", ["int", "str"])
def test_replicas_follow_by_the_rows_that_differ(tmp_path, kind):
    with Store(tmp_path / "db") as store:
        table = store.table("t", 4)
        table.put(make_keys(kind, range(20_000)), rows_for(range(20_000)))
        add(table, make_keys(kind, range(20_000)))
        early, late = copy_of(store, tmp_path / "early"), copy_of(store, tmp_path / "late")
        store.tag("good")
        with early, late, Store(store.path, readonly=True) as reader:
            for n in range(3):
                add(table, make_keys(kind, range(n, 100)))
                table.delete(make_keys(kind, [200 + n]))
                table.put(make_keys(kind, [-1 - n]), np.ones((1, 4)))
                ship(store, late)
            store.roll_back("good")
            add(table, make_keys(kind, [500]))
            for copy in (early, late):
                assert ship(store, copy) < 10_000
                assert everything(copy) == everything(store)
            assert reader.refresh() and everything(reader) == everything(store)


def test_rolling_back_gets_rid_of_damage(tmp_path):
    with Store(tmp_path) as store:
        store.table("t", 1).put(1, [1])
        store.commit()
        store.tag("good")
        store.table("t").put(1, [1234.5])
    data = (tmp_path / "data.mdb").read_bytes()
    (tmp_path / "data.mdb").write_bytes(data.replace(np.float32(1234.5).tobytes(), b"junk"))
    with Store(tmp_path) as store:
        with pytest.raises(CorruptStoreError):
            store.verify()
        store.roll_back("good")
        assert store.verify()["rows"] == 1 and contents(store.table("t")) == {1: [1]}


def test_a_store_of_the_first_release_can_be_tagged(tmp_path):
    with Store(shutil.copytree(Path(make.__file__).parent / "format-1/store", tmp_path / "db")) as store:
        before = contents(store.table("words"))
        store.tag("released")
        store.table("words").put(list(before), np.zeros((len(before), 4)))
        store.compact()
        store.roll_back("released")
        assert contents(store.table("words")) == before and store.verify()


def test_the_commands(store, capsys):
    def run(command, *arguments):
        return main([command, str(store.path), *arguments]), capsys.readouterr().out

    store.close()
    assert run("tags", "--add", "good") == (0, "good\tcommit 1\n")
    with Store(store.path) as writer:
        writer.delete_table("t")
        assert run("tags") == (0, "good\tcommit 1\n")
    assert run("rollback", "god") == (1, "")
    assert run("rollback", "good") == (0, "commit 3 equals commit 1\n")
    assert run("tags", "--delete", "good") == (0, "") and "rows: 20,000" in run("verify")[1]
