"""Classifying texts and pairs of texts."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

import nn
from ag import Node
from nn.pretrained.batches import Tokens, by_tokens, check_count, checked_texts, in_chunks, pack
from nn.pretrained.labels import (
    Label,
    check_size,
    checked_labels,
    choose_labels,
    label_settings,
    numbers_of,
    softmax,
)
from nn.pretrained.model import Model, Options, Training
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded
from nn.pretrained.weights import Weights

_SINGLE, _MULTIPLE, _REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class Classifier(Model):
    """Gives each text, or each pair of texts, a score for each of its `labels`. With one label it is a reranker.

    Args:
        labels: The names of the classes, or their number, for a new head. That needs `fit`.
        problem_type: For a new head: "single_label_classification", "multi_label_classification" or "regression".
            By default one of the labels is right, and a lone label is a question of yes or no.
        options: Those of `Model`.
    """

    _architecture = "ForSequenceClassification"

    def __init__(
        self, name: str | os.PathLike[str], labels: Iterable[Label] | int | None = None, *,
        problem_type: str | None = None, **options: Unpack[Options],
    ) -> None:  # fmt: skip
        if problem_type not in (None, _SINGLE, _MULTIPLE, _REGRESSION):
            raise ValueError(
                f"problem_type must be {_SINGLE!r}, {_MULTIPLE!r} or {_REGRESSION!r}, got {problem_type!r}"
            )
        self._asked, self.problem_type = checked_labels(labels), problem_type
        super().__init__(name, **options)

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        self.labels, new = choose_labels(self._asked, settings, tuned)
        own = settings.one_of("problem_type", [None, _SINGLE, _MULTIPLE, _REGRESSION], None)
        self.problem_type = self.problem_type or tuned.get("problem_type") or (None if new else own)
        head = self.body.classes_head(weights.for_head(), new)
        check_size(self.labels, [x for x in head.modules() if isinstance(x, nn.Linear)][-1].out_features)
        return head

    def _head_settings(self) -> dict[str, Any]:
        return label_settings(self.labels) | {"problem_type": self.problem_type}

    @property
    def _is_exclusive(self) -> bool:
        return len(self.labels) > 1 and self.problem_type in (None, _SINGLE)

    def forward(self, tokens: Tokens) -> Node:
        """The logits, (texts, labels)."""
        return self.head(self.body.summarize(tokens))

    def _inputs(self, texts: Iterable[str], pairs: Iterable[str] | None) -> list[tuple[str, ...]]:
        texts = checked_texts("texts", texts)
        return list(
            zip(texts, *([] if pairs is None else [checked_texts("pairs", pairs, len(texts))]), strict=True)
        )

    def _encode(self, inputs: Sequence[tuple[str, ...]]) -> list[Encoded]:
        # A query comes with every passage, and is split only once.
        distinct = list(dict.fromkeys(text for each in inputs for text in each))
        ids, tokenizer = dict(zip(distinct, self.tokenizer.split(distinct), strict=True)), self.tokenizer
        return [
            tokenizer.single(ids[x[0]]) if len(x) == 1 else tokenizer.pair(ids[x[0]], ids[x[1]])
            for x in inputs
        ]

    def _score(self, sequences: Iterable[Encoded]) -> np.ndarray:
        parts = [self._infer(pack(batch)) for batch in by_tokens(sequences)]
        return np.concatenate([np.empty((0, len(self.labels)), np.float32), *parts])

    def logits(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> np.ndarray:
        """(texts, labels). `pairs` has a second text for each: to rerank, `logits([query] * n, passages)[:, 0]`."""
        chunks = in_chunks(self._inputs(texts, pairs), self.progress)
        return self._score(each for chunk in chunks for each in self._encode(chunk))

    def predict_proba(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> np.ndarray:
        """(texts, labels): the softmax of the logits, or their sigmoids if the labels do not exclude each other."""
        if self.problem_type == _REGRESSION:
            raise ValueError("a model for regression gives no probabilities; call predict")
        logits = self.logits(texts, pairs)
        return softmax(logits) if self._is_exclusive else np.exp(-np.logaddexp(0, -logits))

    def predict(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> Any:
        """An array with each text's likeliest label, or with several right labels a list of those above one half.

        A regression gives its values, and a model with one label its logits, as one number for each text.
        """
        logits = self.logits(texts, pairs)
        if len(self.labels) == 1:
            return logits[:, 0]
        if self.problem_type == _MULTIPLE:
            return [[self.labels[k] for k in np.flatnonzero(row > 0)] for row in logits]
        return np.array(self.labels)[logits.argmax(1)] if self._is_exclusive else logits

    def fit(
        self, texts: Iterable[str], targets: Iterable[Any], *, pairs: Iterable[str] | None = None,
        **training: Unpack[Training],
    ) -> nn.History:  # fmt: skip
        """A target is a label, or a list of the right labels, or with one label a number from 0 to 1.

        For a regression it is a value for each label.
        """
        inputs, targets = self._inputs(texts, pairs), list(targets)
        check_count("targets", targets, len(inputs))
        answers = self._answers(targets)

        def collate(numbers: list[int]) -> tuple[Tokens, np.ndarray]:
            return pack(self._encode([inputs[k] for k in numbers])), answers[numbers]

        measure: Any = (
            nn.mse_loss if self.problem_type == _REGRESSION else nn.binary_cross_entropy_with_logits
        )
        measure = nn.cross_entropy if self._is_exclusive else measure
        return self._fit(lambda tokens, y: measure(self(tokens), y), range(len(inputs)), collate, **training)

    def _answers(self, targets: list[Any]) -> np.ndarray:
        if self._is_exclusive:
            return np.array(numbers_of(targets, self.labels), np.int64)
        answers = np.zeros((len(targets), len(self.labels)), np.float32)
        if self.problem_type == _MULTIPLE and len(self.labels) > 1:
            for row, right in zip(answers, targets, strict=True):
                if isinstance(right, str) or not isinstance(right, Iterable):
                    raise TypeError(f"each target must be a list of the right labels, got {right!r:.80}")
                row[numbers_of(right, self.labels)] = 1
            return answers
        answers[:] = np.asarray(targets, np.float32).reshape(answers.shape)
        is_share = (answers >= 0) & (answers <= 1)
        if not (np.isfinite(answers) if self.problem_type == _REGRESSION else is_share).all():
            raise ValueError(
                "the targets must be from 0 to 1, or any finite numbers with problem_type='regression'"
            )
        return answers
