"""A model's answers for texts, each from one commit of its store."""

from collections.abc import Callable, Iterator

import numpy as np

import ag
from ag.backend import reads
from nn.text.model import Model
from nn.text.one_text import LONGEST, Scorer

_FEW = 8  # So many texts are quicker one by one than in a graph.
_BATCH_SIZE = 512


class Predictor:
    """It follows the store to other commits, as long as they have the labels that it started with."""

    def __init__(self, model: Model) -> None:
        self.model, self._records = model, model.store._session.records
        self.classes, self.task = model.description.classes, model.description.settings.task
        self._scorer = Scorer(model) if Scorer.can_serve(model) else None

    def probabilities(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Batch by batch. There is one batch even of no texts."""
        if 0 < len(texts) <= _FEW:
            return map(self.of_one, texts)
        return self.evaluate(self.model.probabilities, texts)

    def of_one(self, text: str) -> np.ndarray:
        """The probabilities of one text, as (1, classes)."""
        scorer = self._scorer
        # Only a graph tells a function that is being recorded what it has read.
        if scorer is None or len(text) > LONGEST or reads.state.listener is not None:
            return next(self.evaluate(self.model.probabilities, [text]))
        # Holding the store would cost as much as the answer, so it is held only if it has moved to another commit.
        if scorer.description is self.model.description:
            found = scorer.probabilities(text)
            if scorer.description.moves == self._records.moves:
                return found
        with self.model.store.hold():
            self._follow()
            scorer = self._scorer = Scorer(self.model)
            return scorer.probabilities(text)

    def evaluate(self, function: Callable[..., ag.Node], texts: list[str]) -> Iterator[np.ndarray]:
        """The values of a method of the model, batch by batch."""
        for start in range(0, max(len(texts), 1), _BATCH_SIZE):
            with self.model.store.hold():
                self._follow()
                inputs = self.model.inputs(self.model.ngrams_of(texts[start : start + _BATCH_SIZE]))
                g = ag.Graph(training=False, grad=False)
                batch = function(*map(g.constant, inputs)).value
            yield batch

    def _follow(self) -> None:
        _, classes, settings = self.model.follow()
        if settings.task != self.task or not (
            classes is self.classes or np.array_equal(classes, self.classes)
        ):
            raise ValueError(
                f"{self.model.store.path} now holds a classifier with other labels; load it again"
            )
