"""A text classifier that trains, saves and predicts as scikit-learn's estimators do."""

import itertools
import math
import numbers
import os
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

import storage
from nn.text import saving, training
from nn.text.corpus import Corpus
from nn.text.estimator import Estimator
from nn.text.examples import Source
from nn.text.hashing import is_whole
from nn.text.model import Model, model_in
from nn.text.ngrams import as_texts
from nn.text.predictor import Predictor
from storage.backend import TemporaryFolder

# For the temporary store. Frequent n-grams fit, and memory does not grow with the texts.
_CACHE_BYTES = 64 << 20


class TextClassifier(Estimator):
    """Classifies texts in any script by their n-grams' embeddings, which are kept on disk.

    It works in scikit-learn's `clone`, `cross_val_score`, searches and pipelines, and does not need scikit-learn.
    A pickle holds the whole model.

    Args:
        dim: The width of an embedding: by default 64, or that of a stored model.
        epochs: By default 4 to 30, by the number of texts.
        lr: Scales the learning rates.
        word_ngrams: As for `NGrams`, and so is `char_ngrams`. By default those of `NGrams`, or of a stored model.
        threads: As for `nn.Trainer`, and so are `mode`, `seed` and `progress`.

    Attributes:
        classes_: The sorted labels, in the order of the columns of `predict_proba`.
        history_: The `nn.History` of the last `fit`.
    """

    _predictor: Predictor | None = None
    _folder: TemporaryFolder | None = None
    word_ngrams: int | None = None  # Pickles of earlier releases have neither.
    char_ngrams: tuple[int, int] | None = None

    def __init__(
        self,
        *,
        dim: int | None = None,
        epochs: int | None = None,
        lr: float = 1.0,
        word_ngrams: int | None = None,
        char_ngrams: tuple[int, int] | None = None,
        threads: int = 2,
        mode: Literal["sync", "async"] = "sync",
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        self.dim, self.epochs, self.lr = dim, epochs, lr
        self.word_ngrams, self.char_ngrams = word_ngrams, char_ngrams
        self.threads, self.mode, self.seed, self.progress = threads, mode, seed, progress

    def fit(
        self,
        X: Iterable[Any] | str | os.PathLike[str],
        y: Any = None,
        sample_weight: Any = None,
        *,
        store: storage.Store | None = None,
        comm: Any = None,
    ) -> Self:
        """Trains a new model, in a temporary folder. A file or an iterator is read once, and may be larger than memory.

        Args:
            X: The texts. Without `y`, the path of a file for `storage.read_labelled`, or an iterable of
                `(text, label)` or of `(text, label, weight)`.
            y: Their labels: strings, whole numbers or booleans. For several labels, a list, tuple or set for each
                text, or a matrix of zeros and ones.
            sample_weight: How much each text counts, from 0 up.
            store: Trains in this store instead, which must stay open while the model is used. The same texts
                resume a run that was stopped there. Other texts, with no new label, train its model further.
            comm: An mpi4py communicator, with a `nn.distributed.Shard` as the store.
        """
        self._check_settings()
        if not (isinstance(store, storage.Store) or (store is None and comm is None)):
            raise TypeError(f"store must be a storage.Store, or with comm= a Shard; got {store!r:.80}")
        with tempfile.TemporaryFile() as file:
            corpus = Corpus(Source(X, y, sample_weight), file)
            if store is None:
                folder = TemporaryFolder()
                with storage.Store(folder.path, cache_bytes=_CACHE_BYTES) as temporary:
                    self._train(corpus, temporary, None)
                self._use(saving.opened(folder.path), folder)
            else:
                self._use(self._train(corpus, store, comm))
        return self

    def predict(self, X: Iterable[str]) -> np.ndarray:
        """The most probable label of each text.

        With several labels, those of probability 0.5 or more: a list for each text, or a matrix if `fit` got one.
        """
        predictor, texts = self._predictor or self._fitted(), as_texts(X)
        if predictor.task == "one":
            if len(texts) == 1:
                best = predictor.of_one(texts[0]).argmax()
                return predictor.classes[best : best + 1].copy()
            return predictor.classes[np.concatenate([x.argmax(1) for x in predictor.probabilities(texts)])]
        chosen = (part >= 0.5 for part in predictor.probabilities(texts))
        if predictor.task == "matrix":
            return np.concatenate(list(chosen)).astype(np.int64)
        return np.fromiter((predictor.classes[row].tolist() for part in chosen for row in part), object)

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """Each text's probability of each label in `classes_`: (texts, classes). With one label, a row sums to 1."""
        return np.concatenate(list(self._fitted().probabilities(as_texts(X))))

    def top_labels(
        self, X: Iterable[str], k: int | None = None, threshold: float = 0.0
    ) -> list[list[tuple[Any, float]]]:
        """For each text, `(label, probability)` from the best down: at most `k`, and none below `threshold`."""
        if not (k is None or is_whole(k, 1)):
            raise ValueError(f"k must be None or a whole number of at least 1, got {k!r}")
        if not (isinstance(threshold, (float, numbers.Real)) and 0 <= float(threshold) <= 1):
            raise ValueError(f"threshold must be a probability from 0 to 1, got {threshold!r}")
        predictor, found = self._fitted(), []
        for part in predictor.probabilities(as_texts(X)):
            order = (-part).argsort(1, "stable")[:, :k]
            best = part[np.arange(len(part))[:, None], order]
            for row in map(zip, predictor.classes[order].tolist(), best.tolist()):
                found.append(list(itertools.takewhile(lambda pair: pair[1] >= threshold, row)))
        return found

    def embed(self, X: Iterable[str]) -> np.ndarray:
        """Each text's vector, which the last layer classifies: (texts, dim). Compare them by cosine."""
        predictor = self._fitted()
        return np.concatenate(list(predictor.evaluate(predictor.model.embed, as_texts(X))))

    def score(
        self, X: Iterable[Any] | str | os.PathLike[str], y: Any = None, sample_weight: Any = None
    ) -> float:
        """The share of the texts, or of their weights, for which `predict` is wholly right. See `fit` for the forms."""
        predictor, source, right, total = self._fitted(), Source(X, y, sample_weight), 0.0, 0.0
        example = predictor.classes[:1].tolist()[0]
        if source.width not in (None, len(predictor.classes)):
            raise ValueError(
                f"the model has {len(predictor.classes)} labels, but y has {source.width} columns"
            )
        for texts, labels, weights in source:
            if source.task != "one" and predictor.task == "one":
                raise ValueError(
                    "the model gives one label for each text, but these have collections of labels"
                )
            label = next(itertools.chain.from_iterable(labels), example)
            if isinstance(label, str) != isinstance(example, str):
                raise TypeError(f"the model has labels such as {example!r}, which can never equal {label!r}")
            guesses = self.predict(texts)
            if predictor.task == "matrix":
                guesses = np.fromiter((np.flatnonzero(row).tolist() for row in guesses), object)
            tuples = zip(guesses.tolist()) if predictor.task == "one" else map(tuple, guesses)
            weights = np.ones(len(texts)) if weights is None else weights
            right += weights[[a == b for a, b in zip(tuples, labels, strict=True)]].sum()
            total += weights.sum()
        if not total:
            raise ValueError("there are no texts to score, or sample_weight is 0 for all")
        return float(right / total)

    def save(
        self, path: str | os.PathLike[str], *, dtype: DTypeLike | None = None, max_rows: int | None = None
    ) -> None:
        """Writes the model as a store, in the folder `path`. A classifier that is there is replaced, in one commit.

        Args:
            dtype: "float16" or "int8" compresses the embeddings. Such a model cannot be trained further.
            max_rows: Keeps only so many n-grams, those that sway the answers most.
        """
        if not (max_rows is None or is_whole(max_rows, 1)):
            raise ValueError(f"max_rows must be None or a whole number of at least 1, got {max_rows!r}")
        if dtype is not None and not any(np.dtype(name) == dtype for name in ("float32", "float16", "int8")):
            raise ValueError(f"dtype must be float32, float16 or int8, got {dtype!r}")
        saving.copy(self._fitted().model, path, dtype, max_rows)

    @classmethod
    def load(cls, source: str | os.PathLike[str] | storage.Store) -> Self:
        """The model in a folder, which it opens read-only, or in an open store. Rows are read as they are needed."""
        model = model_in(source) if isinstance(source, storage.Store) else saving.opened(source)
        features = model.description.settings.features
        classifier = cls(
            dim=model.ngrams.embedding_dim, word_ngrams=features.word_ngrams, char_ngrams=features.char_ngrams
        )
        classifier._use(model)
        return classifier

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in ("_predictor", "_folder")}
        if self._predictor is not None:
            folder = TemporaryFolder()
            self.save(folder.path / "whole")
            with storage.Store(folder.path / "whole", readonly=True) as store:
                store.snapshot(folder.path / "compact")
            state["files"] = {path.name: path.read_bytes() for path in (folder.path / "compact").iterdir()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if files := vars(self).pop("files", None):
            folder = TemporaryFolder()
            for name, content in files.items():
                (folder.path / name).write_bytes(content)
            self._use(saving.opened(folder.path), folder)

    def _use(self, model: Model, folder: TemporaryFolder | None = None) -> None:
        self._predictor, self._folder, self.classes_ = Predictor(model), folder, model.description.classes

    def _fitted(self) -> Predictor:
        if self._predictor is None:
            # scikit-learn's error is a ValueError too, and a program that catches it has imported its module.
            raise getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", ValueError)(
                "this classifier is not trained; call fit, or get one from TextClassifier.load(path)"
            )
        return self._predictor

    def _chosen_ngrams(self) -> dict[str, Any]:
        return {name: x for name in ("word_ngrams", "char_ngrams") if (x := getattr(self, name)) is not None}

    def _check_settings(self) -> None:
        """Before a store is given any labels, which it would keep."""
        if self.mode not in ("sync", "async"):
            raise ValueError(f"mode must be 'sync' or 'async', got {self.mode!r}")
        for name, least in {"dim": 1, "epochs": 1, "threads": 1, "seed": 0}.items():
            value = getattr(self, name)
            if not (is_whole(value, least) or (value is None and name in ("dim", "epochs"))):
                raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
        if not (isinstance(self.lr, numbers.Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a number above 0, got {self.lr!r}")
        training.new_features(**self._chosen_ngrams())

    def _train(self, corpus: Corpus, store: storage.Store, comm: Any) -> Model:
        model = training.model_for(corpus, store, comm, self.dim, self.seed, **self._chosen_ngrams())
        options = {name: getattr(self, name) for name in ("lr", "seed", "threads", "mode", "progress")}
        self.history_ = training.Training(model, corpus, comm=comm, **options).run(self.epochs)
        return model
