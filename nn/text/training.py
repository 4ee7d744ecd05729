"""Trains a model on a corpus, calibrates it on held-out texts, and then lets it learn those too."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import ag
import storage
from nn import optim
from nn.losses import binary_cross_entropy_with_logits, cross_entropy
from nn.text import calibration, labels
from nn.text import settings as stored_settings
from nn.text.corpus import Corpus
from nn.text.examples import Examples, joined
from nn.text.hashing import Features
from nn.text.model import NGRAMS, Model, model_in
from nn.text.ngrams import NGrams
from nn.text.settings import Settings
from nn.training.history import History
from nn.training.trainer import Trainer

Batch = tuple[np.ndarray, ...]


class _Recipe(NamedTuple):
    lr: float  # That of the embeddings.
    keep: float  # The share of the keys that dropout keeps.
    margin: float  # As in a support vector machine, the right label must win by so much.
    calibrates: bool


def _recipe(version: int, classes: int) -> _Recipe:
    """A stored run can only be resumed with the recipe of its version."""
    if version == 1:
        return _Recipe(lr=1.0, keep=0.5, margin=0.0, calibrates=False)
    # Few labels take less to tell apart, and a higher rate would only learn the texts by heart.
    return _Recipe(lr=min(0.25, max(0.08, math.sqrt(classes) / 32)), keep=0.4, margin=4.0, calibrates=True)


_DIM, _DENSE_LR, _MAX_REPEATS = 64, 0.01, 2
_MOST_LISTED = 1 << 21  # In numbers, for an epoch whose batches are made beforehand.
_TEXTS_PER_COMMIT = 100_000
_SHARPNESS = 0.5  # It undoes the margin, for a model with too few texts to be calibrated.
# The last run takes each held-out text so many times, among several times as many others, at a lower rate.
_LAST_PASSES, _LAST_OTHERS, _LAST_RATE = 4, 5, 0.3


def model_for(
    corpus: Corpus, store: storage.Store, comm: Any, dim: int | None, seed: int, **ngrams: Any
) -> Model:
    """The store's model if it fits the corpus and the settings for `ngrams`, or else a new one."""
    is_new = labels.TABLE not in store
    if is_new:
        _create(corpus, store, ngrams)
    elif comm is not None:
        labels.gather(store, comm)
    settings = stored_settings.read(store)
    if new := set(corpus.classes.tolist()) - set(labels.read(store).tolist()):
        raise ValueError(f"{store.path} holds a model without the label {min(new)!r}; choose another store")
    if corpus.task != "one" and not settings.is_multilabel:
        raise ValueError(f"{store.path} holds a model with one label for each text; choose another store")
    if Features.checked(**vars(settings.features) | ngrams) != settings.features:
        stored = ", ".join(f"{name}={getattr(settings.features, name)}" for name in ngrams)
        raise ValueError(f"{store.path} holds a model with {stored}; choose another store")
    if NGRAMS in store:
        if (dtype := store.table(NGRAMS, dim).dtype).itemsize < 4:
            raise ValueError(
                f"the model in {store.path} is compressed to {dtype}; train the whole one further"
            )
    else:
        store.table(NGRAMS, dim or _DIM, init="zeros")
    model = model_in(store, seed)
    if is_new:
        assert model.out.bias is not None
        counts = np.array([corpus.frequencies[label] for label in corpus.classes.tolist()])
        # Of several labels, most are absent from most texts. Otherwise the first steps would learn only that.
        log_odds = np.log((counts + 0.5) / (corpus.count - counts + 0.5))
        model.out.bias.replace_value((log_odds * settings.is_multilabel).astype(np.float32))
    return model


def new_features(**ngrams: Any) -> Features:
    return Features.checked(**vars(Features(max_repeats=_MAX_REPEATS)) | ngrams)


def _create(corpus: Corpus, store: storage.Store, ngrams: dict[str, Any]) -> None:
    is_multilabel = corpus.task != "one"
    if not len(corpus.classes):
        raise ValueError("no text has a label")
    if len(corpus.classes) < 2 and not is_multilabel:
        raise ValueError(
            f"every text has the label {corpus.classes.tolist()[0]!r}; a classifier needs two labels or more"
        )
    labels.create(store, corpus.classes)
    sharpness = 1.0 if is_multilabel else _SHARPNESS
    stored_settings.write(store, Settings(new_features(**ngrams), corpus.task, sharpness))


class _Window(NamedTuple):
    """Examples in the form that batches are cut from."""

    ngrams: NGrams
    numbers: np.ndarray  # The class numbers of all texts, one after another.
    starts: np.ndarray  # Where each text's numbers start, and where the last one's end.
    weights: np.ndarray | None
    trained: np.ndarray  # The texts that are not held out.
    size: int  # About how many numbers its batches hold.


