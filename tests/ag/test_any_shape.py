"""One program for many shapes, against eager graphs."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ag
import nn
from ag.compiler import cache
from ag.core.seeds import stream_key
from ag.runtime.host import Pending
from tests.ag.harness import all_cases, as_tuple

pytestmark = pytest.mark.filterwarnings("error")


def first_key():
    """The key with which an eager graph of seed 1 draws."""
    return stream_key(1, 0)


class Counted:
    """A compiled function that counts its recordings, and checks each call against an eager graph."""

    def __init__(self, function, params=(), **options):
        self.function, self.params, self.grad = function, list(params), bool(params)
        recordings = self._recordings = []
        self.compiled = ag.compile(
            lambda *nodes: recordings.append(1) or function(*nodes), grad=self.grad, **options
        )

    @property
    def recordings(self):
        return len(self._recordings)

    def bits(self, values):
        gradients = [np.zeros(p.shape, p.dtype) if p.grad is None else p.grad for p in self.params]
        found = [(x.shape, x.dtype, x.tobytes()) for x in (*values, *gradients)]
        for param in self.params:
            param.zero_grad()
        return found

    def eager(self, *arrays):
        g = ag.Graph(seed=1)
        nodes = as_tuple(self.function(*map(g.constant, arrays)))
        if self.grad:
            g.backward(nodes[0])
        return self.bits([node.value for node in nodes])

    def __call__(self, *arrays):
        values = as_tuple(self.compiled._run(arrays, first_key, None))
        assert self.bits(values) == self.eager(*arrays), [x.shape for x in arrays]
        return values


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def trainable(x, pool):
    """`x`, with its gradient going to the start of a flat Param."""
    return x + x.graph.wrap(pool)[: x.numel()].reshape(x.shape)


def weighed_sum(outputs):
    terms = [y.flatten() * ag.arange(y.numel(), dtype=y.dtype, device=y.device).cos() for y in outputs]
    return sum(term.sum().to(np.float64) for term in terms)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_operator_gives_the_eager_bits_on_shapes_that_it_was_not_recorded_with(case):
    trials = [case.arrays(np.float64, trial) for trial in range(int(os.environ.get("THREADGRAD_SHAPES", 7)))]
    pools = [nn.Param(np.zeros(max(x.size for x in column))) for column in zip(*trials, strict=True)]

    def function(anchor, *nodes):
        given = [
            trainable(x, pool) if x.dtype.kind == "f" else x for x, pool in zip(nodes, pools, strict=True)
        ]
        outputs = as_tuple(case.ours(*given))
        return weighed_sum([anchor, *(y for y in outputs if y.dtype.kind == "f")]), *outputs

    counted = Counted(function, pools)
    for arrays in trials:
        counted(np.zeros(()), *arrays)


def chunks(a, b):
    return sum((part.sum(0) for part in a.split(4)), b)


def halvings(a, b):
    n = a.shape[0]
    while n > 2:
        a, n = a * 0.75, n // 2
    return a


# Each takes two matrices (n, 8) and a third of another length, and gives a matrix (n, 8).
STEPS = (
    lambda a, b, c: a + b,
    lambda a, b, c: (a * b).tanh(),
    lambda a, b, c: a / (a.shape[0] + 1) - b * c.shape[0] ** 0.5,
    lambda a, b, c: a.tanh() if a.shape[0] > 6 else b * 2,
    lambda a, b, c: a - b if a.shape[0] % 2 else a + b.flip(0),
    lambda a, b, c: a if a.shape[0] == c.shape[0] else -a,
    lambda a, b, c: halvings(a, b),
    lambda a, b, c: chunks(a, b) * 0.1,
    lambda a, b, c: sum((a * (k % 3) for k in range(len(c) // 16)), b) * 0.1,
    lambda a, b, c: (a @ b.T * 0.1).tril().softmax(-1) @ b,
    lambda a, b, c: ag.tanh(a @ (c.T @ c) * 0.01),
    lambda a, b, c: ag.scaled_dot_product_attention(a, ag.cat([b, c]), ag.cat([c, b]), num_heads=2),
    lambda a, b, c: a + c.sum(0) * 0.1 + b[:3].sum(0),
    lambda a, b, c: ag.cat([a[a.shape[0] // 2 :], b[: a.shape[0] // 2]]),
    lambda a, b, c: ag.cat([a[::2], b[1::2]]),
    lambda a, b, c: ag.pad(a, (0, 0, 1, 0))[:-1] + b.cumsum(0) * 0.1,
    lambda a, b, c: a * ag.arange(a.shape[0], device=a.device)[:, None].cos(),
    lambda a, b, c: a.view(-1, 2, 4).transpose(0, 1).reshape(a.shape) + b.new_ones(a.shape[0], 1),
    lambda a, b, c: ag.layer_norm(a, 8) + ag.gelu(b),
    lambda a, b, c: ag.dropout(a, 0.3),
    lambda a, b, c: a + ag.grad((a.sin() * b).sum(), a, allow_unused=True),
    lambda a, b, c: a + ag.numpy_operator(lambda x: x.sum(0) * 0.1)(c.detach()),
    lambda a, b, c: a * np.linspace(0, 1, a.shape[0], dtype=np.float32)[:, None],
)
SIZES = [0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 23, 31, 32, 40, 64, 65, 100, 129, 300]


@pytest.mark.parametrize("seed", range(int(os.environ.get("THREADGRAD_PROGRAMS", 24))))
def test_random_programs_give_the_eager_bits_on_random_shapes_from_several_threads(seed, jumpy_threads):
    rng = np.random.default_rng(seed)
    recipe = [(rng.integers(len(STEPS)), *np.maximum(k + 2 - rng.geometric([0.7, 0.3]), 0)) for k in range(6)]
    shapes = [(n, 8) for n in rng.choice(SIZES, 40)], [(m, 8) for m in rng.choice(SIZES, 40)]
    calls = [(floats(*first), floats(*second)) for first, second in zip(*shapes, strict=True)]
    pools = [nn.Param(np.zeros(8 * max(SIZES), np.float32)) for _ in range(2)]

    def function(x, y):
        a, c = trainable(x, pools[0]), trainable(y, pools[1])
        nodes = [a, a.flip(1)]
        for step, first, second in recipe:
            nodes.append(STEPS[step](nodes[first], nodes[second], c))
        return weighed_sum([nodes[-1], c]), nodes[-2]

    counted = Counted(function, pools)
    expected, turn = [counted.eager(*call) for call in calls], threading.Lock()

    def check(k):
        values = counted.compiled._run(calls[k], first_key, held := Pending())
        with turn:  # The threads share the Params, so only one delivers at a time.
            held.apply()
            assert counted.bits(values) == expected[k], (recipe, [x.shape for x in calls[k]])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, [*range(len(calls))] * 2))


def lstm_and_pool():
    lstm = nn.LSTM(8, 6, bidirectional=True)
    return lstm, lambda x: lstm(x)[0].mean(0)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    positions = nn.SinusoidalPositions(8)

    def encode(x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0], device=x.device)
        return layer(positions(x), mask, (x[..., 0] > 9).T)

    return layer, encode


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Conv2d(4, 20, 1)
    )
    return model, lambda x: model(x.reshape(-1, 1, 4, 2))


def in_batch_negatives():
    tower = nn.Linear(8, 4)

    def loss(x):
        vectors = tower(x.flatten(0, 1))
        return nn.cross_entropy(vectors @ vectors.T, ag.arange(vectors.shape[0], device=x.device))

    return tower, loss


@pytest.mark.parametrize("make", [lstm_and_pool, transformer, convolutions, in_batch_negatives])
def test_layers_are_recorded_a_few_times_for_any_batch_and_length(make):
    model, forward = make()
    counted = Counted(lambda x: weighed_sum([forward(x)]), model.parameters())
    shapes = np.random.default_rng(0).integers((20, 9), (32, 16), (60, 2))
    for length, batch in shapes:
        counted(floats(length, batch, 8))
    assert counted.recordings <= 14 and len(set(map(tuple, shapes))) > 40


def test_a_key_value_cache_may_grow():
    def step(x, past):
        keys = ag.cat([past, x], 1)
        return ag.scaled_dot_product_attention(x, keys, keys), keys

    counted, past = Counted(step), floats(2, 0, 4)
    for k in range(300):
        _, past = counted(floats(2, 1, 4) + k / 300, past)
    assert counted.recordings <= 10


def test_batch_norm_tracks_with_the_size_of_each_batch():
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    counted = Counted(ours)
    for n in range(20, 40):
        counted.compiled(x := floats(n, 3))
        theirs(ag.Graph().constant(x))
        np.testing.assert_array_equal(ours.running_var.value, theirs.running_var.value)
    assert counted.recordings == 4


def test_errors_name_the_sizes_of_the_call_that_failed():
    counted = Counted(lambda x, y, index: (x + y).index_select(0, index))
    for n in range(5, 12):
        counted(floats(n), floats(n), np.arange(n - 2))
    assert counted.recordings == 4
    with pytest.raises(IndexError, match=r"25.*\(20,\)"):
        counted.compiled(floats(20), floats(20), np.array([1, 25]))
    with pytest.raises(ValueError, match=r"\(20,\) and \(21,\)"):
        counted.compiled(floats(20), floats(21), np.array([1, 2]))
    counted(floats(20), floats(1), np.array([1, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (1 if type(x.shape[0]) is int else 2),
        lambda x: x * {5: 1, 9: 2}.get(x.shape[0], 3),
        lambda x: x * len(str(x.shape)),
        lambda x: x * np.sqrt(x.shape[0]),
        lambda x: x + ag.numpy_operator(lambda total: total / x.shape[0])(x.sum()),
        lambda x: x + ag.numpy_operator(lambda total, n: np.full(n, total))(x.sum(), n=x.shape[0]),
        lambda x: sum(row * k for k, row in enumerate(x)),
    ],
)
def test_code_that_needs_a_plain_size_gets_it(function):
    counted = Counted(function)
    for n in [*range(5, 14), 9, 5, 30]:
        counted(floats(n))


def test_the_line_that_makes_each_shape_be_recorded_is_named_once():
    compiled = ag.compile(lambda x: x / len(x), grad=False)
    with pytest.warns(UserWarning, match=f"each shape.*{__file__}:\\d+ needs a size") as said:
        for n in range(1, 300):
            assert compiled(np.ones(n))[0] == 1 / n
    assert len(said) == 1


def test_a_loop_over_one_axis_leaves_the_others_free():
    counted = Counted(lambda x: sum(step.tanh() for step in x))
    for batch in range(20, 60):
        for length in (2, 3, 4):
            counted(floats(length, batch))
    assert counted.recordings <= 10


def test_a_value_that_changes_at_every_call_needs_no_new_program_for_new_shapes(monkeypatch):
    built, build = [], cache.Program
    monkeypatch.setattr(cache, "Program", lambda *parts: built.append(1) or build(*parts))
    settings = {"weight": 0.0, "top": 100}
    counted = Counted(lambda x: x[: settings["top"]] * settings["weight"])
    for n in range(10, 90):
        settings["weight"] = n / 7
        counted(floats(n))
    assert len(built) <= 6
    for top in (50, 100, 20):  # The first size hides this change, and the others must not miss it.
        settings["top"] = top
        for n in (12, 13, 14, 15, 16, 30, 70):
            counted(floats(n))


def test_a_function_that_counts_its_calls_runs_once_for_each():
    state = {"calls": 0}

    def function(x):
        state["calls"] += 1
        return x * state["calls"]

    compiled = ag.compile(function, grad=False)
    assert [compiled(np.ones(n))[0] for n in range(1, 40)] == list(range(1, 40))


def test_a_new_thread_records_nothing_and_takes_no_new_memory():
    counted = Counted(lambda x: x.tanh().sum(0))
    for n in range(90, 100):
        counted(floats(n, 3))
    for n in range(50, 90):
        (thread := threading.Thread(target=counted, args=(floats(n, 3),))).start()
        thread.join()
    assert counted.recordings == 4 and len(counted.compiled._cache.workspaces._idle) == 1


def test_a_cycle_of_more_shapes_than_it_can_keep_still_replays_most(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ROWS", 300)
    monkeypatch.setattr(cache, "_MANY_SHAPES", 0)
    counted = Counted(lambda x: x * len(x))  # Each program has three rows.
    for _ in range(5):
        for n in range(1, 111):
            counted(floats(n))
    assert 110 < counted.recordings < 400 and len(counted.compiled._cache.entries) <= 101


def test_dropping_a_function_frees_its_programs_and_params_at_once():
    model = nn.Linear(3, 2)
    compiled, weight = ag.compile(model, grad=False), weakref.ref(model.weight)
    for n in range(20, 30):
        compiled(floats(n, 3))
    programs = [weakref.ref(entry.program) for entry in compiled._cache.entries.values()]
    gc.disable()
    try:
        del compiled, model
        assert not any(program() for program in programs)
    finally:
        gc.enable()
    gc.collect()
    assert weight() is None
