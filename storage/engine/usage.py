"""What training has left beside a table's rows: counts, ages and optimizer state, and keys chosen by those."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ag.native.hashes import mix
from storage.engine import access
from storage.engine.open_table import KEYSPACES, OpenTable
from storage.format import keys as key_forms
from storage.format.keys import HashedKeys, KeyList, pack, unpack
from storage.format.layout import COUNT_BITS, MAX_COUNT
from storage.rows.lookups import USAGE_COLUMN

SAMPLER_KEYS = 1 << 22


def _usage(table: OpenTable, keys: HashedKeys, part: str) -> tuple[np.ndarray, np.ndarray]:
    usage = np.empty((len(keys.tags), 1), np.int64)
    return usage[:, 0], access.read_into(table, keys, usage, part, USAGE_COLUMN)


def counts(table: OpenTable, keys: KeyList) -> np.ndarray:
    packed = pack(keys)
    with table.unchanging():
        (of_rows, present), (of_waiting, _) = (_usage(table, packed, part) for part in KEYSPACES)
    # A key that was put while it awaited admission has both, and pruning goes by its row.
    return np.where(present, of_rows, of_waiting) & MAX_COUNT


def ages(table: OpenTable, keys: KeyList) -> np.ndarray:
    with table.unchanging():
        usage, present = _usage(table, pack(keys), "rows")
        table.check_present(keys, present)
        return table.updates - (usage >> (COUNT_BITS + 1))


def optimizer_state(table: OpenTable, keys: KeyList) -> dict[str, np.ndarray]:
    packed, state = pack(keys), {}
    with table.unchanging():
        table.check_present(keys, access.contains(table, packed))
        keyspace = table.keyspaces.get("rows")
        for number, column in enumerate(() if keyspace is None else keyspace.row_format.columns[1:], 1):
            state[column.name] = np.empty((len(keys), column.width), column.dtype)
            access.read_into(table, packed, state[column.name], column=number)
    return state


def is_unknown(table: OpenTable, tags: np.ndarray) -> np.ndarray:
    """Which tags are that of the table's unknown key."""
    unknown = table.settings.unknown_key
    return np.zeros(len(tags), np.bool_) if unknown is None else tags == pack(table.as_keys(unknown)).tags


class _Ranked(NamedTuple):
    keys: HashedKeys
    counts: np.ndarray
    priorities: np.ndarray

    def take(self, which: slice | np.ndarray) -> "_Ranked":
        return _Ranked(self.keys.take(which), self.counts[which], self.priorities[which])


