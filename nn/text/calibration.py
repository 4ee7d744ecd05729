"""Makes probabilities match how often they come true, on texts that training has not seen.

It is temperature scaling (Guo et al., 2017) for one label, and Platt's scaling (1999) for several.
"""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from nn.text.corpus import Corpus
from nn.text.examples import Examples, joined

_MOST_TEXTS, _FEWEST_TEXTS = 400, 30
_MOST_COPIES = 4  # A text that comes more often is worth more to training.
_FEWEST_OF_A_LABEL = 5  # A rarer label needs all its texts.
_SHARPNESS, _SHIFT = (1 / 32, 2.0), (-8.0, 8.0)  # The ranges that are searched.


def hold_out(corpus: Corpus, rng: np.random.Generator) -> tuple[Examples, Examples] | None:
    """Up to a tenth of the texts, each with all its copies, and a sample of the others. None if they are too few."""
    wanted = min(_MOST_TEXTS, corpus.count // 10)
    if wanted < _FEWEST_TEXTS:
        return None
    window = next(corpus.windows(rng))
    sample = window.take(rng.permutation(len(window.texts))[: 10 * wanted])
    candidates = dict.fromkeys(
        text
        for text, labels in zip(sample.texts[: 2 * wanted], sample.labels, strict=False)
        if all(corpus.frequencies[label] >= _FEWEST_OF_A_LABEL for label in labels)
    )
    copies, found = Counter[str](), []
    for window in corpus.windows(rng):
        matches = _with_texts(window, candidates.__contains__)
        copies.update(matches.texts)
        found.append(_with_texts(matches, lambda text: copies[text] <= _MOST_COPIES))
    chosen, count = set[str](), 0
    for text in candidates:
        if copies[text] <= min(_MOST_COPIES, wanted - count):
            chosen.add(text)
            count += copies[text]
    if len(chosen) < _FEWEST_TEXTS:
        return None
    held_out = _with_texts(joined(found), chosen.__contains__)
    return held_out, _with_texts(sample, lambda text: text not in chosen)


def _with_texts(examples: Examples, is_wanted: Callable[[str], bool]) -> Examples:
    return examples.take(np.flatnonzero(list(map(is_wanted, examples.texts))))


def fit(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The sharpness and the shift with the least log loss. `targets` are class numbers, or a matrix for several labels.

    The loss is convex, so its least is where its slope is zero. As Platt did, it moves the targets a little from
    0 and 1. Otherwise texts that are all right would ask for certainty.
    """
    weights, doubt = (weights / weights.sum()).astype(np.float32), 1 / (len(logits) + 2)
    if targets.ndim == 1:
        logits = logits - logits.max(1, keepdims=True)
        wanted = (1 - doubt) * logits[np.arange(len(logits)), targets] + doubt * logits.mean(1)

        def slope(sharpness: float) -> float:
            odds = np.exp(sharpness * logits)
            return weights @ ((odds * logits).sum(1) / odds.sum(1) - wanted)

        return _sharpness(slope), 0.0

    ones = float(targets.sum())
    targets = np.where(targets, (ones + 1) / (ones + 2), 1 / (targets.size - ones + 2)).astype(np.float32)

    def errors(sharpness: float, shift: float) -> np.ndarray:
        # Written with tanh, the sigmoid cannot overflow.
        return 0.5 + 0.5 * np.tanh((sharpness * logits + shift) / 2) - targets

    def best_shift(sharpness: float) -> float:
        return _root(lambda shift: weights @ errors(sharpness, shift).sum(1), *_SHIFT)

    sharpness = _sharpness(lambda s: weights @ (errors(s, best_shift(s)) * logits).sum(1))
    return sharpness, best_shift(sharpness)


def _sharpness(slope: Callable[[float], float]) -> float:
    return math.exp(_root(lambda log: slope(math.exp(log)), *map(math.log, _SHARPNESS)))


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function is zero, by bisection and then interpolation. Without a zero, the nearer end."""
    below = above = None
    for _ in range(10):
        middle = (low + high) / 2
        if (value := float(rising(middle))) < 0:
            low, below = middle, value
        else:
            high, above = middle, value
    if below is None or above is None:
        return low if below is None else high
    return low + (high - low) * below / (below - above)
