"""The classifier's network, and how it lies in a store."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ag
import storage
from nn.core.attachment import attach, attached_model
from nn.core.module import Module
from nn.distributed.checkpoints import SHARD_RECORD
from nn.layers.embedding import StoredEmbeddingBag
from nn.layers.linear import Linear
from nn.text import labels
from nn.text.ngrams import NGrams
from storage.backend import copy_table

NGRAMS = "ngrams"
_TABLES = (labels.TABLE, NGRAMS)
_RECORDS = (labels.RECORD, "model.out.weight", "model.out.bias")
_BATCH_SIZE = 512


class Model(Module):
    """The mean of a text's n-gram embeddings, then a linear layer (Joulin et al., 2017)."""

    def __init__(self, store: storage.Store, seed: int = 0) -> None:
        self._classes: tuple[str, np.ndarray] | None = None  # With the version of their table.
        self.ngrams = StoredEmbeddingBag(store.table(NGRAMS), mode="mean")
        self.out = Linear(self.ngrams.embedding_dim, len(self.classes))
        # `manual_seed` would reseed the whole program, and is shared with other threads.
        rng, bound = np.random.default_rng(seed), 1 / math.sqrt(self.ngrams.embedding_dim)
        for param in self.out.weight, self.out.bias:
            assert param is not None
            param.replace_value(rng.random(param.shape, np.float32) * (2 * bound) - bound)
        attach(self, store)

    @property
    def store(self) -> storage.Store:
        return self.ngrams.table.store

    @property
    def classes(self) -> np.ndarray:
        """The labels that the store has now. A refresh may have brought those of another classifier."""
        version = self.store.table(labels.TABLE).version
        if self._classes is None or self._classes[0] != version:
            self._classes = version, labels.read(self.store)
        return self._classes[1]

    def forward(self, keys: ag.Node, offsets: ag.Node) -> ag.Node:
        return self.out(self.ngrams(keys, offsets))

    def probabilities(self, ngrams: NGrams, classes: np.ndarray) -> Iterator[np.ndarray]:
        """Those of `classes`, batch by batch. There is one batch even of no texts."""
        for which in np.array_split(np.arange(len(ngrams)), len(ngrams) // _BATCH_SIZE + 1):
            with self.store.hold():
                if (stored := self.classes) is not classes and not np.array_equal(stored, classes):
                    raise ValueError(
                        f"{self.store.path} now holds a classifier with other labels; load it again"
                    )
                g = ag.Graph(training=False, grad=False)
                batch = ag.softmax(self(*map(g.constant, ngrams.take(which))), -1).value
            yield batch


def model_in(store: storage.Store, seed: int = 0) -> Model:
    if not all(name in store for name in _TABLES):
        raise ValueError(f"{store.path} holds no classifier; train one first")
    return model if isinstance(model := attached_model(store), Model) else Model(store, seed)


def _check_whole(store: storage.Store) -> None:
    if store._session.records.read(SHARD_RECORD):
        raise ValueError(f"{store.path} is one shard; join them with `python -m nn.distributed merge`")


def opened(path: str | os.PathLike[str]) -> Model:
    """The model in a read-only store, which is closed when the model is no longer used."""
    store = storage.Store(path, readonly=True)
    try:
        _check_whole(store)
        return model_in(store)
    except BaseException:
        store.close()
        raise


def copy(source: storage.Store, path: str | os.PathLike[str]) -> None:
    """Replaces the classifier at `path`, if there is one, in one commit."""
    _check_whole(source)
    # A read-only store may show an earlier classifier than its folder now holds, so it is written again.
    if not source.readonly and Path(path).expanduser().resolve() == source.path:
        return
    with storage.Store(path) as target, source.hold():
        records = target._session.records
        if (target.tables() or records.names()) and tuple(target.tables()) != _TABLES:
            raise FileExistsError(
                f"{target.path} holds something else than a classifier; choose another folder"
            )
        for name in target.tables():
            target.delete_table(name)
        for name in records.names():
            records.delete(name)
        for name in _TABLES:
            copy_table(source.table(name), [target])
        for name in _RECORDS:
            if record := source._session.records.read(name):
                records.write(name, record)
