"""A table's index: runs of (hash, place) entries that merge by size.

A run is sorted, with gaps, so that an entry lies at or just after `hash * capacity >> HASH_BITS`: it can
be probed like a hash table and merged like a sorted list. Entries are never changed or deleted. The
directory says which of them still point at a live row, and a merge drops the others.
"""

from collections.abc import Iterator

import numpy as np

from ag.native.hashes import mix
from ag.native.jit.builtin import IntegerMatrix, Integers, Native
from ag.native.jit.intrinsics import address_of, data_of
from ag.native.memory import address
from storage.format import layout
from storage.format.account import Writer
from storage.format.blobs import View
from storage.format.checksums import page_checksums
from storage.format.directory import Directory, is_live
from storage.format.layout import (
    BLOCK_CHECKED,
    BLOCK_ENTRIES,
    EMPTY,
    ENTRIES,
    FIRST_BLOCK,
    HASH_BITS,
    ID,
    LAST_ID,
    LENGTH,
    LIVE,
    PLACE_BITS,
    PLACE_MASK,
    REFERENCE_WORDS,
    SEAL,
    IndexBlock,
    IndexRun,
    SegmentEntry,
)

_CHECKSUMS_BYTES = 4 * layout.BLOB_PAGES


class Index:
    """`runs` lists the runs, oldest first, and `blocks` the references to their blobs.

    A run covers the segments whose ids are above the previous run's LAST_ID and at most its own.
    """

    def __init__(self, runs: np.ndarray, blocks: np.ndarray, block_bits: int, what: str) -> None:
        self.runs, self.block_bits, self.what = np.ascontiguousarray(runs), block_bits, what
        self.blocks = np.zeros((len(blocks), len(IndexBlock.FIELDS)), np.int64)
        self.blocks[:, :REFERENCE_WORDS] = blocks[:, :REFERENCE_WORDS]
        self.blocks[:, BLOCK_ENTRIES] = 1 << block_bits
        for first, length in self.runs[:, [FIRST_BLOCK, LENGTH]].tolist():
            full, rest = divmod(length, 1 << block_bits)
            if rest:
                self.blocks[first + full, BLOCK_ENTRIES] = rest

    @staticmethod
    def empty(what: str) -> "Index":
        bits = (layout.BLOCK_BYTES // 8).bit_length() - 1
        runs, blocks = np.empty((0, len(IndexRun.FIELDS)), np.int64), np.empty((0, REFERENCE_WORDS), np.int64)
        return Index(runs, blocks, bits, what)

    def inherit_checks(self, earlier: "Index") -> None:
        """Blocks that were checked in an earlier commit of the same file need no second check."""
        _, ours, theirs = np.intersect1d(self.blocks[:, ID], earlier.blocks[:, ID], True, return_indices=True)
        self.blocks[ours] = earlier.blocks[theirs]

    def check(self, view: View, number: int, page: int) -> None:
        """For a page that a kernel could not use."""
        block, what = self.blocks[number], f"the index of {self.what}"
        if (size := 8 * int(block[BLOCK_ENTRIES])) == block[SEAL] >> 32:
            view.check_whole(self.blocks, np.array([number]), BLOCK_CHECKED, what)
        elif size + _CHECKSUMS_BYTES == block[SEAL] >> 32:
            view.check_page(block, page, size, None, what)
        else:
            raise view.damaged(f"{what} contradicts its blobs")

    def live_counts(self, directory: Directory) -> np.ndarray:
        run = np.searchsorted(self.runs[:, LAST_ID], directory.entries[:, ID])
        return np.bincount(run, directory.entries[:, LIVE], len(self.runs))[: len(self.runs)].astype(np.int64)

    def runs_to_keep(self, live: np.ndarray, new: int) -> int:
        """A run stays while it has more live entries than all younger ones hold, and is not mostly dead.

        That leaves a logarithmic number of runs, and writes each entry a logarithmic number of times.
        """
        entries = self.runs[:, ENTRIES]
        younger = new + entries.sum() - np.cumsum(entries)
        due = np.flatnonzero((live <= younger) | (2 * live < entries))
        return int(due[0]) if len(due) else len(live)

    def live_entries(self, view: View, directory: Directory, run: int) -> Iterator[np.ndarray]:
        """The run's entries that point at live rows, in order, a block at a time."""
        first, length, last_id = self.runs[run, [FIRST_BLOCK, LENGTH, LAST_ID]].tolist()
        blocks = self.blocks[first : first - (-length >> self.block_bits)]
        for block, payload in zip(blocks, view.payloads(blocks, f"the index of {self.what}"), strict=True):
            entries = payload.view(np.int64)[: block[BLOCK_ENTRIES]]
            out = np.empty(len(entries), np.int64)
            if count := filter_live.call(entries, directory.entries, directory.row_bits, last_id, out):
                yield out[:count]

    def write_run(self, writer: Writer, sources: list[Iterator[np.ndarray]], count: int) -> tuple[int, int]:
        """Merges `count` sorted entries into blocks, and gives the run's capacity and length."""
        capacity, size = count + count // 3, 1 << self.block_bits
        block, start, end = np.full(min(size, capacity + count), EMPTY), 0, 0

        def emit(entries: int) -> None:
            payload = writer.buffer(8 * entries + _CHECKSUMS_BYTES)
            payload[: 8 * entries] = block[:entries].view(np.uint8)
            page_checksums.call(writer.next_id, address(payload), 8 * entries, address(payload) + 8 * entries)
            writer.add()
            block[:] = EMPTY

        for entries in _merged(sources, size):
            while True:
                placed, end = _spread.call(entries, block, start, end, capacity)
                if placed == len(entries):
                    break
                emit(size)
                start, entries = start + size, entries[placed:]
        length = max(capacity, end)
        for at in range(start, length, size):
            emit(min(size, length - at))
        return capacity, length

    def replaced(
        self, keep: int, blocks: np.ndarray, run: tuple[int, int, int, int]
    ) -> tuple["Index", list[int]]:
        """The index with one run (capacity, length, last id, entries) after the first `keep`, and the freed ids."""
        first = int(self.runs[keep, FIRST_BLOCK]) if keep < len(self.runs) else len(self.blocks)
        capacity, length, last_id, entries = run
        new = IndexRun.values(
            first_block=first, capacity=capacity, length=length, last_id=last_id, entries=entries
        )
        runs = np.concatenate([self.runs[:keep], [new]]) if len(blocks) else self.runs[:keep]
        index = Index(
            runs, np.concatenate([self.blocks[:first, :REFERENCE_WORDS], blocks]), self.block_bits, self.what
        )
        index.blocks[:first] = self.blocks[:first]
        return index, self.blocks[first:, ID].tolist()


def _merged(sources: list[Iterator[np.ndarray]], step: int) -> Iterator[np.ndarray]:
    """Merges streams of sorted, non-empty arrays, holding one array of each."""
    heads = [(head, source) for source in sources if (head := next(source, None)) is not None]
    while heads:
        bound = min(head[min(step, len(head)) - 1] for head, _ in heads)
        taken, rest = [], []
        for head, source in heads:
            cut = np.searchsorted(head, bound, "right")
            taken.append(head[:cut])
            if (following := head[cut:] if cut < len(head) else next(source, None)) is not None:
                rest.append((following, source))
        heads = rest
        yield taken[0] if len(taken) == 1 else np.sort(np.concatenate(taken))


@Native
def _spread(entries: Integers, block: Integers, start: int, end: int, capacity: int) -> tuple[int, int]:
    """Puts entries into the block at `start`, where those before them `end`. Returns how many fit, and their end."""
    for i in range(len(entries)):
        position = max((entries[i] >> PLACE_BITS) * capacity >> HASH_BITS, end)
        if position >= start + len(block):
            return i, end
        block[position - start], end = entries[i], position + 1
    return len(entries), end


@Native
def index_entries(tags: Integers, places: Integers) -> None:
    """Turns places into entries of the index, by putting each key's hash above its place."""
    for i in range(len(tags)):
        places[i] |= np.int64(mix(tags[i]) >> np.uint64(64 - HASH_BITS)) << PLACE_BITS


@Native
def filter_live(
    entries: Integers, directory: IntegerMatrix, row_bits: int, last_id: int, out: Integers
) -> int:
    """Copies the entries that point at live rows, and returns their number."""
    count, row_mask = 0, (1 << row_bits) - 1
    for i in range(len(entries)):  # Gaps and dead rows cannot be predicted, so nothing branches on them.
        out[count], place = entries[i], entries[i] & PLACE_MASK
        is_known = (entries[i] != EMPTY) & (place >> row_bits < len(directory))
        segment = data_of(directory) + (place >> row_bits) * is_known * directory.shape[1]
        count += is_known & is_live(SegmentEntry.at(address_of(segment)), place & row_mask, last_id)
    return count
