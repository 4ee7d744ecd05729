"""`ag.function` against the same code without it. test_operators.py and test_batching.py do so at scale."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn

MODES = ({}, {"lazy": True}, {"batch": True})
State = namedtuple("State", "h c")


@pytest.fixture(params=MODES, ids=["eager", "lazy", "batched"])
def g(request):
    return ag.Graph(seed=0, **request.param)


class Reader(nn.Module):
    def __init__(self):
        self.words, self.mix = nn.Embedding(5, 3), ag.function(nn.Linear(3, 3))

    @ag.function
    def step(self, key, h):
        return ag.dropout(self.mix(h * self.words(key)), 0.3).tanh()

    def forward(self, keys):
        h = keys.graph.constant(np.ones(3, np.float32))
        for key in keys:
            h = self.step(key, h)
        return h.sum()


@ag.function
def twice(x):
    return 2 * x


def test_all_modes_give_the_bits_of_plain_code():
    model, keys, found = Reader(), [1, 4, 1, 0], []

    def plain(keys):
        h = keys.graph.constant(np.ones(3, np.float32))
        for key in keys:
            h = ag.dropout(model.mix.__wrapped__(h * model.words(key)), 0.3).tanh()
        return h.sum()

    def gradients():
        taken = [param.grad.copy() for param in model.parameters()]
        model.zero_grad()
        return taken

    for loss, lazy in ((plain, False), (model, False), (model, True)):
        g = ag.Graph(lazy=lazy, seed=3)
        g.backward(y := loss(g.constant(keys)))
        found.append([y.value, *gradients()])
    found.append([ag.compile(model, seed=3)(keys), *gradients()])
    assert len(found[0]) == 4 and all(x.any() for x in found[0])
    for other in found[1:]:
        for ours, theirs in zip(other, found[0], strict=True):
            assert_array_equal(ours, theirs, strict=True)


def test_it_is_recorded_for_each_shape_value_and_mode():
    seen = []
    scale = ag.function(lambda x, by: seen.append((x.shape, by)) or x * by)
    for training in (True, False) * 4:
        g = ag.Graph(training=training)
        for shape, by in (((2,), 1), ((3,), 1), ((2,), 1.0), ((2,), -0.0), ((2,), 0.0), ((2,), 1)):
            y = scale(g.constant(np.ones(shape, int)), by).value
            assert y.dtype.kind == np.array(by).dtype.kind and np.signbit(y[0]) == np.signbit(by)
    assert 2 * 5 <= len(seen) <= 2 * 5 + 5  # Those that came before the first repeat need confirming.


def test_arguments_and_results_keep_their_structure(g):
    @ag.function
    def mix(state, x, extra, *, weight, nothing=None):
        assert type(state) is State and nothing is None
        y = state.h - state.c * x + extra["a"][0] / extra["b"] * weight
        return {"state": State(y, state.c), "same": [y, None]}

    weight = nn.Param([2.0])
    for h in (1.0, 5.0):
        state, extra = (
            State(g.variable([h]), g.variable([3.0])),
            {"a": [g.constant([8.0])], "b": g.constant([4.0])},
        )
        out = mix(state, np.float32([7]), extra, weight=weight)
        assert (out["state"].h.item(), out["state"].c.item(), out["same"][1]) == (h - 21 + 4, 3, None)
    g.backward(out["state"].h + out["state"].c + out["same"][0])
    assert (state.h.grad, state.c.grad, weight.grad) == ([2], [-13], [4])


def test_one_node_may_come_twice_or_be_a_param_of_the_function(g, rng):
    weight = nn.Param(w := rng.normal(size=(40, 40)))
    product = ag.function(lambda x, y: (x @ y + x * y + y @ weight).sum())
    x = g.variable(value := rng.normal(size=(40, 40)))
    g.backward(product(x, x) + product(x, g.wrap(weight)))
    ones = np.ones((40, 40))
    assert_allclose(x.grad, ones @ value.T + value.T @ ones + 2 * value + 2 * ones @ w.T + w)
    assert_allclose(weight.grad, 2 * value.T @ ones + value + ones @ w.T + w.T @ ones)


def test_a_python_float_keeps_its_digits_beside_float64(g):
    multiply = ag.function(lambda x, y: x * y)
    assert multiply(g.constant(np.ones(1)), g.constant(0.1)).item() == 0.1
    assert ag.compile(multiply, grad=False)(np.ones(1), 0.1) == 0.1


@pytest.mark.parametrize("mode", MODES)
def test_strings_outlive_their_arguments(mode):
    g, last = ag.Graph(grad=False, **mode), ag.function(lambda words: ag.cat([words[1:], ["end"]]))
    results = [last(g.constant([f"a{k}", f"b{k}"])) for k in range(3)]
    results[0].value, gc.collect(), [g.constant(["xx", "yy"]) for _ in range(9)]
    assert [y.value.tolist() for y in results] == [[f"b{k}", "end"] for k in range(3)]


def test_a_numpy_operator_sees_true_operands(g):
    inverse = ag.numpy_operator(np.linalg.inv, lambda grad, y, x: -y.T @ grad @ y.T)
    f = ag.function(lambda x: inverse(x * 2).sum())
    xs = [g.variable(k * np.eye(2)) for k in (1, 2)]
    g.backward(total := f(xs[0] + 0) + f(xs[1]))
    assert total.item() == 1.5 and (xs[1].grad == -1 / 8).all()


def test_grad_works_inside_it(g):
    slope = ag.function(lambda x: ag.grad((x**3).sum(), x))
    x = g.variable([1.0, 2.0])
    g.backward(slope(x).sum())
    assert_allclose(x.grad, [6, 12])


def test_it_follows_new_values_freezing_and_replaced_parts():
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU()), np.float32([-1])
    fast = ag.function(model)
    compiled, g = ag.compile(fast), ag.Graph()

    def results():
        g.backward(y := fast(g.constant(x)))
        return {y.item(), fast(ag.Graph().constant(x)).item(), compiled(x).item()}

    for value in (-2, -3):
        model[0].weight.update(lambda w: w * 0 + value)  # noqa: B023
        assert results() == {-value}
    model[0].weight = nn.Param([[4.0]], requires_grad=False)
    assert results() == {0} and not model[0].weight.has_grad
    model[1], model[0].weight.requires_grad = nn.Identity(), True
    assert results() == {-4} and model[0].weight.grad == [[-2]]


def test_an_optimizer_follows_a_change_within_a_wrapped_module():
    inner = nn.Sequential(nn.Linear(1, 1))
    model = nn.Sequential(ag.function(ag.function(inner)))
    optimizer = nn.optim.SGD(model, lr=1)
    for _ in range(2):
        inner[0] = nn.Linear(1, 1)
        inner[0].bias.replace_value([0])
        ag.compile(model)([1.0])
        optimizer.step()
        assert inner[0].bias.item() == -1


@pytest.mark.parametrize("hashable", [False, True])
def test_modules_that_are_equal_keep_their_own_params(g, hashable):
    @dataclasses.dataclass(unsafe_hash=hashable)
    class Scale(nn.Module):
        @ag.function
        def forward(self, x):
            return x * self.factor

    first, second = Scale(), Scale()
    first.factor, second.factor = nn.Param(2.0), nn.Param(3.0)
    compiled = ag.compile(lambda module, x: module(x), grad=False, static="module")
    for module, expected in ((first, 2), (second, 3)):
        assert module(g.constant(1.0)).item() == compiled(module, 1.0) == expected


def test_arrays_become_constants_under_detect_anomaly_too(g):
    with ag.detect_anomaly():
        assert ag.function(lambda x, y: x + y.relu())(g.constant(1.0), np.array(2, np.float32)).item() == 3


def test_a_compiled_function_knows_that_it_looked_at_a_length():
    bag = nn.EmbeddingBag.from_pretrained(np.ones((3, 1), np.float32))
    compiled = ag.compile(ag.function(lambda keys: bag(keys, [0]) * len(keys)), grad=False)
    assert [compiled([1] * n).item() for n in (2, 5)] == [2, 5]


def test_a_batched_graph_transposes_a_weight_once():
    weight, g = nn.Param(np.ones((3, 3), np.float32)), ag.Graph(batch=True)
    step = ag.function(lambda x: x @ x.graph.wrap(weight).T)
    with ag.profile(g) as report:
        g.backward(ag.stack([step(g.constant([1.0, k, 0.0])) for k in range(4)]).sum())
    assert report.operators["matmul"].calls == 1 and weight.grad.tolist() == [[4, 6, 0]] * 3


def test_a_model_with_functions_is_saved_copied_and_freed():
    model = Reader()

    def loss(model):
        return model(ag.Graph(seed=0).constant([1, 2])).item()

    expected = loss(model)
    assert list(model.state_dict()) == ["words.weight", "mix.weight", "mix.bias"]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert loss(other) == expected
        other.map_parameters(np.zeros_like)
        assert loss(other) == 0 != loss(model) == expected
    assert pickle.loads(pickle.dumps(twice)) is twice
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_threads_share_it(jumpy_threads):
    model = Reader()

    def loss(seed):
        g = ag.Graph(seed=seed, **MODES[seed % 3])
        g.backward(total := ag.stack([model(g.constant([k, seed % 5])) for k in range(5)]).sum())
        return total.item()

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(loss, range(30)))
    gradient = model.words.weight.grad.copy()
    model.zero_grad()
    assert found == list(map(loss, range(30)))
    assert_allclose(gradient, model.words.weight.grad, atol=1e-4)


def test_a_call_that_fails_leaves_an_eager_graph_as_it_was():
    model, g = Reader(), ag.Graph()
    h = model.step(g.constant(1), g.constant([1.0, 2.0, 3.0]))
    with pytest.raises(IndexError, match="Embedding: key 5 is out of range"):
        model.step(g.constant(5), h)
    assert [x.operator for x in g.nodes()].count("Embedding") == 1
    g.backward(model.step(g.constant(2), h).sum())
    assert not model.words.weight.grad[[0, 3, 4]].any()


def test_mistakes_are_named():
    g = ag.Graph()
    x, cleared = g.constant([1.0]), ag.Graph()
    old = cleared.constant([1.0])
    cleared.clear()
    for fn, arguments, error, message in [
        (lambda y: y if y > 0 else -y, [x], RuntimeError, "<lambda>: the function is recorded once"),
        (lambda y: y + x, [x], ValueError, "add: node 0 belongs to another graph"),
        (lambda y: y * y.graph.next_time_step(), [x], RuntimeError, "cannot start a time step"),
        (lambda y: x, [x], ValueError, "Pass it to the function as an argument"),
        (lambda y: (y, 3), [x], TypeError, "must return a node.*got Node, int"),
        (lambda y: y @ np.ones((2, 2), "f4"), [x], ValueError, "matmul: shapes"),
        (lambda y, z: y, [x, {1}], TypeError, "hashable.*set"),
        (lambda g, key: g.constant(key), [g, 3], TypeError, "none is a node.*in place of the graph"),
        (lambda g, y: y, [g, x], TypeError, "cannot take a graph"),
        (lambda y, z: y, [x, ag.Graph().constant(1)], ValueError, "belongs to another graph"),
        (lambda y: y, [old], ValueError, "its graph was cleared"),
    ]:
        with pytest.raises(error, match=message):
            ag.function(fn)(*arguments)
    with pytest.raises(TypeError, match="expected a function, got int"):
        ag.function(3)


def test_a_value_that_keeps_changing_gives_a_warning():
    x, ignore = ag.Graph(lazy=True).constant([1.0]), ag.function(lambda x, k: -x)
    with pytest.warns(UserWarning, match="recorded 1024 times.*g.constant"):
        for k in range(1025):
            ignore(x, k)
