"""The promises of docs/threads.md, in their order."""

import contextlib
import copy
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from nn.optim import SGD, Adam
from storage import Store
from tests.storage.helpers import read_state

pytestmark = pytest.mark.usefixtures("jumpy_threads")

THREADS = 8
WIDE = 1 << 15  # Native code stays in a row this long for long enough to be caught half way.


def together(work):
    """Runs `work(k)` in each of the threads, and gives the results."""
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda k: (start.wait(), work(k))[1], range(THREADS)))


def while_training(train, watch, steps=60):
    """Half of the threads train, and the others watch until they have finished."""
    training = set(range(0, THREADS, 2))

    def work(k):
        try:
            for _ in range(steps if k in training else 0):
                train()
        finally:
            training.discard(k)
        while k % 2 and training:
            watch()

    together(work)


class Counters(nn.Module):
    """A dense Param, a row in memory and a row on disk. The gradient of every number is -1."""

    def __init__(self, store, width=WIDE):
        self.dense = nn.Param(np.zeros(width, "f4"))
        self.memory = nn.Embedding.from_pretrained(np.zeros((1, width), "f4"), freeze=False)
        self.disk = nn.StoredEmbedding(store.table("rows", width, init="zeros"))

    def parts(self, keys):
        return keys.graph.wrap(self.dense) * 1, self.memory(keys), self.disk(keys)

    def forward(self, keys):
        return -sum(part.sum() for part in self.parts(keys))

    def values(self):
        return np.stack([self.dense.value, self.memory.weight.value[0], self.disk.table.get(0, default=0)])


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as store:
        yield store


def trainer(model, optimizer):
    step = ag.compile(model)
    return lambda: (step([0]), optimizer.step())


def test_1_a_compiled_function_and_a_table_can_be_shared(store):
    layer = nn.StoredEmbedding(table := store.table("rows", 512))
    read = ag.compile(lambda keys: layer(keys) * 2, grad=False)
    keys = np.arange(800).reshape(100, 8)  # All threads meet each new key at about the same time.
    seen = together(lambda k: [read(np.roll(batch, k)) for batch in keys])
    assert len(table) == 800
    for k, rows in enumerate(seen):
        assert_array_equal(rows, table.get(np.roll(keys, k, axis=1)) * 2)


def test_2_no_gradient_is_lost_or_applied_twice(store):
    model = Counters(store)
    train = trainer(model, optimizer := SGD(model, lr=1))
    together(lambda k: [train() for _ in range(100)])
    assert_array_equal(model.values(), THREADS * 100)
    assert optimizer.steps == THREADS * 100


def test_2_nor_is_a_change_by_hand():
    param, ones = nn.Param(np.zeros(WIDE, "f4")), np.ones(WIDE, "f4")
    together(lambda k: [(param.accumulate_grad(ones), param.apply_delta(-ones)) for _ in range(200)])
    assert_array_equal([param.value, param.grad], THREADS * 200)


class Mirror(nn.optim.Optimizer):
    """Keeps its state equal to the value, except in the middle of an update."""

    def state(self, width):
        return {"mirror": width}

    @staticmethod
    def update(value, grad, mirror):
        value -= grad
        mirror[:] = value


def test_3_nobody_sees_half_of_an_update(store):
    model = Counters(store)

    def watch():
        for param in (model.dense, model.memory.weight):
            twin = copy.copy(param)  # The value and the payload of one moment.
            assert not twin.payload or not (twin.value != twin.payload.data["mirror"]).any()
        assert not np.ptp(model.values(), axis=1).any()

    while_training(trainer(model, Mirror(model)), watch)
    assert_array_equal(read_state(model.disk.table, [0])["mirror"], model.values()[2:])


def test_4_backward_uses_the_values_that_its_forward_saw(store):
    model = Counters(store, 64)
    train = trainer(model, SGD(model, lr=1))

    def work(k):
        for _ in range(30):
            g = ag.Graph()
            x, keys = g.variable(np.ones(64, "f4")), g.constant(0)
            y = x * model.dense + x * model.memory(keys) + x * model.disk(keys)
            train()
            g.backward(y.sum(), params=[])
            assert_array_equal(x.grad, y.value)

    together(work)


