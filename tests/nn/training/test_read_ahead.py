"""Reading ahead brings the right pages into memory, and changes no result."""

import os
import resource
import threading

import numpy as np
import pytest

import ag
import nn
import storage
from nn.core.table_param import TableParam
from storage.backend import importing
from storage.engine.open_table import OpenTable
from tests.nn.training.models import assert_same, contents
from tests.nn.training.resumable import train


@pytest.fixture
def announced(monkeypatch):
    """Makes every table seem to be on a slow disk, and lists the keys that are asked for."""
    calls, prefetch = [], TableParam._prefetch
    monkeypatch.setattr(OpenTable, "is_cold", True)

    def note(table, keys):
        calls.append((table.table.name, keys.tolist()))
        prefetch(table, keys)

    monkeypatch.setattr(TableParam, "_prefetch", note)
    return calls


def test_sync_training_gives_the_same_bits_with_any_cache_and_any_reading_ahead(tmp_path, announced):
    outcomes = []
    for cache_bytes, read_ahead in ((1 << 28, 0), (0, 0), (3000, 4), (30_000, 1), (30_000, 100)):
        with storage.Store(path := tmp_path / str(len(outcomes)), cache_bytes=cache_bytes) as store:
            train(store, epochs=1, threads=2, read_ahead=read_ahead)
        with storage.Store(path, readonly=True) as store:
            outcomes.append(contents(store))
        assert len(announced) == 2 * 41 * bool(read_ahead)
        announced.clear()
        assert_same(outcomes[-1], outcomes[0])


def test_only_keys_that_follow_from_the_arguments_are_asked_for(tmp_path, announced):
    with storage.Store(tmp_path) as store:
        a, b, c = (nn.StoredEmbedding(store.table(name, 2)) for name in "abc")
        effects, dense = [], nn.Embedding(1, 2)
        note = ag.numpy_operator(lambda x: effects.append(1) or x)

        def loss(words, ids):
            rows = a(words[:, 1]) + b(ids % 10) + dense(0 * ids)
            return (rows + c(rows.argmax(1)) + c(note(ids))).sum()

        step = ag.compile(loss)
        step.prefetch([["x", "y"], ["z", "w"]], [11, 12])
        step.prefetch([["x", "u"], ["z", "v"]], ids=[13, 14])
        step.prefetch([["x", "u"], ["z", "v"]], ids=[13, 14])
        effects.clear()
        step.prefetch([["x", "u"], ["z", "v"]], ids=[13, 14])
        assert announced[:4] == [("a", ["y", "w"]), ("b", [1, 2]), ("a", ["u", "v"]), ("b", [3, 4])]
        assert not effects and not a.weight.has_grad and not len(a.table)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("read_ahead", [None, 4])
def test_a_stop_leaves_every_untrained_batch_in_its_iterator(tmp_path, announced, mode, read_ahead):
    def batches():
        for k in range(40):
            if k in (2, 9, 11, 20):
                trainer.stop()
            yield (np.array([k]),)

    with storage.Store(tmp_path) as store:
        model, queue = nn.StoredEmbedding(store.table("t", 1, init="zeros")), batches()
        options = {"progress": False, "mode": mode, "read_ahead": read_ahead}
        for trained in (3, 10, 12, 21, 40):
            trainer = nn.Trainer(model, lambda keys: -model(keys).sum(), nn.optim.SGD(model, lr=1), **options)
            trainer.fit(queue if read_ahead else lambda epoch: queue)
            assert len(model.table) == trained
        assert model.table.get(range(40)).ravel().tolist() == [1] * 40 and not announced


def test_by_default_only_fixed_batches_are_read_ahead(tmp_path, announced):
    def depending_on_the_training(epoch):
        for k in range(10):
            assert optimizer.steps == k
            yield (np.array([k]),)

    with storage.Store(tmp_path) as store:
        model = nn.StoredEmbedding(store.table("t", 1))
        optimizer = nn.optim.SGD(model)
        trainer = nn.Trainer(model, lambda keys: model(keys).sum(), optimizer, store=store, progress=False)
        trainer.fit(depending_on_the_training)
        assert not announced
        trainer.fit(nn.Batches(np.arange(10), batch_size=1), 2)
        assert len(announced) == 10


def test_batches_that_were_taken_early_are_trained_before_a_later_error(tmp_path, announced):
    def batches(epoch, keys=np.zeros(1, int)):  # noqa: B008  It fills the same array again.
        for k in range(20):
            keys[:] = k
            yield (keys,)
        raise OSError("the stream broke")

    with storage.Store(tmp_path) as store:
        model = nn.StoredEmbedding(store.table("t", 1, init="zeros"))
        options = {"progress": False, "read_ahead": 4}
        trainer = nn.Trainer(model, lambda keys: -model(keys).sum(), nn.optim.SGD(model, lr=1), **options)
        with pytest.raises(OSError, match="broke"):
            trainer.fit(batches)
        assert model.table.get(range(20)).ravel().tolist() == [1] * 20 and len(announced) == 20


def test_batches_are_not_taken_early_while_the_tables_are_in_memory(tmp_path):
    def batches(epoch):
        for k in range(10):
            assert optimizer.steps == k
            yield (np.arange(100),)

    with storage.Store(tmp_path) as store:
        model = nn.StoredEmbedding(store.table("t", 1))
        optimizer = nn.optim.SGD(model)
        nn.Trainer(model, lambda keys: model(keys).sum(), optimizer, progress=False, read_ahead=4).fit(
            batches
        )


def test_a_step_needs_no_disk_for_rows_that_were_read_ahead(tmp_path, rng):
    def blocks_read(keys):
        before = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock
        step(keys), optimizer.step()
        return (
            resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock - before
        )

    with storage.Store(tmp_path) as store, importing(store, "t", 64, key_type="int") as load:
        load.add(np.arange(100_000), np.ones((100_000, 64), "f4"))
    if hasattr(os, "posix_fadvise"):
        with open(tmp_path / "data.mdb", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with storage.Store(tmp_path) as store:
        model = nn.StoredEmbedding(table := store.table("t"))
        step, optimizer = ag.compile(lambda keys: model(keys).sum()), nn.optim.SGD(model)
        first, second, third = rng.integers(100_000, size=(3, 200))
        blocks_read(first)
        if (unaided := blocks_read(second)) < 100:
            pytest.skip("this file system keeps its files in memory")
        assert table._open_table.is_cold
        table.prefetch(third)
        for thread in threading.enumerate():
            if thread.name == "threadgrad-prefetch":
                thread.join()
        assert blocks_read(third) < unaided / 10
