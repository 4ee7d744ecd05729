"""How readers tell the writer what they still need: by locks on bytes of the data file, which write nothing.

A pin names a blob id, which is the `next_blob` of a commit, and keeps the blobs that were in use when that id was next.
A second lock labels it, for statistics alone.
"""

import itertools
import os
import weakref
from pathlib import Path

from storage.errors import StoreError
from storage.file.locks import Locks, locked_blocks

_SLOTS = 1 << 13  # One open file has room for this many pins.
_BLOCK = 2 * _SLOTS  # The system would merge locks that touch, so every other byte stays free.
# The bytes of the writer, of those who walk all of LMDB's tree, of pins, and of labels start here.
WRITER, _TREE, FIRST_PIN, _FIRST_LABEL, _END = 0, _BLOCK, 2 * _BLOCK, 1 << 62, (1 << 63) - 1
_PROCESSES, _TRANSACTIONS = 1 << 22, 1 << 26  # A label has these two numbers, modulo so much.
# Processes in two containers may have one id, and their labels should differ.
_numbers = itertools.count(int.from_bytes(os.urandom(2)))


class Pin:
    """Shared locks, which end when it is dropped."""

    def __init__(self, locks: Locks, places: list[int]) -> None:
        self._locks, self._places = locks, places
        for byte in places:
            locks.share(byte)

    def __del__(self) -> None:
        for byte in self._places:
            self._locks.unlock(byte, 1)


class Pins:
    """The pins of one open file. Each has a slot, since one description's locks on a byte would end together."""

    def __init__(self, file: Path) -> None:
        self.locks, self._folder = Locks(file), file.parent
        self._by_slot: weakref.WeakValueDictionary[int, Pin] = weakref.WeakValueDictionary()

    def pin(self, next_blob: int, transaction: int) -> Pin:
        label = transaction % _TRANSACTIONS * _PROCESSES + os.getpid() % _PROCESSES
        return self._in_blocks(FIRST_PIN + next_blob * _BLOCK, _FIRST_LABEL + label * _BLOCK)

    def keep_tree(self) -> Pin:
        """Keeps the writer from reusing the pages of LMDB's present tree, or of a later one."""
        return self._in_blocks(_TREE)

    def _in_blocks(self, *starts: int) -> Pin:
        for number in itertools.islice(_numbers, _SLOTS):
            if (slot := number % _SLOTS) not in self._by_slot:
                pin = self._by_slot[slot] = Pin(self.locks, [start + 2 * slot for start in starts])
                return pin
        raise StoreError(f"the store {self._folder} has {_SLOTS:,} unfinished iterations; end some")


def pinned_ids(descriptor: int) -> set[int]:
    """What all pins name, in any process. The descriptor must have none of its own."""
    return set(locked_blocks(descriptor, FIRST_PIN, _FIRST_LABEL, _BLOCK))


def readers(descriptor: int, newest: int) -> list[tuple[int, int]]:
    """For each pin, how many transactions it is behind the newest, and the id of its process."""
    labels = (divmod(slot // _SLOTS, _PROCESSES) for slot in locked_blocks(descriptor, _FIRST_LABEL, _END, 2))
    half = _TRANSACTIONS // 2  # A pin that was made meanwhile may be ahead.
    return [
        (max((newest - transaction + half) % _TRANSACTIONS - half, 0), pid) for transaction, pid in labels
    ]


def is_tree_kept(descriptor: int) -> bool:
    return 0 in locked_blocks(descriptor, _TREE, FIRST_PIN, _BLOCK)
