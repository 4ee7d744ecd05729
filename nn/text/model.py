"""The classifier's network, attached to its store."""

import math
from typing import NamedTuple

import numpy as np

import ag
import storage
from nn.core.attachment import attach, attached_model
from nn.core.module import Module
from nn.layers.embedding import StoredEmbeddingBag
from nn.layers.linear import Linear
from nn.text import labels
from nn.text import settings as stored_settings
from nn.text.ngrams import NGrams
from nn.text.settings import Settings

NGRAMS = "ngrams"
TABLES = (labels.TABLE, NGRAMS)


class Description(NamedTuple):
    """What the store held after so many moves to another commit."""

    moves: int
    classes: np.ndarray
    settings: Settings


class Model(Module):
    """A text's n-gram embeddings, pooled, then a linear layer (Joulin et al., 2017)."""

    description: Description

    def __init__(self, store: storage.Store, seed: int = 0) -> None:
        self.ngrams = StoredEmbeddingBag(store.table(NGRAMS))
        self._read_description()
        self.out = Linear(self.ngrams.embedding_dim, len(self.description.classes))
        # `manual_seed` would reseed the whole program, and is shared with other threads.
        rng, bound = np.random.default_rng(seed), 1 / math.sqrt(self.ngrams.embedding_dim)
        for param in self.out.weight, self.out.bias:
            assert param is not None
            param.replace_value(rng.random(param.shape, np.float32) * (2 * bound) - bound)
        attach(self, store)

    @property
    def store(self) -> storage.Store:
        return self.ngrams.table.store

    def follow(self) -> Description:
        """Reads the description again if the store has moved, as a refresh may bring another classifier."""
        if self.description.moves != self.store._session.records.moves:
            self._read_description()
        return self.description

    def change(self, settings: Settings) -> None:
        stored_settings.write(self.store, settings)
        self.description = self.description._replace(settings=settings)

    def _read_description(self) -> None:
        moves, settings = self.store._session.records.moves, stored_settings.read(self.store)
        self.ngrams.mode = "mean" if settings.takes_mean else "sum"
        self.description = Description(moves, labels.read(self.store), settings)

    def ngrams_of(self, texts: list[str]) -> NGrams:
        return NGrams(texts, **vars(self.description.settings.features))

    def inputs(
        self, ngrams: NGrams, which: np.ndarray | slice = slice(None), keep: float = 1.0, seed: int = 0
    ) -> tuple[np.ndarray, ...]:
        """The arguments of `forward` for some texts. Keys without a row count too: they are missing evidence."""
        keys, offsets = ngrams.take(which, keep=keep, seed=seed)
        if self.description.settings.takes_mean:
            return keys, offsets
        counts = np.empty((len(offsets), 1), np.float32)
        counts[:-1, 0], counts[-1:, 0] = offsets[1:] - offsets[:-1], len(keys) - offsets[-1:]
        return keys, offsets, (keep * np.maximum(counts, 1)) ** -0.5

    def embed(self, keys: ag.Node, offsets: ag.Node, scales: ag.Node | None = None) -> ag.Node:
        pooled = self.ngrams(keys, offsets)
        return pooled if scales is None else pooled * scales

    def forward(self, *inputs: ag.Node) -> ag.Node:
        return self.out(self.embed(*inputs))

    def probabilities(self, *inputs: ag.Node) -> ag.Node:
        settings = self.description.settings
        logits = self(*inputs) * settings.sharpness
        return ag.sigmoid(logits + settings.shift) if settings.is_multilabel else ag.softmax(logits, -1)


def model_in(store: storage.Store, seed: int = 0) -> Model:
    if not all(name in store for name in TABLES):
        raise ValueError(f"{store.path} holds no classifier; train one first")
    with store.hold():
        model = attached if isinstance(attached := attached_model(store), Model) else Model(store, seed)
        model.follow()
    return model
