"""Looking after a table: counts, ages, state, samplers, renaming and copying."""

import collections
import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import ag
import nn
from storage import Store, StoreError
from tests.storage.helpers import add, assert_no_blob_is_leaked, contents, fetch, make_keys, use_small_blocks

COUNT = 300


@pytest.fixture
def store(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("storage.format.segments.BATCH_BYTES", 2000)
    with Store(tmp_path / "store", cache_bytes=20_000) as store:
        yield store


def trained(store, kind):
    """A table whose rows lie in the file and in the cache, with each row's count, age and number of steps."""
    rng, table = np.random.default_rng(1), store.table("t", 4)
    table.put(make_keys(kind, range(COUNT)), rng.normal(size=(COUNT, 4)))
    counts, changed, steps = np.zeros((3, COUNT), int)
    for step in range(1, 21):
        numbers, seen = rng.choice(COUNT, 30, replace=False), rng.integers(1, 4, 30)
        add(table, make_keys(kind, numbers), counts=seen)
        counts[numbers] += seen
        changed[numbers], steps[numbers] = step, steps[numbers] + 1
    return table, counts, 20 - changed, steps


@pytest.mark.parametrize("kind", ["int", "str"])
def test_counts_ages_and_state_are_those_of_training(store, kind):
    table, counts, ages, steps = trained(store, kind)
    keys = np.reshape(make_keys(kind, range(COUNT)), (3, -1))
    store.commit()
    add(store.table("other", 1), make_keys(kind, [1]))
    with Store(store.path, readonly=True) as reader:
        for each in (table, reader.table("t")):
            np.testing.assert_array_equal(each.counts(keys), counts.reshape(3, -1), strict=True)
            np.testing.assert_array_equal(each.ages(keys), ages.reshape(3, -1), strict=True)
            np.testing.assert_array_equal(each.optimizer_state(keys)["steps"], steps.reshape(3, -1, 1))
    assert table.counts(make_keys(kind, [-1])).tolist() == [0] and table.counts([]).shape == (0,)
    for read in (table.ages, table.optimizer_state):
        with pytest.raises(KeyError, match="has no key"):
            read(make_keys(kind, [1, -1]))


def test_a_key_that_awaits_admission_has_a_count_and_adam_has_its_moments(store):
    table = store.table("t", 2, admit_after=3, init="zeros")
    layer = nn.StoredEmbedding(table)
    optimizer = nn.optim.Adam(layer, betas=(0.5, 0.75))
    for keys in (["a", "a", "a", "b", "b"], ["a", "a"]):
        graph = ag.Graph()
        graph.backward(layer(graph.constant(keys)).sum())
        optimizer.step()
    assert table.counts(["a", "b", "c"]).tolist() == [5, 2, 0] and table.most_frequent() == [("a", 5)]
    assert sorted(x.tolist() for x in table.optimizer_state("a").values()) == [[1], [1, 1], [1, 1]]
    table.put("b", [1, 1])
    assert table.counts("b") == 0 and table.prune(min_count=1, include_imported=True) == 1


@pytest.mark.parametrize("kind", ["int", "str"])
def test_the_most_frequent_keys_and_the_preview_of_a_prune(store, kind):
    assert store.table("empty", 1).most_frequent() == []
    table, counts, ages, _ = trained(store, kind)
    expected = dict(zip(np.asarray(make_keys(kind, range(COUNT))).tolist(), counts.tolist(), strict=True))
    for k in (0, 1, 25, 1000):
        found = table.most_frequent(k)
        assert [count for _, count in found] == sorted(counts, reverse=True)[:k]
        assert dict(found).items() <= expected.items() and len(dict(found)) == len(found)
    before, doomed = table.most_frequent(25), np.count_nonzero((counts < 2) | (ages > 9))
    store.compact()
    assert table.most_frequent(25) == before
    with Store(store.path, readonly=True) as reader:
        assert reader.table("t").prune(min_count=2, max_age=9, include_imported=True, dry_run=True) == doomed
    assert (
        table.prune(min_count=2, max_age=9, include_imported=True, dry_run=True) == doomed
        and not store.stats()["uncommitted"]
    )
    assert table.prune(min_count=2, max_age=9, include_imported=True) == doomed


@pytest.mark.parametrize("kind", ["int", "str"])
@pytest.mark.parametrize("coarse_lots", [False, True])
def test_pruning_to_a_number_of_rows_keeps_the_frequent_and_then_the_recent(
    store, monkeypatch, kind, coarse_lots
):
    if coarse_lots:  # Otherwise few rows would tie until the last rank.
        monkeypatch.setattr(
            "storage.engine.pruning.mix", lambda tags: tags.astype(np.uint64) << np.uint64(63)
        )
    table, counts, ages, _ = trained(store, kind)
    ranks = dict(
        zip(np.asarray(make_keys(kind, range(COUNT))).tolist(), zip(counts, -ages, strict=True), strict=True)
    )
    assert table.prune(max_rows=0) == 0  # All were put, and so count as imported.
    for most in (COUNT + 1, COUNT, COUNT - 1, 280, 200, 199, 57, 1, 0):
        before, preview = len(table), table.prune(max_rows=most, include_imported=True, dry_run=True)
        assert table.prune(max_rows=most, include_imported=True) == preview == max(before - most, 0)
        assert sorted(ranks[key] for key in table) == sorted(ranks.values())[max(COUNT - most, 0) :]


def test_a_number_of_rows_comes_after_the_other_rules_and_includes_imported_rows(store):
    table = store.table("t", 1)
    table.put([100, 101], [[0], [0]])
    for keys, counts in (([1], [50]), ([2, 3, 4], [3, 1, 2])):
        fetch(table, keys, create=True)
        add(table, keys, counts=counts)
    assert table.prune(max_age=0, max_rows=4) == 2 and sorted(table) == [2, 4, 100, 101]
    with pytest.raises(ValueError, match="max_rows must be at least 0"):
        table.prune(max_rows=-1)


@pytest.mark.parametrize(("kind", "power"), [("int", 0), ("int", 0.75), ("str", 1)])
def test_a_sampler_draws_by_count_whatever_the_order_of_the_rows(store, kind, power):
    table, counts, _, _ = trained(store, kind)
    draw = table.sampler(power, seed=3)
    drawn = draw((1000, 100))
    found, weights = collections.Counter(drawn.ravel().tolist()), counts**power
    found = np.array([found[key] for key in make_keys(kind, range(COUNT))])
    assert drawn.shape == (1000, 100) and found[weights > 0].sum() == drawn.size
    assert chisquare(found[weights > 0], drawn.size * weights[weights > 0] / weights.sum()).pvalue > 1e-3
    chances = draw.probabilities(np.reshape(make_keys(kind, range(-2, COUNT)), (2, -1)))
    np.testing.assert_allclose(chances, np.append([0, 0], weights / weights.sum()).reshape(2, -1), 1e-9)
    with pytest.raises(TypeError, match=f"has {kind} keys"):
        draw.probabilities(["a"] if kind == "int" else [1])
    assert (draw(9) != draw(9)).any() and (draw(9, seed=[1, 2]) == draw(9, seed=[1, 2])).all()
    for seed in (None, 3):
        first, second = map(pickle.loads, [pickle.dumps(table.sampler(power, seed))] * 2)
        assert (first(50) == second(50)).all() == (seed is not None)
    add(table, make_keys(kind, range(0, COUNT, 3)), counts=np.zeros(COUNT // 3))
    assert (table.sampler(power, seed=3)((1000, 100)) == drawn).all()


def test_a_sampler_that_cannot_hold_all_keys_is_unbiased(store, monkeypatch):
    monkeypatch.setattr("storage.engine.usage.SAMPLER_KEYS", 100)
    table = store.table("t", 1)
    table.put(range(400), np.zeros((400, 1)))
    add(table, range(400), counts=[400, *[1] * 299, *[3] * 100])
    drawn = np.array([table.sampler(1, seed)(1000) for seed in range(100)])
    assert max(len(set(keys)) for keys in drawn.tolist()) <= 100 and len(np.unique(drawn)) == 400
    assert [(drawn == 0).mean(), (drawn >= 300).mean()] == pytest.approx([0.4, 0.3], abs=0.02)
    draw = table.sampler(1, 0)
    keys = draw(1000)
    assert draw.probabilities(keys) == pytest.approx(table.counts(keys) / 999)
    assert draw.probabilities(range(400)).sum() == pytest.approx(1) and draw.probabilities(range(400)).all()


def test_a_sampler_needs_keys_and_counts(store):
    table = store.table("t", 1)
    with pytest.raises(ValueError, match="no rows"):
        table.sampler()
    table.put(1, [0])
    with pytest.raises(ValueError, match="seen none of its keys"):
        table.sampler(0.75)
    with pytest.raises(ValueError, match="power must be"):
        table.sampler(-1)


@pytest.mark.parametrize("kind", ["int", "str"])
def test_a_copy_and_a_renamed_table_keep_everything(store, tmp_path, kind):
    table, counts, ages, steps = trained(store, kind)
    keys, rows = make_keys(kind, range(COUNT)), contents(table)
    store.commit()
    with Store(tmp_path / "other") as other:
        copies = [store.copy_table("t", "copy"), other.copy_table(table, "t")]
        store.rename_table("t", "renamed")
        assert store.table("renamed") is table and store.tables() == ["copy", "renamed"]
        store.commit()
        assert_no_blob_is_leaked(store)
        with Store(store.path, readonly=True) as reader:
            assert reader.verify()["tables"] == 2
            for each in (*copies, reader.table("copy"), reader.table("renamed")):
                assert contents(each) == rows
                assert (each.counts(keys) == counts).all() and (each.ages(keys) == ages).all()
                assert (each.optimizer_state(keys)["steps"][:, 0] == steps).all()
    assert copies[0].prune(min_count=1) == 0
    assert (
        copies[0].prune(min_count=1, include_imported=True) == np.count_nonzero(counts == 0)
        and len(table) == COUNT
    )


def test_a_wider_copy_keeps_the_counts_and_starts_its_new_columns_as_a_new_row_would(store):
    table, counts, _, _ = trained(store, "int")
    store.table("t", seed=5)
    wider, fresh = store.copy_table("t", "wider", dim=7), store.table("fresh", 7, seed=5, init_scale=1 / 4)
    new_rows = nn.StoredEmbedding(fresh)(ag.Graph().constant(np.arange(COUNT))).value
    assert (wider.get(range(COUNT)) == np.hstack([table.get(range(COUNT)), new_rows[:, 4:]])).all()
    assert (wider.counts(range(COUNT)) == counts).all() and wider.optimizer_state([0]) == {}


def test_a_copy_or_a_renaming_that_fails_changes_nothing(store):
    table = trained(store, "int")[0]
    table.put(COUNT, [1e9] * 4)
    store.table("u", 1)
    for call, error, text in [
        (lambda: store.copy_table("t", "u"), ValueError, "already has a table 'u'"),
        (lambda: store.rename_table("t", "u"), ValueError, "already has a table 'u'"),
        (lambda: store.rename_table("absent", "v"), KeyError, "no table 'absent'"),
        (lambda: store.copy_table("t", "v", dim=3), ValueError, "at least 4"),
        (lambda: store.copy_table("t", "v", dtype="float16"), ValueError, "too large"),
    ]:
        with pytest.raises(error, match=text):
            call()
    store.commit()
    assert store.tables() == ["t", "u"]
    assert_no_blob_is_leaked(store)
    with Store(store.path, readonly=True) as reader, pytest.raises(StoreError, match="read-only"):
        reader.copy_table("t", "v")


def test_a_prune_spares_the_rows_that_training_did_not_make(store):
    table = store.table("t", 2)
    nn.load(nn.StoredEmbedding(table), {"weight": np.ones((2, 2), np.float32)})
    table.put(2, [1, 1])
    fetch(table, [3, 4], create=True)
    add(table, [0, 3, 4])
    table.put(4, [2, 2])  # As when all rows are normalised.
    assert table.prune(min_count=2) == 2 and sorted(table) == [0, 1, 2]
    assert table.prune(min_count=1, include_imported=True) == 2 and list(table) == [0]
