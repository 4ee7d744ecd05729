"""Skips the batches that a run has trained, and checks that they are the same as they were then."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ag.backend import as_array, joined, nested, packed
from nn.training.data import arguments_of, copied
from nn.training.feed import Numbered, numbered

_READY = frozenset(map(np.dtype, (np.float32, np.float64, np.int64, bool, object)))


class OtherBatches(ValueError):
    """The batches are not those that the run has trained. The Trainer words the error for users."""


def checksum(arguments: Sequence[Any], static: Set[int | str]) -> int:
    """A batch's checksum, which does not depend on the order of its arrays.

    A run adds up those of its batches. A sum of plain CRCs would stay the same when arrays move from one batch to
    another, so each batch's total is hashed.
    """
    total = 0
    for k, x in enumerate(arguments):
        if k not in static:
            total += (
                _crc(x) if type(x) is np.ndarray else sum(map(_crc, nested.leaves_of(x, nested.holds_arrays)))
            )
    return int.from_bytes(hashlib.blake2s(total.to_bytes(8), digest_size=6).digest())


def _crc(leaf: Any) -> int:
    """The CRC of the array that the loss would get for this leaf."""
    if leaf is None:
        return 0
    if strings := packed(leaf):
        return crc32(joined(strings.words)[0])
    array = leaf if type(leaf) is np.ndarray and leaf.dtype in _READY else as_array(leaf)
    if array.dtype.hasobject:
        try:
            return crc32("\0".join(array.ravel().tolist()).encode("utf-8", "surrogatepass"))
        except TypeError:  # The objects are numbers.
            array = as_array(array)
    return crc32(np.ascontiguousarray(array))


def untrained(
    batches: Iterable[Any],
    static: Set[int | str],
    start: int,
    ahead: Collection[int],
    checksums: Sequence[int] | None,
    wanted: Callable[[int], bool] = lambda number: True,
) -> Numbered:
    """The wanted batches, without those before `start` or in `ahead`. See `Position.checksums`."""
    if checksums is None or not (start or ahead):
        return numbered(batches, start, lambda number: number not in ahead and wanted(number))
    end = max(ahead, default=start - 1) + 1
    pairs = numbered(batches, 0, lambda number: number < end or wanted(number))

    def checked() -> Numbered:
        (first, remaining), between = checksums, []
        for number, batch in itertools.islice(pairs, end):
            if number < start or number in ahead:
                remaining -= (found := checksum(arguments_of(batch), static))
                if number == 0 and found != first:  # If they come from a queue, it must not be drained.
                    raise OtherBatches
            else:
                between.append((number, copied(batch, static)))
        if remaining:
            raise OtherBatches
        yield from between
        yield from pairs

    return checked()
