"""The numbers that define the file format. docs/storage-format.md explains them."""

from ag.native.structs import Array, Struct

FORMAT = 2  # Only a store with an int8 table needs this newest format. Any other is written in format 1.

BLOCK_BYTES = 1 << 18  # Most blobs have this size, so that the pages of a dead one fit the next.
# This limits a key, and a row with its state, since a blob's size must fit in 31 bits.
MAX_PART_BYTES = 1 << 29


class BlobReference(Struct):
    id: int
    offset: int  # The word of the file where its payload starts.
    seal: int  # size << 32 | CRC-32


class Stamp(Struct):
    """It lies just before a blob's payload."""

    id: int
    seal: int


class SegmentEntry(BlobReference):
    """A row of the directory."""

    rows: int
    live: int
    columns: int
    dead: Array[int]  # One bit per row.


class IndexBlock(BlobReference):
    checked: int  # How many of the block's entries are known to be in the file. It is not stored.


class IndexRun(Struct):
    first_block: int
    capacity: int
    length: int
    last_id: int
    entries: int


# Python holds many of these as a matrix of int64, as the file does. The fields are then columns.
ID, OFFSET, SEAL = map(BlobReference.word_of, ("id", "offset", "seal"))
ROWS, LIVE, COLUMNS, DEAD = map(SegmentEntry.word_of, ("rows", "live", "columns", "dead"))
FIRST_BLOCK, LENGTH, LAST_ID, ENTRIES = map(IndexRun.word_of, ("first_block", "length", "last_id", "entries"))
REFERENCE_WORDS = len(BlobReference.FIELDS)

# These say how far a row of the directory can be trusted, and are not stored.
UNLOADED, LOADED, CHECKED = range(3)

# An entry of a run is hash << PLACE_BITS | place, and a place is segment << row_bits | row.
HASH_BITS, PLACE_BITS = 30, 33
PLACE_MASK = (1 << PLACE_BITS) - 1
EMPTY = (1 << 63) - 1

# A row's usage is the table's update count when it last changed, one bit for "imported", and its count.
COUNT_BITS = 23
MAX_COUNT = (1 << COUNT_BITS) - 1
IMPORTED = 1 << COUNT_BITS
DELETED = -1  # This usage marks a deleted row in the cache, and is never stored.
