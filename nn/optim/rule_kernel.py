"""Compiles an update rule into one kernel that serves dense Params and rows."""

import functools
from typing import Any, TypeVar

import numpy as np

from ag.backend import (
    ALIGNMENT,
    PART,
    Array,
    Linked,
    Pointer,
    Ref,
    Struct,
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
from nn.core.state import StateArray, StateArrays

CLAMP, MAX_NORM, UNIT_NORM = 1, 2, 3


class RuleSettings(Struct):
    constraint: float  # 0, CLAMP, MAX_NORM or UNIT_NORM.
    low: float
    high: float
    own: Array[float]  # Those of the rule.


# Python lists the settings of all rules in one array of floats.
CONSTRAINT, FIRST_SETTING = RuleSettings.word_of("constraint"), RuleSettings.word_of("own")


class Job(Struct):
    """What a rule's kernel is to do."""

    rows: int  # The address of the values.
    gradients: int  # The address of `row_count` rows. The kernel may change them.
    slots: Ref[int]  # For each gradient the row that it belongs to, or -1. Without them they go in order.
    row_count: int
    width: int
    state: Ref[StateArrays]
    step: int  # It holds for all rows, unless the state counts each row's steps.
    settings: Ref[RuleSettings]
    span: int  # How many values a constraint takes as one row.
    scale: float  # Gradients are multiplied by this,
    limit: float  # and then clamped to this.
    parts: int  # Parts are ranges of rows, or of the elements of a single row.
    slot_bytes: int  # For a table, the bytes of a row together with its state. It is 0 where they lie apart.
    constrain: int  # The address of `constrain`. It is compiled only for an optimizer that has a constraint.
    first: int  # For a range of one long row: where it starts,
    left_out: int  # and how many elements lie outside it.


COUNT_PARTS = -1  # In place of a part, this asks a kernel into how many parts the job can be cut.
# What a part returns, which is 0 if it has raised. Both can be told from the sum over all parts.
DONE, OVERFLOWED = 1, 1 << 32
AHEAD = 8  # Rows lie far apart, so each is asked for this many rows before it is needed.

F = TypeVar("F")

# `apply` gives whether the row has overflowed. The library's rules check each element as they write it, and users'
# rules are undone from a copy.
_BUILTIN_SOURCE = """
def apply(value, grad, row, step, start, skipped, n, state, settings, before):
    return update({arguments})
"""
_USERS_SOURCE = """
def apply(value, grad, row, step, start, skipped, n, state, settings, before):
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


def _prefetch_row(array: StateArray, row: int) -> None:
    _prefetch_bytes(array.start + row * array.stride, array.stride)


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
def constrain(value: Pointer, n: int, span: int, settings: RuleSettings) -> None:
    if settings.constraint == CLAMP:
        low, high = real(settings.low), real(settings.high)
        for i in range(n):
            value[i] = low if value[i] < low else high if value[i] > high else value[i]
        return
    for start in range(0, n, max(span, 1)):
        row = value + start
        norm = _norm(row, span, 1.0)
        if not 2.0**-400 < norm < np.inf:  # The squares of a float64 row can leave its range.
            norm = _norm(row, span, 2.0**-600 if norm == np.inf else 2.0**600)
        if norm > (settings.high if settings.constraint == MAX_NORM else 2.0**-1000):
            scale = settings.high / norm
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


def _count_parts(job: Job, builtin: bool, elementwise: bool) -> int:
    """Users' rules stay in the thread that called, since they may raise."""
    parts = max((job.row_count * job.width - job.left_out) // PART, 1)
    if job.row_count > 1:
        return min(parts, job.row_count) if builtin else 1
    counts_steps = job.state.steps.start != 0  # Each part would count the row's step again.
    return parts if elementwise and not counts_steps and job.settings.constraint <= CLAMP else 1


def _kernel(job: Job, part: int) -> int:
    if part == COUNT_PARTS:
        return _count_parts(job, _builtin, _elementwise)
    values, gradients, slots = job.rows, pointer(job.gradients, _kind), job.slots
    state, settings, width, slot_bytes = job.state, job.settings, job.width, job.slot_bytes
    stride = slot_bytes if slot_bytes else width * _item_bytes
    scale, limit = job.scale, job.limit
    first, last = (0, 1) if job.row_count == 1 else cut(job.row_count, part, job.parts, 1)
    start, end = cut(width - job.left_out, part, job.parts, ALIGNMENT) if job.row_count == 1 else (0, width)
    start, end = start + job.first, end + job.first
    size = width
    for k in range(_columns):
        size += state.arrays[k].width
    before, overflows = _new_copy(size, _kind), False
    for i in range(first, last):
        row = slots[i] if slots else i
        ahead = slots[i + AHEAD] if bool(slots) & (i + AHEAD < last) else -1
        if ahead >= 0:
            _prefetch_bytes(values + ahead * stride, stride)
            if not slot_bytes:
                _prefetch_row(state.steps, ahead)
                for k in range(_columns):
                    _prefetch_row(state.arrays[k], ahead)
        if row < 0:
            continue
        step = job.step
        if state.steps.start:
            count = words(state.steps.start + row * state.steps.stride)
            step = count[0] = count[0] + 1
        value, grad, n = (
            pointer(values + row * stride, _kind) + start,
            gradients + i * width + start,
            end - start,
        )
        if scale != 1.0 or limit < np.inf:
            _rescale(grad, n, _kind(scale), _kind(limit))
        overflows |= _apply(value, grad, row, step, start, width - n, n, state, settings, before)
        if settings.constraint != 0.0:
            call(job.constrain, value, n, job.span, job.settings)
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
        own = f"state.arrays[{k}]"
        first, width = f"pointer({own}.start + row * {own}.stride, kind)", f"{own}.width"
        sources[name] = f"array({first} + start, max({width} - skipped, 0))"
    sources |= {name: f"settings.own[{k}]" for k, name in enumerate(settings)}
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
