"""A run with everything that a resume must restore. As a program it sends itself a signal at some batch."""

import os
import sys
import threading

import nn
import storage
from tests.nn.training.models import Classifier, texts

EPOCHS, BATCHES = 3, 41


def train(store, on_batch=lambda count: None, *, epochs=EPOCHS, threads=4, seed=0, **options):
    model = Classifier(store, seed=seed)
    lr = nn.optim.schedules.cosine(0.05, 40)
    optimizer = nn.optim.Adam(model, lr=lr, weight_decay=0.01, clip_grad_norm=0.5)

    def batches(epoch):
        for k, batch in enumerate(texts(8 * BATCHES)(epoch)):
            on_batch(epoch * BATCHES + k)
            yield batch

    trainer = nn.Trainer(
        model, model.loss, optimizer, threads=threads, store=store, **{"progress": False, **options}
    )
    return trainer.fit(batches, epochs, validation=texts(40, seed=1), metrics={"accuracy": model.accuracy})


def signal_at(batch, number, delay):
    """The delay lets the signal fall anywhere in a step or a commit."""

    def on_batch(count):
        if count == batch:
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()
        if count == batch + 20:  # on a machine so busy that the timer is late
            threading.Event().wait(0.5)

    return on_batch


if __name__ == "__main__":
    path, batch, number, delay = sys.argv[1:]
    with storage.Store(path, cache_bytes=1 << 14) as store:
        train(store, signal_at(int(batch), int(number), float(delay)), commit_every=2)
