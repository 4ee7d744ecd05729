"""A compiled function follows the shared state that it read while it was recorded, or says that it cannot."""

import functools
import random
import threading
import types

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

import ag
import nn
from storage import Store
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


@pytest.mark.parametrize("case", READS)
def test_it_records_again_when_what_it_read_has_changed_and_only_then(s, case):
    read, change = READS[case]
    f, recordings = counting(lambda x: x * np.float32(read(s)), grad=False)
    before = f(X)
    assert_array_equal(f(X), X * np.float32(read(s)))
    assert len(recordings) == 1
    change(s)
    assert (f(X) != before).any()
    assert_array_equal(f(X), X * np.float32(read(s)))
    assert len(recordings) == 2


def test_it_follows_a_refresh_but_ignores_a_commit(s):
    s.store.commit()
    with Store(s.store.path, readonly=True) as reader:
        served = reader.table("t")
        f, recordings = counting(lambda x: x * served.get(1), grad=False)
        f(X)
        put(s)
        s.store.commit()
        assert (f(X).tolist(), len(recordings)) == ([[1, 0]], 1)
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


def test_recording_at_every_call_is_reported_once_with_the_line(s):
    def function(x):
        return x * s.p.grad

    f = ag.compile(function, grad=False)
    with pytest.warns(UserWarning, match=f"every call.*py:{function.__code__.co_firstlineno + 1} ") as said:
        for k in range(1, 30):
            add_gradient(s)
            assert f(X).tolist() == [[k, -6 * k]]
    assert [warning.filename for warning in said] == [__file__]


def test_it_goes_on_after_the_store_is_closed(s):
    row, size = (
        ag.compile(f, grad=False) for f in (lambda x: x * s.table.get(2), lambda x: x * len(s.table))
    )
    row(X), size(X)
    s.store.close()
    assert_array_equal(row(X), X)
    with pytest.warns(UserWarning, match="test_guards.py:.*cannot be read again"):
        assert_array_equal(size(X), 3 * X)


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
}


@pytest.mark.parametrize("case", DRAWS)
def test_a_random_draw_stays_fixed_and_is_reported(case):
    f = ag.compile(DRAWS[case], grad=False)
    with pytest.warns(UserWarning, match=r"draws random numbers at .*test_guards.py:\d+"):
        first = f(np.ones(2))
    assert_array_equal(f(np.ones(2)), first)


def test_a_draw_inside_a_library_is_reported(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with pytest.warns(UserWarning, match="draws random numbers"):
        ag.compile(lambda x: x + scipy.stats.norm.rvs())(1.0)


def test_draws_that_are_not_frozen_are_not_reported():
    noisy = ag.numpy_operator(lambda x: x + RNG.random())
    direct = ag.compile(lambda x: ag.numpy_operator(lambda v: v + np.random.rand())(x), grad=False)
    for f in (ag.compile(lambda x: noisy(x), grad=False), direct):
        assert f(1.0) != f(1.0)
    seeded = ag.compile(lambda x: x + np.random.default_rng(3).random())
    assert seeded(np.zeros(())) == np.random.default_rng(3).random()

    def beside_a_loader(x):
        loader.start()
        loader.join()
        return x

    loader, done = threading.Thread(target=np.random.rand), threading.Event()
    bystander = threading.Thread(target=done.wait)
    bystander.start()
    try:
        assert ag.compile(beside_a_loader)(1.0) == 1
    finally:
        done.set()
