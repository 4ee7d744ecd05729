"""Orders a graph's rows so that those with one signature run together (Neubig, Goldberg and Dyer, 2017).

A row without a signature runs as soon as it can, while its operands are still in the cache. The others wait. When only
those are left, the signature whose rows lie earliest in the graph on average goes next, with all its rows that are
ready. So work near the end, such as each example's last layer, waits until all the examples have got there.
"""

from typing import NamedTuple

import numpy as np

from ag.native.jit import hot
from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import Pointer, data_of, words
from ag.runtime.backward import NONE
from ag.runtime.layout import Row
from ag.runtime.tape import Tape


class _Agenda(NamedTuple):
    """Rows are counted from the first of those that are being ordered."""

    signatures: Pointer
    missing: Pointer  # For each row, how many of its operands have not run. NONE once it is ready.
    order: Pointer
    # The rows of signature s that are ready lie in `waiting`, from `taken[s]` up to `filled[s]`.
    waiting: Pointer
    taken: Pointer
    filled: Pointer
    heap: Pointer  # Its length, and then the signatures that have such rows, with the lowest on top.


@Native
@hot
def _list_uses(
    rows: Row, operand_list: int, start: int, depths: Integers, missing: Integers, first_use: Integers,
    next_use: Integers, users: Integers,
) -> None:  # fmt: skip
    """Lists the uses of each row as an operand, and finds the length of the longest path that leads to it."""
    use = 0
    for i in range(len(depths)):
        row = rows[start + i]
        depths[i], missing[i], first_use[i] = 0, 0, NONE
        for k in range(row.plan.operand_count):
            j = words(operand_list)[row.first_operand + k] - start
            if j >= 0:
                depths[i] = max(depths[i], depths[j] + 1)
                missing[i] += 1
                users[use], next_use[use], first_use[j] = i, first_use[j], use
                use += 1


def _push(heap: Pointer, signature: int) -> None:
    at = heap[0] = heap[0] + 1
    while at > 1 and heap[at >> 1] > signature:
        heap[at] = heap[at >> 1]
        at >>= 1
    heap[at] = signature


def _pop(heap: Pointer) -> int:
    top, last, at = heap[1], heap[heap[0]], 1
    heap[0] -= 1
    while 2 * at <= heap[0]:
        child = 2 * at + (2 * at < heap[0] and heap[2 * at + 1] < heap[2 * at])
        if last <= heap[child]:
            break
        heap[at], at = heap[child], child
    heap[at] = last
    return top


def _make_ready(agenda: _Agenda, i: int, ordered: int) -> int:
    """Returns the new length of the order."""
    signature, agenda.missing[i] = agenda.signatures[i], NONE
    if signature == NONE:
        agenda.order[ordered] = i
        return ordered + 1
    if agenda.filled[signature] == agenda.taken[signature]:
        _push(agenda.heap, signature)
    agenda.waiting[agenda.filled[signature]] = i
    agenda.filled[signature] += 1
    return ordered


def _follow(
    agenda: _Agenda, first_use: Pointer, next_use: Pointer, users: Pointer, i: int, ordered: int
) -> int:
    """Row i has run. Appends all that can then run without waiting, and returns the new length of the order."""
    followed = ordered
    while i != NONE:
        use = first_use[i]
        while use != NONE:
            user, use = users[use], next_use[use]
            agenda.missing[user] -= 1
            if agenda.missing[user] == 0:
                ordered = _make_ready(agenda, user, ordered)
        i = agenda.order[followed] if followed < ordered else NONE
        followed += 1
    return ordered


@Native
@hot
def _arrange(
    signatures: Integers, missing: Integers, order: Integers, waiting: Integers, taken: Integers,
    filled: Integers, heap: Integers, first_use: Integers, next_use: Integers, users: Integers, begins: Integers,
    ends: Integers,
) -> int:  # fmt: skip
    """Writes the order, and where each group begins and ends in it. Returns how many there are."""
    agenda = _Agenda(
        data_of(signatures), data_of(missing), data_of(order), data_of(waiting), data_of(taken),
        data_of(filled), data_of(heap),
    )  # fmt: skip
    ordered = count = fresh = 0
    while ordered < len(order):
        begin = ordered
        if fresh < len(order):  # First come the rows that need no other.
            if missing[fresh] == 0:
                ordered = _make_ready(agenda, fresh, ordered)
            fresh += 1
        else:
            signature = _pop(agenda.heap)
            for k in range(taken[signature], filled[signature]):
                order[ordered] = waiting[k]
                ordered += 1
            taken[signature] = filled[signature]
            if ordered - begin > 1:
                begins[count], ends[count] = begin, ordered
                count += 1
        for k in range(begin, ordered):
            ordered = _follow(
                agenda, data_of(first_use), data_of(next_use), data_of(users), order[k], ordered
            )
    return count


def arrange(tape: Tape, start: int, signatures: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """`signatures` has a number from 0 on, or NONE, for each row from `start` on.

    Gives those rows in the order in which to run them, and the begin and the end of each group of two or more in it.
    """
    count = len(signatures)
    uses = tape.operands_between(start, start + count - 1)
    depths, missing, first_use, order, begins, ends = np.empty((6, count), np.int64)
    next_use, users = np.empty((2, uses), np.int64)
    _list_uses.call(tape.rows_at, tape.operands_at, start, depths, missing, first_use, next_use, users)

    signed = np.flatnonzero(signatures != NONE)
    sizes = np.bincount(signatures[signed])
    by_depth = np.argsort(np.bincount(signatures[signed], depths[signed]) / sizes, kind="stable")
    ranks = np.full(count, NONE)
    # A row that is alone with its signature has nothing to wait for.
    ranks[signed] = np.where(sizes > 1, np.argsort(by_depth), NONE)[signatures[signed]]
    taken = sizes[by_depth].cumsum() - sizes[by_depth]
    waiting, heap = np.empty_like(signed), np.zeros(1 + len(sizes), np.int64)
    found = _arrange.call(
        ranks, missing, order, waiting, taken, taken.copy(), heap, first_use, next_use, users, begins, ends
    )
    return order + start, list(zip(begins[:found].tolist(), ends[:found].tolist(), strict=True))
