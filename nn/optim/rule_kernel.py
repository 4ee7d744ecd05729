"""Compiles an update rule into one kernel that serves dense Params and rows."""

import functools
from typing import Any, TypeVar

import numpy as np

from ag.backend import (
    ALIGNMENT,
    PART,
    Linked,
    Pointer,
    address_of,
    array_at,
    call,
    cut,
    float64_literals,
    from_template,
    part_kernel,
    plus,
    pointer,
    prefetch,
    real,
    words,
)

# A job is what a kernel is to do. Every field is an int64, most of them addresses.
VALUES = 0
GRADIENTS = 1  # One row for each of COUNT. The kernel may change them.
SLOTS = 2  # For each gradient the row that it belongs to, or -1. Without SLOTS they go in order.
COUNT = 3
WIDTH = 4
BLOCK = 5  # See nn.core.state.block. Without step counts there, STEP holds for all rows.
STEP = 6
SETTINGS = 7
SPAN = 8  # How many values a constraint takes as one row.
SCALE, LIMIT = 9, 10  # float64: gradients are multiplied by the one, and clamped to the other.
PARTS = 11  # Parts are ranges of rows, or of the elements of a single row.
RECORD = 12  # For a table, the bytes of a row together with its state. It is 0 where they lie apart.
CONSTRAIN = 13  # The address of `constrain`. It is compiled only for an optimizer that has a constraint.
# For a range of one long row: where it starts, and how many elements lie outside it.
FIRST, LEFT_OUT = 14, 15
JOB = 16

# Settings are float64: the constraint, then those of the rule.
CONSTRAINT, LOW, HIGH, FIRST_SETTING = range(4)
CLAMP, MAX_NORM, UNIT_NORM = 1, 2, 3

COUNT_PARTS = -1  # In place of a part, this asks a kernel into how many parts the job can be cut.
# What a part returns, which is 0 if it has raised. Both can be told from the sum over all parts.
DONE, OVERFLOWED = 1, 1 << 32
AHEAD = 8  # Rows lie far apart, so each is asked for this many rows before it is needed.

F = TypeVar("F")

# `apply` gives whether the row has overflowed. The library's rules check each element as they write it, and users'
# rules are undone from a copy.
_BUILTIN_SOURCE = """
def apply(value, grad, row, step, start, skipped, n, block, settings, before):
    return update({arguments})
"""
_USERS_SOURCE = """
def apply(value, grad, row, step, start, skipped, n, block, settings, before):
    arrays = ({arrays},)
    keep(before, arrays)
    update({arguments})
    return undo_overflow(before, arrays)
"""


def _prefetch_bytes(start: int, size: int) -> None:
    """The number of lines does not depend on where they start, so the end of the loop can be predicted."""
    if size:
        for offset in range(0, min(size + 56, 1024), 64):
            prefetch(start + offset)


def _rescale(grad: Pointer, n: int, scale: Any, limit: Any) -> None:
    for i in range(n):
        grad[i] = min(max(grad[i] * scale, -limit), limit)


@float64_literals
def _norm(row: Pointer, n: int, factor: float) -> float:
    """Of the finite values, which are multiplied by `factor` before they are squared. The others are masks."""
    total = 0.0
    for i in range(n):
        x = row[i] * factor if row[i] - row[i] == 0.0 else 0.0
        total = plus(total, x * x)
    return np.sqrt(total) / factor


@Linked
@float64_literals
def constrain(value: Pointer, n: int, span: int, numbers: int) -> None:
    settings = pointer(numbers, np.float64)
    if settings[CONSTRAINT] == CLAMP:
        low, high = real(settings[LOW]), real(settings[HIGH])
        for i in range(n):
            value[i] = low if value[i] < low else high if value[i] > high else value[i]
        return
    for start in range(0, n, max(span, 1)):
        row = value + start
        norm = _norm(row, span, 1.0)
        if not 2.0**-400 < norm < np.inf:  # The squares of a float64 row can leave its range.
            norm = _norm(row, span, 2.0**-600 if norm == np.inf else 2.0**600)
        if norm > (settings[HIGH] if settings[CONSTRAINT] == MAX_NORM else 2.0**-1000):
            scale = settings[HIGH] / norm
            for i in range(span):
                row[i] = row[i] * scale if row[i] - row[i] == 0.0 else row[i]


def _keep(before: np.ndarray, arrays: tuple[np.ndarray, ...]) -> None:
    at = 0
    for array in arrays:
        for i in range(len(array)):
            before[at + i] = array[i]
        at += len(array)


def _undo_overflow(before: np.ndarray, arrays: tuple[np.ndarray, ...]) -> bool:
    """Gives masks their value and state back, and the whole row if any other number has ceased to be finite."""
    at, overflows = 0, False
    for array in arrays:
        for i in range(len(array)):
            old = before[at + i]
            if len(array) == len(arrays[0]) and not np.isfinite(before[i]):
                array[i] = old
            overflows |= np.isfinite(old) & (not np.isfinite(array[i]))
        at += len(array)
    if overflows:
        at = 0
        for array in arrays:
            for i in range(len(array)):
                array[i] = before[at + i]
            at += len(array)
    return overflows


