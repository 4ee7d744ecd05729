"""A fault at the n-th place of a call leaves the locks free, the call whole or undone, and the next commit whole.

A seeded sample of the places is tried. With THREADGRAD_EVERY_PLACE=1 all are, and `-s` prints the counts.
"""

import contextlib
import functools
import io
import json
import os
import random
import re
import shutil
import signal
import threading

import numpy as np
import pytest

import ag
import nn
import storage
from tests.interruption import faults
from tests.interruption.model import (
    WIDTH,
    Counting,
    Model,
    batch,
    committed,
    state_after,
    state_of,
)
from tests.storage.helpers import assert_no_blob_is_leaked

SAMPLE = 12

# Python reports and drops what a signal handler raises inside a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Call:
    """Starts two steps after a commit that has one. `check` follows the fault in `run`."""

    def __init__(self, path, cache_bytes):
        self.path, self.store = path, storage.Store(path, cache_bytes=cache_bytes)
        self.model = Model(self.store)
        nn.attach(self.model, self.store)
        self.optimizer, self.backward = Counting(self.model), ag.compile(self.model)
        self.train(0)
        self.store.commit()
        self.train(1)
        self.train(2)

    def train(self, k):
        self.backward(*batch(k))
        self.optimizer.step()

    def assert_whole(self, *choices):
        """The model has had exactly one of these lists of batches, and so has the next commit."""
        state = state_of(self.model)
        (numbers,) = (numbers for numbers in choices if state == state_after(numbers))
        assert self.optimizer.steps == len(numbers) or isinstance(self, Backward)
        self.store.commit()
        assert committed(self.path)[0] == state
        return numbers

    def close(self):
        assert_no_blob_is_leaked(self.store)
        self.store.close()


class Step(Call):
    """It has to sum the gradients of two passes, and to bring their rows back into a cache that holds others."""

    def __init__(self, path, cache_bytes):
        super().__init__(path, cache_bytes)
        self.backward(*batch(2))
        graph = ag.Graph()
        graph.backward(0 * self.model.ids(graph.constant([0, 1])).sum())
        self.store.commit()
        self.store.table("other", 200).put(0, np.ones(200))

    def run(self):
        self.optimizer.step()

    def check(self):
        self.assert_whole([0, 1, 2], [0, 1, 2, 2])
        self.optimizer.step()  # No gradient was lost, and none is applied twice.
        assert state_of(self.model) == state_after([0, 1, 2, 2])
        self.store.commit()


class Backward(Call):
    """Lookups that create rows, and the delivery of their gradients."""

    def run(self):
        self.backward(*batch(3))

    def check(self):
        self.optimizer.step()
        numbers = self.assert_whole([0, 1, 2], [0, 1, 2, 3])
        self.train(4)
        self.assert_whole([*numbers, 4])


class EagerBackward(Backward):
    def run(self):
        graph = ag.Graph()
        graph.backward(self.model(*map(graph.constant, batch(3))))


class Put(Call):
    keys = (0, 1, 107, 900, 901)  # Together they fit half the cache, so they are put in one piece.

    def run(self):
        self.model.ids.table.put(self.keys, np.full((5, WIDTH), 50))

    def check(self):
        rows = self.model.ids.table.get(self.keys, default=0)
        assert rows[:, 0].tolist() in ([3, 3, 1, 0, 0], [50] * 5)
        self.store.commit()
        with storage.Store(self.path, readonly=True) as reader:
            assert reader.verify()["rows"] == 2 * 24 + 3 + 2 * (rows[0, 0] == 50)
            assert (reader.table("ids").get(self.keys, default=0) == rows).all()


class Commit(Call):
    def run(self):
        self.store.commit()

    def check(self):
        assert committed(self.path)[0] in (state_after([0]), state_after([0, 1, 2]))
        self.assert_whole([0, 1, 2])


class Tag(Call):
    def run(self):
        self.store.tag("first")
        self.store.tag("second")
        self.store.delete_tag("first")

    def check(self):
        with storage.Store(self.path, readonly=True) as reader:
            assert reader.tags() == self.store.tags()
        self.assert_whole([0, 1, 2])
        for name, commit in self.store.stats()["tags"].items():  # A handler may have committed first.
            self.store.roll_back(name)
            assert state_of(self.model) == state_after([0] if commit == 1 else [0, 1, 2])


class RollBack(Call):
    def __init__(self, path, cache_bytes):
        super().__init__(path, cache_bytes)
        self.store.tag("good")
        self.store.commit()
        self.train(3)
        self.pinned = self.model.second.value

    def run(self):
        self.store.roll_back("good")

    def check(self):
        state = state_of(self.model)
        assert state in (state_after([0]), state_after([0, 1, 2, 3]))
        self.store.commit()
        assert committed(self.path)[0] == state
        self.run()
        self.train(1)
        assert state_of(self.model) == state_after([0, 1])
        self.store.commit()


class Refresh(Call):
    def __init__(self, path, cache_bytes):
        super().__init__(path, cache_bytes)
        self.reader = storage.Store(path, readonly=True)
        self.served = Model(self.reader)
        nn.attach(self.served, self.reader)
        self.pinned = self.served.second.value  # So that loading it needs new memory.
        self.store.commit()

    def run(self):
        self.reader.refresh()

    def check(self):
        assert state_of(self.served) in (state_after([0]), state_after([0, 1, 2]))
        self.reader.refresh()
        assert state_of(self.served) == state_after([0, 1, 2])
        self.reader.close()


