"""Reads and checks the pages of LMDB's data file, in the format of LMDB 0.9.

LMDB follows the offsets and sizes in its pages through a memory map, so a flipped bit there can end the
process with a signal. Here every page is read with a system call, and every offset is checked.
"""

import bisect
import functools
import itertools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# A page starts with its number, its kind, and the bounds of its free space.
HEADER = struct.Struct("<Q2xHHH")
# A large value starts with its page's number, kind and count of pages.
_OVERFLOW_HEADER = struct.Struct("<Q2xHI")
META = struct.Struct("<16xII16x48s48sQQ")
_TREE = struct.Struct("<IHHQQQQQ")
# It has the value's size, flags and the key's size. The key and the value follow.
_NODE = struct.Struct("<IHH")
_MAGIC, _VERSION = 0xBEEFC0DE, 1
_BRANCH, _LEAF, _OVERFLOW, _META = 1, 2, 4, 8
_INTEGER_KEYS, _NO_FOLDER = 0x08, 0x4000
_BIG = 1  # A node with this flag holds the number of its value's first page.
_NO_PAGE = 2**64 - 1
_MAX_DEPTH = 32
_PAGE_SIZES = [1 << bits for bits in range(9, 16)]


class PageError(Exception):
    """The file is not as LMDB leaves it."""


class Tree(NamedTuple):
    page_size: int  # Only the tree of free pages has it.
    flags: int
    depth: int
    branches: int
    leaves: int
    overflow_pages: int
    entries: int
    root: int


class Meta(NamedTuple):
    """A meta page, which describes the file as one transaction left it."""

    free: Tree
    values: Tree
    last_page: int
    transaction: int

    @property
    def page_size(self) -> int:
        return self.free.page_size

    @property
    def file_size(self) -> int:
        return (self.last_page + 1) * self.page_size


def _read(descriptor: int, start: int, size: int) -> bytes:
    data = os.pread(descriptor, size, start)
    if len(data) < size:
        raise PageError(f"it ends before byte {start + size:,}")
    return data


@functools.lru_cache(maxsize=16)  # A writer reads the same two before each search.
def _parse_meta(data: bytes) -> Meta:
    magic, version, free, values, *rest = META.unpack(data)
    meta = Meta(Tree(*_TREE.unpack(free)), Tree(*_TREE.unpack(values)), *rest)
    kind = HEADER.unpack_from(data)[1]
    if (kind, magic, version) != (_META, _MAGIC, _VERSION) or meta.page_size not in _PAGE_SIZES:
        raise PageError("it lacks the header of LMDB 0.9")
    return meta


def metas(descriptor: int) -> tuple[Meta, Meta]:
    """The last two transactions, the newest last. A writer overwrites their pages in turn."""
    seen = None
    while True:
        even = _parse_meta(_read(descriptor, 0, META.size))
        odd = _parse_meta(_read(descriptor, even.page_size, META.size))
        consecutive = abs(even.transaction - odd.transaction) == 1 and odd.transaction % 2
        if (consecutive or even.transaction == odd.transaction == 0) and even.page_size == odd.page_size:
            return (even, odd) if even.transaction < odd.transaction else (odd, even)
        if seen == (even, odd):  # Otherwise a writer may have come between the two reads.
            raise PageError("its two meta pages contradict each other")
        seen = even, odd


class _Page:
    """A branch or leaf of a tree."""

    def __init__(self, descriptor: int, meta: Meta, number: int, depth: int) -> None:
        self.number = number
        if not 2 <= number <= meta.last_page or depth > _MAX_DEPTH or meta.file_size >= 1 << 62:
            raise PageError(f"its tree leads to page {number}, which cannot be part of it")
        self.data = _read(descriptor, number * meta.page_size, meta.page_size)
        stamped, kind, lower, self.upper = HEADER.unpack_from(self.data)
        self.require(stamped == number and kind in (_BRANCH, _LEAF))
        self.require(HEADER.size < lower <= self.upper <= meta.page_size and lower % 2 == 0)
        self.is_leaf = kind == _LEAF
        self.nodes = memoryview(self.data)[HEADER.size : lower].cast("H")

    def require(self, condition: bool) -> None:
        if not condition:
            raise PageError(f"page {self.number} of its tree is malformed")

    def key(self, node: int) -> bytes:
        self.require(self.upper <= node <= len(self.data) - _NODE.size)
        start = node + _NODE.size
        return self.data[start : start + _NODE.unpack_from(self.data, node)[2]]

    def child(self, node: int) -> int:
        """A branch keeps a page's number in the place of a size and flags."""
        return int.from_bytes(self.data[node : node + 6], "little")

    def value(self, node: int) -> tuple[int, int]:
        """Where in the file a leaf's value starts, and its size."""
        size, flags, key_size = _NODE.unpack_from(self.data, node)
        self.require(flags in (0, _BIG) and self.end(node) <= len(self.data))
        at = node + _NODE.size + key_size
        if flags == _BIG:
            return int.from_bytes(self.data[at : at + 8], "little") * len(self.data) + HEADER.size, size
        return self.number * len(self.data) + at, size

    def end(self, node: int) -> int:
        size, flags, key_size = _NODE.unpack_from(self.data, node)
        end = node + _NODE.size + key_size + (0 if not self.is_leaf else 8 if flags == _BIG else size)
        return end + end % 2


