"""`Graph(batch=True)` against an eager graph. test_operators.py does the same for each operator alone."""

import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from storage import Store

MODES = ({}, {"lazy": True}, {"batch": True})


def close(found, expected):
    assert (found is None) == (expected is None)
    if expected is not None:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


def calls(g, action):
    with ag.profile(g) as report:
        action()
    return {name: timing.calls for name, timing in report.operators.items()}


def random_program(seed, wrap=lambda f: f, **mode):
    """Grows a graph at random, while it reads values, replaces leaves and runs backward. Gives all that it saw."""
    rng, seen, n = np.random.default_rng(seed), [], 8
    nn.manual_seed(seed)
    model = nn.Module()
    model.first, model.second, model.join = (nn.Linear(k, n, dtype="f8") for k in (n, n, 2 * n))
    model.words, model.cell = nn.Embedding(5, n, padding_idx=0, dtype="f8"), nn.GRUCell(n, n, dtype="f8")
    model.second.bias.requires_grad = False
    steps = [
        wrap(step)
        for step in (
            lambda x, y, key: model.first(x).tanh(),
            lambda x, y, key: model.second(x * y),
            lambda x, y, key: model.join(ag.cat([x, y])).sigmoid(),
            lambda x, y, key: model.first.weight @ x - y.flip(0),
            lambda x, y, key: (x @ x.graph.wrap(model.first.weight).T).sin() * 0.5,
            lambda x, y, key: model.words(key),
            lambda x, y, key: model.cell(x, y),
            lambda x, y, key: ag.dropout(x, 0.25) + y.reshape(2, -1)[1].sum(),
        )
    ]
    g = ag.Graph(seed=seed, **mode)
    leaves = [make(rng.normal(size=n)) for make in (g.variable, g.constant) * 3]
    nodes = list(leaves)

    def pick(count):
        return [nodes[k] for k in rng.integers(len(nodes), size=count)]

    for _ in range(6):
        for k in rng.integers(len(steps), size=rng.integers(1, 40)):
            nodes.append(steps[k](*pick(2), g.constant(int(rng.integers(5)))))
        loss = ag.stack(pick(20)).square().sum()
        action = rng.integers(6)
        if action == 0:
            seen.append(nodes[-1].value)
        elif action == 1:
            g.replace_value(leaves[rng.integers(len(leaves))], rng.normal(size=n))
        elif action == 2:
            g.forward()
            g.forward(rng.integers(g.time_step + 1))
        else:
            for root in (loss, pick(1)[0].sum(), loss)[: action - 2]:
                g.backward(
                    root, truncate=[None, 1, 2][rng.integers(3)], params=[None, model.first][seed % 5 == 0]
                )
                seen += [x.grad for x in nodes] + [param.grad for param in model.parameters()]
                model.zero_grad()
        g.next_time_step()
        leaves.append(g.variable(rng.normal(size=n)))
        nodes.append(leaves[-1])
    return seen + [x.value for x in nodes]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    expected = random_program(seed)
    for found, value in zip(random_program(seed, lazy=True), expected, strict=True):
        assert_array_equal(found, value, strict=True)
    for wrap, mode in ((lambda f: f, {"batch": True}), *((ag.function, mode) for mode in MODES)):
        for found, value in zip(random_program(seed, wrap, **mode), expected, strict=True):
            close(found, value)


def test_each_depth_is_one_product_and_the_last_layer_waits_for_all():
    step, last, g = nn.Linear(4, 4), nn.Linear(4, 1), ag.Graph(batch=True)
    for length in (1, 3, 2, 5, 5):
        h = g.constant(np.ones(4, np.float32))
        for _ in range(length):
            h = step(h).tanh()
        last(h)
    assert calls(g, g.forward)["linear"] == 5 + 1


def test_many_signatures_each_get_one_batch(rng):
    """They also have more plans than the first table of plans has room for."""
    layers, g = [nn.Linear(1 + k, 2, dtype="f8") for k in range(150)], ag.Graph(batch=True)
    inputs = [(layers[k], rng.normal(size=1 + k)) for k in rng.permutation(450) % 150]
    outputs = [layer(g.constant(x)) for layer, x in inputs]
    assert calls(g, g.forward)["linear"] == 150
    for y, (layer, x) in zip(outputs, inputs, strict=True):
        close(y.value, layer.weight.value @ x + layer.bias.value)


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_a_weight_on_the_left_batches(rng, shape):
    found, inputs = [], rng.normal(size=(6, *shape))
    weight = nn.Param(rng.normal(size=(3, 6)))
    for g in (ag.Graph(), ag.Graph(batch=True)):
        xs = list(map(g.variable, inputs))
        y = ag.stack([weight @ x for x in xs])
        counted = calls(g, lambda: g.backward(y.sin().sum()))  # noqa: B023
        found.append([y.value, weight.grad.copy(), *(x.grad for x in xs)])
        weight.zero_grad()
    assert counted["matmul"] == 1
    list(map(close, *found))


