"""A table's part in an optimizer step. All that can fail is done first, so a step is whole or has not happened."""

from collections.abc import Callable, Sequence

import numpy as np

from storage.engine.table_rows import Rows
from storage.format.keys import HashedKeys, KeyList, pack
from storage.format.layout import DELETED, MAX_COUNT
from storage.format.types import Column
from storage.rows.keyspace import Keyspace


class Update:
    """Lends rows to a rule. The store's lock must be held exclusively from `prepare` until `finish`.

    In between, key i has the row `values[slots[i]]` and the state `state[c][slots[i]]`, or the slot -1 if it has
    no row. `counts` says how often training has met each key, and `rule` names the owner of the state.
    """

    slots: np.ndarray
    values: np.ndarray
    state: list[np.ndarray]

    def __init__(
        self, rows: Rows, keys: KeyList, counts: np.ndarray, columns: Sequence[Column], rule: str
    ) -> None:
        self.rows, self._keys, self._packed, self._columns, self._rule = rows, keys, pack(keys), columns, rule
        if not (type(counts) is np.ndarray and counts.dtype == np.int64 and counts.flags.carray):
            counts = np.array(counts, np.int64)
        if counts.shape != (len(keys),):
            raise ValueError(f"{rows.what}: {len(keys)} keys came with counts of shape {counts.shape}")
        self._counts = counts
        self._changes: list[Callable[[], None]] = []

    def finish(self) -> None:
        """Counts the step and the keys, and admits those that are due. It cannot fail."""
        self.rows.updates += 1
        for change in self._changes:
            change()

    def open_keyspaces(self) -> list[tuple[Keyspace, HashedKeys]]:
        """Gives the keyspaces that need room for the keys."""
        rows = self.rows
        rows.check_writable()
        keyspaces = [rows.keyspace_to_write(self._packed)]
        self._numbers = rows.column_numbers(keyspaces[0], self._columns)
        rows.rule = self._rule
        if rows.settings.admit_after > 1:
            keyspaces.append(rows.keyspace_to_write(self._packed, "sightings"))
        return [(keyspace, self._packed) for keyspace in keyspaces]

    def claim(self) -> None:
        rows, keyspace = self.rows, self.rows.keyspaces["rows"]
        self.slots = keyspace.claim(self._packed)
        self.values, self.state = keyspace.cache.arrays[0], [keyspace.cache.arrays[k] for k in self._numbers]
        self._changes.append(keyspace.cache.counting(self.slots, self._counts, rows.updates + 1))
        if rows.settings.admit_after > 1:
            missing = np.flatnonzero((self.slots < 0) & ~rows.is_padding(self._keys))
            if len(missing):
                self._plan_admission(self._packed.take(missing), self._counts[missing])

    def _plan_admission(self, keys: HashedKeys, counts: np.ndarray) -> None:
        settings, now = self.rows.settings, self.rows.updates + 1
        keyspace, sightings = self.rows.keyspaces["rows"], self.rows.keyspaces["sightings"]
        sighted = sightings.claim(keys, create=True)
        usage = sightings.cache.memory.usage[sighted]
        totals = np.where(usage == DELETED, 0, usage & MAX_COUNT) + counts.clip(0, MAX_COUNT)
        due = np.flatnonzero(totals >= settings.admit_after)
        admitted = keys.take(due)
        slots = keyspace.claim(admitted, create=True)
        self._changes += [
            sightings.cache.filling(sighted, np.empty((len(sighted), 0), settings.dtype)),
            sightings.cache.counting(sighted, counts, now),
            sightings.cache.discarding(sighted[due]),
            keyspace.cache.filling(slots, settings.initial_rows(admitted.tags)),
            keyspace.cache.counting(slots, totals[due], now),
        ]


def prepare(updates: Sequence[Update]) -> None:
    """Brings the rows of tables of one store into its cache, all at once even if they exceed its limit.

    Each update has at least one key, and no key twice. Nothing changes that a lookup or a commit could show.
    """
    if not updates:
        return
    wanted = [pair for update in updates for pair in update.open_keyspaces()]
    updates[0].rows.session.budget.reserve(
        [(keyspace, *keyspace.room_for(keys)) for keyspace, keys in wanted]
    )
    for update in updates:
        update.claim()
