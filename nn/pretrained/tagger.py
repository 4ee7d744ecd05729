"""A label for each word, and the entities that those spell."""

import bisect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

import nn
from ag import Node
from nn.pretrained.batches import Tokens, check_count, checked_texts, in_chunks, pack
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
from nn.pretrained.words import Word, split_words, windows

_NO_LABEL = -100  # The loss passes over such a token.


class Entity(TypedDict):
    """`text` is the characters from `start` to `end`. `score` is the mean probability of its words' labels."""

    start: int
    end: int
    label: str
    score: float
    text: str


class Tagger(Model):
    """Finds entities in texts of any length, which it reads in overlapping windows.

    A word takes the label of its first token. "O" is no entity, "B-PER" starts one and "I-PER" continues it.
    "E-" and "L-" end one, and "S-" and "U-" are one by themselves.

    Args:
        labels: The names of the labels, for a new head. That needs `fit`.
        options: Those of `Model`.
    """

    _architecture = "ForTokenClassification"

    def __init__(
        self, name: str | os.PathLike[str], labels: Iterable[Label] | None = None, **options: Unpack[Options]
    ) -> None:
        self._asked = checked_labels(labels)
        super().__init__(name, **options)

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        self.labels, new = choose_labels(self._asked, settings, tuned)
        head = self.body.tags_head(weights.for_head(), new)
        check_size(self.labels, [x for x in head.modules() if isinstance(x, nn.Linear)][-1].out_features)
        return head

    def _head_settings(self) -> dict[str, Any]:
        return label_settings(self.labels)

    def forward(self, tokens: Tokens) -> Node:
        """The logits, (tokens, labels)."""
        return self.head(self.body(tokens))

    def _windows(self, ids: list[int]) -> Iterator[tuple[Encoded, range, slice]]:
        """Each window, the tokens of the text that it decides, and where it has those."""
        for whole, middle in windows(len(ids), self.tokenizer.room()):
            shift = len(self.tokenizer.before) - whole.start
            yield (
                self.tokenizer.single(ids[whole.start : whole.stop]),
                middle,
                slice(middle.start + shift, middle.stop + shift),
            )

    def _label(
        self, texts: Sequence[tuple[list[int], list[Word]]]
    ) -> Iterator[tuple[list[Label], list[float]]]:
        """For each text, its words' labels and their probabilities."""
        parts = [list(self._windows(ids)) for ids, _ in texts]
        logits = self._each_token(window for own in parts for window, _, _ in own)
        for (_, words), own in zip(texts, parts, strict=True):
            joined = np.concatenate([next(logits)[rows] for _, _, rows in own])
            shares = softmax(joined[[word.first for word in words]])
            yield [self.labels[k] for k in shares.argmax(1)], shares.max(1).tolist()

    def entities(self, texts: Iterable[str]) -> list[list[Entity]]:
        """For each text, its entities in order."""
        found = []
        for chunk in in_chunks(checked_texts("texts", texts), self.progress, size=32):
            split = [split_words(self.tokenizer, text) for text in chunk]
            for text, (_, words), labelled in zip(chunk, split, self._label(split), strict=True):
                found.append(_entities(text, words, *labelled))
        return found

    def _split_sentence(self, sentence: Iterable[str]) -> tuple[list[int], list[Word]]:
        given, ids, words = checked_texts("a sentence's words", sentence), list[int](), []
        space = " " if self.tokenizer.kind == "BPE" else ""
        for word, pieces in zip(given, self.tokenizer.split([space + word for word in given]), strict=True):
            if not pieces:
                raise ValueError(f"the word {word!r} has no tokens, so it cannot have a label")
            words.append(Word(0, 0, len(ids), len(ids) + len(pieces) - 1))
            ids += pieces
        return ids, words

    def tags(self, sentences: Iterable[Iterable[str]]) -> list[list[Label]]:
        """For sentences that are already split into words, a label for each word."""
        chunks = in_chunks(list(sentences), self.progress, size=32)
        return [
            labels for chunk in chunks for labels, _ in self._label(list(map(self._split_sentence, chunk)))
        ]

    def fit(
        self,
        texts: Iterable[str | Sequence[str]],
        targets: Iterable[Iterable[Any]],
        **training: Unpack[Training],
    ) -> nn.History:
        """Each text is a list of words whose target has a label for each, or a string whose target lists its entities.

        An entity is `(start, end, label)`, or a dict with those keys, as `entities` gives it.
        """
        if isinstance(texts, str):
            raise TypeError("texts must be a list; for one text, pass [text]")
        texts, targets, examples = list(texts), list(targets), []
        check_count("targets", targets, len(texts))
        for number, (text, target) in enumerate(zip(texts, targets, strict=True)):
            if isinstance(text, str):
                ids, words = split_words(self.tokenizer, text)
                tags = _tags(words, target, self.labels)
            else:
                (ids, words), tags = self._split_sentence(text), list(target)
            if len(tags) != len(words):
                raise ValueError(f"text {number} (from 0) has {len(words)} words and {len(tags)} labels")
            answers = np.full(len(ids), _NO_LABEL)
            answers[[word.first for word in words]] = numbers_of(tags, self.labels)
            for window, middle, rows in self._windows(ids):
                own = np.full(len(window.ids), _NO_LABEL)
                own[rows] = answers[middle.start : middle.stop]
                examples += [(window, own)] * bool((own != _NO_LABEL).any())

        def collate(batch: list[tuple[Encoded, np.ndarray]]) -> tuple[Tokens, np.ndarray]:
            return pack([window for window, _ in batch]), np.concatenate([own for _, own in batch])

        return self._fit(lambda tokens, y: nn.cross_entropy(self(tokens), y), examples, collate, **training)


def _entities(text: str, words: list[Word], labels: list[Label], scores: list[float]) -> list[Entity]:
    runs: list[tuple[str, list[int]]] = []  # Each entity's kind and its words.
    unfinished = None
    for k, label in enumerate(map(str, labels)):
        role, kind = (label[0], label[2:]) if label[1:2] == "-" and label[0] in "BIESLU" else ("I", label)
        if kind == unfinished and role in "IEL":
            runs[-1][1].append(k)
        elif label != "O":
            runs.append((kind, [k]))
        unfinished = kind if label != "O" and role in "BI" else None
    found = []
    for kind, run in runs:
        start, end, score = words[run[0]].start, words[run[-1]].end, sum(scores[k] for k in run) / len(run)
        found.append(Entity(start=start, end=end, label=kind, score=score, text=text[start:end]))
    return found


def _tags(words: list[Word], entities: Iterable[Any], labels: list[Label]) -> list[Any]:
    """The label of each word, in the scheme that `labels` follow."""
    tags, starts, ends = ["O"] * len(words), [word.start for word in words], [word.end for word in words]
    for entity in entities:
        start, end, kind = (
            (entity[key] for key in ("start", "end", "label")) if isinstance(entity, Mapping) else entity
        )
        covered = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
        if not covered or any(tags[k] != "O" for k in covered):
            raise ValueError(f"the entity {entity!r} covers no word, or shares one with another entity")
        for k in covered:
            is_first, is_last = k == covered[0], k == covered[-1]
            roles = "SU" * (is_first and is_last) + "B" * is_first + "EL" * (is_last and not is_first) + "I"
            tags[k] = next((f"{role}-{kind}" for role in roles if f"{role}-{kind}" in labels), kind)
    return tags