def _ranked(table: OpenTable, priority: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Iterator[_Ranked]:
    """All keys, each with the `priority(tags, counts)`."""
    for batch in table.scan(columns=0)[1]:
        seen = batch.usage & MAX_COUNT
        yield _Ranked(batch.keys, seen, priority(batch.keys.tags, seen))


def _highest(batches: Iterable[_Ranked], k: int) -> _Ranked:
    """The k of highest priority, in order. The lower tag wins a tie, so the order of the batches does not matter."""

    def reduced(parts: list[_Ranked]) -> _Ranked:
        keys, seen, priorities = zip(*parts, strict=True)
        joined = _Ranked(key_forms.concatenate(list(keys)), np.concatenate(seen), np.concatenate(priorities))
        return joined.take(np.lexsort((joined.keys.tags, -joined.priorities))[:k])

    best, waiting = _Ranked(pack([]), np.empty(0, np.int64), np.empty(0)), []
    if k:
        for batch in batches:
            if len(best.counts) == k:
                least, tag = best.priorities[-1], best.keys.tags[-1]
                batch = batch.take(
                    (batch.priorities > least) | (batch.priorities == least) & (batch.keys.tags < tag)
                )
            # Concatenating copies the text of these keys, so that the rest of the batch's text can be freed.
            waiting.append(batch._replace(keys=key_forms.concatenate([batch.keys])))
            if sum(len(part.counts) for part in waiting) > k // 2:
                best, waiting = reduced([best, *waiting]), []
    return reduced([best, *waiting]) if waiting else best


def most_frequent(table: OpenTable, k: int) -> list[tuple[Any, int]]:
    best = _highest(_ranked(table, lambda _, seen: seen), k)
    keys = unpack(best.keys, table.settings.key_type == "str", table.where)
    pairs = zip(keys if isinstance(keys, list) else keys.tolist(), best.counts.tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


class Sampler:
    """Draws keys. `ends` has the running sum of their weights, or is None if those are equal.

    Without a `generator`, each draw has new entropy. So the copies in a data loader's workers do not draw alike.
    """

    # If the keys are only a subset of the table: their shares of the whole, and the mean share of the other keys.
    _shares: tuple[np.ndarray, float] | None = None

    def __init__(
        self,
        table: OpenTable,
        keys: HashedKeys,
        ends: np.ndarray | None,
        generator: np.random.Generator | None,
    ) -> None:
        self._keys, self._ends, self._generator = keys, ends, generator
        self._has_text, self._where = table.settings.key_type == "str", table.where

    def __call__(self, size: int | tuple[int, ...], seed: Any = None) -> np.ndarray:
        source = np.random.default_rng(self._generator if seed is None else seed)
        if self._ends is None:
            places = source.integers(len(self._keys.tags), size=size)
        else:
            places = self._ends[:-1].searchsorted(source.random(size) * self._ends[-1], "right")
        drawn = unpack(self._keys.take(places.reshape(-1)), self._has_text, self._where)
        return np.asarray(drawn, object if self._has_text else np.int64).reshape(places.shape)

    def probabilities(self, keys: Any) -> np.ndarray:
        """The chance that one draw gives each key, as float64 of the keys' shape. It is 0 for one never drawn."""
        flat, shape = key_forms.flatten(keys)
        if len(flat) and isinstance(flat, list) != self._has_text:
            raise TypeError(
                f"{self._where} has {'str' if self._has_text else 'int'} keys, but got {flat[0]!r:.80}"
            )
        (known, chances, otherwise), tags = self._by_tag, pack(flat).tags
        places = known[:-1].searchsorted(tags)
        return np.where(known[places] == tags, chances[places], otherwise).reshape(shape)

    @functools.cached_property
    def _by_tag(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The sorted tags, their chances, and the chance of any other."""
        order = self._keys.tags.argsort()
        ends = np.arange(1, len(order) + 1) if self._ends is None else self._ends
        chances, otherwise = self._shares or (np.diff(ends, prepend=0) / ends[-1], 0.0)
        return self._keys.tags[order], chances[order], otherwise


def sampler(table: OpenTable, power: float, seed: Any) -> Sampler:
    """A large table is first reduced by priority sampling (Duffield, Lund and Thorup, 2007), which is unbiased."""
    generator = np.random.default_rng(seed)
    salt, total, eligible = generator.integers(1 << 63), 0.0, 0

    def priority(tags: np.ndarray, seen: np.ndarray) -> np.ndarray:
        nonlocal total, eligible
        weights = np.where(is_unknown(table, tags), 0, seen**power)
        total, eligible = total + weights.sum(), eligible + int(np.count_nonzero(weights))
        return weights / (((mix(tags ^ salt) >> np.uint64(11)) + 1.0) / 2.0**53)

    kept = _highest((part.take(part.priorities > 0) for part in _ranked(table, priority)), SAMPLER_KEYS + 1)
    if not len(kept.counts):
        cause = (
            "training has seen none of its keys; pass power=0" if power and table.count else "it has no rows"
        )
        raise ValueError(f"cannot draw keys from {table.what}: {cause}")
    least = kept.priorities[SAMPLER_KEYS:].sum()  # It is 0 if no key was left out.
    kept = kept.take(slice(SAMPLER_KEYS))
    weights = kept.counts**power
    ends = np.cumsum(np.maximum(weights, least)) if power else None
    draw = Sampler(table, kept.keys, ends, None if seed is None else generator)
    if least:
        draw._shares = weights / total, max(total - weights.sum(), 0) / total / (eligible - len(weights))
    return draw
