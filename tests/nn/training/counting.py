"""A model whose weights count how often each event of a log was trained. As a program it kills itself."""

import os
import signal
import sys
import threading
import time

import numpy as np

import nn
import storage

EVENTS = 400


class Counter(nn.Module):
    """A step with the rate 1 raises an event's row and its dense weight alike, by 1 / the step's batches."""

    def __init__(self, store):
        self.rows = nn.StoredEmbedding(store.table("events", dim=1, init="zeros", dtype=np.float64))
        self.dense = nn.Embedding.from_pretrained(np.zeros((EVENTS, 1)), freeze=False)

    def loss(self, events):
        return -(self.rows(events) + self.dense(events)).sum()

    def counts(self):
        rows = self.rows.table.get(np.arange(EVENTS), default=0)
        np.testing.assert_array_equal(rows, self.dense.weight.value)
        return rows[:, 0]


def trainer_for(store, **options):
    model = Counter(store)
    optimizer = nn.optim.SGD(model, lr=1)
    return model, nn.Trainer(model, model.loss, optimizer, store=store, progress=False, **options)


def log(end=EVENTS, on_batch=lambda start: None):
    """Like a live log, it cuts its batches differently each time that it is read."""

    def source(cursor):
        start = cursor["next"] if cursor else 0
        rng, cursor = np.random.default_rng(start), {}
        while start < end:
            on_batch(start)
            events = np.arange(start, min(start + rng.integers(1, 4), end))
            start = cursor["next"] = events[-1] + 1
            yield (events,), cursor

    return source


if __name__ == "__main__":
    path, mode, last = sys.argv[1:]
    killing = threading.Timer(0.003, os.kill, (os.getpid(), signal.SIGKILL))

    def on_batch(start):
        if start >= int(last) and killing.ident is None:
            killing.start()
        if start >= int(last) + 50:  # on a machine so busy that the timer is late
            time.sleep(60)

    def keep_committing():
        while True:
            store.commit()

    with storage.Store(path) as store:
        trainer = trainer_for(store, threads=3, mode=mode, commit_every=5)[1]
        threading.Thread(target=keep_committing, daemon=True).start()  # These fall while threads are at work.
        trainer.fit_stream(log(on_batch=on_batch))
