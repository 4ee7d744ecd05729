"""The texts of one `fit`, which can be read again in a new order. If they are many, they wait in a temporary file."""

import hashlib
import itertools
import math
import pickle
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from nn.text import labels
from nn.text.examples import Examples, Source, joined

_BLOCKS = 256  # A chunk is written as so many blocks.


class Corpus:
    """A source of one chunk stays in memory. Otherwise each chunk is shuffled, and written to `file` in blocks.

    A window is as many blocks as a chunk has, from anywhere in the file. So it is a fair sample of the texts, even if
    they were sorted by label.

    Attributes:
        count: The number of texts, without those of weight 0.
        frequencies: How many of them have each label.
        digest: The same texts, labels and weights give the same one.
    """

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._file, self._starts = file, array("q")
        self._only: Examples | None = None
        self.count, self.frequencies, self.total_weight = 0, Counter[Any](), 0.0
        digest, seen = hashlib.sha256(), set[Any](range(source.width or 0))
        for chunk in source:
            if chunk.weights is not None:
                seen.update(*chunk.labels)
                chunk = chunk.take(np.flatnonzero(chunk.weights))
            if chunk.texts:
                digest.update(_bytes_of(chunk))
                self._add(chunk)
        if not self.count:
            raise ValueError(
                "there are no texts to train on" + (", but for those of weight 0" if seen else "")
            )
        if self.total_weight == math.inf:
            raise ValueError("the sum of sample_weight is too large for a float; scale the weights down")
        if self._starts and self._only:
            self._write(self._only)
            self._only = None
        self.task, self.digest = source.task, digest.hexdigest()
        self.classes = np.unique(labels.as_labels(list(seen.union(self.frequencies))))

    def _add(self, chunk: Examples) -> None:
        if self._only:
            self._write(self._only)
        self._only = chunk
        self.count += len(chunk.texts)
        self.total_weight += len(chunk.texts) if chunk.weights is None else sum(chunk.weights.tolist())
        self.frequencies.update(itertools.chain.from_iterable(chunk.labels))

    def _write(self, chunk: Examples) -> None:
        order = np.random.default_rng(len(self._starts)).permutation(len(chunk.texts))
        for block in np.array_split(order, min(_BLOCKS, len(order))):
            self._starts.append(self._file.tell())
            pickle.dump(chunk.take(block), self._file)

    @property
    def whole(self) -> Examples | None:
        """All the texts, if they are in memory."""
        return self._only

    def windows(self, rng: np.random.Generator) -> Iterator[Examples]:
        """Each text comes in one of them. Within a window they are not shuffled."""
        if self._only:
            yield self._only
            return
        for starts in np.array_split(rng.permutation(self._starts), math.ceil(len(self._starts) / _BLOCKS)):
            yield joined([self._read(start) for start in starts.tolist()])

    def _read(self, start: int) -> Examples:
        self._file.seek(start)
        return pickle.load(self._file)


def _bytes_of(chunk: Examples) -> bytes:
    """The names of stored runs come from this, so it must not change."""
    named = [str(each[0]) if len(each) == 1 else repr(each) for each in chunk.labels]
    data = ("\0".join(chunk.texts) + "\0".join(named)).encode("utf-8", "surrogatepass")
    return data if chunk.weights is None else data + chunk.weights.tobytes()
