"""What all rules share: groups, schedules, clipping, constraints and saved state."""

import copy
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from ag.sparse.row_gradients import newest
from nn.optim import SGD, Adagrad, Adam, Clamp, Combined, MaxNorm, RMSprop, UnitNorm, schedules
from storage import Store


class Mixed(nn.Module):
    """A dense Param, rows in memory and rows on disk, all zeros at first."""

    def __init__(self, store):
        self.dense = nn.Param(np.zeros((2, 3), "f4"), kind="weight")
        self.memory = nn.Embedding.from_pretrained(np.zeros((2, 3), "f4"), freeze=False)
        self.disk = nn.StoredEmbedding(store.table("rows", 3, init="zeros"))

    def push(self, gradients):
        g, gradients = ag.Graph(), np.asarray(gradients, "f4")
        parts = g.wrap(self.dense), self.memory(g.constant([0, 1])), self.disk(g.constant([0, 1]))
        for part, gradient in zip(parts, gradients, strict=True):
            g.backward(part, gradient)

    def values(self):
        return np.stack([self.dense.value, self.memory.weight.value, self.disk.table.get([0, 1])])


@pytest.fixture
def model(tmp_path):
    with Store(tmp_path) as store:
        yield Mixed(store)


@pytest.fixture
def gradients(rng):
    return rng.normal(size=(3, 2, 3))


def test_combined_gives_each_part_its_rule_and_one_norm(model, gradients):
    tables = model.parameters(kind="table")
    parts = Adagrad(tables, lr=0.5), SGD(model.parameters(exclude=tables), lr=schedules.step(2, 1))
    optimizer = Combined(Combined(parts[0]), parts[1], clip_grad_norm=1)
    model.push(gradients)
    optimizer.step()
    assert_allclose(model.values()[:2], -2 * gradients[:2] / np.linalg.norm(gradients), 1e-5)
    assert_allclose(model.values()[2], -0.5 * np.sign(gradients[2]), 1e-5)
    before, optimizer.lr = model.values(), 0
    model.push(gradients)
    optimizer.step()
    assert_array_equal(model.values(), before)


def test_a_param_that_two_rules_claim_is_an_error(model):
    with pytest.raises(ValueError, match="'dense' is claimed by both Adam and SGD"):
        Combined(Adam(model), SGD(model.parameters("dense")))
    with pytest.raises(ValueError, match="give it to Combined"):
        Combined(Adam(model, clip_grad_norm=1))


@pytest.mark.parametrize("p", [1, 2, 3.5, math.inf])
def test_clipping_takes_one_norm_over_summed_dense_and_sparse_gradients(model, gradients, p):
    optimizer = SGD(model, lr=1, clip_grad_norm=0.5, norm_type=p)
    model.push(3 * gradients)
    model.push(-2 * gradients)
    optimizer.step()
    norm = np.linalg.norm(gradients.ravel(), p)
    assert optimizer.grad_norm == pytest.approx(norm, 1e-5)
    assert_allclose(model.values(), -0.5 * gradients / norm, 1e-5)


def test_clipping_by_a_scheduled_value(model, gradients):
    optimizer = SGD(model, lr=1, clip_grad_value=schedules.step(1, 1, 0.25), clip_grad_norm=1e6)
    for _ in range(2):
        model.push(gradients)
        optimizer.step()
    assert_allclose(model.values(), -gradients.clip(-1, 1) - gradients.clip(-0.25, 0.25), 1e-6)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (Clamp(-0.2, 0.5), lambda x, norms: x.clip(-0.2, 0.5)),
        (MaxNorm(1), lambda x, norms: x / np.maximum(norms, 1)),
        (UnitNorm(), lambda x, norms: x / np.maximum(norms, 1e-9)),
    ],
)
def test_constraints(model, gradients, constraint, expected):
    gradients[0, 0] = 0
    model.push(-gradients)
    SGD(model, lr=1, constraint=constraint).step()
    assert_allclose(
        model.values(), expected(gradients, np.linalg.norm(gradients, axis=2, keepdims=True)), 1e-5
    )


