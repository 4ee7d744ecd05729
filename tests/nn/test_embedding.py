import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from nn.optim import SGD, Adam
from storage import Store, StoreError

ROWS = np.arange(12, dtype="f4").reshape(6, 2)


@pytest.fixture(params=["eager", "lazy", "compiled"])
def run(request):
    """Gives `fn(*arrays)`, after a backward pass from its sum under `weights`."""

    def run(fn, arrays, weights=1.0, training=True):
        def loss(*nodes):
            out = fn(*nodes)
            return (out * weights).sum(), out

        if request.param == "compiled":
            return ag.compile(loss, training=training)(*arrays)[1]
        g = ag.Graph(lazy=request.param == "lazy", training=training)
        total, out = loss(*map(g.constant, arrays))
        g.backward(total)
        return out.value

    return run


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as store:
        yield store


def compare(torch, rng, run, ours, theirs, arrays):
    expected = theirs(*map(torch.tensor, arrays))
    weights = rng.normal(size=expected.shape).astype(ours.weight.dtype)
    expected.backward(torch.tensor(weights))
    assert_allclose(run(ours, arrays, weights), expected.detach(), atol=1e-5)
    SGD(ours, lr=1).step()
    stored = isinstance(ours.weight, nn.TableParam)
    rows = ours.table.get(range(len(theirs.weight))) if stored else ours.weight.value
    assert_allclose(rows, (theirs.weight - theirs.weight.grad).detach(), atol=1e-5)


@pytest.mark.parametrize("shape", [(), (0,), (9,), (2, 3, 4)])
@pytest.mark.parametrize(("padding", "dtype"), [(None, "f4"), (-2, "f8")])
def test_embedding_is_pytorchs(torch, rng, run, shape, padding, dtype):
    rows = rng.normal(size=(5, 19)).astype(dtype)
    ours = nn.Embedding.from_pretrained(rows, False, padding_idx=padding)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(rows), False, padding)
    compare(torch, rng, run, ours, theirs, [rng.integers(0, 5, shape)])


BAGS = {
    "flat": [[1, 1, 4, 0, 0, 2, 0, 3, 1], [0, 0, 3, 5, 5, 9]],  # Empty bags, and one of padding alone.
    "matrix": [[[1, 0, 1], [0, 0, 0], [4, 2, 3]]],
    "last offset": [[1, 1, 4, 0, 2], [0, 2, 2, 5]],
}


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", BAGS)
@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("stored", [False, True])
def test_bags_are_pytorchs(torch, rng, run, request, mode, form, padding, stored):
    rows, first = rng.normal(size=(5, 19)).astype("f4"), int(padding is not None)
    rows[:first] = 0
    options = {"mode": mode, "include_last_offset": form == "last offset"}
    ours = nn.EmbeddingBag.from_pretrained(rows, False, padding_idx=padding, **options)
    if stored:
        table = request.getfixturevalue("store").table("rows", 19, padding_key=padding)
        table.put(range(first, 5), rows[first:])
        ours = nn.StoredEmbeddingBag(table, **options)
    theirs = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(rows), False, padding_idx=padding, **options)
    compare(torch, rng, run, ours, theirs, BAGS[form])


def test_keys_after_the_last_bag_get_no_gradient():
    layer = nn.EmbeddingBag(4, 19, mode="sum", include_last_offset=True)
    for end in (4, 2):  # The second gradient probably gets the memory of the first.
        layer.zero_grad()
        graph = ag.Graph()
        graph.backward(layer(graph.constant([0, 1, 2, 3]), graph.constant([0, end])).sum())
        np.testing.assert_array_equal(layer.weight.grad, np.repeat(np.arange(4)[:, None] < end, 19, 1))