# Each rule's copy of `_kernel` has its own.
_apply: Any = None
_new_copy: Any = None
_kind: Any = None
_columns = _item_bytes = 0
_builtin = _elementwise = False


def _no_copy(size: int, kind: Any) -> int:
    return 0


def _count_parts(job: Pointer, builtin: bool, elementwise: bool) -> int:
    """Users' rules stay in the thread that called, since they may raise."""
    parts = max((job[COUNT] * job[WIDTH] - job[LEFT_OUT]) // PART, 1)
    if job[COUNT] > 1:
        return min(parts, job[COUNT]) if builtin else 1
    counts_steps = words(job[BLOCK])[0] != 0  # Each part would count the row's step again.
    return (
        parts
        if elementwise and not counts_steps and pointer(job[SETTINGS], np.float64)[CONSTRAINT] <= CLAMP
        else 1
    )


def _kernel(job: Pointer, part: int) -> int:
    if part == COUNT_PARTS:
        return _count_parts(job, _builtin, _elementwise)
    values, gradients, slots = job[VALUES], pointer(job[GRADIENTS], _kind), words(job[SLOTS])
    block, numbers, width, record = (
        words(job[BLOCK]),
        pointer(job[SETTINGS], np.float64),
        job[WIDTH],
        job[RECORD],
    )
    stride = record if record else width * _item_bytes
    scale, limit = pointer(address_of(job), np.float64)[SCALE], pointer(address_of(job), np.float64)[LIMIT]
    first, last = (0, 1) if job[COUNT] == 1 else cut(job[COUNT], part, job[PARTS], 1)
    start, end = cut(width - job[LEFT_OUT], part, job[PARTS], ALIGNMENT) if job[COUNT] == 1 else (0, width)
    start, end = start + job[FIRST], end + job[FIRST]
    size = width
    for k in range(_columns):
        size += block[3 * k + 5]
    before, overflows = _new_copy(size, _kind), False
    for i in range(first, last):
        row = slots[i] if slots else i
        ahead = slots[i + AHEAD] if bool(slots) & (i + AHEAD < last) else -1
        if ahead >= 0:
            _prefetch_bytes(values + ahead * stride, stride)
            if not record:
                for k in range(_columns + 1):
                    _prefetch_bytes(block[3 * k] + ahead * block[3 * k + 1], block[3 * k + 1])
        if row < 0:
            continue
        step = job[STEP]
        if block[0]:
            count = words(block[0] + row * block[1])
            step = count[0] = count[0] + 1
        value, grad, n = (
            pointer(values + row * stride, _kind) + start,
            gradients + i * width + start,
            end - start,
        )
        if scale != 1.0 or limit < np.inf:
            _rescale(grad, n, _kind(scale), _kind(limit))
        overflows |= _apply(value, grad, row, step, start, width - n, n, block, numbers, before)
        if numbers[CONSTRAINT] != 0.0:
            call(job[CONSTRAIN], value, n, job[SPAN], job[SETTINGS])
    return DONE + OVERFLOWED * overflows


def elementwise(update: F) -> F:
    """Marks an `update` that treats each element by itself, so that threads can share one long row."""
    vars(update)["elementwise"] = True
    return update


def is_builtin(update: Any) -> bool:
    return (update.__module__ or "").startswith("nn.optim.")


def is_elementwise(update: Any) -> bool:
    return is_builtin(update) and "elementwise" in vars(update)


@functools.lru_cache(256)
def rule_kernel(update: Any, state: tuple[str, ...], settings: tuple[str, ...], dtype: np.dtype) -> int:
    """The address of `kernel(job, part)`, which scales and clamps gradients, then calls `update` by row."""
    sources = {"value": "array(value, n)", "grad": "array(grad, n)", "step": "step"}
    for k, name in enumerate(state):
        first, width = f"pointer(block[{3 * k + 3}] + row * block[{3 * k + 4}], kind)", f"block[{3 * k + 5}]"
        sources[name] = f"array({first} + start, max({width} - skipped, 0))"
    sources |= {name: f"settings[{FIRST_SETTING + k}]" for k, name in enumerate(settings)}
    names = update.__code__.co_varnames[: update.__code__.co_argcount]
    scope = {
        "__name__": __name__,
        "update": update,
        "array": array_at,
        "pointer": pointer,
        "kind": dtype.type,
        "keep": _keep,
        "undo_overflow": _undo_overflow,
    }
    builtin = is_builtin(update)
    arguments, arrays = (", ".join(sources[name] for name in each) for each in (names, ("value", *state)))
    exec((_BUILTIN_SOURCE if builtin else _USERS_SOURCE).format(arguments=arguments, arrays=arrays), scope)
    label = update.__qualname__.split(".")[-2:][0]
    kernel = from_template(
        _kernel,
        label,
        _apply=scope["apply"],
        _new_copy=_no_copy if builtin else np.empty,
        _kind=dtype.type,
        _columns=len(state),
        _item_bytes=dtype.itemsize,
        _builtin=builtin,
        _elementwise=is_elementwise(update),
    )
    kernel.short_loops = True  # A row is often a single vector.
    # The indices of users' rules are checked. Literals stay float64, so that 1 - beta**step keeps its digits.
    return part_kernel(kernel, users=not builtin)