def test_sequences_with_their_own_lengths_and_states_batch(rng):
    lstm, found = nn.LSTM(2, 3, bidirectional=True, dtype="f8"), []
    examples = [(rng.normal(size=(4, 2, 2)), rng.normal(size=(2, 2, 2, 3)), [4 - k, 1 + k]) for k in range(3)]
    for g in (ag.Graph(), ag.Graph(batch=True)):
        leaves = [(g.variable(x), g.variable(state)) for x, state, _ in examples]
        runs = [
            lstm(x, tuple(state), lengths=each[2]) for (x, state), each in zip(leaves, examples, strict=True)
        ]
        y = ag.stack([ag.cat([out.flatten(), *map(ag.flatten, state)]) for out, state in runs])
        counted = calls(g, lambda: g.backward(y.sin().sum()))  # noqa: B023
        found.append(
            [y.value, *(x.grad for pair in leaves for x in pair), *(p.grad.copy() for p in lstm.parameters())]
        )
        lstm.zero_grad()
    assert counted["recurrence"] == 2
    list(map(close, *found))


def test_an_example_without_a_gradient_is_left_out():
    """Its NaN must not reach the weight, and Adam must not count a step for its row."""
    layer, words, g = nn.Linear(2, 2), nn.Embedding(4, 2), ag.Graph(batch=True)
    optimizer, before = nn.optim.Adam(words, weight_decay=0.1), words.weight.value.copy()
    outputs = [layer(words(g.constant(k)) * scale) for k, scale in ((0, 1), (1, np.nan), (2, 1))]
    g.backward((outputs[0] + outputs[2]).sum())
    assert np.isnan(outputs[1].value).all() and outputs[1].grad is None
    assert_allclose(layer.weight.grad, [before[0] + before[2]] * 2, rtol=1e-6)
    optimizer.step()
    assert (words.weight.value != before).all(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("keys", [[3, 9, 3, -4, 7, 9], ["a", "bé", "a", "", "c", "bé"]])
@pytest.mark.parametrize("wrap", [lambda f: f, ag.function])
def test_stored_rows_train_alike(tmp_path, keys, wrap):
    tables = []
    for mode in MODES[::2]:
        with Store(tmp_path / str(len(tables))) as store:
            table = store.table("rows", 3)
            table.put(sorted(set(keys[:4])), np.arange(9, dtype="f4").reshape(3, 3))
            rows, bags = nn.StoredEmbedding(table), nn.StoredEmbeddingBag(table)
            optimizer = nn.optim.Adam(rows, lr=0.1)
            single, pair = wrap(rows), wrap(bags)
            for used in (6, 4, 6):
                g = ag.Graph(**mode)
                nodes = [single(g.constant(key)) * pair(g.constant([[key, keys[1]]]))[0] for key in keys]
                nodes.append(pair(g.constant(keys), g.constant([0]))[0])
                counted = calls(g, lambda: g.backward(ag.stack(nodes[-used:]).sin().sum()))  # noqa: B023
                optimizer.step()
            tables.append((len(table), table.get(keys[:4])))
    assert (counted["StoredEmbedding"], counted["StoredEmbeddingBag"]) == (1, 2)
    assert tables[0][0] == tables[1][0] == 4
    assert_allclose(tables[1][1], tables[0][1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("keys", [[1, 2, 3], ["a", "bé", ""]])
@pytest.mark.parametrize("mode", MODES)
def test_backward_uses_the_rows_that_forward_found(tmp_path, mode, keys):
    known, late, other = keys
    with Store(tmp_path) as store:
        table = store.table("rows", 1, admit_after=5)
        table.put([known, other], [[0], [0]])
        bag, g = nn.StoredEmbeddingBag(table, "mean"), ag.Graph(**mode)
        bags = [[other, other], [known, late], [other, late], [known, other]]
        means = [bag(g.constant([each])).sum() for each in bags]
        g.forward()
        table.put(late, [0])
        g.backward(-(means[1] + 4 * means[3]))
        nn.optim.SGD(bag, lr=1).step()
        assert table.get(keys).ravel().tolist() == [3, 0, 2]
        assert table.counts([known, other]).tolist() == [2, 1]


def test_many_integer_constants_keep_their_values():
    g, numbers = ag.Graph(batch=True), [-(2**63), 2**63 - 1, *range(1200)]
    nodes = list(map(g.constant, numbers))
    g.replace_value(nodes[3], 7)
    numbers[3] = 7
    assert ag.stack(nodes).value.tolist() == numbers == [x.item() for x in nodes]


def test_lookups_that_differ_stay_apart():
    first, other, g = nn.Embedding(3, 2), nn.Embedding(3, 2), ag.Graph(batch=True)
    padded = nn.Embedding(3, 2, padding_idx=1)
    padded.weight = first.weight
    rows = ag.stack([layer(g.constant(key)) for key in (1, 2) for layer in (first, other, padded)])
    assert calls(g, lambda: g.backward(rows.sum()))["Embedding"] == 3
    assert_array_equal(rows.value[1], other.weight.value[1])
    assert (first.weight.grad[:, 0].tolist(), other.weight.grad[:, 0].tolist()) == ([0, 1, 2], [0, 1, 1])


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"key": 17}, IndexError, "Embedding: key 17 is out of range for 5 rows"),
        ({"length": 9}, ValueError, "recurrence: .*9"),
        ({"label": 4}, IndexError, "cross_entropy: label 4 .* out of range for 3 classes"),
    ],
)
def test_an_error_names_its_cause_and_the_graph_can_be_mended(mode, fault, error, message):
    words, rnn, g = nn.Embedding(5, 3), nn.GRU(3, 3), ag.Graph(**mode)
    examples = []
    for k in range(4):
        given = {"key": 1, "length": 1, "label": 1} | (fault if k == 2 else {})
        leaves = {name: g.constant([x]) for name, x in given.items()}
        _, h = rnn(words(leaves["key"])[None], lengths=leaves["length"])
        examples.append((leaves, nn.cross_entropy(h[0], leaves["label"])))
        g.next_time_step()
    with pytest.raises(error, match=message) as raised:
        g.backward(examples[3][1])
    assert "time step 2" in raised.value.__notes__[0] and not words.weight.has_grad
    expected = examples[0][1].item()
    g.replace_value(examples[2][0][next(iter(fault))], [1])
    g.backward(examples[2][1])
    assert examples[2][1].item() == pytest.approx(expected) and words.weight.grad[1].any()


