"""The numbers that define the file format. docs/storage-format.md explains them."""

FORMAT = 2  # Only a store with an int8 table needs this newest format. Any other is written in format 1.

BLOCK_BYTES = 1 << 18  # Most blobs have this size, so that the pages of a dead one fit the next.
# This limits a key, and a row with its state, since a blob's size must fit in 31 bits.
MAX_PART_BYTES = 1 << 29

# A reference to a blob has its id, the word of the file where its payload starts, and size << 32 | CRC-32.
ID, OFFSET, SEAL = range(3)

# A row of the directory is a reference to a segment, these fields, and from DEAD on one bit per row.
ROWS, LIVE, COLUMNS, DEAD = range(3, 7)

# These say how far a row of the directory can be trusted, and are not stored. For an index block, CHECKED is
# the field after the reference, and holds how many of the block's entries are known to be in the file.
UNLOADED, LOADED, CHECKED = 0, 1, 3

# A run of the index has these fields.
FIRST_BLOCK, CAPACITY, LENGTH, LAST_ID, ENTRIES, RUN_WORDS = range(6)

# An entry of a run is hash << PLACE_BITS | place, and a place is segment << row_bits | row.
HASH_BITS, PLACE_BITS = 30, 33
PLACE_MASK = (1 << PLACE_BITS) - 1
EMPTY = (1 << 63) - 1

# A row's usage is the table's update count when it last changed, one bit for "imported", and its count.
COUNT_BITS = 23
MAX_COUNT = (1 << COUNT_BITS) - 1
IMPORTED = 1 << COUNT_BITS
DELETED = -1  # This usage marks a deleted row in the cache, and is never stored.
