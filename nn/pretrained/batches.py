"""Batches of tokens without padding, for inference and for training."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

import nn
from nn.pretrained.tokenizer import Encoded

T = TypeVar("T")

TOKENS = 768  # In a batch for inference. More would no longer stay in the processor's cache.
_TEXTS = 256  # So many are tokenised at a time.


class Tokens(NamedTuple):
    """Sequences one after another: arrays, or in a graph their nodes."""

    ids: Any  # (tokens,)
    types: Any  # (tokens,): 1 in the second text of a pair, else 0.
    offsets: Any  # (sequences,): where each one starts.
    span: Any  # The positions of the longest sequence: 0, 1, 2 and so on.


def check_tokens(tokens: Tokens) -> None:
    if not isinstance(tokens, Tokens):
        raise TypeError(
            f"a pretrained model takes the Tokens that model.tokenize(texts) gives, got {type(tokens).__name__}. "
            "For texts, call a method such as embed or predict"
        )


def pack(sequences: Sequence[Encoded]) -> Tokens:
    lengths = [len(each.ids) for each in sequences]
    *offsets, total = itertools.accumulate(lengths, initial=0)
    ids = np.fromiter(itertools.chain.from_iterable(each.ids for each in sequences), np.int64, total)
    types = np.zeros(total, np.int64)
    for start, each in zip(offsets, sequences, strict=True):
        if each.second:
            types[start + each.second : start + len(each.ids)] = 1
    return Tokens(ids, types, np.array(offsets, np.int64), np.arange(max(lengths, default=0)))


def by_tokens(sequences: Iterable[Encoded], most_sequences: int = TOKENS) -> Iterator[list[Encoded]]:
    """Batches of about `TOKENS`, in the given order."""
    batch: list[Encoded] = []
    total = 0
    for each in sequences:
        if batch and (total + len(each.ids) > TOKENS or len(batch) == most_sequences):
            yield batch
            batch, total = [], 0
        batch.append(each)
        total += len(each.ids)
    if batch:
        yield batch


def checked_texts(name: str, texts: Iterable[str], count: int | None = None) -> list[str]:
    """`count` is how many there must be."""
    if (
        isinstance(texts, str | bytes | Mapping | Set)
        or not isinstance(texts, Iterable)
        or getattr(texts, "ndim", 1) != 1
    ):
        raise TypeError(
            f"{name} must be a list of strings, got {type(texts).__name__}; for one text, pass [text]"
        )
    texts = list(texts)
    for k, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} must be strings, but number {k} (from 0) is {text!r:.80}")
    check_count(name, texts, count)
    return texts


def check_count(name: str, items: Sequence[Any], count: int | None) -> None:
    if count is not None and len(items) != count:
        raise ValueError(f"{name} must have one item for each of the {count} texts, got {len(items)}")


def in_chunks(items: Sequence[T], progress: bool, size: int = _TEXTS) -> Iterator[Sequence[T]]:
    """Shows a progress bar once the job has taken two seconds."""
    if len(items) == 1 or not progress:  # Making a bar takes as long as a tenth of a short query.
        yield from (items[k : k + size] for k in range(0, len(items), size))
        return
    with tqdm(total=len(items), unit="text", delay=2) as bar:
        for k in range(0, len(items), size):
            yield (chunk := items[k : k + size])
            bar.update(len(chunk))


class Epochs:
    """Shuffled batches of examples, as a Trainer takes them. `collate` turns a list of examples into arrays."""

    def __init__(
        self, examples: Sequence[T], collate: Callable[[list[T]], Any], size: int, seed: int
    ) -> None:
        self._examples, self._collate = examples, collate
        self._numbers = nn.Batches(np.arange(len(examples)), batch_size=size, seed=seed)

    def __len__(self) -> int:
        return len(self._numbers)

    def __call__(self, epoch: int) -> Iterator[Any]:
        return (self._collate([self._examples[k] for k in numbers]) for (numbers,) in self._numbers(epoch))
