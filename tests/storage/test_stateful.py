"""Any sequence of operations agrees with a dict, with a tiny cache and hashes that collide."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from storage import Store
from storage.format import keys as key_forms
from storage.format.index import index_entries
from storage.format.layout import PLACE_BITS
from tests.storage.helpers import add, assert_no_blob_is_leaked, contents, fetch, read_state, use_small_blocks

COUNT, EXAMPLES = 120, int(os.environ.get("THREADGRAD_SEQUENCES", 25))
some_numbers = st.one_of(
    st.lists(st.integers(0, COUNT - 1), min_size=1, max_size=8),
    st.builds(lambda start, step: list(range(start, COUNT, step)), st.integers(0, 60), st.integers(1, 5)),
)


def unmix(mixed):
    """The integer key that has a given hash."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        mixed ^= mixed >> shift ^ mixed >> 2 * shift
        mixed = mixed * pow(factor, -1, 2**64) % 2**64
    return mixed - (mixed >> 63 << 64)


# Four hashes in the index, the lowest and highest among them, and one bucket in the cache.
INTEGERS = [unmix([0, 5, 1 << 29, (1 << 30) - 1][n % 4] << 34 | n << 20) for n in range(COUNT)]
WORDS = ["é" * (n % 7) + str(n) * (n > 0) for n in range(COUNT)]


def test_the_integer_keys_collide():
    entries = np.zeros(COUNT, np.int64)
    index_entries.call(np.array(INTEGERS), entries)
    assert len(set(INTEGERS)) == COUNT and len(set(entries >> PLACE_BITS)) == 4


def rows_of(model):
    return {key: [value] * 3 for key, (value, _) in model.items()}