@pytest.mark.parametrize("by_hand", [False, True])
def test_clamping_at_every_step_keeps_training_and_its_state(rng, by_hand):
    nn.manual_seed(0)
    x = rng.normal(size=(64, 8)).astype("f4")
    y, layer = x @ np.linspace(-0.12, 0.12, 8, dtype="f4")[:, None], nn.Linear(8, 1)
    step = ag.compile(lambda x, y: ((layer(x) - y) ** 2).mean())
    optimizer = RMSprop(layer, lr=0.002, constraint=None if by_hand else Clamp(-0.1, 0.1))
    losses, squares = [], 0
    for _ in range(100):
        losses.append(step(x, y))
        squares = 0.99 * squares + 0.01 * layer.weight.grad**2
        optimizer.step()
        if by_hand:
            layer.map_parameters(lambda value: value.clip(-0.1, 0.1))
        assert np.abs(nn.parameters_to_vector(layer)).max() <= 0.1
    assert losses[-1] < losses[1] / 20 and np.abs(layer.weight.value).max() == np.float32(0.1)
    assert layer.weight.payload.step == 100
    assert_allclose(layer.weight.payload.data["square_avg"], squares, 1e-4)


def test_gradients_accumulate_in_bounded_memory_until_a_step_or_zero_grad(model):
    optimizer = SGD(model, lr=1)
    model.push(np.full((3, 2, 3), 99))
    optimizer.zero_grad()
    for _ in range(150):
        model.push(np.ones((3, 2, 3)))
    assert newest(model.disk.weight._cell).list_length < 64
    assert_array_equal(model.memory.weight.grad, 150)
    optimizer.step()
    optimizer.step()
    assert_array_equal(model.values(), -150)
    assert not any(entry.has_grad for entry in model.parameters())


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.step(8, 2, 0.5), [8, 8, 4, 4, 2]),
        (schedules.exponential(8, 0.5, end=1), [8, 4, 2, 1, 1]),
        (schedules.hyperbolic(12, 1, end=3), [12, 6, 4, 3, 3]),
        (schedules.cosine(5, 3, end=1), [5, 4, 2, 1, 1]),
        (schedules.linear(0, 3, end=6), [0, 2, 4, 6, 6]),
        (schedules.switch(7, 2, schedules.linear(4, 2)), [7, 7, 4, 2, 0]),
        (schedules.warm_up(2, schedules.exponential(8, 0.5)), [4, 8, 8, 4, 2]),
        (schedules.by_epoch(schedules.exponential(8, 0.5)), [8, 8, 8, 4, 4]),
    ],
    ids=repr,
)
def test_schedules(schedule, expected):
    param, moves = nn.Param(0.0), []
    optimizer = SGD(param, lr=pickle.loads(pickle.dumps(schedule)))
    for t in range(5):
        optimizer.epoch = t // 3
        param.replace_value(0)
        param.accumulate_grad(-1)
        optimizer.step()
        moves.append(param.item())
    assert_allclose(moves, expected, 1e-6)


def test_settings_can_be_assigned_even_those_that_need_new_state():
    param = nn.Param(0.0)
    optimizer = SGD(param, lr=1)
    for name, value, expected in [("lr", 1, 1), ("lr", 2, 3), ("momentum", 0.5, 5), ("lr", 4, 11)]:
        setattr(optimizer, name, value)
        param.accumulate_grad(-1)
        optimizer.step()
        assert param.item() == expected


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: Adam(p, lr=-1), ValueError, "lr.*-1"),
        (lambda p: Adam(p, lr=math.nan), ValueError, "lr.*nan"),
        (lambda p: Adam(p, lr="0.1"), TypeError, "lr.*'0.1'"),
        (lambda p: Adam(p, betas=(0.9, 1)), ValueError, "beta2.*below 1"),
        (lambda p: Adam(p, clip_grad_norm=0), ValueError, "clip_grad_norm"),
        (lambda p: Adam(p, norm_type=None), ValueError, "norm_type"),
        (lambda p: Adam(p, constraint=abs), TypeError, "Clamp"),
        (lambda p: SGD(p, nesterov=True), ValueError, "momentum"),
        (lambda p: Adam([]), ValueError, "no Params"),
        (lambda p: Adam([p.value]), TypeError, "ndarray"),
        (lambda p: Adam([{"params": [p]}]), TypeError, "Combined"),
        (lambda p: Clamp(1, 0), ValueError, "min <= max"),
        (lambda p: schedules.warm_up(5, schedules.by_epoch(abs)), TypeError, "whole schedule"),
    ],
)
def test_bad_settings(make, error, message):
    with pytest.raises(error, match=message):
        make(nn.Param([1.0]))