def test_the_first_nan_is_found():
    layer = nn.Linear(2, 2)
    with ag.detect_anomaly(), pytest.raises(FloatingPointError, match=r"log \(at .*test_batching"):
        g, step = ag.Graph(batch=True), ag.function(lambda x: layer(x.log()))
        ag.stack([step(g.constant([x, x])) for x in (1.0, -1.0, 2.0)]).sum().item()


@pytest.mark.parametrize("mode", MODES[1:])
def test_python_operators_and_running_statistics_keep_their_order(rng, mode):
    inputs, found = rng.normal(size=(4, 3, 2)), []
    twice = ag.numpy_operator(lambda x: 2 * x, lambda grad, y, x: 2 * grad)
    for g in (ag.Graph(), ag.Graph(**mode)):
        nn.manual_seed(0)
        norm, layer = nn.BatchNorm1d(2, dtype="f8"), nn.Linear(2, 2, dtype="f8")
        outputs = [layer(x) for x in [norm(layer(g.constant(x))) for x in inputs]]
        g.backward(ag.stack([layer(twice(y)) for y in outputs]).sin().sum())
        found.append([norm.running_mean.value, layer.weight.grad])
    list(map(close, *found))


def test_gradients_of_gradients(rng):
    layer, words, found = nn.Linear(3, 3, dtype="f8"), nn.Embedding(4, 3, dtype="f8"), []
    inputs, plain = rng.normal(size=(4, 3)), lambda x, key: layer(x * words(key)).tanh().sum()
    for step, mode in ((plain, {}), *((ag.function(plain), mode) for mode in MODES)):
        g = ag.Graph(**mode)
        xs = list(map(g.constant, inputs))
        total = ag.stack([step(x, g.constant(k)) for k, x in enumerate(xs)]).sum()
        total.item()
        slopes = ag.grad(total, [*xs, layer.weight, words.weight])
        g.backward(sum(slope.square().sum() for slope in slopes))
        found.append([layer.weight.grad.copy(), words.weight.grad.copy()])
        layer.zero_grad(), words.zero_grad()
    for other in found[1:]:
        list(map(close, other, found[0]))


@pytest.mark.parametrize("wrap", [lambda f: f, ag.function])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("grad", [False, True])
def test_memory_is_freed_while_values_are_kept(mode, wrap, grad):
    """With `grad` it goes with the graph, and otherwise with the nodes."""
    layer, g, kept = nn.Linear(4, 2000), ag.Graph(grad=False, **mode), []
    step = wrap(lambda x: layer(x).tanh()[:5].sum())

    def serve(g):
        outputs = [step(g.constant(np.full(4, k, np.float32))) for k in range(20)]
        kept.append(ag.stack(outputs).value)

    serve(g)
    gc.collect()
    tracemalloc.start()
    try:
        for _ in range(10):
            serve(ag.Graph(**mode) if grad else g)
        in_use = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert in_use < 20 * 2 * 8000  # That is one round's values.
    expected = np.tanh(np.arange(20)[:, None] * layer.weight.value[:5].sum(1) + layer.bias.value[:5]).sum(1)
    assert_allclose(kept, [expected] * 11, atol=1e-5)


def test_truncated_passes_over_several_runs_equal_the_eager_ones():
    layer, found = nn.Linear(2, 2), []
    for options in ({}, {"batch": True}):
        g = ag.Graph(**options)
        states = [g.constant(np.full(2, k, np.float32)) for k in range(3)]
        layer.zero_grad()
        for step in range(12):
            states = [layer(h).tanh() for h in states]
            if step % 4 != 1:  # So some passes reach back over several runs, and some into the middle of one.
                g.backward(ag.stack(states).sum(), truncate=3)
            g.next_time_step()
        found.append(layer.weight.grad)
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6)
