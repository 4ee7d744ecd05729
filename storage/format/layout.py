"""The numbers that define the file format. docs/storage-format.md explains them."""

from typing import Annotated

import numpy as np

from ag.native.structs import Array, Struct

FORMAT = 3  # Earlier formats are only read.

BLOCK_BYTES = 1 << 18  # Most blobs have this size, so that the pages of a dead one fit the next.
TAIL_BYTES = 1 << 13  # A commit keeps so many bytes of changed rows in a table's root, and not in a segment.
# This limits a key, and a row with its state, since a blob's size must fit in 31 bits.
MAX_PART_BYTES = 1 << 29

# A segment or an index block is checked in pages of 4 KiB.
# They are those of the file, in which LMDB's header and a stamp precede it.
PAGE_BITS, BLOB_PAGES, BYTES_BEFORE_PAYLOAD = 12, 64, 32
ALL_PAGES = -1  # A bit for each.


class BlobReference(Struct):
    id: int
    offset: int  # The word of the file where its payload starts.
    seal: int  # size << 32 | CRC-32


class RowHeader(Struct):
    """The start of a row in a segment. The values and the state follow."""

    cell: int  # An integer key, or start << 32 | length of a key's text in the segment.
    usage: int


class SegmentEntry(BlobReference):
    """A row of the directory."""

    rows: int
    live: int
    columns: int  # Of state.
    # The bytes from one row to the next, or 0 if it lies column by column, as in formats 1 and 2.
    stride: int
    checked: int  # A bit for each page that has matched its checksum. It is stored as 0.
    checksums: Annotated[Array[np.uint32], BLOB_PAGES]
    dead: Array[int]  # One bit per row.


class IndexBlock(BlobReference):
    """Only the reference is stored. From format 3 on, the checksums of its pages follow its entries."""

    entries: int
    checked: int  # As for a segment.
    reads: int  # How many of its pages the disk has been asked for.


class IndexRun(Struct):
    first_block: int
    capacity: int
    length: int
    last_id: int
    entries: int


# Python holds many of these as a matrix of int64, as the file does. The fields are then columns.
ID, OFFSET, SEAL = map(BlobReference.word_of, ("id", "offset", "seal"))
ROWS, LIVE, COLUMNS, DEAD = map(SegmentEntry.word_of, ("rows", "live", "columns", "dead"))
STRIDE, CHECKED, CHECKSUMS = map(SegmentEntry.word_of, ("stride", "checked", "checksums"))
BLOCK_ENTRIES, BLOCK_CHECKED = map(IndexBlock.word_of, ("entries", "checked"))
FIRST_BLOCK, LENGTH, LAST_ID, ENTRIES = map(IndexRun.word_of, ("first_block", "length", "last_id", "entries"))
REFERENCE_WORDS = len(BlobReference.FIELDS)

# A segment of an earlier format is checked as a whole. This value of `checked` says that a kernel has asked the disk
# for it, so that Python checks many in one go.
REQUESTED = -2

# An entry of a run is hash << PLACE_BITS | place, and a place is segment << row_bits | row.
HASH_BITS, PLACE_BITS = 30, 33
PLACE_MASK = (1 << PLACE_BITS) - 1
EMPTY = (1 << 63) - 1

# A row's usage is the table's update count at its last put or counted use, one bit for "imported", and its count.
COUNT_BITS = 23
MAX_COUNT = (1 << COUNT_BITS) - 1
IMPORTED = 1 << COUNT_BITS
DELETED = -1  # This usage marks a deleted row in the cache, and is never stored.