def _seek(descriptor: int, meta: Meta, key: bytes) -> tuple[_Page, int]:
    """The leaf and the node where a key is, if the tree has it. Otherwise a node next to that place."""
    return _path(descriptor, meta, key)[-1]


def _path(descriptor: int, meta: Meta, key: bytes) -> list[tuple[_Page, int]]:
    number, path = meta.values.root, list[tuple[_Page, int]]()
    while True:
        page = _Page(descriptor, meta, number, len(path) + 1)
        # A branch's first child takes all the keys that are less than the second's.
        node = page.nodes[bisect.bisect_right(page.nodes, key, 1, key=page.key) - 1]
        path.append((page, node))
        if page.is_leaf:
            return path
        number = page.child(node)


def last_key(descriptor: int, meta: Meta) -> bytes:
    """The greatest key, which is empty if there is none."""
    if meta.values.root == _NO_PAGE:
        return b""
    page, node = _seek(descriptor, meta, b"\xff" * meta.page_size)
    return page.key(node)


def keys_from(descriptor: int, meta: Meta, first: bytes, number: int | None = None) -> Iterator[bytes]:
    """The keys from `first` on, in a tree that was checked, or in its part below a page."""
    page = _Page(descriptor, meta, meta.values.root if number is None else number, 1)
    if page.is_leaf:
        yield from (key for node in page.nodes if (key := page.key(node)) >= first)
    else:
        for node in page.nodes[bisect.bisect_right(page.nodes, first, 1, key=page.key) - 1 :]:
            yield from keys_from(descriptor, meta, first, page.child(node))


def find_all(descriptor: int, meta: Meta, keys: list[bytes]) -> Iterator[tuple[int, int]]:
    """Where in the file each key's value starts, and its size, up to the first key that is missing."""
    following: Iterator[int] = iter(())
    page = None
    if meta.values.root == _NO_PAGE:
        return
    for key in keys:
        node = next(following, None)  # Keys that follow each other in a leaf need no search.
        if page is None or node is None or page.key(node) != key:
            page, node = _seek(descriptor, meta, key)
            if page.key(node) != key:
                return
            following = iter(page.nodes[page.nodes.tolist().index(node) + 1 :])
        start, size = page.value(node)
        page.require(start + size <= meta.file_size)
        yield start, size


def find(descriptor: int, meta: Meta, key: bytes) -> tuple[int, int] | None:
    return next(find_all(descriptor, meta, [key]), None)


def read(descriptor: int, meta: Meta, key: bytes) -> bytes | None:
    place = find(descriptor, meta, key)
    return None if place is None else _read(descriptor, *place)


