"""A text classifier that trains, saves and predicts as scikit-learn's estimators do."""

import hashlib
import inspect
import math
import numbers
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np

import ag
import storage
from nn import optim
from nn.losses import cross_entropy
from nn.text import labels as stored_labels
from nn.text import model as stored
from nn.text.ngrams import NGrams, as_texts
from nn.training.trainer import Trainer
from storage.backend import TemporaryFolder

_DIM = 64


class TextClassifier:
    """Classifies texts by the mean of their n-grams' embeddings, which are kept on disk.

    It works in scikit-learn's `clone`, `cross_val_score`, searches and pipelines, and does not need scikit-learn.
    A pickle holds the whole model.

    Args:
        dim: The width of an embedding: by default 64, or that of a stored model.
        epochs: By default 4 to 30, by the number of texts.
        lr: Scales the learning rates.
        threads: As for `nn.Trainer`, and so are `mode`, `seed` and `progress`.

    Attributes:
        classes_: The sorted labels, in the order of the columns of `predict_proba`.
        history_: The `nn.History` of the last `fit`.
    """

    _estimator_type = "classifier"  # Before version 1.6, scikit-learn reads this instead of the tags.
    _model: stored.Model | None = None
    _folder: TemporaryFolder | None = None

    def __init__(
        self,
        *,
        dim: int | None = None,
        epochs: int | None = None,
        lr: float = 1.0,
        threads: int = 2,
        mode: Literal["sync", "async"] = "sync",
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        self.dim, self.epochs, self.lr = dim, epochs, lr
        self.threads, self.mode, self.seed, self.progress = threads, mode, seed, progress

    def fit(self, X: Iterable[str], y: Any, *, store: storage.Store | None = None, comm: Any = None) -> Self:
        """Trains a new model, in a temporary folder.

        Args:
            X: The texts.
            y: Their labels: strings, whole numbers or booleans.
            store: Trains in this store instead, which must stay open while the model is used. The same texts
                resume a run that was stopped there. Other texts, with no new label, train its model further.
            comm: An mpi4py communicator, with a `nn.distributed.Shard` as the store.
        """
        self._check_settings()
        texts = as_texts(X)
        labels = stored_labels.as_labels(y, len(texts))
        if not texts:
            raise ValueError("there are no texts to train on")
        if store is None and comm is None:
            folder = TemporaryFolder()
            with storage.Store(folder.path) as temporary:
                self._train(texts, labels, temporary, None)
            self._use(stored.opened(folder.path), folder)
        elif isinstance(store, storage.Store):
            self._use(self._train(texts, labels, store, comm))
        else:
            raise TypeError(f"store must be a storage.Store, or with comm= a Shard; got {store!r:.80}")
        return self

    def predict(self, X: Iterable[str]) -> np.ndarray:
        """The most probable label of each text."""
        numbers = np.concatenate([part.argmax(1) for part in self._probabilities(X)])
        return self.classes_[numbers]

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """Each text's probability of each label in `classes_`: (texts, classes)."""
        return np.concatenate(list(self._probabilities(X)))

    def score(self, X: Iterable[str], y: Any, sample_weight: Any = None) -> float:
        """The share of the texts whose label it predicts, or that of their weights."""
        guesses = self.predict(X)
        labels = stored_labels.as_labels(y, len(guesses))
        if not len(guesses):
            raise ValueError("there are no texts to score")
        if (labels.dtype == object) != (guesses.dtype == object):
            raise TypeError(
                f"the model has labels such as {guesses[0]!r}, which can never equal {labels[0]!r}"
            )
        weights = np.ones(len(labels)) if sample_weight is None else np.asarray(sample_weight, float)
        if weights.shape != labels.shape or not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
            raise ValueError(
                f"sample_weight must be {len(labels):,} finite numbers from 0 up, and not all 0; got {weights!s:.80}"
            )
        return float(np.average(guesses == labels, weights=weights))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a store, in the folder `path`. A classifier that is there is replaced, in one commit."""
        stored.copy(self._fitted().store, path)

    @classmethod
    def load(cls, source: str | os.PathLike[str] | storage.Store) -> Self:
        """The model in a folder, which it opens read-only, or in an open store. Rows are read as they are needed."""
        model = stored.model_in(source) if isinstance(source, storage.Store) else stored.opened(source)
        classifier = cls(dim=model.ngrams.embedding_dim)
        classifier._use(model)
        return classifier

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Changes the constructor's arguments, for the next `fit`."""
        if unknown := params.keys() - self.get_params():
            raise ValueError(f"there is no setting {min(unknown)!r}, only {', '.join(self.get_params())}")
        vars(self).update(params)
        return self

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Says whether scikit-learn's metadata routing gives `score` the weights, or under which name."""
        self._metadata_request = self._request(sample_weight)  # scikit-learn's `clone` copies this attribute.
        return self

    def get_metadata_routing(self) -> Any:
        """Tells scikit-learn, which alone calls this, what `set_score_request` has asked for."""
        return getattr(self, "_metadata_request", None) or self._request(None)

    def _request(self, sample_weight: bool | str | None) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(type(self).__name__)
        request.score.add_request(param="sample_weight", alias=sample_weight)
        return request

    def __sklearn_tags__(self) -> Any:
        """Tells scikit-learn, which alone calls this, what kind of estimator it is."""
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(),
            input_tags=InputTags(two_d_array=False, string=True),
        )

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = [f"{name}={x!r}" for name, x in self.get_params().items() if x != defaults[name].default]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in ("_model", "_folder")}
        if self._model is not None:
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
            self._use(stored.opened(folder.path), folder)

    def _use(self, model: stored.Model, folder: TemporaryFolder | None = None) -> None:
        self._model, self._folder, self.classes_ = model, folder, model.classes

    def _fitted(self) -> stored.Model:
        if self._model is None:
            # It is a ValueError too, and whoever wants to catch it has imported it.
            raise getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", ValueError)(
                "this classifier is not trained; call fit, or get one from TextClassifier.load(path)"
            )
        return self._model

    def _probabilities(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        return self._fitted().probabilities(NGrams(texts), self.classes_)

    def _check_settings(self) -> None:
        """Before a store is given any labels, which it would keep."""
        if self.mode not in ("sync", "async"):
            raise ValueError(f"mode must be 'sync' or 'async', got {self.mode!r}")
        for name, least in {"dim": 1, "epochs": 1, "threads": 1, "seed": 0}.items():
            value = getattr(self, name)
            is_default = value is None and name in ("dim", "epochs")
            if not is_default and not (isinstance(value, numbers.Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
        if not (isinstance(self.lr, numbers.Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a number above 0, got {self.lr!r}")

    def _model_for(self, classes: np.ndarray, store: storage.Store, comm: Any) -> stored.Model:
        if stored_labels.TABLE not in store:
            stored_labels.create(store, classes)
        elif comm is not None:
            stored_labels.gather(store, comm)
        if new := set(classes.tolist()) - set(stored_labels.read(store).tolist()):
            raise ValueError(
                f"{store.path} holds a model without the label {min(new)!r}; choose another store"
            )
        store.table(stored.NGRAMS, dim=self.dim if stored.NGRAMS in store else self.dim or _DIM)
        return stored.model_in(store, self.seed)

    def _train(self, texts: list[str], labels: np.ndarray, store: storage.Store, comm: Any) -> stored.Model:
        model = self._model_for(np.unique(labels), store, comm)
        ngrams, targets = NGrams(texts), np.searchsorted(model.classes, labels)
        # A small set needs smaller batches and more passes, to get enough steps.
        batch_size = min(128, max(4, len(texts) // 32))
        epochs = self.epochs or min(30, max(4, math.ceil(80_000 / len(texts))))

        def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
            rng = np.random.default_rng([self.seed, epoch])
            for which in np.array_split(rng.permutation(len(texts)), math.ceil(len(texts) / batch_size)):
                yield *ngrams.take(which, keep=0.5, seed=int(rng.integers(2**63))), targets[which]

        def loss(keys: ag.Node, offsets: ag.Node, targets: ag.Node) -> ag.Node:
            return cross_entropy(model(keys, offsets), targets)

        def falling(rate: float) -> Any:
            return optim.schedules.by_epoch(optim.schedules.linear(rate * self.lr, epochs))

        optimizer = optim.Combined(
            optim.RowwiseAdagrad(model.ngrams, lr=falling(1.0)), optim.Adam(model.out, lr=falling(0.01))
        )
        # The run is named after its data, so that only the same data resumes it.
        data = "\0".join(texts) + "\0".join(map(str, labels))
        run = (
            f"data-{hashlib.sha256(data.encode('utf-8', 'surrogatepass')).hexdigest()[:12]}-seed-{self.seed}"
        )
        settings = {name: getattr(self, name) for name in ("threads", "mode", "seed", "progress")}
        trainer = Trainer(model, loss, optimizer, store=store, run=run, comm=comm, read_ahead=4, **settings)
        self.history_ = trainer.fit(batches, epochs)
        return model
