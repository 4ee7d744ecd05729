"""Ctrl-C at random moments, commits and refreshes from other threads, and forks."""

import faulthandler
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
import storage
from tests.interruption.model import Counting, Model, batch, committed, state_after, state_of
from tests.storage.helpers import in_child, start_child

BATCHES = 12


def trainer_for(store, mode, accumulate=1, **options):
    model = Model(store)
    scale = accumulate * (2 if mode == "sync" else 1)  # A step takes the mean over its batches.

    def loss(*nodes):
        return model(*nodes) * scale

    options |= {"threads": 2, "mode": mode, "accumulate": accumulate, "store": store, "progress": False}
    return nn.Trainer(model, loss, Counting(model), **options), model


def batches_in(text):
    position = json.loads(text or '{"epoch": 0, "batch": 0}')
    return [*range(BATCHES)] * position["epoch"] + [*range(position["batch"]), *position.get("ahead", ())]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_ctrl_c_at_random_moments(mode, tmp_path):
    """THREADGRAD_INTERRUPTS sets how many there are in each mode."""
    rng, data, trained = random.Random(0), [batch(k) for k in range(BATCHES)], 0
    with storage.Store(tmp_path / "warm") as store:
        trainer_for(store, mode)[0].fit(data)
    for trial in range(int(os.environ.get("THREADGRAD_INTERRUPTS", 20))):
        path = tmp_path / str(trial // 10)  # Most trials resume a run that the last one interrupted.
        timer = threading.Timer(rng.uniform(0, 0.08), os.kill, (os.getpid(), signal.SIGINT))
        with storage.Store(path, cache_bytes=rng.choice([20_000, 1 << 20])) as store:
            trainer, model = trainer_for(store, mode, commit_every=rng.choice([None, 2]))
            store.commit()
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                trainer.fit(data, epochs=10**6)
            timer.join()
            state, position = committed(path)
            assert state == state_of(model) == state_after(batches_in(position))
            trained += len(batches_in(position))
        if trial % 10 == 9:
            shutil.rmtree(path)
    assert trained


@pytest.mark.parametrize(("mode", "accumulate"), [("sync", 2), ("async", 1)])
def test_a_commit_from_another_thread_has_the_position_of_its_rows(mode, accumulate, tmp_path, jumpy_threads):
    with storage.Store(tmp_path) as store, ThreadPoolExecutor(1) as pool:
        trainer, _ = trainer_for(store, mode, accumulate)
        fitting, seen = pool.submit(trainer.fit, [batch(k) for k in range(BATCHES)], 10**6), set()
        try:
            while len(seen) < 15 and not fitting.done():
                store.commit()
                state, position = committed(tmp_path)
                assert state == state_after(batches_in(position))
                seen.add(position)
        finally:
            trainer.stop()
        fitting.result()


def test_async_batches_that_finished_early_are_not_trained_again(tmp_path):
    later_ones_done = threading.Event()

    def slow_first(x):
        if x[3] == batch(0)[0][3] and threading.current_thread() in waiting:
            later_ones_done.wait(60)
            raise ConnectionError
        return x

    def data(epoch):
        for k in range(BATCHES):
            if k == 5:
                later_ones_done.set()
            yield batch(k)

    with storage.Store(tmp_path) as store:
        model, waiting, check = Model(store), set(), ag.numpy_operator(slow_first)

        def loss(ids, words):
            result = model(check(ids), words)
            waiting.add(
                threading.current_thread()
            )  # Only after the recording, which also calls the operator.
            return result

        options = {"threads": 2, "mode": "async", "store": store, "progress": False}
        with pytest.raises(ConnectionError):
            nn.Trainer(model, loss, Counting(model), **options).fit(data)
        store.commit()
        state, position = committed(tmp_path)
        assert batches_in(position)[:4] == [1, 2, 3, 4] and state == state_after(batches_in(position))
        nn.Trainer(model, model, Counting(model), **options).fit(data)
        assert state_of(model) == state_after(range(BATCHES))


def test_sigterm_saves_a_run(tmp_path):
    def data(epoch):
        for k in range(BATCHES):
            if (epoch, k) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            yield batch(k)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit), storage.Store(tmp_path) as store:
            trainer, model = trainer_for(store, "sync")
            try:
                trainer.fit(data, epochs=10**6)
            finally:
                trained = state_of(model)
    finally:
        signal.signal(signal.SIGTERM, before)
    state, position = committed(tmp_path)
    assert state == trained == state_after(batches_in(position)) and len(batches_in(position)) > BATCHES