class Machine(RuleBasedStateMachine):
    """The model maps a key to its row's value and its number of steps."""

    @initialize(keys=st.sampled_from([INTEGERS, WORDS]), cache_bytes=st.sampled_from([1500, 6000, 100_000]))
    def start(self, keys, cache_bytes):
        self.keys, self.cache_bytes, self.path = keys, cache_bytes, Path(tempfile.mkdtemp())
        self.model, self.committed, self.previous, self.value = {}, {}, None, 0
        self.tags, self.readers = {}, {}
        self.open()
        self.store.commit()
        self.store.snapshot(self.path / "replica")

    def open(self):
        self.store = Store(self.path / "db", cache_bytes=self.cache_bytes)
        self.table = self.store.table("t", 3, init="zeros")

    def teardown(self):
        if hasattr(self, "store"):
            for store in (self.store, *(reader for reader, _ in self.readers.values())):
                store.close()
            shutil.rmtree(self.path)

    def pick(self, numbers):
        return [self.keys[number] for number in numbers]

    @rule(numbers=some_numbers)
    def put(self, numbers):
        values = range(self.value, self.value + len(numbers))
        self.value += len(numbers)
        self.table.put(self.pick(numbers), np.outer(values, np.ones(3)))
        self.model.update((key, (value, 0)) for key, value in zip(self.pick(numbers), values, strict=True))

    @rule(numbers=some_numbers)
    def delete(self, numbers):
        removed = [self.model.pop(key) for key in self.pick(numbers) if key in self.model]
        assert self.table.delete(self.pick(numbers)) == len(removed)

    @rule(numbers=some_numbers, create=st.booleans())
    def update(self, numbers, create):
        keys = self.pick(set(numbers))
        fetch(self.table, self.table._open_table.as_keys(keys), create)
        add(self.table, keys)
        for key in keys:
            if create or key in self.model:
                value, steps = self.model.get(key, (0, 0))
                self.model[key] = (value + 1, steps + 1)

    @rule()
    def clear_state(self):
        self.table._open_table.clear_state()
        self.model = {key: (value, 0) for key, (value, _) in self.model.items()}

    @rule(keep=st.booleans())
    def commit(self, keep):
        self.store._session.records.keep_previous = keep
        self.store.commit()
        assert_no_blob_is_leaked(self.store)
        self.previous, self.committed = self.committed if keep else None, dict(self.model)
        assert self.store.verify()["rows"] == len(self.model)
        self.store._session.records.keep_previous = False

    @rule()
    def undo_commit(self):
        if self.previous is not None:
            self.store._session.records.undo_commit()
            assert_no_blob_is_leaked(self.store)
            self.model, self.committed, self.previous = dict(self.previous), self.previous, None
            shutil.rmtree(self.path / "replica")  # It may have the commit that is gone.
            self.store.snapshot(self.path / "replica")

    @rule(name=st.sampled_from("ab"))
    def tag_or_delete_tag(self, name):
        if name in self.tags:
            with Store(self.store.path, readonly=True, at=name) as reader:
                assert contents(reader.table("t")) == rows_of(self.tags.pop(name)) and reader.verify()
            self.store.delete_tag(name)
        else:
            self.store.tag(name)
            self.tags[name] = dict(self.committed)

    @rule(name=st.sampled_from("ab"))
    def roll_back(self, name):
        if name in self.tags:
            self.store.roll_back(name)
            assert_no_blob_is_leaked(self.store)
            self.model, self.committed, self.previous = dict(self.tags[name]), dict(self.tags[name]), None

    @rule(name=st.sampled_from("ab"))
    def open_or_close_reader(self, name):
        """It reads nothing until its end, whatever has happened meanwhile, also to the tag that it is at."""
        if name in self.readers:
            reader, model = self.readers.pop(name)
            with reader:
                assert contents(reader.table("t")) == rows_of(model) and reader.verify()
        else:
            reader = Store(self.store.path, readonly=True, at=name if name in self.tags else None)
            self.readers[name] = reader, self.tags.get(name, self.committed)

    @rule()
    def ship(self):
        self.commit(keep=False)
        with Store(self.path / "replica") as replica:
            self.store.export_changes(self.path / "changes", replica.stats()["commit"])
            replica.apply_changes(self.path / "changes")
            assert contents(replica.table("t")) == rows_of(self.model)

    @rule(discard=st.booleans())
    def reopen(self, discard):
        self.store.__exit__(KeyError if discard else None, None, None)
        self.open()
        if discard:
            self.model = dict(self.committed)
        else:
            self.committed, self.previous = dict(self.model), None

    @rule()
    def compact(self, erase=True):
        self.store.compact(erase=erase and not (self.tags or self.readers))
        self.committed, self.previous = dict(self.model), None

    @rule()
    def compact_beside_a_reader(self):
        with Store(self.store.path, readonly=True) as reader:
            before = rows_of(self.committed)
            self.compact(erase=False)
            assert contents(reader.table("t")) == before

    @invariant()
    def agrees(self):
        values, steps = zip(*(self.model.get(key, (-1, 0)) for key in self.keys), strict=True)
        assert self.table.get(self.keys, default=-1).tolist() == [[value] * 3 for value in values]
        state = read_state(self.table, self.keys).get("steps", np.zeros(COUNT))
        assert tuple(state.ravel()) == steps
        assert contents(self.table) == rows_of(self.model) and self.store.tags() == sorted(self.tags)


@pytest.mark.parametrize("block_bytes", [256, 2048])
def test_a_table_agrees_with_a_dict(monkeypatch, block_bytes):
    def weak_hash(data, spans, tags):
        tags[:] = spans[:, 1] % 3

    use_small_blocks(monkeypatch, block_bytes)
    monkeypatch.setattr("storage.format.directory.CHUNK_BYTES", 256)
    monkeypatch.setattr(key_forms, "_hash_text", SimpleNamespace(call=weak_hash))
    options = {
        "deadline": None,
        "database": None,
        "derandomize": True,
        "suppress_health_check": list(HealthCheck),
    }
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=EXAMPLES, stateful_step_count=40, **options)
    )
