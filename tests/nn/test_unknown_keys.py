"""The row for unknown keys, and lookups that do not count, against plain dicts."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from storage import Store

kinds = pytest.mark.parametrize("key", [int, lambda k: "é" * k], ids=["integers", "strings"])
UNKNOWN, PADDING = 0, 1


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as store:
        yield store


def train(layer, keys, training=True, **options):
    g = ag.Graph(training=training)
    g.backward(layer(g.constant(keys), **options).sum())
    nn.optim.SGD(layer, lr=1).step()


@kinds
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
@pytest.mark.parametrize("graph", ["eager", "compiled", "batched"])
def test_training_follows_a_dict(store, rng, key, mode, graph):
    """The reference maps keys to rows by itself, and trains a matrix."""
    table = store.table(
        "t", 3, init="zeros", admit_after=3, unknown_key=key(UNKNOWN), padding_key=key(PADDING)
    )
    start = rng.normal(size=(40, 3)).astype("f4") * np.isin(np.arange(40), [UNKNOWN, 2, 3])[:, None]
    table.put([key(UNKNOWN), key(2), key(3)], start[[UNKNOWN, 2, 3]])
    kind, options = (nn.EmbeddingBag, {"mode": mode}) if mode else (nn.Embedding, {})
    layer = nn.StoredEmbeddingBag(table, mode) if mode else nn.StoredEmbedding(table)
    matrix = kind.from_pretrained(start, freeze=False, padding_idx=PADDING, **options)
    optimizer, seen, known = (
        nn.optim.SGD([layer, matrix], 0.1, momentum=0.5),
        Counter(),
        {UNKNOWN, PADDING, 2, 3},
    )

    def loss(layer, keys):
        return (layer(keys) - 1).square().mean()

    step = ag.compile(lambda keys: loss(layer, keys))
    for turn in range(30):
        # Some batches have only known keys. In those the unknown row must not move by its momentum.
        numbers = rng.integers(40, size=(2, 3)) if turn % 3 else rng.choice([1, 2, 3], (2, 3))
        keys, g = (
            np.array([[key(k) for k in bag] for bag in numbers.tolist()]),
            ag.Graph(batch=graph == "batched"),
        )
        if graph == "compiled":
            ours = step(keys).item()
        else:  # A batched graph looks all three up together, and the backward pass takes two of them.
            losses = [loss(layer, g.constant(x)) for x in (keys[:1], [[key(2), key(39), key(3)]], keys[1:])]
            ours = (total := (losses[0] + losses[2]) / 2).item()
            losses[1].item()
            g.backward(total)
        rows = np.where(np.isin(numbers, list(known)), numbers, UNKNOWN)
        g.backward(expected := loss(matrix, g.constant(rows)))
        optimizer.step()
        seen.update([*numbers.flat, *rows[rows != numbers]])
        known |= {k for k, count in seen.items() if count >= 3}
        assert ours == pytest.approx(expected.item(), 1e-5)
    numbers = sorted(known - {PADDING})
    assert sorted(table) == sorted(map(key, numbers)) and 5 < len(numbers) < 39
    assert_allclose(table.get(list(map(key, numbers))), matrix.weight.value[numbers], atol=1e-5)
    assert table.counts([key(k) for k in range(40)]).tolist() == [seen[k] * (k != PADDING) for k in range(40)]


@kinds
def test_a_new_table_learns_what_is_typical_of_new_keys_and_serves_it(store, tmp_path, key):
    layer = nn.StoredEmbedding(store.table("t", 2, unknown_key=key(UNKNOWN)))
    step, optimizer = ag.compile(lambda keys: (layer(keys) - 3).square().mean()), nn.optim.SGD(layer, 0.5)
    for first in range(1, 100, 4):
        step([key(k) for k in range(first, first + 4)])
        optimizer.step()
    assert list(layer.table) == [key(UNKNOWN)]
    store.snapshot(tmp_path / "copy", dtype="int8", state=False)
    with Store(tmp_path / "copy", readonly=True) as copy:
        served = ag.compile(nn.StoredEmbedding(copy.table("t")), training=False, grad=False)
        assert_allclose(served([key(500), key(1)]), 3, 1e-2)
        assert served(np.array([key(1)])[:0]).shape == (0, 2)


def test_a_compiled_reader_follows_a_table_that_gains_an_unknown_key(store):
    store.table("t", 1).put([-1, 5], [[7], [1]])
    store.commit()
    with Store(store.path, readonly=True) as reader:
        served = ag.compile(nn.StoredEmbedding(reader.table("t")), training=False, grad=False)
        assert [served([5, 6]).tolist() for _ in range(3)] == [[[1], [0]]] * 3
        store.table("t", unknown_key=-1)
        store.commit()
        reader.refresh()
        assert served([5, 6]).tolist() == [[1], [7]] and reader.table("t").unknown_key == -1


@kinds
def test_the_unknown_row_is_never_drawn_found_or_pruned(store, key):
    table = store.table("t", 2, unknown_key=key(UNKNOWN))
    train(nn.StoredEmbedding(table), [key(k) for k in (1, 1, 2, 2, 3)])
    draw = table.sampler(power=1)
    assert set(draw(100)) == {key(1), key(2)} and draw.probabilities(key(UNKNOWN)) == 0
    for searched in (table, table.subset([key(k) for k in range(4)])):
        assert set(searched.search([[1, 1]], 3, metric="l2")[0][0]) == {
            key(1),
            key(2),
            None if key(1) != 1 else -1,
        }
    assert table.prune(min_count=100, max_rows=0) == 2 and list(table) == [key(UNKNOWN)]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("new", {"unknown_key": 1, "admit_after": 1}, "admit_after must be at least 2"),
        ("new", {"unknown_key": 1, "padding_key": 1}, "cannot be both"),
        ("new", {"unknown_key": 1, "key_type": "str"}, "does not suit str keys"),
        ("new", {"unknown_key": [1]}, "must be one key"),
        ("old", {"unknown_key": 2}, "has unknown_key=1"),
        ("old", {"admit_after": 1}, "admit_after must be at least 2"),
    ],
)
def test_bad_settings_are_refused(store, name, options, cause):
    store.table("old", 2, unknown_key=1)
    with pytest.raises((TypeError, ValueError), match=cause):
        store.table(name, 2, **options)
    assert store.tables() == ["old"]


@kinds
@pytest.mark.parametrize("admit_after", [1, 2])
@pytest.mark.parametrize("kind", [nn.StoredEmbedding, lambda table: nn.StoredEmbeddingBag(table, "sum")])
def test_uncounted_lookups_train_rows_and_leave_no_other_trace(store, key, admit_after, kind):
    table = store.table("t", 1, init="zeros", admit_after=admit_after)
    layer, (dead, live, absent) = kind(table), map(key, range(3))
    train(layer, [[dead, live] * 2])
    before = table.get([dead, live])
    for _ in range(3):
        g = ag.Graph()
        g.backward(
            layer(g.constant([[live]])).sum() + layer(g.constant([[dead, live, absent]]), count=False).sum()
        )
        nn.optim.SGD(layer, lr=1).step()
    assert (before - table.get([dead, live])).tolist() == [[3], [6]]
    assert table.counts([dead, live, absent]).tolist() == [2, 5, 0] and table.ages([dead, live]).tolist() == [
        3,
        0,
    ]
    assert len(table) == 2 and store.stats()["tables"]["t"]["awaiting_admission"] == 0
    assert table.prune(max_age=2) == 1 and list(table) == [live]


def test_rows_that_learn_outside_a_training_graph_do_not_age(store):
    layer = nn.StoredEmbedding(store.table("t", 1))
    train(layer, [1, 2])
    train(layer, [1], training=False)
    assert layer.table.ages([1, 2]).tolist() == [0, 1] and layer.table.counts([1, 2]).tolist() == [1, 1]


def test_rows_that_only_uncounted_lookups_trained_reach_a_replica(tmp_path, rng):
    with Store(tmp_path / "store", cache_bytes=1 << 14) as store:
        layer = nn.StoredEmbedding(store.table("t", 16))
        train(layer, np.arange(2000))
        since = store.snapshot(tmp_path / "copy")
        for _ in range(3):
            for _ in range(5):
                train(layer, rng.integers(2000, size=60), count=False)
            store.commit()
        store.export_changes(tmp_path / "changes", since)
        with Store(tmp_path / "copy") as copy:
            copy.apply_changes(tmp_path / "changes")
            assert_array_equal(copy.table("t").get(range(2000)), layer.table.get(range(2000)))


@pytest.mark.parity
def test_pytorch_layers_have_both(store, torch):
    from nn import pytorch

    layer = pytorch.StoredEmbedding(table := store.table("t", 1, unknown_key=UNKNOWN))
    table.put([UNKNOWN, 5], [[7], [1]])
    (rows := layer(torch.tensor([5, 6]), count=False)).sum().backward()
    nn.optim.SGD(layer.weight, lr=1).step()
    assert rows.tolist() == [[1], [7]] and table.get([UNKNOWN, 5]).tolist() == [[6], [0]]
    assert not table.counts([UNKNOWN, 5, 6]).any()