def test_a_step_that_is_refused_loses_nothing(model, gradients):
    optimizer = SGD(model, lr=lambda t: 1 - 2 * t)
    optimizer.step()
    model.push(gradients)
    with pytest.raises(ValueError, match="lr.*-1 at step 1"):
        optimizer.step()
    optimizer.lr = 1
    optimizer.step()
    assert optimizer.steps == 2
    assert_allclose(model.values(), -gradients, 1e-6)


@pytest.mark.parametrize("path", ["dense", "memory.weight", "disk.weight"])
def test_another_rules_state_stops_the_whole_step(model, gradients, path):
    model.push(gradients)
    Adam(model.parameters(path)).step()
    model.zero_grad()
    before, optimizer = model.values(), SGD(model, lr=1)
    model.push(gradients)
    with pytest.raises(ValueError, match="state of Adam.*clear_payload"):
        optimizer.step()
    assert_array_equal(model.values(), before)
    model.parameters(path)[0].clear_payload()
    optimizer.step()
    assert_allclose(model.values(), before - gradients, atol=1e-6)


def test_state_dict_resumes_exactly(rng):
    def advance(model, optimizer):
        g = ag.Graph()
        g.backward((model(g.constant([0, optimizer.steps % 3])) ** 2).sum())
        optimizer.step()

    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2))
    twin = copy.deepcopy(model)
    optimizer, other = (Adam(m, lr=schedules.cosine(0.1, 9)) for m in (model, twin))
    for _ in range(4):
        advance(model, optimizer)
    twin.load_state_dict(model.state_dict())
    other.load_state_dict(state := pickle.loads(pickle.dumps(optimizer.state_dict())))
    with pytest.raises(ValueError, match="state of Adam"):
        SGD(twin).load_state_dict(state)
    with pytest.raises(ValueError, match="3 Params"):
        Adam(twin[1]).load_state_dict(state)
    for pair in [(model, optimizer), (twin, other)] * 2:
        advance(*pair)
    assert_array_equal(nn.parameters_to_vector(twin), nn.parameters_to_vector(model))


@pytest.mark.parametrize("weights_first", [True, False])
def test_weights_and_state_load_in_either_order(weights_first):
    def build():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 2))
        return model, Adam(model, lr=0.1)

    def train(model, optimizer):
        for _ in range(3):
            g = ag.Graph()
            g.backward(model(g.constant([0, 2])).square().mean())
            optimizer.step()

    (model, optimizer), (twin, other) = build(), build()
    train(model, optimizer)
    weights, state = model.state_dict(), optimizer.state_dict()
    loads = [lambda: nn.load(twin, weights), lambda: other.load_state_dict(state)]
    for load in loads if weights_first else [*reversed(loads), loads[0]]:
        load()
    train(model, optimizer)
    train(twin, other)
    assert_array_equal(nn.parameters_to_vector(twin), nn.parameters_to_vector(model))
    nn.load(twin, weights)  # By now the state describes other weights.
    assert [param.payload for param in twin.parameters()] == [None] * 3


def test_empty_params_can_be_stepped():
    params = [nn.Param(np.zeros(shape, "f4")) for shape in [(0,), (0, 3), (3, 0)]]
    for param in params:
        param.accumulate_grad(param.value)
    Adam(params, clip_grad_norm=1, constraint=UnitNorm()).step()
    assert [param.payload.step for param in params] == [1, 1, 1]