def check_path(descriptor: int, meta: Meta, key: bytes) -> None:
    """A damaged page number may lead to a free page, which looks sound and has what an earlier commit stored."""
    path = _path(descriptor, meta, key)
    leaf, node = path[-1]
    numbers = [*(page.number for page, _ in path), leaf.value(node)[0] // meta.page_size]
    free = np.concatenate([[0], *_Walk(descriptor, meta, free=True).listed])
    if any((free == number).any() for number in numbers):
        raise PageError("its tree leads to a free page")


def check_values(descriptor: int, meta: Meta, keys: list[bytes]) -> None:
    """For values that are to be deleted, since LMDB frees as many pages as the first page of each says."""
    for key in keys:
        if (place := find(descriptor, meta, key)) is not None:
            _check_value(descriptor, meta, *place)


def _page_count(meta: Meta, size: int) -> int:
    return -(-(HEADER.size + size) // meta.page_size)


def _check_value(descriptor: int, meta: Meta, start: int, size: int, *, exact: bool = True) -> int:
    """Gives the number of pages that a value has of its own. One that has shrunk may have more than it needs."""
    if start % meta.page_size != HEADER.size:
        return 0
    first, needed = start // meta.page_size, _page_count(meta, size)
    if 2 <= first <= meta.last_page:
        stamped, kind, count = _OVERFLOW_HEADER.unpack(_read(descriptor, start - HEADER.size, HEADER.size))
        fits = needed <= count <= (needed if exact else meta.last_page + 1 - first)
        if stamped == first and kind == _OVERFLOW and fits:
            return count
    raise PageError(f"page {first} does not start the value that its tree expects")


def check(descriptor: int, *, values: bool = True) -> None:
    """Raises unless LMDB can safely write to the file. Beside a writer, this needs a read transaction.

    Without `values`, it spares reading the first page of each, and a deletion has to `check_values`.
    """
    for attempts_left in reversed(range(5)):
        before = metas(descriptor)
        try:
            return _check(descriptor, *before, values)
        except PageError:
            # A commit at the wrong moment may reuse the pages of the older transaction.
            if not attempts_left or metas(descriptor) == before:
                raise


def _check(descriptor: int, older: Meta, newest: Meta, read_values: bool) -> None:
    """`lmdb.verify` will not do: it rejects the spare pages that LMDB leaves in a value that has shrunk."""
    if newest.values.flags or newest.values.page_size or newest.free.flags & ~_NO_FOLDER != _INTEGER_KEYS:
        raise PageError("its meta page has unknown flags")
    _Walk(descriptor, older, free=True)  # This tells whether it is truly the older one.
    free, values = (
        _Walk(descriptor, newest, free=True),
        _Walk(descriptor, newest, free=False, read_values=read_values),
    )
    used = np.array(free.extents + values.extents, np.int64).reshape(-1, 2)
    if used.max(initial=0) * newest.page_size > os.fstat(descriptor).st_size:
        raise PageError("it ends before its last page in use")
    extents = np.concatenate([used, *(listed[:, None] + [0, 1] for listed in free.listed)])
    extents = extents[np.argsort(extents[:, 0])]
    if len(shared := np.flatnonzero(extents[1:, 0] < extents[:-1, 1])):
        raise PageError(f"page {extents[shared[0] + 1, 0]} has two uses")


class _Walk:
    """Checks the tree of values, or the tree in which each transaction lists the pages that it freed.

    `extents` has the first page and the end of each piece of the tree, and `listed` the free pages.
    """

    def __init__(self, descriptor: int, meta: Meta, *, free: bool, read_values: bool = True) -> None:
        self._descriptor, self._meta, self._free, self._read_values = descriptor, meta, free, read_values
        self._tree = tree = meta.free if free else meta.values
        self._branches = self._leaves = self._overflow_pages = self._entries = 0
        self.extents: list[tuple[int, int]] = []
        self.listed: list[np.ndarray] = []
        if tree.root != _NO_PAGE:
            first, last = self._visit(tree.root, 1)
            # Every transaction frees at least the old root of the values, which a store always has.
            if free and not (int.from_bytes(first) > 0 and int.from_bytes(last) == meta.transaction):
                raise PageError(f"the pages that transaction {meta.transaction} freed have another number")
        counts = (self._branches, self._leaves, self._overflow_pages, self._entries)
        if counts != (tree.branches, tree.leaves, tree.overflow_pages, tree.entries):
            raise PageError("its meta page miscounts a tree")

    def _visit(self, number: int, depth: int) -> tuple[bytes, bytes]:
        """Gives the least and the greatest key, with integers made big-endian so that they compare as bytes."""
        page = _Page(self._descriptor, self._meta, number, depth)
        self.extents.append((number, number + 1))
        keys = [page.key(node)[:: -1 if self._free else 1] for node in page.nodes]
        starts = sorted(page.nodes)
        page.require([page.upper, *map(page.end, starts)] == [*starts, self._meta.page_size])
        page.require(page.is_leaf == (depth == self._tree.depth))
        page.require(not self._free or all(len(key) == 8 for key in keys[not page.is_leaf :]))
        if page.is_leaf:
            self._leaves += 1
            page.require(all(left < right for left, right in itertools.pairwise(keys)))
            for node in page.nodes:
                self._visit_value(page, *page.value(node))
            return keys[0], keys[-1]
        self._branches += 1
        ranges = [self._visit(page.child(node), depth + 1) for node in page.nodes]
        for key, (left, right) in zip(keys[1:], itertools.pairwise(ranges), strict=True):
            page.require(left[1] < key <= right[0])
        return ranges[0][0], ranges[-1][1]

    def _visit_value(self, leaf: _Page, start: int, size: int) -> None:
        self._entries += 1
        page_size, last_page = self._meta.page_size, self._meta.last_page
        first = start // page_size
        if start % page_size == HEADER.size:  # It has pages of its own.
            count = _page_count(self._meta, size)
            if self._read_values:
                count = _check_value(self._descriptor, self._meta, start, size, exact=False)
            leaf.require(2 <= first <= last_page + 1 - count)
            self._overflow_pages += count
            self.extents.append((first, first + count))
        if self._free:  # The value is a count, and then that many page numbers in falling order.
            leaf.require(size >= 8 and size % 8 == 0)
            words = np.frombuffer(_read(self._descriptor, start, size), np.int64)
            bounded = np.concatenate([[last_page + 1], words[1:], [1]])
            leaf.require(words[0] == len(words) - 1 and bool((bounded[1:] < bounded[:-1]).all()))
            self.listed.append(words[1:])
