"""Whatever Python value changes between calls, a compiled function gives what the eager graph gives now."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from ag.compiler import cache
from tests.ag.test_compile import counting

pytestmark = pytest.mark.filterwarnings("error")

SCALE = 1.0
SETTINGS = {"shift": 0.5, "unread": 0}
NUMBERS = [1, 1.0, True, 0.0, -0.0, 2, 0.25, -3.5, np.float32(1.5)]
X = np.array([[1, -2, 3], [0.5, 4, -1]], np.float32)


@dataclasses.dataclass(slots=True)
class Schedule:
    weight: float = 1.0


class Block(nn.Module):
    gain = 1.0

    def __init__(self):
        self.linear, self.activation, self.leaky = nn.Linear(3, 3), ag.tanh, nn.LeakyReLU(0.1)
        self.mask, self.terms, self.repeats = np.ones(3, np.float32), [1.0], 1
        self.schedule, self.options = Schedule(), types.SimpleNamespace(residual=False)

    @property
    def total(self):
        return sum(self.terms)

    def forward(self, x):
        for _ in range(self.repeats):
            y = self.activation(self.linear(x)) * self.mask * self.gain
            x = x + y if self.options.residual else y
        return self.leaky(x) * self.schedule.weight + self.total + getattr(self, "extra", 0)


def _new_model(monkeypatch, rng):
    """A loss function, the Params that it has now, and ways to change what it reads."""
    block, offset, recent = Block(), 0.0, collections.deque([0.0], 2)
    parts = nn.ModuleDict({"a": block, "b": nn.Linear(3, 3)})

    def helper(x, power=1):
        return x * (SCALE * power) + SETTINGS["shift"]

    def loss(x):
        for part in parts.values():
            x = part(x)
        return (helper(x) + offset + recent[0]).sum(), 1 / (x * SCALE)  # The second shows the sign of a zero.

    def set_offset():
        nonlocal offset
        offset = number()

    def number():
        return rng.choice(NUMBERS)

    def set_or_delete(name):
        delattr(block, name) if name in vars(block) else setattr(block, name, number())

    changes = [
        set_offset,
        functools.partial(set_or_delete, "extra"),
        functools.partial(set_or_delete, "gain"),
        lambda: monkeypatch.setitem(globals(), "SCALE", number()),
        lambda: monkeypatch.setitem(SETTINGS, rng.choice(list(SETTINGS)), number()),
        lambda: monkeypatch.setattr(Block, "gain", number()),
        lambda: setattr(helper, "__defaults__", (number(),)),
        lambda: recent.append(number()),
        lambda: block.mask.__setitem__(-1, number()),
        lambda: setattr(block, "mask", np.full(rng.choice([1, 3]), number(), np.float32)),
        lambda: block.terms.append(number()),
        lambda: block.terms.__setitem__(0, number()),
        lambda: setattr(block, "repeats", rng.randrange(1, 3)),
        lambda: setattr(block, "activation", rng.choice([ag.tanh, ag.relu])),
        lambda: setattr(block.leaky, "negative_slope", rng.choice([0.1, 0.5])),
        lambda: setattr(block.schedule, "weight", number()),
        lambda: setattr(block.options, "residual", not block.options.residual),
        lambda: setattr(block, "linear", nn.Linear(3, 3)),
        lambda: setattr(block.linear, "bias", rng.choice([None, nn.Param(np.ones(3, np.float32))])),
        lambda: block.linear.weight.replace_value(np.full((3, 3), rng.random())),
        lambda: setattr(block.linear.weight, "requires_grad", not block.linear.weight.requires_grad),
        lambda: parts.update({(first := next(iter(parts))): parts.pop(first)}),
    ]
    return loss, parts, changes


def _in_graph(function):
    def call(x):
        g = ag.Graph()
        results = function(g.constant(x))
        g.backward(results[0])
        return [result.value for result in results]

    return call


@pytest.mark.parametrize("kind", ["compile", "function"])
@pytest.mark.parametrize("seed", range(4))
def test_it_equals_the_eager_graph_after_any_change(monkeypatch, kind, seed):
    nn.manual_seed(seed)
    rng, runs = random.Random(seed), []
    loss, model, changes = _new_model(monkeypatch, rng)

    def counted(x):
        runs.append(1)
        return loss(x)

    ours = ag.compile(counted) if kind == "compile" else _in_graph(ag.function(counted))

    def outcome(function, x):
        model.zero_grad()
        return [*function(x), *(p.grad if p.has_grad else None for p in model.parameters())]

    calls = 0
    for change in rng.sample(changes * 2, 2 * len(changes)):
        change()
        for _ in range(rng.choice([1, 5, 8])):  # Often enough for the recording to be replayed.
            calls, x = calls + 1, X[: rng.choice([1, 2, 2, 2])]
            for found, expected in zip(outcome(ours, x), outcome(_in_graph(loss), x), strict=True):
                assert_array_equal(found, expected, strict=True)
    assert len(runs) < 0.8 * calls


def test_a_counter_counts_as_in_eager_code():
    class Warmup(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * min(self.steps / 8, 1)

    f = ag.compile(Warmup(), grad=False)
    assert [float(f(8.0)) for _ in range(10)] == [1, 2, 3, 4, 5, 6, 7, 8, 8, 8]


def test_an_annealed_number_keeps_the_program(monkeypatch):
    built, build = [], cache.Program
    monkeypatch.setattr(cache, "Program", lambda *parts: built.append(1) or build(*parts))
    schedule, w = Schedule(), nn.Param(2.0)
    f = ag.compile(lambda x: x * w * schedule.weight)
    for k in range(300):
        schedule.weight = k / 4
        w.zero_grad()
        assert (f(1.0), w.grad) == (k / 2, k / 4)
    assert len(built) == 2


def test_values_that_it_does_not_read_cause_no_recording(monkeypatch):
    layer = nn.Linear(3, 3)
    f, recordings = counting(lambda x: layer(x).sum() + SETTINGS["shift"])
    for k in range(20):
        layer.history = [k]
        monkeypatch.setitem(SETTINGS, "unread", k)
        layer.weight.replace_value(np.full((3, 3), k))
        f(X)
    assert len(recordings) == 2


def test_a_callback_anneals_a_weight_under_a_trainer():
    schedule, model = Schedule(0.0), nn.Linear(1, 1, bias=False)
    model.weight.replace_value([[0]])

    def anneal(history):
        schedule.weight += 1

    optimizer = nn.optim.SGD(model, lr=1.0)
    trainer = nn.Trainer(
        model, lambda x: model(x).sum() * schedule.weight, optimizer, threads=1, progress=False
    )
    trainer.fit([(np.ones((1, 1), np.float32),)] * 50, 4, callbacks=[anneal])
    assert model.weight.value == -50 * (0 + 1 + 2 + 3)