class ApplyChanges(Call):
    """A copy that a model is attached to takes two steps' changes."""

    def __init__(self, path, cache_bytes):
        super().__init__(path, cache_bytes)
        since = self.store.snapshot(path / "copy")
        self.store.commit()
        self.store.export_changes(path / "copy" / "changes", since)
        self.copy = storage.Store(path / "copy")
        self.served = Model(self.copy)
        nn.attach(self.served, self.copy)
        self.pinned = self.served.second.value

    def run(self):
        self.copy.apply_changes(self.copy.path / "changes")

    def check(self):
        state = state_of(self.served, copies=False)
        assert state == committed(self.copy.path, copies=False)[0] and not self.copy.stats()["uncommitted"]
        if state == state_after([0]):
            self.run()
        assert state_of(self.served, copies=False) == state_after([0, 1, 2])
        self.copy.commit()
        assert committed(self.copy.path, copies=False)[0] == state_after([0, 1, 2])
        assert_no_blob_is_leaked(self.copy)
        self.copy.close()


class Fit(Call):
    mode: str

    def run(self):
        def loss(*nodes):  # A sync step takes the mean over its two batches.
            return self.model(*nodes) * (2 if self.mode == "sync" else 1)

        options = {"threads": 2, "mode": self.mode, "store": self.store, "progress": False}
        nn.Trainer(self.model, loss, self.optimizer, **options).fit([batch(k) for k in range(3, 7)])

    def check(self):
        self.store.commit()
        assert_matches_position(*committed(self.path))
        with contextlib.redirect_stderr(io.StringIO()):  # The run may have finished already.
            self.run()
        assert state_of(self.model) == state_after(range(7))


class SyncFit(Fit):
    mode = "sync"


class AsyncFit(Fit):
    mode = "async"


def assert_matches_position(state, text):
    position = json.loads(text or '{"epoch": 0, "batch": 0}')
    used = range(4) if position["epoch"] else [*range(position["batch"]), *position.get("ahead", ())]
    assert state == state_after([0, 1, 2, *(3 + k for k in used)])


@contextlib.contextmanager
def handler_that_commits(call, countdown):
    """The handler makes the commit that `check` then finds whole, and leaves the call to go on."""

    def save(number, frame):
        if isinstance(call, Refresh):
            call.reader.refresh()
            return
        if isinstance(call, ApplyChanges):
            call.copy.commit()
            return
        call.store.commit()
        if isinstance(call, Fit):
            assert_matches_position(*committed(call.path))
        elif not isinstance(call, Put | RollBack):
            assert committed(call.path)[0] in (state_after([0, 1, 2]), state_after([0, 1, 2, 2]))

    before = signal.signal(signal.SIGTERM, save)
    try:
        with faults.signal_at_a_line(countdown, signal.SIGTERM):
            yield
        assert signal.getsignal(signal.SIGTERM) is save
    finally:
        signal.signal(signal.SIGTERM, before)


FAULTS = {
    "ctrl-c": (lambda call, countdown: faults.signal_at_a_line(countdown), KeyboardInterrupt),
    "handler": (handler_that_commits, ()),
    "allocation": (lambda call, countdown: faults.failed_allocation(countdown), MemoryError),
    "write": (lambda call, countdown: faults.failed_write(countdown), OSError),
}
CALLS = [Step, Backward, EagerBackward, Put, Commit, Tag, RollBack, Refresh, ApplyChanges, SyncFit, AsyncFit]


def in_another_thread(function):
    """The locks are re-entrant, so only another thread would find one that is still held."""
    errors = []

    def guarded():
        try:
            function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(300)
    assert not thread.is_alive(), "a lock is still held"
    if errors:
        raise errors[0]


def attempt(kind, fault, path, n):
    inject, expected = FAULTS[fault]
    # With a tiny cache, the call has to write it out.
    cramped = fault == "write" or (fault == "allocation" and not issubclass(kind, Fit))
    call, countdown, raised = kind(path, 1000 if cramped else 1 << 20), faults.Countdown(n), False
    try:
        with inject(call, countdown):
            call.run()
    except expected:
        raised = True
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not [thread for thread in threading.enumerate() if re.match(r"threadgrad-\d", thread.name)]
    in_another_thread(call.check)
    call.close()
    shutil.rmtree(path)
    return countdown, raised


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", CALLS)
def test_a_fault_at_any_place(kind, fault, tmp_path):
    if fault == "write" and kind is Refresh:
        pytest.skip("a refresh writes nothing")
    run = functools.partial(attempt, kind, fault, tmp_path / "store")
    warm = kind(tmp_path / "warm", 1000)  # Compiling kernels is not among the places.
    warm.run()
    warm.store.close()
    places = range(1, run(0)[0].places + 1)
    assert places
    if not os.environ.get("THREADGRAD_EVERY_PLACE"):
        places = sorted({1, *random.Random(0).sample(places, min(SAMPLE, len(places)))})
    fired = raised = 0
    for n in places:
        try:
            countdown, error = run(n)
        except BaseException as error:
            error.add_note(f"with the fault at place {n}")
            raise
        fired, raised = fired + countdown.fired, raised + error
    print(f"\n{kind.__name__}, {fault}: {fired} faults, of which {raised} raised")
    # A small put leaves its write to the background, and the next commit tries that again.
    assert fired and (raised or fault == "handler" or (kind, fault) == (Put, "write"))
