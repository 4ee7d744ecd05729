"""Shares a store's memory among its caches, and has them written out when it is used up."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from storage.format.keys import HashedKeys
from storage.format.layout import MAX_PART_BYTES
from storage.format.segments import row_bytes
from storage.format.types import Column
from storage.rows import writing
from storage.rows.background import BackgroundWriter
from storage.rows.cache import MAX_ROWS, Cache
from storage.rows.keyspace import Keyspace


class Need(NamedTuple):
    """What claiming some keys may add to a cache. Its table must be closed for changes by kernels."""

    keyspace: Keyspace
    rows: int
    text: int


class Budget:
    """Half of `limit` is for the caches that are being filled, and the rest for the frozen ones that are being written.

    When the first half is full, each keyspace swaps its two caches. Every method needs the store's lock exclusively.
    """

    def __init__(self, limit: int, writer: BackgroundWriter, owner: object) -> None:
        self.limit, self.writer, self._owner = limit, writer, weakref.ref(owner)
        self.flushes = 0
        # Those that have memory, with the bytes of each cache.
        self._members: dict[Keyspace, tuple[int, int]] = {}
        self._filling = self._frozen = 0  # The sums of those.
        self._unwritten: list[Keyspace] = []

    @property
    def used(self) -> int:
        return self._filling + self._frozen

    def leave(self, keyspace: Keyspace) -> None:
        """For a keyspace that is being dropped, while nothing is being written."""
        self._set(keyspace, 0, 0)
        self._unwritten = [other for other in self._unwritten if other is not keyspace]

    def _count(self, keyspace: Keyspace) -> None:
        self._set(keyspace, keyspace.cache.room_bytes, keyspace.frozen.room_bytes)

    def _set(self, keyspace: Keyspace, filling: int, frozen: int) -> None:
        before = self._members.pop(keyspace, (0, 0))
        self._filling, self._frozen = self._filling + filling - before[0], self._frozen + frozen - before[1]
        if filling or frozen:
            self._members[keyspace] = filling, frozen

    def _spare(self, needs: Sequence[Need]) -> int:
        """The bytes that would be left. It is negative if the needs do not fit."""
        more = 0
        for keyspace, rows, text in needs:
            if len(keyspace.cache) + rows > MAX_ROWS:
                return -1
            rows, text = keyspace.cache.shortfall(rows, text)
            more += rows * keyspace.cache.row_bytes + text
        spare = min(self.limit // 2 - self._filling, self.limit - self.used) - more
        return spare if more else max(spare, 0)

    def reserve(self, needs: Sequence[Need], *, recurring: bool = False) -> None:
        """Makes room for all the needs at once, even if they exceed the limit.

        Kernels have to stop for each reservation, so `recurring` needs get more than they ask for, if there is more.
        """
        if self._spare(needs) < 0:
            self._start_flush(needs)
        share = max(self._spare(needs), 0) // (2 * len(needs)) if recurring else 0
        for keyspace, rows, text in needs:
            cache = keyspace.cache
            size = max(rows * cache.row_bytes + text, 1)
            times = 1 + min(share, max(cache.used_bytes, 4 * size)) / size
            rows, text = cache.shortfall(min(int(times * rows), MAX_ROWS - len(cache)), int(times * text))
            if (larger := cache.with_room(rows, text, self.limit // 2)) is not cache:
                with keyspace.lock:
                    keyspace.use_caches(larger, keyspace.frozen)
            self._count(keyspace)

    def _start_flush(self, needs: Sequence[Need]) -> None:
        """Freezes the caches and starts to write them. It waits only if the last ones are still being written."""
        self.writer.finish()
        try:
            for keyspace in list(self._members):
                if keyspace.is_committed and len(keyspace.cache):
                    self._shrink(keyspace)
                    self._release(keyspace, filling=False)
                    self._set(keyspace, 0, 0)  # Its tail does not count, as when it was opened.
                    continue
                if 4 * keyspace.cache.used_bytes < keyspace.frozen.room_bytes:
                    self._release(keyspace, filling=False)
                if len(keyspace.cache):
                    with keyspace.lock:
                        keyspace.use_caches(keyspace.frozen, keyspace.cache, new_slots=True)
                    self._unwritten.append(keyspace)
                    self._count(keyspace)
                else:
                    self._release(keyspace, filling=True)
        finally:
            if self._unwritten:
                self.flushes += 1
                self.writer.start(self._write_frozen, self._owner())
        if self._spare(needs) < 0:
            for keyspace in list(self._members):
                self._release(keyspace, filling=True)
        if self._frozen > self.limit // 2 and self._spare(needs) < 0:
            self.writer.finish()
            for keyspace in list(self._members):
                self._release(keyspace, filling=False)

    def _write_frozen(self) -> None:
        writing.write_out([(keyspace, keyspace.frozen) for keyspace in self._unwritten])
        for keyspace in self._unwritten:
            writing.compact(keyspace, writing.AFTER_FLUSH)
        self._unwritten = []

    def _release(self, keyspace: Keyspace, *, filling: bool) -> None:
        """Gives back the memory of one of the two caches, if it is empty."""
        empty = Cache(keyspace.row_format)
        with keyspace.lock:
            if filling and not len(keyspace.cache):
                keyspace.use_caches(empty, keyspace.frozen)
            elif not filling and not len(keyspace.frozen):
                keyspace.use_caches(keyspace.cache, empty)
        self._count(keyspace)

    def trim(self, keyspace: Keyspace) -> None:
        """Emptying a cache takes time for all of its room, which each commit of a few rows would pay again."""
        if keyspace.cache.native.room > 4096 + 64 * len(keyspace.cache):
            self._shrink(keyspace)

    def _shrink(self, keyspace: Keyspace) -> None:
        smaller = keyspace.cache.reshaped(keyspace.row_format)
        with keyspace.lock:
            keyspace.use_caches(smaller, keyspace.frozen)
        self._count(keyspace)

    def flush(self, keyspaces: Sequence[Keyspace]) -> None:
        """Returns when all their rows are in the file. Their tables must be closed for changes by kernels."""
        self.writer.finish()
        writing.write_out([(each, each.cache) for each in keyspaces if not each.is_committed])

    def pieces(self, keyspace: Keyspace, keys: HashedKeys) -> Iterator[tuple[slice, HashedKeys]]:
        """Cuts keys into pieces that fit the cache."""
        half, total, start, size = self.limit // 2, len(keys.tags), 0, keyspace.cache.row_bytes
        most = min(max(1, half // size), MAX_ROWS)
        while start < total:
            span = slice(start, min(start + most, total))
            piece = keys if most >= total and not start else keys.take(span)
            if len(piece.spans) and len(piece.tags) * size + piece.text_bytes() > half:
                fitting = np.searchsorted(np.cumsum(piece.spans[:, 1] + size), half, "right")
                span = slice(start, start + max(1, int(fitting)))
                piece = keys.take(span)
            yield span, piece
            start = span.stop

    def claim_in_pieces(
        self, keyspace: Keyspace, keys: HashedKeys, *, create: bool = False
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Claims as many keys at a time as fit the cache. Yields which keys, and their slots."""
        for span, piece in self.pieces(keyspace, keys):
            self.reserve([need_of(keyspace, piece)])
            yield span, keyspace.claim(piece, create=create)

    def set_columns(self, keyspace: Keyspace, columns: tuple[Column, ...]) -> None:
        """Adds state columns at the end, or with only the values left, drops all state."""
        shape, cache = keyspace.row_format, keyspace.cache
        before, after = (sum(map(row_bytes, each)) for each in (shape.columns, columns))
        if after > MAX_PART_BYTES:
            raise ValueError(f"a row of {keyspace.what} and its state would exceed {MAX_PART_BYTES:,} bytes")
        self.writer.finish()
        copy = cache.used_bytes + len(cache) * max(after - before + 8 * len(columns), 0)
        if copy > min(self.limit // 2 - self._filling, self.limit - self.used):
            self.flush([keyspace])
            self._release(keyspace, filling=True)
        since = shape.state_since if len(columns) > 1 else keyspace.blobs.next_id
        shape = shape._replace(columns=columns, state_since=since)
        caches = keyspace.cache.reshaped(shape), Cache(shape)
        with keyspace.lock:
            keyspace.use_caches(*caches)
        self._count(keyspace)


def need_of(keyspace: Keyspace, keys: HashedKeys) -> Need:
    if (text := keys.text_bytes()) > MAX_PART_BYTES:
        check_key_length(keyspace.what, int(keys.spans[:, 1].max()))
    return Need(keyspace, len(keys.tags), text)


def check_key_length(what: str, length: int) -> None:
    if length > MAX_PART_BYTES:
        raise ValueError(f"a key for {what} is longer than {MAX_PART_BYTES:,} bytes")
