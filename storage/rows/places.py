"""Where a kernel finds a place, which is a row of a segment, in the directory and in the mapped file."""

from storage.format.layout import BlobReference, SegmentEntry
from storage.rows.descriptors import NativeKeyspace


def entry_of(keyspace: NativeKeyspace, place: int) -> SegmentEntry:
    """The directory's entry for the segment that a place lies in."""
    return SegmentEntry.at(keyspace.directory + (place >> keyspace.row_bits) * keyspace.entry_bytes)


def row_of(keyspace: NativeKeyspace, place: int) -> int:
    return place & (1 << keyspace.row_bits) - 1


def payload_of(keyspace: NativeKeyspace, reference: BlobReference) -> int:
    return keyspace.file + 8 * reference.offset


def start_of(keyspace: NativeKeyspace, entry: SegmentEntry, row: int) -> int:
    return payload_of(keyspace, entry) + row * (entry.stride or keyspace.earlier_stride)
