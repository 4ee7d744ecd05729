"""The words that fit a gap in a text."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

import nn
from ag import Node
from nn.pretrained.batches import Tokens, by_tokens, check_count, checked_texts, in_chunks, pack
from nn.pretrained.labels import softmax
from nn.pretrained.model import Model, Training
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded
from nn.pretrained.weights import Weights
from nn.pretrained.words import windows


class Filling(TypedDict):
    """A token's text and id, with its probability."""

    word: str
    token: int
    score: float


class MaskFiller(Model):
    """Guesses the token at each `mask_token` of a text of any length. The options are those of `Model`."""

    _architecture = "ForMaskedLM"

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        return self.body.masks_head(weights)

    @property
    def mask_token(self) -> str:
        """The text that marks a gap, such as "[MASK]"."""
        if self.tokenizer.mask_token is None:
            raise ValueError("the model's tokenizer has no mask token")
        return self.tokenizer.mask_token

    def forward(self, tokens: Tokens, rows: Node) -> Node:
        """The logits of these rows, (rows, vocabulary)."""
        return self.head(self.body(tokens)[rows])

    def _windows(self, ids: list[int]) -> list[tuple[Encoded, list[int]]]:
        """The windows that decide a mask, with the places of those masks."""
        mask, found = self.tokenizer.id_of(self.mask_token), []
        for whole, middle in windows(len(ids), self.tokenizer.room()):
            if places := [k - whole.start + len(self.tokenizer.before) for k in middle if ids[k] == mask]:
                found.append((self.tokenizer.single(ids[whole.start : whole.stop]), places))
        return found

    def fill(self, texts: Iterable[str], *, top_k: int = 5) -> list[list[list[Filling]]]:
        """For each text, and for each of its masks, the `top_k` likeliest tokens."""
        if operator.index(top_k) < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        found = []
        for chunk in in_chunks(checked_texts("texts", texts), self.progress, size=32):
            parts = [self._windows(ids) for ids in self.tokenizer.split(chunk)]
            places = (places for own in parts for _, places in own)
            guesses = (
                self._likeliest(row, top_k)
                for batch in by_tokens(window for own in parts for window, _ in own)
                for row in self._infer(*_with_rows([(window, next(places)) for window in batch]))
            )
            found += [[next(guesses) for _, masks in own for _ in masks] for own in parts]
        return found

    def _likeliest(self, logits: np.ndarray, count: int) -> list[Filling]:
        shares = softmax(logits)
        best = np.argpartition(-shares, min(count, len(shares)) - 1)[:count].tolist()
        best.sort(key=lambda k: -shares[k])
        return [
            Filling(word=self.tokenizer.text_of([k]).strip(), token=k, score=float(shares[k])) for k in best
        ]

    def fit(
        self, texts: Iterable[str], targets: Iterable[str | Sequence[str]], **training: Unpack[Training]
    ) -> nn.History:
        """A target is the word of a text's mask, or a list with one for each mask. Each must be a single token."""
        texts, targets, examples = checked_texts("texts", texts), list(targets), []
        check_count("targets", targets, len(texts))
        for text, ids, target in zip(texts, self.tokenizer.split(texts), targets, strict=True):
            words = [target] if isinstance(target, str) else checked_texts("a target", target)
            own, fronts = self._windows(ids), text.split(self.mask_token)[:-1]
            if len(words) != len(fronts) or len(words) != sum(len(places) for _, places in own):
                raise ValueError(f"{text!r:.80} has {len(fronts)} masks, and its target {len(words)} words")
            pieces = self.tokenizer.split(
                [" " * x.endswith(" ") + word for x, word in zip(fronts, words, strict=True)]
            )
            if any(len(each) != 1 for each in pieces):
                raise ValueError(f"each word of the target {target!r:.80} must be one token of the model")
            answers = (each[0] for each in pieces)
            examples += [(window, places, [next(answers) for _ in places]) for window, places in own]

        def collate(
            batch: list[tuple[Encoded, list[int], list[int]]],
        ) -> tuple[Tokens, np.ndarray, np.ndarray]:
            return *_with_rows([each[:2] for each in batch]), np.concatenate([each[2] for each in batch])

        return self._fit(
            lambda tokens, rows, y: nn.cross_entropy(self(tokens, rows), y), examples, collate, **training
        )


def _with_rows(batch: list[tuple[Encoded, list[int]]]) -> tuple[Tokens, np.ndarray]:
    tokens = pack([window for window, _ in batch])
    return tokens, np.concatenate(
        [start + np.array(x) for start, (_, x) in zip(tokens.offsets, batch, strict=True)]
    )
