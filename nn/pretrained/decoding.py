"""Chooses tokens one at a time: the likeliest, by sampling, or by beam search. Each agrees with transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

from nn.pretrained.settings import Settings

# Those that are implemented only at these values, at which they do nothing.
_IDLE = {
    "num_beam_groups": 1, "diversity_penalty": 0, "typical_p": 1, "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "remove_invalid_values": False,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "renormalize_logits": False,
}  # fmt: skip
_NOT_NEEDED = """
    num_beams pad_token_id bos_token_id decoder_start_token_id transformers_version use_cache output_scores
    output_attentions output_hidden_states return_dict_in_generate
"""
_UNSUPPORTED = (
    "bad_words_ids suppress_tokens begin_suppress_tokens exponential_decay_length_penalty penalty_alpha"
)


@dataclass(frozen=True)
class Rules:
    """The settings of generation, under transformers' names. The two lengths count the prompt too."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    eos_token_id: int | Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"):
            if (value := getattr(self, name)) is not None and (
                not isinstance(value, int | np.integer) or value < 0
            ):
                raise ValueError(f"{name} must be an integer from 0 on, got {value!r}")
        for name in ("temperature", "top_p", "repetition_penalty"):
            if not 0 < (value := getattr(self, name)) <= (1 if name == "top_p" else 1e30):
                raise ValueError(
                    f"{name} must be above 0{' and at most 1' * (name == 'top_p')}, got {value!r}"
                )
        if self.early_stopping not in (True, False, "never"):
            raise ValueError(f"early_stopping must be True, False or 'never', got {self.early_stopping!r}")

    @property
    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else list(self.eos_token_id)


GENERATION_SETTINGS = " ".join([*(field.name for field in fields(Rules)), *_IDLE, _NOT_NEEDED, _UNSUPPORTED])


def read_rules(settings: Settings) -> Rules:
    settings.require(**_IDLE, **dict.fromkeys(_UNSUPPORTED.split()))
    settings.allow(_NOT_NEEDED)
    return Rules(**{field.name: settings.get(field.name, field.default) for field in fields(Rules)})


class Search(Protocol):
    """The state of one text. It has a row of the cache for each of its `sequences`, which start with the prompt."""

    sequences: list[list[int]]

    def advance(self, logits: np.ndarray) -> list[int]:
        """Adds a token to each sequence, and says which row each one continues. There is none at the end."""

    def result(self) -> list[int]:
        """The new tokens."""


class _Constrained:
    def __init__(self, prompt: list[int], limit: int, rules: Rules) -> None:
        self.sequences, self._start, self._limit = [list(prompt)], len(prompt), limit
        self._rules, self._ends = rules, rules.ends
        self._shortest = (
            rules.min_length if rules.min_new_tokens is None else len(prompt) + rules.min_new_tokens
        )

    def _constrain(self, scores: np.ndarray, tokens: list[int]) -> None:
        """Changes the scores of the token that follows `tokens`."""
        rules, length = self._rules, len(tokens)
        if rules.repetition_penalty != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(
                seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty
            )
        if n := rules.no_repeat_ngram_size:
            tail = tokens[length - n + 1 :]
            scores[
                [tokens[k + n - 1] for k in range(length - n + 1) if tokens[k : k + n - 1] == tail]
            ] = -np.inf
        if length < self._shortest:
            scores[self._ends] = -np.inf
        forced: Any = rules.forced_bos_token_id if length == 1 else None
        if length == self._start + self._limit - 1 and rules.forced_eos_token_id is not None:
            forced = rules.forced_eos_token_id
        if forced is not None:
            scores[:] = -np.inf
            scores[forced] = 0


class Single(_Constrained):
    """Takes the likeliest token, or with `rng` draws one."""

    def __init__(self, prompt: list[int], limit: int, rules: Rules, rng: np.random.Generator | None) -> None:
        super().__init__(prompt, limit, rules)
        self._rng = rng

    def advance(self, logits: np.ndarray) -> list[int]:
        tokens, scores = self.sequences[0], logits[0]
        self._constrain(scores, tokens)
        tokens.append(int(scores.argmax()) if self._rng is None else _draw(scores, self._rules, self._rng))
        return [] if tokens[-1] in self._ends or len(tokens) - self._start == self._limit else [0]

    def result(self) -> list[int]:
        return self.sequences[0][self._start :]


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Their places, from the largest down."""
    places = np.argpartition(scores, -count)[-count:] if 0 < count < len(scores) else np.arange(len(scores))
    return places[np.lexsort((places, -scores[places]))]


def _draw(scores: np.ndarray, rules: Rules, rng: np.random.Generator) -> int:
    """Among the `top_k` tokens, the fewest that hold `top_p` of their probability take part."""
    tokens = _largest(scores, rules.top_k)
    sums = np.exp((scores[tokens].astype(np.float64) - scores[tokens[0]]) / rules.temperature).cumsum()
    total = sums[np.searchsorted(sums, rules.top_p * sums[-1])]
    return int(tokens[np.searchsorted(sums, rng.random() * total)])


class Beams(_Constrained):
    """Follows the `width` likeliest sequences. A finished one scores `log(p) / length**length_penalty`."""

    def __init__(self, prompt: list[int], limit: int, rules: Rules, width: int) -> None:
        super().__init__(prompt, limit, rules)
        self._width, self._scores = width, np.zeros(1, np.float32)
        self._finished: list[tuple[float, list[int]]] = []  # The best first.

    def advance(self, logits: np.ndarray) -> list[int]:
        scores = logits - logits.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
        for row, tokens in zip(scores, self.sequences, strict=True):
            self._constrain(row, tokens)
        totals, length = (scores + self._scores[:, None]).ravel(), len(self.sequences[0]) + 1 - self._start

        kept: list[tuple[int, int]] = []  # The row of each sequence that goes on, and its place in `totals`.
        # So many that `width` can go on, even if every sequence may end.
        for rank, place in enumerate(_largest(totals, self._width * max(2, 1 + len(self._ends))).tolist()):
            row, token = divmod(place, scores.shape[1])
            if totals[place] == -math.inf and rank:
                break
            if token not in self._ends and length < self._limit:
                kept.append((row, place))
            elif rank < self._width:
                score = totals[place] / length**self._rules.length_penalty
                self._finished.append((score, [*self.sequences[row][self._start :], token]))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: self._width]
        kept = kept[: self._width]
        self.sequences = [[*self.sequences[row], place % scores.shape[1]] for row, place in kept]
        self._scores = totals[[place for _, place in kept]]
        return [row for row, _ in kept] if kept and self._can_improve(length) else []

    def _can_improve(self, length: int) -> bool:
        rules = self._rules
        if len(self._finished) < self._width:
            return True
        hoped = self._limit if rules.early_stopping == "never" and rules.length_penalty > 0 else length
        return (
            rules.early_stopping is not True
            and self._scores[0] / hoped**rules.length_penalty > self._finished[-1][0]
        )

    def result(self) -> list[int]:
        return self._finished[0][1]
