"""Writes caches out as segments, and rewrites segments and index runs that are mostly dead.

One thread at a time does this for a store, while lookups and steps go on. It writes without the table's lock, and
takes that only to switch to what it wrote. Rows that have moved into the cache meanwhile start out dead.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from ag.native.threads.signals import check_interrupt
from storage.errors import CorruptStoreError
from storage.format import layout, segments
from storage.format.account import Writer
from storage.format.directory import live_rows, mark_dead
from storage.format.index import index_entries
from storage.format.layout import DEAD, ID, LIVE, ROWS, SEAL
from storage.format.segments import KeyedRows
from storage.rows.cache import Cache
from storage.rows.keyspace import Keyspace

# How many times the room of their live rows the segments may take: after a commit, and after a flush. The background
# writer aims lower, so that a commit seldom has to compact.
AFTER_COMMIT, AFTER_FLUSH = 1.85, 1.75
SPARE_SEGMENTS, SMALL_SEGMENTS = 4, 32

_NONE = np.empty(0, np.int64)


class _Append:
    """New segments of one keyspace, and a run that takes in the younger runs from `keep` on, or those that are due.

    The segments hold the `rows` of `batch`. `have_died` says which of those have moved on since.
    """

    def __init__(
        self,
        keyspace: Keyspace,
        batch: KeyedRows | None = None,
        rows: np.ndarray = _NONE,
        have_died: Callable[[], np.ndarray] = lambda: _NONE,
        *,
        cache: Cache | None = None,
        replacing: np.ndarray = _NONE,
        keep: int | None = None,
    ) -> None:
        self.keyspace, self._batch, self._rows, self._have_died = keyspace, batch, rows, have_died
        self._cache, self._replacing, self._keep = cache, replacing, keep

    def write(self, writer: Writer) -> None:
        keyspace, batch, rows = self.keyspace, self._batch, self._rows
        directory, index, before = keyspace.loaded_directory(), keyspace.index, len(writer.written)
        self._described = np.empty((0, DEAD), np.int64)
        if batch is not None:
            self._described = segments.write(writer, keyspace.row_format, batch, rows)
        sizes = self._described[:, ROWS].tolist()
        if lacking := len(sizes) - len(directory.free_numbers(len(sizes))):
            with keyspace.lock:
                directory.grow(lacking)
                keyspace.describe()
        self._numbers = directory.free_numbers(len(sizes))
        sources, new = [], sum(sizes)
        if batch is not None and new:
            entries = directory.places(self._numbers, sizes)
            index_entries.call(batch.keys.tags[rows], entries)
            entries.sort()
            sources.append(iter([entries]))
        # Rows go on dying, so the run may get fewer entries than these counts, and never more.
        live = index.live_counts(directory)
        keep = self._keep = index.runs_to_keep(live, new) if self._keep is None else self._keep
        sources += [
            index.live_entries(keyspace.view, directory, run) for run in range(keep, len(live)) if live[run]
        ]
        count = new + int(live[keep:].sum())
        capacity, length = index.write_run(writer, sources, count)
        self._run = capacity, length, keyspace.blobs.next_id - 1, count
        self.blob_count = len(writer.written) - before

    def install(self, references: np.ndarray) -> None:
        """Either the keyspace switches to the new blobs, or this raises and nothing has changed."""
        assert self._keep is not None
        keyspace, count, directory = self.keyspace, len(self._described), self.keyspace.directory
        index, freed = keyspace.index.replaced(self._keep, references[count:], self._run)
        dead = np.flatnonzero((directory.entries[:, LIVE] == 0) & (directory.entries[:, ID] > 0))
        removed = sorted({*dead.tolist(), *self._replacing.tolist()})
        added = list(directory.new_entries(references[:count], self._described))
        entries = dict.fromkeys(removed, 0) | dict(zip(self._numbers.tolist(), added, strict=True))
        freed += directory.entries[removed, ID].tolist()
        file = keyspace.view.file.mapped()
        with keyspace.lock:
            mark_dead(added, self._have_died())
            directory.replace(entries)
            keyspace.index, keyspace.file = index, file
            if self._cache is not None:
                self._cache.clear()
            keyspace.describe(new_slots=True)
        keyspace.blobs.release(freed)


def _append(*appends: _Append) -> None:
    """They share transactions, so that many small tables do not each wait for the disk."""
    with appends[0].keyspace.blobs.writing() as writer:
        for append in appends:
            append.write(writer)
        references, start = writer.references(), 0
        for append in appends:
            append.install(references[start : start + append.blob_count])
            writer.keep(append.blob_count)
            start += append.blob_count


def _from_cache(keyspace: Keyspace, cache: Cache) -> _Append:
    keyspace.log_changes(cache)
    slots = cache.live_slots()
    return _Append(keyspace, cache.batch(), slots, lambda: cache.moved[slots], cache=cache)


def write_out(caches: Sequence[tuple[Keyspace, Cache]]) -> None:
    """Empties one cache of each keyspace into the file. It is frozen, or its table is closed for changes."""
    if appends := [_from_cache(keyspace, cache) for keyspace, cache in caches if len(cache)]:
        _append(*appends)


def prepare_commit(keyspaces: Sequence[Keyspace]) -> None:
    """Writes the caches of closed tables, unless they can be tails, and reclaims the room of dead rows."""
    due = []
    for keyspace in keyspaces:
        if keyspace.fits_in_tail:
            keyspace.log_changes(keyspace.cache)
        elif len(keyspace.cache) or keyspace.directory.dirty.any():
            due.append(keyspace)
    if due:
        _append(*[_from_cache(keyspace, keyspace.cache) for keyspace in due])
    for keyspace in due:
        compact(keyspace, AFTER_COMMIT)


def merge_index(keyspace: Keyspace) -> None:
    """Leaves one run."""
    live = keyspace.index.live_counts(keyspace.loaded_directory())
    keep = 0 if len(live) > 1 else keyspace.index.runs_to_keep(live, 0)
    if keep < len(live):
        _append(_Append(keyspace, keep=keep))


def compact(keyspace: Keyspace, ratio: float) -> None:
    """Rewrites the emptiest segments, until all take about `ratio` times the room of their live rows.

    Small segments are merged once there are many.
    """
    entries = keyspace.loaded_directory().entries
    numbers = np.flatnonzero(entries[:, LIVE])
    sizes = (entries[numbers, SEAL] >> 32) / layout.BLOCK_BYTES
    is_small, fullness = sizes < 0.5, entries[numbers, LIVE] / entries[numbers, ROWS]
    sizes[~is_small] = 1
    live = sizes @ fullness
    excess = sizes.sum() - ratio * live
    chosen = is_small & (np.count_nonzero(is_small) > max(SMALL_SEGMENTS, live / 4))
    if excess > SPARE_SEGMENTS:
        order = np.argsort(fullness, kind="stable")
        gains = np.cumsum((sizes * (1 - fullness))[order])
        chosen[order[: np.searchsorted(gains, excess - SPARE_SEGMENTS / 2) + 1]] = True
    if chosen.any():
        try:
            rewrite(keyspace, numbers[chosen])
        except CorruptStoreError as error:  # Saving the work in hand matters more than space.
            warnings.warn(f"space is not being reclaimed, since {error}", RuntimeWarning, stacklevel=1)


def rewrite(keyspace: Keyspace, numbers: np.ndarray, *, interruptible: bool = False) -> None:
    """Moves the live rows of segments into new ones, in their order."""
    entries = keyspace.directory.entries[numbers]
    order = np.argsort(entries[:, ID])
    order = order[entries[order, LIVE] > 0]  # Each append drops the others.
    for group in segments.grouped(entries[order], keyspace.row_format):
        _rewrite_group(keyspace, numbers[order[group]], entries[order[group], ID])
        if interruptible:
            check_interrupt()
    if not len(order):
        _append(_Append(keyspace))


def _rewrite_group(keyspace: Keyspace, numbers: np.ndarray, ids: np.ndarray) -> None:
    directory, shape = keyspace.directory, keyspace.row_format
    # The others have died, and an earlier group dropped them.
    numbers = numbers[directory.entries[numbers, ID] == ids]
    if not len(numbers):
        return
    with keyspace.lock:
        entries = directory.entries[numbers]
    parts = list(segments.read(keyspace.view, shape, entries, keyspace.what, columns=len(shape.columns)))
    starts = numbers << directory.row_bits
    places = np.concatenate([start + live_rows(entry) for start, entry in zip(starts, entries, strict=True)])
    batch = segments.concatenate(parts)
    _append(
        _Append(
            keyspace, batch, np.arange(len(places)), lambda: directory.are_dead(places), replacing=numbers
        )
    )