def test_a_handler_waits_for_the_end_of_a_hold(tmp_path):
    with storage.Store(tmp_path) as store:
        table = store.table("t", dim=1)
        before = signal.signal(signal.SIGUSR1, lambda *_: store.commit())
        try:
            with store.hold():
                table.put(1, [1])
                signal.raise_signal(signal.SIGUSR1)
                table.put(2, [2])
        finally:
            signal.signal(signal.SIGUSR1, before)
        with storage.Store(tmp_path, readonly=True) as reader:
            assert sorted(reader.table("t")) == [1, 2]


@pytest.mark.parametrize("waiting", ["refresh", "fork", "handler"])
def test_a_hold_may_wait_for_other_threads(waiting, tmp_path):
    with storage.Store(tmp_path) as store:
        nn.attach(nn.Linear(2, 1), store)

    def fork():
        os.waitpid(os.fork() or os._exit(0), 0)

    def run():
        model, reader = nn.Linear(2, 1), storage.Store(tmp_path, readonly=True)
        nn.attach(model, reader)
        trainer = nn.Trainer(model, lambda x: model(x).sum(), nn.optim.SGD(model, lr=1.0), progress=False)
        data, done = [(np.ones((1, 2), "f4"),)] * 3, []
        expected = trainer.evaluate(data)
        signal.signal(signal.SIGUSR1, lambda *_: done.append(reader.refresh()))
        actions = {
            "refresh": lambda: done.append(reader.refresh()),
            "fork": lambda: done.append(fork()),
            "handler": lambda: os.kill(os.getpid(), signal.SIGUSR1),
        }
        thread = threading.Thread(target=actions[waiting])
        with reader.hold():
            thread.start()
            time.sleep(0.05)
            assert trainer.evaluate(data) == expected and not done
        thread.join()
        return len(done)

    assert in_child(run) == 1


def test_a_handler_that_c_code_has_chained_stays(tmp_path):
    def run():
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        with open(tmp_path / "traceback", "w") as file, storage.Store(tmp_path / "store") as store:
            faulthandler.register(signal.SIGUSR1, file, chain=True)
            store.commit()
            signal.raise_signal(signal.SIGUSR1)
        return seen

    assert in_child(run) == [1] and "in run" in (tmp_path / "traceback").read_text()


def test_a_step_with_rows_and_a_dense_gradient_spoils_no_held_value():
    layer = nn.Embedding(4, 2)
    weight, optimizer = layer.weight, nn.optim.SGD(layer, lr=1.0)
    start = weight.value
    expected = start.copy()
    graph = ag.Graph()
    graph.backward(layer(graph.constant([1])).sum())
    weight.accumulate_grad(np.ones((4, 2), "f4"))
    optimizer.step()
    np.testing.assert_array_equal(start, expected)
    np.testing.assert_allclose(weight.value, expected - [[1], [2], [1], [1]], atol=1e-6)


