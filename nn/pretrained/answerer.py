"""Answers that are a part of a given text."""

import bisect
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

import ag
import nn
from ag import Node
from nn.pretrained.batches import Tokens, check_count, checked_texts, in_chunks, pack
from nn.pretrained.model import Model, Options, Training
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded
from nn.pretrained.weights import Weights
from nn.pretrained.words import Word, split_words, windows


class Answer(TypedDict):
    """`answer` is the context's characters from `start` to `end`, and `score` its probability."""

    answer: str
    start: int
    end: int
    score: float


class _Window(NamedTuple):
    sequence: Encoded
    tokens: range  # Those of the context that it has.
    middle: range  # Those that no other window has with more context.
    shift: int  # A token's place in the sequence, less that in the context.


class Answerer(Model):
    """Finds the answer to a question in a context of any length, which it reads in overlapping windows.

    With `new_head`, a model that was not trained for this gets a head, which needs `fit`. The options are those of
    `Model`.
    """

    _architecture = "ForQuestionAnswering"

    def __init__(
        self, name: str | os.PathLike[str], *, new_head: bool = False, **options: Unpack[Options]
    ) -> None:
        self._is_new = new_head
        super().__init__(name, **options)

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        return self.body.answers_head(weights.for_head(), 2 if self._is_new or tuned else None)

    def _head_settings(self) -> dict[str, Any]:
        return {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}}

    def forward(self, tokens: Tokens) -> Node:
        """(tokens, 2): the logits that the answer starts at a token, and that it ends there."""
        return self.head(self.body(tokens))

    def _windows(self, question: str, context: str) -> tuple[list[_Window], list[Word]]:
        tokenizer, (ids, words) = self.tokenizer, split_words(self.tokenizer, context)
        (asked,), room = tokenizer.split([question]), tokenizer.room(pair=True)
        asked = tokenizer.cut(asked, max(room // 2, room - len(ids)))
        start = tokenizer.start_of_second(asked)
        return [
            _Window(tokenizer.pair(asked, ids[whole.start : whole.stop]), whole, middle, start - whole.start)
            for whole, middle in windows(len(ids), max(room - len(asked), 1))
        ], words

    def answer(
        self, questions: Iterable[str], contexts: Iterable[str], *, max_answer_tokens: int = 30,
        allow_no_answer: bool = False,
    ) -> list[Answer]:  # fmt: skip
        """The best answer to each question in its context, in whole words.

        With `allow_no_answer`, a model that was trained to decline may do so. The answer is then empty.
        """
        questions = checked_texts("questions", questions)
        pairs = list(zip(questions, checked_texts("contexts", contexts, len(questions)), strict=True))
        if operator.index(max_answer_tokens) < 1:
            raise ValueError(f"max_answer_tokens must be at least 1, got {max_answer_tokens}")
        answers = []
        for chunk in in_chunks(pairs, self.progress, size=8):
            split = [self._windows(*pair) for pair in chunk]
            logits = self._each_token(window.sequence for own, _ in split for window in own)
            for (_, context), (own, words) in zip(chunk, split, strict=True):
                scored = [(window, next(logits)) for window in own]
                answers.append(_best(context, words, scored, max_answer_tokens, allow_no_answer))
        return answers

    def fit(
        self, texts: Iterable[str], targets: Iterable[str | tuple[int, int] | None], *, contexts: Iterable[str],
        **training: Unpack[Training],
    ) -> nn.History:  # fmt: skip
        """`texts` are the questions. A target is the answer's `(start, end)` in its context, or its text, or None."""
        questions, targets = checked_texts("texts", texts), list(targets)
        check_count("targets", targets, len(questions))
        given = zip(questions, checked_texts("contexts", contexts, len(questions)), targets, strict=True)
        examples = [example for each in given for example in self._examples(*each)]

        def collate(batch: list[tuple[Encoded, int, int]]) -> tuple[Tokens, np.ndarray, np.ndarray]:
            tokens = pack([sequence for sequence, _, _ in batch])
            is_inside = tokens.span < np.array([[len(sequence.ids)] for sequence, _, _ in batch])
            rows = np.where(is_inside, tokens.offsets[:, None] + tokens.span, -1)
            return tokens, rows, np.array([ends for _, *ends in batch])

        def loss(tokens: Tokens, rows: Node, ends: Node) -> Node:
            logits = ag.where(rows.unsqueeze(-1) < 0, -np.inf, self(tokens)[rows])  # (sequences, longest, 2)
            return nn.cross_entropy(logits, ends)

        return self._fit(loss, examples, collate, **training)

    def _examples(self, question: str, context: str, target: Any) -> Iterator[tuple[Encoded, int, int]]:
        """Each window, with the places of the answer's ends. In one without the answer, both are its first token."""
        (own, words), first, last = self._windows(question, context), -1, -1
        if target is not None:
            start, end = (
                (context.find(target), context.find(target) + len(target))
                if isinstance(target, str)
                else target
            )
            covered = [word for word in words if word.end > start and word.start < end]
            if start < 0 or not covered:
                raise ValueError(f"the answer {target!r:.80} is not in its context {context!r:.80}")
            first, last = covered[0].first, covered[-1].last
        for window in own:
            has_answer = first in window.tokens and last in window.tokens
            yield window.sequence, (first + window.shift) * has_answer, (last + window.shift) * has_answer


def _best(
    context: str, words: list[Word], scored: list[tuple[_Window, np.ndarray]], longest: int, may_decline: bool
) -> Answer:  # fmt: skip
    """Windows are compared by their logits. The score comes from one softmax over all tokens of the context."""
    declining = min((logits[0] for _, logits in scored), key=sum)
    middles = [logits[w.middle.start + w.shift : w.middle.stop + w.shift] for w, logits in scored]
    total = np.logaddexp.reduce(np.concatenate([declining[None], *middles])).sum()
    best, first, last = -np.inf, 0, 0
    for window, logits in scored if words else ():
        starts, ends = logits[window.tokens.start + window.shift : window.tokens.stop + window.shift].T
        later = np.lib.stride_tricks.sliding_window_view(
            np.append(ends, [-np.inf] * len(ends)), min(longest, len(ends))
        )
        sums = starts[:, None] + later[: len(starts)]
        start, extent = divmod(int(sums.argmax()), sums.shape[1])
        if sums[start, extent] > best:
            best, first, last = sums[start, extent], window.tokens[start], window.tokens[start + extent]
    if not words or (may_decline and declining.sum() > best):
        return Answer(answer="", start=0, end=0, score=float(np.exp(declining.sum() - total)))
    a = min(bisect.bisect_left(words, first, key=lambda word: word.last), len(words) - 1)
    b = max(bisect.bisect_right(words, last, key=lambda word: word.first) - 1, a)
    start, end = words[a].start, words[b].end
    return Answer(
        answer=context[start:end], start=start, end=end, score=min(float(np.exp(best - total)), 1.0)
    )
