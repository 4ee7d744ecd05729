"""What training has left beside a table's rows: counts, ages and optimizer state, and keys chosen by those."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ag.native.hashes import mix
from storage.engine import access
from storage.engine.open_table import KEYSPACES, OpenTable
from storage.format import keys as key_forms
from storage.format.keys import HashedKeys, KeyList, pack, unpack
from storage.format.layout import COUNT_BITS, IMPORTED, MAX_COUNT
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


def prune(
    table: OpenTable, min_count: int | None, max_age: int | None, include_imported: bool, dry_run: bool
) -> int:
    def doomed(usage: np.ndarray) -> np.ndarray:
        picked = usage & MAX_COUNT < (min_count or 0)
        if max_age is not None:
            picked |= usage >> (COUNT_BITS + 1) < table.updates - min(max_age, table.updates)
        return picked if include_imported else picked & (usage & IMPORTED == 0)

    if dry_run:
        return sum(int(np.count_nonzero(doomed(batch.usage))) for batch in table.scan(columns=0)[1])
    with table.session.lock().exclusive:
        table.check_store_writable()
        table.descriptor.close_for_changes()
        table.session.writer.finish()
        table.changed, before = True, table.count
        try:
            for keyspace in table.keyspaces.values():
                keyspace.prune(doomed)
        finally:
            table.descriptor.native.changes += table.count != before
        return before - table.count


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


def sampler(table: OpenTable, power: float, seed: Any) -> Sampler:
    """A large table is first reduced by priority sampling (Duffield, Lund and Thorup, 2007), which is unbiased."""
    generator = np.random.default_rng(seed)
    salt = generator.integers(1 << 63)

    def priority(tags: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return seen**power / (((mix(tags ^ salt) >> np.uint64(11)) + 1.0) / 2.0**53)

    kept = _highest((part.take(part.priorities > 0) for part in _ranked(table, priority)), SAMPLER_KEYS + 1)
    if not len(kept.counts):
        cause = "training has seen none of its keys; pass power=0" if table.count else "it has no rows"
        raise ValueError(f"cannot draw keys from {table.what}: {cause}")
    least = kept.priorities[SAMPLER_KEYS:].sum()  # It is 0 if no key was left out.
    kept = kept.take(slice(SAMPLER_KEYS))
    ends = np.cumsum(np.maximum(kept.counts**power, least)) if power else None
    return Sampler(table, kept.keys, ends, None if seed is None else generator)