def test_5_a_model_can_be_evaluated_while_it_is_trained(store):
    model = Counters(store)
    evaluate, seen = ag.compile(model.parts, training=False, grad=False), threading.local()

    def watch():
        parts = np.vstack(evaluate([0]))
        assert not np.ptp(parts, axis=1).any()
        assert (parts[:, 0] >= getattr(seen, "last", 0)).all()
        seen.last = parts[:, 0]

    while_training(trainer(model, SGD(model, lr=1)), watch)
    assert_array_equal(model.values(), THREADS // 2 * 60)


def test_6_sync_training_gives_the_same_bits(tmp_path, rng):
    batches = [(rng.integers(0, 50, (16, 5)), rng.integers(0, 3, 16)) for _ in range(40)]

    def train(folder, seed):
        nn.manual_seed(0)
        with Store(tmp_path / folder) as store:
            table = store.table("rows", 8, admit_after=2)
            model = nn.Sequential(nn.StoredEmbeddingBag(table), nn.Dropout(0.2), nn.Linear(8, 3))

            def loss(keys, labels):
                return nn.cross_entropy(model(keys), labels)

            options = {"threads": THREADS, "seed": seed, "store": store, "progress": False}
            nn.Trainer(model, loss, Adam(model, lr=0.05), **options).fit(batches, epochs=3)
            return nn.parameters_to_vector(model).tobytes() + table.get(range(50)).tobytes()

    assert train("a", seed=1) == train("b", seed=1) != train("c", seed=2)


def train_and_commit_forever(path):
    """Each step adds exactly 1 everywhere, so a commit in the middle of one would show."""
    sys.setswitchinterval(1e-6)
    store = Store(path, cache_bytes=0)
    nn.attach(model := Counters(store, 4096), store)
    step, optimizer, turn = ag.compile(model), Mirror(model), threading.Lock()

    def train():
        while True:
            with turn:
                step([0])
                optimizer.step()

    threading.excepthook = lambda failure: (sys.excepthook(*failure[:3]), os._exit(1))
    for _ in range(THREADS - 1):
        threading.Thread(target=train, daemon=True).start()
    while True:
        if steps := int(model.values().min()):
            store.commit()
            print(steps, flush=True)
        time.sleep(0.001)


def check_commit(store, at_least):
    nn.attach(model := Counters(store, 4096), store)
    state = read_state(model.disk.table, [0])["mirror"]
    mirrors = [param.payload.data["mirror"] for param in (model.dense, model.memory.weight)]
    found = np.unique(np.vstack([model.values(), state, *mirrors]))
    assert len(found) == 1 and found[0] == model.dense.payload.step >= at_least


def test_7_a_killed_run_leaves_a_whole_commit(tmp_path, rng, pytestconfig):
    script = f"import tests.test_promises as t; t.train_and_commit_forever({str(tmp_path)!r})"
    for _ in range(2):
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as child:
            try:
                for _ in range(15):
                    committed = int(child.stdout.readline())
                    with Store(tmp_path, readonly=True) as store:
                        check_commit(store, committed)
                time.sleep(rng.uniform(0, 0.02))
            finally:
                child.kill()
            committed = max([committed, *map(int, child.stdout.read().split())])
        with Store(tmp_path) as store:
            store.verify()
            check_commit(store, committed)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("part", "name"), [(0, "Param 'dense'"), (1, "'memory.weight'"), (2, "table 'rows'")]
)
def test_8_a_step_with_a_gradient_that_is_not_finite_changes_nothing(store, part, name, bad):
    model = Counters(store, 3)
    train = trainer(model, optimizer := SGD(model, lr=1, momentum=0.5))
    train()
    g = ag.Graph()
    g.backward(model(g.constant(0)))
    g.backward(model.parts(g.constant(0))[part], np.float32([1, bad, 1]))
    with pytest.raises(FloatingPointError, match=name):
        optimizer.step()
    assert_array_equal(model.values(), 1)
    assert optimizer.steps == 1 and not any(entry.has_grad for entry in model.parameters())
    train()
    assert_array_equal(model.values(), 2.5)


def test_8_nor_can_such_a_gradient_slip_in_after_the_check():
    # A step checks both, and is then busy with the large one for a while.
    large, small = nn.Param(np.zeros(1 << 20, "f4")), nn.Param(np.zeros(1, "f4"))
    optimizer, ones = SGD([large, small], lr=1), np.ones(large.shape, "f4")

    def train():
        large.accumulate_grad(ones)
        small.accumulate_grad([1])
        with contextlib.suppress(FloatingPointError):
            optimizer.step()

    train()
    while_training(train, lambda: (time.sleep(0.005), small.accumulate_grad([np.nan])))
    assert small.item() < 0
