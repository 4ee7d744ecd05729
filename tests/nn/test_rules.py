"""The update rules against PyTorch and NumPy, on dense Params and on rows."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from nn import optim
from nn.optim import schedules
from storage import Store
from tests.storage.helpers import read_state

RULES = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.01, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.9), "weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {"betas": (0.5, 0.9), "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.9), "amsgrad": True}),
    ("RAdam", {}),
    ("RAdam", {"betas": (0.5, 0.9), "weight_decay": 0.1, "eps": 1e-3}),
]
SHAPES = [(5, 7), (7,), ()]
RATE = schedules.warm_up(10, schedules.cosine(0.02, 150, 0.001))


def push(layer, keys, gradient):
    g = ag.Graph()
    g.backward(layer(g.constant(keys)), gradient)


def follow_pytorch(torch, rng, name, settings, dtype, clipped):
    ours = [nn.Param(np.asarray(rng.normal(size=shape), dtype)) for shape in SHAPES]
    theirs = [torch.tensor(param.value.copy(), requires_grad=True) for param in ours]
    extras = {"lr": RATE, "clip_grad_norm": 6, "clip_grad_value": 1.5} if clipped else {}
    optimizer = getattr(optim, name)(ours, **settings, **extras)
    peer = getattr(torch.optim, name)(theirs, **settings)
    for t in range(200):
        for param, tensor in zip(ours, theirs, strict=True):
            noise = np.asarray(rng.normal(size=param.shape), dtype)
            param.accumulate_grad(0.3 * param.value + noise)
            tensor.grad = 0.3 * tensor.detach() + torch.tensor(noise)
        optimizer.step()
        if clipped:
            peer.param_groups[0]["lr"] = RATE(t)
            assert optimizer.grad_norm == pytest.approx(
                torch.nn.utils.clip_grad_norm_(theirs, 6).item(), 1e-5
            )
            torch.nn.utils.clip_grad_value_(theirs, 1.5)
        peer.step()
    tolerance = 1e-11 if dtype == "f8" else 1e-5
    for param, tensor in zip(ours, theirs, strict=True):
        assert_allclose(param.value, tensor.detach(), tolerance, tolerance)
        for key, array in param.payload.data.items():
            assert_allclose(array, peer.state[tensor][key], tolerance, tolerance)


@pytest.mark.parametrize(("name", "settings"), RULES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("clipped", [False, True])
def test_200_steps_follow_pytorch(torch, rng, name, settings, dtype, clipped):
    follow_pytorch(torch, rng, name, settings, dtype, clipped)


@pytest.mark.parametrize("clipped", [False, True])
def test_lamb_follows_its_paper(rng, clipped):
    weights, m, v = [rng.normal(size=(4, 5)), np.zeros(3)], [0, 0], [0, 0]
    params = [nn.Param(w) for w in weights]
    optimizer = optim.LAMB(
        params, RATE if clipped else 0.01, weight_decay=0.1, clip_grad_norm=clipped or None
    )
    for t in range(1, 201):
        gradients = [rng.normal(size=w.shape) for w in weights]
        scale = min(1 / (np.sqrt(sum((g**2).sum() for g in gradients)) + 1e-6), 1) if clipped else 1
        for k, g in enumerate(gradients):
            params[k].accumulate_grad(g)
            m[k], v[k] = 0.9 * m[k] + 0.1 * scale * g, 0.999 * v[k] + 0.001 * (scale * g) ** 2
            move = m[k] / (1 - 0.9**t) / (np.sqrt(v[k] / (1 - 0.999**t)) + 1e-6) + 0.1 * weights[k]
            trust = np.linalg.norm(weights[k]) / np.linalg.norm(move) or 1
            weights[k] = weights[k] - (RATE(t - 1) if clipped else 0.01) * trust * move
        optimizer.step()
    for param, w in zip(params, weights, strict=True):
        assert_allclose(param.value, w, 1e-10)


@pytest.mark.parametrize(("beta", "l1", "l2"), [(1, 0, 0), (1, 1.5, 0.5), (0, 0.7, 0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 2e-5)])
def test_ftrl_follows_its_paper(tmp_path, rng, beta, l1, l2, dtype, tolerance):
    """Its algorithm 1: logistic regression on sparse features, one example at a time."""
    alpha, z, n, truth = 0.3, np.zeros(40), np.zeros(40), 2 * rng.normal(size=40) * (np.arange(40) < 20)

    def weights(i):
        return 0 if abs(z[i]) <= l1 else -(z[i] - np.sign(z[i]) * l1) / ((beta + n[i] ** 0.5) / alpha + l2)

    with Store(tmp_path) as store:
        layer = nn.StoredEmbedding(store.table("weights", 1, init="zeros", dtype=dtype))
        step = ag.compile(lambda keys, y: nn.binary_cross_entropy_with_logits(layer(keys).sum(), y))
        optimizer = optim.FTRL(layer, alpha, beta, l1, l2)
        for _ in range(400):
            keys = rng.choice(40, 5, replace=False)
            y, w = float(truth[keys].sum() > rng.logistic()), np.array([weights(i) for i in keys])
            g = 1 / (1 + np.exp(-w.sum())) - y
            z[keys] += g - (np.sqrt(n[keys] + g * g) - np.sqrt(n[keys])) / alpha * w
            n[keys] += g * g
            step(keys, np.array(y, dtype))
            optimizer.step()
        ours, expected = layer.table.get(range(40))[:, 0], np.array([weights(i) for i in range(40)])
        state = layer.table.optimizer_state(range(40))
    assert_allclose(ours, expected, tolerance, tolerance)
    assert_allclose([state["z"][:, 0], state["n"][:, 0]], [z, n], 10 * tolerance, 10 * tolerance)
    assert_array_equal(ours == 0, expected == 0)
    assert (ours == 0).any() == (l1 > 0)


@pytest.mark.parametrize("beta", [0, 1])
def test_ftrl_without_penalties_is_adagrad_from_any_start_and_at_any_rate(rng, beta):
    start = rng.normal(size=30)
    ours, theirs = nn.Param(start), nn.Param(start)
    optimizer = optim.Combined(
        optim.FTRL([ours], RATE, beta), optim.Adagrad([theirs], RATE, eps=beta + 1e-300)
    )
    for gradient in rng.normal(size=(50, 30)) * (rng.random((50, 30)) < 0.5):
        ours.accumulate_grad(gradient)
        theirs.accumulate_grad(gradient)
        optimizer.step()
    assert_allclose(ours.value, theirs.value, 1e-10)


def test_rowwise_adagrad(rng):
    layer, gradient = (
        nn.Embedding.from_pretrained(np.zeros((2, 3), "f4"), freeze=False),
        rng.normal(size=(2, 3)),
    )
    optimizer = optim.RowwiseAdagrad(layer, lr=1)
    for _ in range(2):
        push(layer, [0, 1], gradient.astype("f4"))
        optimizer.step()
    unit = gradient / np.sqrt((gradient**2).mean(axis=1, keepdims=True))
    assert_allclose(layer.weight.value, -unit * (1 + 0.5**0.5), 1e-5)
    assert layer.weight.payload.data["sum"].shape == (2, 1)


class Lion(optim.Optimizer):
    def __init__(self, params, lr=0.1, beta=0.9, **options):
        self.lr, self.beta = lr, beta
        super().__init__(params, **options)

    def state(self, width):
        return {"mean": width}

    @staticmethod
    def update(value, grad, mean, lr, beta):
        for i in range(len(value)):
            mean[i] = beta * mean[i] + (1 - beta) * grad[i]
            value[i] -= lr * np.sign(mean[i])


class Normalized(Lion):
    def state(self, width):
        return {"mean": width, "length": (1, 2.0)}

    @staticmethod
    def update(value, grad, step, mean, length, lr, beta):
        mean[:] = beta * mean + (1 - beta) * grad
        length += np.sqrt(np.sum(grad**2))
        value -= lr / step * mean / length[0]


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        *((getattr(optim, name), settings) for name, settings in RULES),
        *((rule, {}) for rule in (optim.LAMB, optim.FTRL, optim.RowwiseAdagrad, Lion, Normalized)),
    ],
)
def test_a_row_moves_as_a_dense_param_of_its_own_would(tmp_path, rng, rule, settings):
    start = rng.normal(size=(12, 9)).astype("f4")
    with Store(tmp_path) as store:
        table = store.table("rows", 9)
        table.put(range(12), start)
        layers = [nn.StoredEmbedding(table), nn.Embedding.from_pretrained(start, freeze=False)]
        dense = [nn.Param(row) for row in start]
        optimizer = rule([*layers, *dense], **settings)
        for _ in range(20):
            keys, gradient = rng.integers(0, 12, 10), rng.normal(size=(10, 9)).astype("f4")
            for layer in layers:
                push(layer, keys, gradient)
            for key, row in zip(keys, gradient, strict=True):
                dense[key].accumulate_grad(row)
            optimizer.step()
        expected = [param.value for param in dense]
        assert (expected != start).any()
        assert_allclose(table.get(range(12)), expected, atol=1e-6)
        assert_allclose(layers[1].weight.value, expected, atol=1e-6)


def test_100_adam_steps_on_disk_with_spills_and_a_reopen(tmp_path, rng):
    size, dim = 3000, 16
    w = rng.normal(size=(size, dim))
    m, v, t = np.zeros_like(w), np.zeros_like(w), np.zeros((size, 1))
    with Store(tmp_path) as store:
        store.table("rows", dim).put(range(size), w)
    for _ in range(2):
        with Store(tmp_path, cache_bytes=64 << 10) as store:  # A tenth of the rows with their state.
            layer = nn.StoredEmbedding(store.table("rows"))
            step = ag.compile(lambda keys, target, layer=layer: ((layer(keys) - target) ** 2).sum())
            optimizer = optim.Adam(layer, lr=0.01)
            for _ in range(50):
                keys, target = rng.integers(0, size, 400), rng.normal(size=(400, dim)).astype("f4")
                step(keys, target)
                optimizer.step()
                g, k = np.zeros_like(w), np.unique(keys)
                np.add.at(g, keys, 2 * (w[keys] - target))
                t[k], m[k], v[k] = t[k] + 1, 0.9 * m[k] + 0.1 * g[k], 0.999 * v[k] + 0.001 * g[k] ** 2
                w[k] -= 0.01 * m[k] / (1 - 0.9 ** t[k]) / (np.sqrt(v[k] / (1 - 0.999 ** t[k])) + 1e-8)
    with Store(tmp_path, readonly=True) as store:
        assert_allclose(store.table("rows").get(range(size)), w, atol=2e-5)
        state = read_state(store.table("rows"), range(size))
    assert_array_equal(state["row_steps"], t)
    assert_allclose(state["exp_avg"], m, atol=1e-5)
    assert_allclose(state["exp_avg_sq"], v, atol=1e-5)


@pytest.mark.parametrize("rule", [Lion, Normalized])
def test_a_users_rule_does_what_its_python_does(rng, rule):
    param, value = nn.Param(np.ones(4, "f4")), np.ones(4)
    optimizer, mean, length = rule(param, lr=schedules.linear(0.1, 20)), np.zeros(4), np.full(1, 2.0)
    for t in range(10):
        param.accumulate_grad(gradient := rng.normal(size=4))
        optimizer.step()
        state = (mean,) if rule is Lion else (t + 1, mean, length)
        rule.update(value, gradient, *state, 0.1 - t / 200, 0.9)
    assert_allclose(param.value, value, 1e-5)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_index_error_in_a_rule_is_caught_and_leaves_no_lock():
    class Careless(Lion):
        @staticmethod
        def update(value, grad):
            value[len(value)] = grad[0]

    param = nn.Param([1.0], name="w")
    param.accumulate_grad([1])
    with pytest.raises(RuntimeError, match="Careless.update raised.*'w'"):
        Careless(param).step()
    param.apply_delta([1])
    assert param.item() == 0


def rebinds(value, grad, mean):
    mean = mean + grad
    value -= mean


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"update": lambda self, value: None}, "staticmethod"),
        ({"update": staticmethod(optim.Optimizer.update)}, "needs a @staticmethod update"),
        ({"update": staticmethod(lambda value, rate: None)}, "'rate'"),
        ({"update": staticmethod(rebinds)}, r"mean\[:\] ="),
        ({"update": staticmethod(lambda value: value.tolist().nothing)}, "cannot be compiled"),
        ({"state": lambda self, width: {"mean": -1}}, "lengths from 0"),
    ],
)
def test_mistakes_in_a_rule(members, message):
    param = nn.Param([1.0])
    param.accumulate_grad([1])
    with pytest.raises((TypeError, ValueError), match=message):
        type("Mine", (Lion,), members)(param).step()
    assert param.item() == 1 and param.has_grad


def test_decaying_state_skips_the_denormals():
    param, tiny = nn.Param(np.ones(20, "f4")), np.finfo("f4").tiny
    optimizer = optim.Adam(param, betas=(0.6, 0.6))
    for t in range(220):
        param.accumulate_grad(np.full(20, float(t == 0)))
        optimizer.step()
        assert all(((x == 0) | (x >= tiny)).all() for x in param.payload.data.values())
    assert not param.payload.data["exp_avg"].any()
    assert tiny / 4 > 0  # The thread's own arithmetic is as it was.


def test_a_new_process_loads_a_rule_from_the_kernel_cache():
    script = "import nn; p = nn.Param([1.0]); p.accumulate_grad([1]); nn.optim.SGD(p).step()"
    exec(script)
    refuse = "import numba.core.compiler as c; c.compile_extra = None; "
    subprocess.run([sys.executable, "-c", refuse + script], check=True)
