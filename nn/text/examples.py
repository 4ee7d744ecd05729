"""Labelled texts as users give them: lists, iterables or a file. They are checked, and come in chunks."""

import itertools
import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

import storage
from nn.text import labels
from nn.text.ngrams import as_texts, each_text
from nn.text.settings import Task

# A chunk of a stream ends at so many characters, where a text counts for some more than it has.
CHUNK_CHARACTERS = 1 << 21
_OVERHEAD = 64
_GROUP = 64  # Rows are taken so many at a time.
_MISSING = object()


class Examples(NamedTuple):
    texts: list[str]
    labels: list[tuple[Any, ...]]
    weights: np.ndarray | None

    def take(self, which: np.ndarray) -> "Examples":
        places = which.tolist()
        weights = None if self.weights is None else self.weights[which]
        return Examples([self.texts[i] for i in places], [self.labels[i] for i in places], weights)


def joined(parts: Sequence[Examples]) -> Examples:
    weights = [part.weights for part in parts if part.weights is not None]
    return Examples(
        [text for part in parts for text in part.texts],
        [each for part in parts for each in part.labels],
        np.concatenate(weights) if weights else None,
    )


class Source:
    """The arguments of `fit` or `score`, which can be read once.

    Attributes:
        task: How the labels were given. That is known only once all chunks have been read.
        width: The number of columns, if the labels are a matrix.
    """

    def __init__(self, X: Any, y: Any, sample_weight: Any) -> None:
        self.width: int | None = None
        if y is None:
            if sample_weight is not None:
                raise ValueError("without y, a text's weight comes with it, as (text, label, weight)")
            rows = storage.read_labelled(X) if isinstance(X, str | os.PathLike) else X
            self._columns = _columns_of_rows(rows)
        else:
            each_text(X)
            y, self.width = labels.columns_of(y)
            if isinstance(sample_weight, str) or not isinstance(sample_weight, Iterable | None):
                raise ValueError(f"sample_weight must have a number for each text, got {sample_weight!r:.80}")
            given = [X, y] if sample_weight is None else [X, y, sample_weight]
            self._columns = _whole(given) if isinstance(X, Sized) else _columns_of_rows(_zipped(given))
        self.task: Task = "one" if self.width is None else "matrix"

    def __iter__(self) -> Iterator[Examples]:
        first = 0
        for texts, given, *weights in self._columns:
            tuples, has_collections = labels.as_tuples(given, first)
            if has_collections and self.task == "one":
                self.task = "collections"
            yield Examples(
                as_texts(texts, first), tuples, _as_weights(weights[0], first) if weights else None
            )
            first += len(texts)


def _whole(given: list[Iterable[Any]]) -> Iterator[Sequence[Sequence[Any]]]:
    """Texts that are in memory anyway make one chunk."""
    texts, y, *weights = columns = [list(each) for each in given]
    if len(y) != len(texts):
        raise ValueError(f"expected one label for each of the {len(texts):,} texts, got {len(y):,}")
    if weights and texts:
        wanted = f"{len(texts):,} finite numbers from 0 up, and not all 0"
        if len(weights[0]) != len(texts) or not _as_weights(weights[0], 0, wanted).any():
            raise ValueError(f"sample_weight must be {wanted}; got {reprlib.repr(weights[0])}")
    if texts:
        yield columns


def _zipped(given: list[Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
    for count, row in enumerate(itertools.zip_longest(*given, fillvalue=_MISSING)):
        for name, item in zip(("X", "y", "sample_weight"), row, strict=False):
            if item is _MISSING:
                raise ValueError(f"{name} ends after {count:,} items, before the other arguments")
        yield row


def _columns_of_rows(rows: Iterable[Any]) -> Iterator[Sequence[Sequence[Any]]]:
    rows, count, size, columns = iter(rows), 0, 0, list[list[Any]]()
    while group := list(itertools.islice(rows, _GROUP)):
        for number, row in enumerate(group, count):
            if not number and isinstance(row, (tuple, list)) and len(row) in (2, 3):
                columns = [[] for _ in row]
            if not (columns and isinstance(row, (tuple, list)) and len(row) == len(columns)):
                raise ValueError(
                    "without y, X must be a file's path, or give all (text, label) or all (text, label, weight); "
                    f"item {number} (from 0) is {row!r:.80}"
                )
        parts = list(zip(*group, strict=True))
        size += _OVERHEAD * len(group) + sum(map(len, as_texts(parts[0], count)))
        count += len(group)
        for column, part in zip(columns, parts, strict=True):
            column += part
        if size >= CHUNK_CHARACTERS:
            yield columns
            columns, size = [[] for _ in columns], 0
    if size:
        yield columns


def _as_weights(given: Sequence[Any], first: int, wanted: str = "finite numbers from 0 up") -> np.ndarray:
    try:
        weights = np.fromiter(given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must be {wanted}; {error}") from None
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights < math.inf)))):
        raise ValueError(
            f"sample_weight must be {wanted}; weight {first + bad[0]} (from 0) is {given[bad[0]]}"
        )
    return weights
