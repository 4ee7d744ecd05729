"""The kernels that keep the best k rows of each query. A heap has its worst entry first, and a spare one at k."""

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import Pointer, Words, data_of, pointer, words
from storage.search.job import HAS_TEXT, KEYS, PARTS, QUERY_COUNT, SCORES, VACANT, K


def scores_of(job: Words) -> Pointer:
    return pointer(job[SCORES], np.float64)


def heap_of(job: Words, part: int, query: int) -> int:
    """The number of a heap's first entry."""
    return (part * job[QUERY_COUNT] + query) * (job[K] + 1)


def is_worse(job: Words, a: int, b: int) -> bool:
    """Of two entries with one score, the higher key is worse. The order of UTF-8 is that of the code points."""
    if scores_of(job)[a] != scores_of(job)[b]:
        return scores_of(job)[a] < scores_of(job)[b]
    x, y = words(job[KEYS]) + 2 * a, words(job[KEYS]) + 2 * b
    if x[1] == VACANT or y[1] == VACANT:
        return y[1] != VACANT
    for j in range(min(x[1], y[1])):
        if pointer(x[0], np.uint8)[j] != pointer(y[0], np.uint8)[j]:
            return pointer(x[0], np.uint8)[j] > pointer(y[0], np.uint8)[j]
    return x[1] > y[1] if job[HAS_TEXT] else x[0] > y[0]


def _move(job: Words, target: int, source: int) -> None:
    keys = words(job[KEYS])
    scores_of(job)[target] = scores_of(job)[source]
    keys[2 * target], keys[2 * target + 1] = keys[2 * source], keys[2 * source + 1]


def replace_worst(job: Words, heap: int, size: int, entry: int) -> None:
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


@Native
def merge_and_sort(given: Integers) -> None:
    """Leaves each query's answer in the heap of part 0, best first."""
    job = data_of(given)
    for query in range(job[QUERY_COUNT]):
        heap = heap_of(job, 0, query)
        for part in range(1, job[PARTS]):
            for entry in range(heap_of(job, part, query), heap_of(job, part, query) + job[K]):
                if is_worse(job, heap, entry):
                    replace_worst(job, heap, job[K], entry)
        for size in range(job[K] - 1, 0, -1):
            _move(job, heap + job[K], heap + size)
            _move(job, heap + size, heap)
            replace_worst(job, heap, size, heap + job[K])
