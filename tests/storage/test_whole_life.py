"""Three processes: one trains from a stream and is killed, one ships its changes to a replica, and one serves that."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np

import ag
import nn
from storage import Store
from tests.interruption.model import Counting, Model, batch, committed, state_after, state_of
from tests.storage.helpers import contents, in_child, start_child

BATCHES, AT_A_TIME, FATAL_STEP = 40, 8, 21


def train(path, served, arrivals, fatal_step=None):
    """More batches arrive only when the server has seen all before them, so it meets many commits."""

    def source(cursor):
        return ((batch(k), k + 1) for k in range(cursor or 0, arrived))

    def die(history):
        if optimizer.steps == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    with Store(path, cache_bytes=20_000) as store:
        optimizer = Counting(model := Model(store))
        trainer = nn.Trainer(model, model, optimizer, store=store, commit_every=3, progress=False)
        for arrived in arrivals:
            trainer.fit_stream(source, callbacks=[die], report_every=1)
            deadline = time.monotonic() + 200
            while served.value < arrived:
                assert time.monotonic() < deadline, "the changes have not reached the server"
                time.sleep(0.001)


def ship(path, replica_path, served):
    with Store(path, readonly=True) as source, Store(replica_path) as replica:
        while served.value < BATCHES:
            source.refresh()
            if source.stats()["commit"] > (since := replica.stats()["commit"]):
                source.export_changes(path.with_name("changes"), since)
                replica.apply_changes(path.with_name("changes"))
            time.sleep(0.001)


def serve(path, served, until):
    """Every batch adds 1 to each value that a request reads, so all are equal within one commit."""
    with Store(path, readonly=True) as store:
        nn.attach(model := Model(store), store)

        def values(ids, words):
            return ag.cat([model.ids(ids)[0], ids.graph.wrap(model.first), model.words(words)[0]])

        def follow():
            while served.value < until:
                store.refresh()

        request, seen = ag.compile(values, training=False, grad=False), set()
        (thread := threading.Thread(target=follow, daemon=True)).start()
        while until not in seen:
            answer = request([0], [["word 0"]])
            with store.hold():
                best = model.ids.table.search(np.ones((1, 4)), 1, metric="dot")[1].item()
                assert best == model.second.value.sum()
            assert np.ptp(answer) == 0 and answer[0] >= served.value
            seen.add(int(answer[0]))
            served.value = int(answer[0])
        thread.join()
        return seen


def test_train_kill_resume_ship_and_serve(tmp_path):
    source, replica, served = tmp_path / "source", tmp_path / "replica", multiprocessing.RawValue("q", 1)
    train(source, served, [1])
    with Store(source, readonly=True) as store:
        store.snapshot(replica, state=False)
    serve(replica, served, 1)  # The children inherit the kernels that this and the training have loaded.

    children = [
        start_child(lambda: ship(source, replica, served)),
        start_child(lambda: serve(replica, served, BATCHES)),
    ]
    arrivals = range(AT_A_TIME, BATCHES + 1, AT_A_TIME)
    try:
        assert in_child(lambda: train(source, served, arrivals, FATAL_STEP)) == -signal.SIGKILL
        assert committed(source)[0] in [state_after(range(steps)) for steps in range(17, FATAL_STEP)]
        assert in_child(lambda: train(source, served, arrivals[2:])) is None
    except BaseException:
        for pid, _ in children:
            os.kill(pid, signal.SIGKILL)
        raise
    shipped, seen = (wait() for _, wait in children)

    assert shipped is None and seen >= set(arrivals)
    with Store(source, readonly=True) as trained, Store(replica, readonly=True) as copy:
        nn.attach(model := Model(copy), copy)
        assert state_of(model, copies=False) == committed(source)[0] == state_after(range(BATCHES))
        assert copy.verify() == trained.verify() and copy.stats()["commit"] == trained.stats()["commit"]
        for name in trained.tables():
            assert contents(copy.table(name)) == contents(trained.table(name))
