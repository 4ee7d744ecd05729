"""A compiled function follows the shared state that it read while it was recorded."""

import functools
import random
import time
import types

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

import ag
import nn
from storage import Store, StoreError
from tests.ag.test_compile import counting

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[1.0, -2.0]], np.float32)


@pytest.fixture
def s(tmp_path):
    nn.manual_seed(0)
    with Store(tmp_path / "store") as store:
        table = store.table("t", dim=2)
        table.put([1, 2, 3], [[1, 0], [1, 1], [0, 1]])
        layer, p, rows = nn.Linear(2, 2), nn.Param([1.0, 2.0]), nn.StoredEmbedding(table)
        serve = functools.partial(ag.compile, training=False, grad=False)
        predict = serve(layer)
        yield types.SimpleNamespace(
            store=store,
            table=table,
            layer=layer,
            p=p,
            rows=rows,
            predict=predict,
            look_up=serve(rows),
            twice_removed=serve(lambda x: x * predict(X) * len(table)),
        )


def eager(function, x):
    return function(ag.Graph(training=False).constant(x)).value


def add_gradient(s):
    s.p.accumulate_grad([1.0, 3.0])


def step(s):
    add_gradient(s)
    nn.optim.Adam(s.p).step()


def train_a_row(s):
    g = ag.Graph()
    g.backward(s.rows(g.constant([1])).sum())


def put(s):
    s.table.put([1, 7], [[5, 6], [1, 0.9]])


def new_bias(s):
    s.layer.bias.replace_value([5, 6])


def new_weight(s):
    s.layer.weight = nn.Param(np.eye(2, dtype=np.float32))


READS = {
    "grad": (lambda s: 0 if s.p.grad is None else s.p.grad, add_gradient),
    "has_grad": (lambda s: s.p.has_grad, add_gradient),
    "payload": (lambda s: s.p.payload.step if s.p.payload else 0, step),
    "requires_grad": (lambda s: s.p.requires_grad, lambda s: setattr(s.p, "requires_grad", False)),
    "a table's has_grad": (lambda s: s.rows.parameters()[0].has_grad, train_a_row),
    "get": (lambda s: s.table.get(1), put),
    "get after a step": (lambda s: s.table.get(1), lambda s: (train_a_row(s), nn.optim.SGD(s.rows).step())),
    "len": (lambda s: len(s.table), lambda s: s.table.delete(1)),
    "in": (lambda s: 7 in s.table, put),
    "keys": (lambda s: s.table.keys().sum(), put),
    "iteration": (lambda s: max(s.table), put),
    "batches": (lambda s: next(s.table.batches())[1].sum(), put),
    "nearest": (lambda s: s.table.nearest([1, 0.9], 1)[0][0], put),
    "version": (lambda s: int(s.table.version[:5], 16), put),
    "frozen": (lambda s: s.table.frozen, lambda s: s.rows.freeze()),
    "tables": (lambda s: "u" in s.store, lambda s: s.store.table("u", dim=1)),
    "compiled": (lambda s: s.predict(X), new_bias),
    "compiled, new Param": (lambda s: s.predict(X), new_weight),
    "compiled lookup": (lambda s: s.look_up([1]), put),
    "compiled twice, Param": (lambda s: s.twice_removed(X), new_bias),
    "compiled twice, table": (lambda s: s.twice_removed(X), put),
    "graph": (lambda s: eager(s.layer, X), new_bias),
    "graph, new Param": (lambda s: eager(lambda x: x @ s.layer.weight, X), new_weight),
    "graph, constant": (lambda s: ag.Graph().constant(s.p).value, step),
    "graph lookup": (lambda s: eager(s.rows, [1]), put),
}


def assert_settles(f, recordings, expected):
    for _ in range(4):
        recordings.clear()
        assert_array_equal(f(X), expected)
    assert not recordings