@pytest.mark.parametrize("form", ["flat", "matrix"])
def test_weights_of_samples_are_pytorchs(torch, rng, run, form):
    ours = nn.EmbeddingBag(5, 19, mode="sum", padding_idx=0)
    rows = torch.tensor(ours.weight.value.copy())
    peer = torch.nn.EmbeddingBag.from_pretrained(rows, False, mode="sum", padding_idx=0)
    weights = nn.Param(rng.normal(size=np.shape(BAGS[form][0])).astype("f4"))
    tensor = torch.tensor(weights.value.copy(), requires_grad=True)
    expected = peer(*map(torch.tensor, BAGS[form]), per_sample_weights=tensor)
    expected.backward(gradient := torch.randn(expected.shape))
    found = run(lambda *nodes: ours(*nodes, per_sample_weights=weights), BAGS[form], gradient.numpy())
    assert_allclose(found, expected.detach(), atol=1e-5)
    assert_allclose(ours.weight.grad, peer.weight.grad, atol=1e-5)
    assert_allclose(weights.grad, tensor.grad, atol=1e-5)


def test_a_tied_output_layer_is_clipped_and_updated_once(torch, rng, run):
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
    model[1].weight = model[0].weight
    weight = torch.tensor(model[0].weight.value.copy(), requires_grad=True)
    optimizer, peer = Adam(model, 0.1, eps=0.01, clip_grad_norm=1), torch.optim.Adam([weight], 0.1, eps=0.01)
    for _ in range(10):
        keys, gradient = rng.integers(0, 7, 4), rng.normal(size=(4, 7)).astype("f4")
        run(model, [keys], gradient)
        optimizer.step()
        peer.zero_grad()
        (weight[keys] @ weight.T).backward(torch.tensor(gradient))
        torch.nn.utils.clip_grad_norm_(weight, 1)
        peer.step()
    assert_allclose(model[0].weight.value, weight.detach(), atol=1e-5)


def test_padding_and_unused_rows_escape_weight_decay(run):
    layer = nn.Embedding.from_pretrained(ROWS, False, padding_idx=1)
    assert_array_equal(run(layer, [[1, 2, 2]]), ROWS[[1, 2, 2]])
    SGD(layer, lr=1, weight_decay=1).step()
    assert_array_equal(layer.weight.value, np.where(np.arange(6)[:, None] == 2, -2, ROWS))


def test_keys_may_be_a_buffer_and_a_batch_may_be_empty(run):
    bag, none = nn.EmbeddingBag.from_pretrained(ROWS, False), np.zeros(0, int)
    assert run(lambda offsets: bag(nn.Buffer([0, 2]), offsets), [[0]]).tolist() == [[2, 3]]
    assert run(bag, [none, [0, 0]]).tolist() == [[0, 0], [0, 0]]
    assert run(bag, [none, none]).shape == run(bag, [none.reshape(0, 3)]).shape == (0, 2)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ([[0, 6], [0]], IndexError, "EmbeddingBag: key 6 .* 6 rows"),
        ([[-1], [0]], IndexError, "key -1"),
        ([[2**62], [0]], IndexError, str(2**62)),
        ([[0.5], [0]], TypeError, "keys"),
        ([["a"], [0]], TypeError, "StoredEmbeddingBag"),
        ([[0, 1], [1]], ValueError, "offset 0 is 1"),
        ([[0, 1], [0, 3]], ValueError, "offset 1 is 3"),
        ([[0, 1], [0, 2, 1]], ValueError, "offset 2 is 1"),
        ([[0, 1], [0, -1]], ValueError, "offset 1 is -1"),
        ([[0, 1]], ValueError, "no offsets"),
        ([[[0, 1]], [0]], ValueError, r"\(1, 2\)"),
        ([[0, 1], [0], [1.0]], ValueError, r"weights of shape \(1,\)"),
        ([[0, 1], [0], np.ones(2)], TypeError, "float64"),
    ],
)
def test_bad_keys_and_offsets(run, arrays, error, message):
    bag = nn.EmbeddingBag(6, 2, mode="sum")
    with pytest.raises(error, match=message):
        run(bag, arrays)
    assert not bag.weight.has_grad


@pytest.mark.parametrize("keys", [["a", "", "é" * 600, "a"], [5, -1, 2**62, 5]])
def test_training_creates_rows_and_evaluation_leaves_unknown_keys_out(store, run, keys):
    table = store.table("words", 2)
    layer, bag = nn.StoredEmbedding(table), nn.StoredEmbeddingBag(table)
    assert not run(layer, [keys], training=False).any() and len(table) == 0
    layer.zero_grad()
    rows = run(layer, [[keys[:2], keys[3:] * 2]])
    assert len(table) == 2 and rows.all()
    SGD([layer, bag], lr=1).step()
    assert_allclose(table.get(keys[:2]), rows[0] - [[3], [1]])
    found = run(bag, [keys[:3], [0, 2]], training=False), run(bag, [keys[1:3], [0]], training=False)
    assert_allclose(np.concatenate(found), [table.get(keys[:2]).mean(axis=0), [0, 0], table.get(keys[1])])
    with pytest.raises(TypeError, match="'words' has"):
        run(layer, [[1] if table.key_type == "str" else ["a"]])