class Training:
    """One `fit`. `options` are the Trainer's."""

    def __init__(self, model: Model, corpus: Corpus, lr: float, seed: int, **options: Any) -> None:
        self._model, self._corpus, self._lr, self._seed, self._options = model, corpus, lr, seed, options
        _, classes, settings = model.description
        self._numbers = {label: number for number, label in enumerate(classes.tolist())}
        self._is_multilabel = settings.is_multilabel
        self._recipe = _recipe(settings.features.version, len(classes))
        # A small set needs smaller batches and more passes, to get enough steps.
        self._batch_size = min(128, max(4, corpus.count // 32))
        # The run is named after its data, so that only the same data resumes it.
        self._run = f"data-{corpus.digest[:12]}-seed-{seed}"

    def run(self, epochs: int | None) -> History:
        corpus = self._corpus
        epochs = epochs or min(30, max(4, math.ceil(80_000 / corpus.count)))
        rng = np.random.default_rng([self._seed, 0, 1])
        split = calibration.hold_out(corpus, rng) if self._recipe.calibrates else None
        held_out = set(split[0].texts if split else ())
        whole = [self._window(corpus.whole, held_out)] if corpus.whole else None

        def stream(epoch: int) -> Iterator[Batch]:
            rng = np.random.default_rng([self._seed, epoch])
            for window in whole or (self._window(each, held_out) for each in corpus.windows(rng)):
                yield from self._batches(window, rng.permutation(window.trained), rng)

        def batches(epoch: int) -> Iterable[Batch]:
            """The threads wait for each other while a batch is made, so a short epoch is made beforehand."""
            return list(stream(epoch)) if whole and whole[0].size <= _MOST_LISTED else stream(epoch)

        trainer = self._trainer(
            self._run, lambda rate: optim.schedules.by_epoch(optim.schedules.linear(rate, epochs))
        )
        trainer._epochs_per_commit = math.ceil(_TEXTS_PER_COMMIT / corpus.count)
        history = trainer.fit(batches, epochs)
        if split and len(history) >= epochs:
            last_run = f"{self._run}-held-out-{len(history)}"
            if self._model.description.settings.calibrated_in != last_run:
                self._calibrate(trainer, split[0], last_run)
            self._learn(*split, min(len(history), _LAST_PASSES), last_run)
        return history

    def _calibrate(self, trainer: Trainer, held_out: Examples, last_run: str) -> None:
        window, settings = self._window(held_out), self._model.description.settings
        # Only through the Trainer can all ranks look up rows at once.
        logits = trainer.predict([self._model.inputs(window.ngrams)])
        weights = np.ones(len(logits)) if window.weights is None else window.weights
        sharpness, shift = calibration.fit(logits, self._targets(window, window.trained), weights)
        # An earlier run may have seen these texts, so they are no reason to be surer than before.
        if settings.calibrated_in is None or sharpness < settings.sharpness:
            settings = dataclasses.replace(settings, sharpness=sharpness, shift=shift)
        self._model.change(dataclasses.replace(settings, calibrated_in=last_run))

    def _learn(self, held_out: Examples, others: Examples, passes: int, run: str) -> None:
        """Alone, the held-out texts would make the model forget the others."""
        window, count = self._window(joined([held_out, others])), len(held_out.texts)
        rng = np.random.default_rng([self._seed, 0, 2])

        def one_pass() -> np.ndarray:
            some = count + rng.permutation(len(others.texts))[: _LAST_OTHERS * count]
            return rng.permutation(np.concatenate([np.arange(count), some]))

        order = np.concatenate([one_pass() for _ in range(passes)])
        ranks = 1 if self._options["comm"] is None else self._options["comm"].size
        steps = math.ceil(len(order) / (self._batch_size * self._options["threads"] * ranks))
        trainer = self._trainer(run, lambda rate: optim.schedules.linear(_LAST_RATE * rate, steps + 1))
        trainer.fit(list(self._batches(window, order, rng)))

    def _trainer(self, run: str, schedule: Callable[[float], Any]) -> Trainer:
        model, margin, classes = self._model, self._recipe.margin, len(self._numbers)
        is_multilabel, inputs = self._is_multilabel, 2 if model.description.settings.takes_mean else 3

        def loss(*batch: ag.Node) -> ag.Node:
            logits, (targets, *weights) = model(*batch[:inputs]), batch[inputs:]
            if is_multilabel:
                losses = binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
            else:
                logits = logits - margin * ag.one_hot(targets, classes).to(logits.dtype) if margin else logits
                losses = cross_entropy(logits, targets, reduction="none")
            return (losses * weights[0] if weights else losses).mean()

        optimizer = optim.Combined(
            optim.RowwiseAdagrad(model.ngrams, lr=schedule(self._recipe.lr * self._lr)),
            optim.Adam(model.out, lr=schedule(_DENSE_LR * self._lr)),
        )
        return Trainer(
            model, loss, optimizer, store=model.store, run=run, seed=self._seed, read_ahead=4, **self._options
        )

    def _window(self, examples: Examples, held_out: Collection[str] = ()) -> _Window:
        texts, labels, weights = examples
        numbers = np.array([self._numbers[label] for each in labels for label in each], np.int64)
        starts = np.cumsum([0, *map(len, labels)])
        if weights is not None:
            weights = (weights * (self._corpus.count / self._corpus.total_weight)).astype(np.float32)
        trained = np.flatnonzero([text not in held_out for text in texts])
        size = sum(map(len, texts)) + len(texts) * (len(self._numbers) if self._is_multilabel else 1)
        return _Window(self._model.ngrams_of(texts), numbers, starts, weights, trained, size)

    def _batches(self, window: _Window, order: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
        for which in np.array_split(order, math.ceil(len(order) / self._batch_size)) if len(order) else ():
            inputs = self._model.inputs(window.ngrams, which, self._recipe.keep, int(rng.integers(2**63)))
            weights = () if window.weights is None else (window.weights[which],)
            yield *inputs, self._targets(window, which), *weights

    def _targets(self, window: _Window, which: np.ndarray) -> np.ndarray:
        """Class numbers, or for several labels a matrix of zeros and ones."""
        if not self._is_multilabel:
            return window.numbers[which]
        starts, counts = window.starts[which], window.starts[which + 1] - window.starts[which]
        places = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        targets = np.zeros((len(which), len(self._numbers)), np.float32)
        targets[np.repeat(np.arange(len(which)), counts), window.numbers[places]] = 1
        return targets