@pytest.mark.parametrize("kind", ["compiled", "eager"])
def test_a_request_sees_one_commit(kind, tmp_path, jumpy_threads):
    class Towers(nn.Module):
        def __init__(self, store):
            self.users, self.items = (nn.StoredEmbedding(store.table(name, 1)) for name in ("users", "items"))
            self.first, self.second = nn.Param([0.0]), nn.Param([0.0])

        def forward(self, keys):
            wrap = keys.graph.wrap
            return ag.cat([wrap(self.first), self.users(keys)[0], self.items(keys)[0], wrap(self.second)])

    def publish(version):
        for name in ("users", "items"):
            writer.table(name).put(1, [version])
        for param in (trained.first, trained.second):
            param.replace_value([version])
        writer.commit()

    def eager(keys):
        with reader.hold():
            return served(ag.Graph(training=False, grad=False).constant(keys)).value

    def follow():
        for version in range(1, 41):
            publish(version)
            reader.refresh()

    with storage.Store(tmp_path) as writer:
        nn.attach(trained := Towers(writer), writer)
        publish(0)
        with storage.Store(tmp_path, readonly=True) as reader, ThreadPoolExecutor(1) as pool:
            served = Towers(reader)
            nn.attach(served, reader)
            request = eager if kind == "eager" else ag.compile(served, training=False, grad=False)
            answers, following = [request([1])], pool.submit(follow)
            while not following.done():
                answers.append(request([1]))
            following.result()
    assert (np.ptp(answers, axis=1) == 0).all() and np.ptp(answers) > 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rows", [False, True])
def test_a_child_forked_during_training_has_a_whole_step_and_can_train(rows):
    class Wide(nn.Module):
        def __init__(self):
            self.params = [nn.Param(np.zeros(100_000, "f4")) for _ in range(3)]
            self.matrix = nn.Embedding.from_pretrained(np.zeros((2, 8), "f4"), freeze=not rows)

        def forward(self, keys):
            return -(self.matrix(keys).sum() + sum(keys.graph.wrap(param).sum() for param in self.params))

    model, stop = Wide(), threading.Event()
    optimizer, backward = nn.optim.SGD(model, lr=1.0), ag.compile(model)

    def train():
        backward([0, 1])
        optimizer.step()

    def keep_training():
        while not stop.is_set():
            train()

    def in_the_child():
        model.zero_grad()
        train()
        values = [param.value for param in model.parameters() if param.requires_grad]
        return {x for value in values for x in np.unique(value).tolist()} == {optimizer.steps}

    train()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            children = [start_child(in_the_child)[1] for _ in range(12)]
        finally:
            stop.set()
        training.result()
    assert [wait() for wait in children] == [True] * 12


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_a_step_without_memory_for_a_new_value_changes_nothing():
    def run():
        small, large = nn.Param(np.zeros(2, "f4")), nn.Param(np.zeros(50_000_000, "f4"))
        optimizer = nn.optim.SGD([small, large], lr=1.0)
        for _ in range(2):
            for param in (small, large):
                param.accumulate_grad(np.ones(param.shape, "f4"))
            if not optimizer.steps:
                optimizer.step()
                large.update(lambda value: value)  # This also frees the spare version.
        pinned = large.value
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (50 << 20), resource.RLIM_INFINITY))
        with pytest.raises(MemoryError, match="no memory for a new value"):
            optimizer.step()
        assert (small.value[0], optimizer.steps) == (-1, 1)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        optimizer.step()
        return small.value[0], large.value[-1], pinned[-1]

    assert in_child(run) == (-2, -2, -1)


def test_resuming_with_an_iterator(tmp_path):
    def stream(start, stop):
        for k in range(start, BATCHES):
            if k == stop:
                raise ConnectionError
            yield batch(k)

    with storage.Store(tmp_path) as store:
        model = Model(store)
        trainer = nn.Trainer(model, model, Counting(model), store=store, progress=False)
        with pytest.raises(ConnectionError):
            trainer.fit(stream(0, 3))

        def stopping(batches):
            for k, each in enumerate(batches):
                if k == 6:
                    trainer.stop()
                yield each

        with pytest.raises(ValueError, match="already trained 3 batches"):
            trainer.fit(stream(0, None))
        trainer.fit(lambda epoch: stopping(stream(0, None)))
        assert state_of(model) == state_after(range(7))
        trainer.fit(lambda epoch: stream(0, None))
        assert state_of(model) == state_after(range(BATCHES))
