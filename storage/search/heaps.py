"""The kernels that keep the best k rows of each query. A heap has its worst entry first, and a spare one at k."""

import math

import numpy as np

from ag.native.jit.builtin import DoubleMatrix, Flags, IntegerMatrix, Native
from ag.native.jit.intrinsics import data_of, pointer, words
from storage.search.job import L2, VACANT, SearchJob


def heap_of(job: SearchJob, part: int, query: int) -> int:
    """The number of a heap's first entry."""
    return (part * job.query_count + query) * (job.k + 1)


def is_worse(job: SearchJob, a: int, b: int) -> bool:
    """Of two entries with one score, the higher key is worse. The order of UTF-8 is that of the code points."""
    if job.scores[a] != job.scores[b]:
        return job.scores[a] < job.scores[b]
    x, y = job.keys[a], job.keys[b]
    if x.length == VACANT or y.length == VACANT:
        return y.length != VACANT
    for j in range(min(x.length, y.length)):
        if pointer(x.key, np.uint8)[j] != pointer(y.key, np.uint8)[j]:
            return pointer(x.key, np.uint8)[j] > pointer(y.key, np.uint8)[j]
    return x.length > y.length if job.rows.has_text else x.key > y.key


def _move(job: SearchJob, target: int, source: int) -> None:
    keys = job.keys
    job.scores[target] = job.scores[source]
    keys[target].key, keys[target].length = keys[source].key, keys[source].length


def replace_worst(job: SearchJob, heap: int, size: int, entry: int) -> None:
    """`entry` lies outside the first `size` of the heap."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and is_worse(job, heap + child + 1, heap + child)
        if not is_worse(job, heap + child, entry):
            break
        _move(job, heap + at, heap + child)
        at = child
    _move(job, heap + at, entry)


def _merge_and_sort(job: SearchJob, query: int) -> None:
    """Leaves the query's answer in the heap of part 0, best first."""
    heap = heap_of(job, 0, query)
    for part in range(1, job.parts):
        for entry in range(heap_of(job, part, query), heap_of(job, part, query) + job.k):
            if is_worse(job, heap, entry):
                replace_worst(job, heap, job.k, entry)
    for size in range(job.k - 1, 0, -1):
        _move(job, heap + job.k, heap + size)
        _move(job, heap + size, heap)
        replace_worst(job, heap, size, heap + job.k)


def _score_at(job: SearchJob, heap: int, place: int) -> float:
    return job.scores[heap + place] if place < job.k else -math.inf


@Native
def write_answers(
    job: SearchJob, first: int, keys: IntegerMatrix, scores: DoubleMatrix, is_cut: Flags, lengths: int
) -> bool:
    """Fills the arrays from their row `first` on. `lengths` is the address of one more for texts, or 0.

    `is_cut` says whether the row after an answer ties with its last. Returns whether any answer ends in a tie.
    """
    k, has_tie = keys.shape[1], False
    for query in range(job.query_count):
        _merge_and_sort(job, query)
        heap, at = heap_of(job, 0, query), (first + query) * k
        for place in range(k):
            key, score = job.keys[heap + min(place, job.k - 1)], _score_at(job, heap, place)
            data_of(keys)[at + place] = key.key
            data_of(scores)[at + place] = -score if job.metric == L2 else score
            if lengths:
                words(lengths)[at + place] = key.length
        if k:
            last, following = _score_at(job, heap, k - 1), _score_at(job, heap, k)
            is_cut[first + query] = last == following and abs(last) < math.inf
            has_tie |= last == following or (k > 1 and last == _score_at(job, heap, k - 2))
    return has_tie
