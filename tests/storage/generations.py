"""A training run whose content is known at each commit, for the tests of kills and power cuts.

Each commit is one generation, in which two tables, a dense Param and the optimizer's state for all three move together.
The state is a momentum that never decays, so a wrong state shows in the value after the next step.
Every fourth generation is tagged, spoilt by a bad commit, and rolled back to.
"""

import os
import struct

import numpy as np

import ag
import nn
from storage import Store
from storage.backend import importing
from tests.storage.helpers import make_keys, use_small_blocks

ROWS, DIM, IMPORTED_ROWS = 1500, 4, 300
KINDS = ("int", "str")
CACHE_BYTES = 20_000
BAD, SPOILT = -1, np.arange(0, ROWS, 9)  # The generation of a bad commit, and the rows that it trains.
REPORT = struct.Struct("q")  # The generation of a commit that has returned.


def use_small_sizes(monkeypatch):
    """Makes a commit span many blobs and several transactions."""
    use_small_blocks(monkeypatch, 4096)
    monkeypatch.setattr("storage.format.account.TRANSACTION_BYTES", 30_000)
    monkeypatch.setattr("storage.engine.copying.BUFFER_BYTES", 10_000)


def changes_of(generation):
    """The rows of each step, and those that are deleted afterwards."""
    rng = np.random.default_rng(generation)
    return [rng.choice(ROWS, 220, replace=False) for _ in range(2)], rng.choice(ROWS, 20, replace=False)


class Model(nn.Module):
    def __init__(self):
        self.dense = nn.Param(np.zeros(2000, np.float32))
        self.generation = nn.Param(np.zeros(()), requires_grad=False)


class Run:
    """Trains the store on from its last commit."""

    def __init__(self, store):
        self.store, self.model = store, Model()
        self.model.embeddings = [nn.StoredEmbedding(store.table(kind, DIM, init="zeros")) for kind in KINDS]
        nn.attach(self.model, store)
        self.optimizer = nn.optim.SGD(self.model, lr=1, momentum=1)
        if self.generation == BAD:
            store.roll_back("good")

    @property
    def generation(self):
        return int(self.model.generation.item())

    def step(self, numbers):
        g = ag.Graph()
        loss = (g.constant(np.float32(-1)) * self.model.dense).sum()
        for kind, embedding in zip(KINDS, self.model.embeddings, strict=True):
            loss = loss - embedding(g.constant(make_keys(kind, numbers))).sum()
        g.backward(loss)
        self.optimizer.step()

    def have_a_bad_day(self):
        if not self.store.tags():
            self.store.tag("good")
        self.step(SPOILT)
        self.model.generation.replace_value(np.float64(BAD))
        self.store.commit()
        self.store.roll_back("good")

    def next_generation(self):
        """Its commit is a plain one, a compaction or an import."""
        generation = self.generation + 1
        if generation % 4 == 3:
            self.have_a_bad_day()
        elif generation % 4 == 1 and self.store.tags():
            self.store.delete_tag("good")
        steps, deleted = changes_of(generation)
        for numbers in steps:
            self.step(numbers)
        for kind in KINDS:
            self.store.table(kind).delete(make_keys(kind, deleted))
        self.model.generation.replace_value(np.float64(generation))
        # A shard keeps its previous commit. The tag makes a compaction work in place.
        self.store._session.records.keep_previous = generation % 4 == 0
        if generation % 7 == 0:
            with importing(self.store, "imported", DIM, key_type="int", replace=True) as load:
                load.add(range(IMPORTED_ROWS), np.full((IMPORTED_ROWS, DIM), generation))
        elif generation % 5 in (0, 4) and generation % 3:
            self.store.compact(erase=not self.store.tags())
        else:
            self.store.commit()


def train(path, generations, report=None):
    """Writes a `REPORT` to that descriptor after each commit."""
    with Store(path, cache_bytes=CACHE_BYTES) as store:
        run = Run(store)
        for _ in range(generations):
            run.next_generation()
            if report is not None:
                os.write(report, REPORT.pack(run.generation))
        return store.stats()


def stored_value(store, name):
    return store._session.records.read(f"model.{name}").arrays["value"]


def generation_of(store):
    return int(stored_value(store, "generation").item())


def assert_holds(store, generation, values):
    store.verify()
    assert store.tables() == ["imported"] * (generation >= 7) + list(KINDS)
    assert (stored_value(store, "dense") == values[ROWS]).all()
    for kind in KINDS:
        table = store.table(kind)
        assert len(table) == np.count_nonzero(values[:ROWS])
        assert (table.get(make_keys(kind, range(ROWS)), default=0) == values[:ROWS, None]).all()
    if generation >= 7:
        assert (store.table("imported").get(range(IMPORTED_ROWS)) == generation // 7 * 7).all()


class Expected:
    """What the store holds, by NumPy. The last entry of each array stands for the dense Param."""

    def __init__(self):
        self.generation = 0
        self.values, self.momenta = np.zeros((2, ROWS + 1), np.float32)

    def step(self, numbers):
        moved = np.append(numbers, ROWS)
        self.momenta[moved] += 1
        self.values[moved] += self.momenta[moved]

    def advance_to(self, generation):
        while self.generation < generation:
            self.generation += 1
            steps, deleted = changes_of(self.generation)
            for numbers in steps:
                self.step(numbers)
            self.values[deleted] = self.momenta[deleted] = 0
            if self.generation % 4 == 2:
                self.tagged = self.values.copy()

    def check(self, path, generations):
        """The store is sound, and holds exactly one of these generations. This moves on to that one."""
        with Store(path, readonly=True) as store:
            generation = generation_of(store)
            if store.tags():
                with Store(path, readonly=True, at="good") as tagged:
                    good = generation_of(tagged)
                    self.advance_to(good)
                    assert_holds(tagged, good, self.tagged)
            if generation == BAD:
                assert good in generations
                values, moved = self.values.copy(), np.append(SPOILT, ROWS)
                values[moved] += self.momenta[moved] + 1
                assert_holds(store, good, values)
            else:
                assert generation in generations and (store.tags() or generation % 4 != 3)
                self.advance_to(generation)
                assert_holds(store, generation, self.values)

    def check_one_more_commit(self, path):
        """Its step moves every row, and so shows the state of each."""
        with Store(path) as store:
            Run(store).step(np.arange(ROWS))
        self.step(np.arange(ROWS))
        self.check(path, [self.generation])


def load_kernels(path):
    """Does everything once, so that a forked child starts at full speed."""
    train(path, 7)
    expected = Expected()
    expected.check(path, [7])
    expected.check_one_more_commit(path)