def test_a_key_is_admitted_after_enough_sightings_in_training(store, run):
    layer = nn.StoredEmbedding(table := store.table("words", 2, admit_after=3))
    optimizer = Adam(layer)
    for keys, training, admitted in [("aab", True, []), ("abbb", False, []), ("ab", True, ["a"])]:
        assert not run(layer, [list(keys)], training=training).any()
        optimizer.step()
        assert table.keys() == admitted
    assert_array_equal(run(layer, [["a", "b"]]).all(axis=1), [True, False])


def test_a_frozen_table_gets_no_rows_and_no_updates(store):
    layer = nn.StoredEmbedding(table := store.table("words", 2, init="zeros"))
    step, optimizer = ag.compile(lambda keys: layer(keys).sum()), SGD(layer, lr=1)
    for frozen, keys, rows in [(False, "aa", [-2]), (True, "ab", [-2]), (False, "ab", [-3, -1])]:
        table.frozen = frozen
        step(list(keys))
        optimizer.step()
        assert table.get(sorted(table))[:, 0].tolist() == rows


def test_float16_rows_are_served_but_not_trained(store, run):
    table = store.table("half", 2, dtype="f2")
    table.put(range(6), ROWS)
    model = nn.Sequential(nn.StoredEmbedding(table), nn.Linear(2, 1))
    optimizer, before = SGD(model, lr=1), model[1].bias.value
    run(model, [[1]])
    with pytest.raises(StoreError, match="float16.*frozen"):
        optimizer.step()
    assert_array_equal(model[1].bias.value, before)
    model.freeze(kind="table")
    optimizer.step()
    assert_array_equal(model[1].bias.value, before - 1)
    assert_array_equal(run(model[0], [[1, 99]]), np.float32([[2, 3], [0, 0]]), strict=True)


def test_a_closed_store_is_an_error(store, run):
    layer = nn.StoredEmbedding(store.table("words", 2))
    optimizer = SGD(layer)
    run(layer, [[1]])
    store.close()
    for action in (optimizer.step, lambda: run(layer, [[1]])):
        with pytest.raises(StoreError, match="closed"):
            action()


@pytest.mark.parametrize("kind", ["memory", "int", "str"])
def test_the_number_of_keys_forces_no_new_recording(store, kind):
    form, recordings = str if kind == "str" else int, []
    bag = nn.EmbeddingBag.from_pretrained(ROWS, False, mode="sum")
    if kind != "memory":
        bag = nn.StoredEmbeddingBag(store.table("words", 2), "sum")
        bag.table.put([form(k) for k in range(6)], ROWS)
    step = ag.compile(lambda *nodes: recordings.append(1) or bag(*nodes).sum())
    for n in (3, 1, 6, 2):
        assert step([form(k) for k in range(n)], [0, 1], np.full(n, 2, "f4")) == 2 * ROWS[:n].sum()
    assert len(recordings) == 4


def test_a_table_counts_its_numbers_like_any_param(tmp_path):
    with Store(tmp_path) as store:
        model = nn.Sequential(nn.StoredEmbedding(store.table("t", 4)), nn.Linear(4, 1))
        store.table("t").put([1, 2, 3], np.zeros((3, 4)))
        assert sum(p.numel() for p in model.parameters()) == 3 * 4 + 4 + 1


def test_an_error_of_a_step_calls_a_renamed_table_by_its_new_name(tmp_path):
    with Store(tmp_path) as store:
        layer, g = nn.StoredEmbedding(store.table("old", 2)), ag.Graph()
        store.rename_table("old", "new")
        g.backward(layer(g.constant([1])).sum() * np.nan)
        with pytest.raises(FloatingPointError, match="table 'new'"):
            nn.optim.SGD(layer).step()