@pytest.mark.parametrize("case", READS)
def test_it_records_again_when_what_it_read_has_changed_and_only_then(s, case):
    read, change = READS[case]
    f, recordings = counting(lambda x: x * np.float32(read(s)), grad=False)
    before = f(X)
    assert_settles(f, recordings, X * np.float32(read(s)))
    change(s)
    assert (f(X) != before).any()
    assert_settles(f, recordings, X * np.float32(read(s)))


def test_it_follows_a_refresh_but_ignores_a_commit(s):
    s.store.commit()
    with Store(s.store.path, readonly=True) as reader:
        served = reader.table("t")
        f, recordings = counting(lambda x: x * served.get(1), grad=False)
        f(X), f(X)
        put(s)
        s.store.commit()
        assert (f(X).tolist(), len(recordings)) == ([[1, 0]], 2)
        reader.refresh()
        assert f(X).tolist() == [[5, -12]]


def test_inner_dropout_and_backward_happen_at_every_call():
    ones, p = np.ones(64, np.float32), nn.Param(1.0)
    mask, loss = ag.compile(ag.dropout, grad=False, seed=0), ag.compile(lambda x: x * p)
    for inner in (mask, lambda x: ag.dropout(ag.Graph().constant(x)).value):
        f = ag.compile(lambda x, inner=inner: x * inner(ones), grad=False)
        assert (f(ones) != f(ones)).any()

    def backward(x):
        g = ag.Graph()
        g.backward(g.constant(3.0) * p)
        return x

    for function in (lambda x: x * loss(3.0), backward):
        p.zero_grad()
        f = ag.compile(function, grad=False)
        f(1.0), f(1.0)
        assert p.grad == 6


def test_recording_at_every_call_is_reported_once_with_the_cause():
    f = ag.compile(lambda x: x if RNG.random() < 2 else -x, grad=False)
    with pytest.warns(UserWarning, match="every call.*random numbers from `RNG`") as said:
        for _ in range(250):
            f(X)
    assert [warning.filename for warning in said] == [__file__]


def test_it_raises_as_the_eager_graph_does_after_the_store_is_closed(s):
    size = ag.compile(lambda x: x * len(s.table), grad=False)
    for _ in range(3):
        size(X)
    s.store.close()
    with pytest.raises(StoreError, match="closed"):
        size(X)


RNG = np.random.default_rng(0)


class Noisy(nn.Module):
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def noise(self):
        return self.rng.randn(2)

    def forward(self, x):
        return x + self.noise()


DRAWS = {
    "np.random": lambda x: x + np.random.randn(2),
    "random": lambda x: x * random.random(),
    "a global": lambda x: x + RNG.normal(size=2),
    "a default": lambda x, draw=RNG.random: x + draw(),
    "a closure": (lambda rng: lambda x: x + rng.random())(np.random.default_rng(0)),
    "a partial": functools.partial(lambda rng, x: x + rng.random(), random.Random(0)),
    "unseeded": lambda x: x + np.random.default_rng().random(),
    "a submodule": nn.Sequential(nn.ReLU(), Noisy()),
    "a library": lambda x: x + scipy.stats.norm.rvs(),
    "the clock": lambda x: x + time.perf_counter_ns() % 2**20,
    "an iterator": functools.partial(lambda numbers, x: x + next(numbers), iter(range(99))),
}


@pytest.mark.parametrize("case", DRAWS)
def test_what_differs_at_each_call_is_never_frozen(case):
    for f in (ag.compile(DRAWS[case], grad=False), functools.partial(eager, ag.function(DRAWS[case]))):
        assert len({f(np.ones(2)).tobytes() for _ in range(12)}) == 12


def test_it_draws_the_numbers_that_eager_code_would():
    compiled, plain = ag.compile(Noisy(), grad=False), Noisy()
    for _ in range(8):
        assert_array_equal(compiled(np.ones(2)), eager(plain, np.ones(2)))


def test_a_numpy_operator_draws_at_each_replay_without_a_new_recording():
    noisy = ag.numpy_operator(lambda x: x + RNG.random())
    f, recordings = counting(noisy, grad=False)
    assert len({float(f(1.0)) for _ in range(9)}) == 9
    assert len(recordings) == 2
