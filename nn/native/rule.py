"""Compiles an update rule into one kernel that serves dense Params and rows."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from ag.native.intrinsics import Pointer, plus, pointer, words
from ag.native.jit import c_function
from nn.native.rows import AHEAD, prefetch_row

# A job is what a kernel is to do. Every field is an int64, most of them addresses.
VALUES = 0
GRADIENTS = 1  # One row for each of COUNT. The kernel may change them.
SLOTS = 2  # For each gradient the row that it belongs to, or -1. Without SLOTS they go in order.
COUNT = 3
WIDTH = 4
BLOCK = 5  # See nn.native.state.block. Without step counts there, STEP holds for all rows.
STEP = 6
SETTINGS = 7
SPAN = 8  # How many values a constraint takes as one row.
JOB = 9

# Settings are float64: the constraint, then those of the rule.
CONSTRAINT, LOW, HIGH, FIRST_SETTING = range(4)
CLAMP, MAX_NORM, UNIT_NORM = 1, 2, 3

DONE = 1  # A kernel that raised returns 0.

_SOURCE = """
def apply(value, grad, row, step, width, block, settings):
    update({arguments})
"""


def _rescale(grad: Pointer, n: int, scale: Any, limit: Any) -> None:
    for i in range(n):
        grad[i] = min(max(grad[i] * scale, -limit), limit)


def _constrain(value: Pointer, n: int, span: int, settings: Pointer, kind: Any) -> None:
    if settings[CONSTRAINT] == CLAMP:
        low, high = kind(settings[LOW]), kind(settings[HIGH])
        for i in range(n):
            value[i] = low if value[i] < low else high if value[i] > high else value[i]
        return
    for start in range(0, n, max(span, 1)):
        row, total = value + start, 0.0
        for i in range(span):
            total = plus(total, np.float64(row[i]) * row[i])
        if total > (settings[HIGH] ** 2 if settings[CONSTRAINT] == MAX_NORM else 0.0):
            scale = kind(settings[HIGH] / np.sqrt(total))
            for i in range(span):
                row[i] *= scale


@functools.cache
def rule_kernel(update: Any, state: tuple[str, ...], settings: tuple[str, ...], dtype: np.dtype) -> int:
    """The address of `kernel(job, scale, limit)`, which scales and clamps gradients, then calls `update` by row."""
    sources = {"value": "carray(value, width)", "grad": "carray(grad, width)", "step": "step"}
    for k, name in enumerate(state):
        sources[name] = (
            f"carray(pointer(block[{2 * k + 1}], kind) + row * block[{2 * k + 2}], block[{2 * k + 2}])"
        )
    sources |= {name: f"settings[{FIRST_SETTING + k}]" for k, name in enumerate(settings)}
    names = update.__code__.co_varnames[: update.__code__.co_argcount]
    kind, columns = dtype.type, len(state)
    scope = {"__name__": __name__, "update": update, "carray": numba.carray, "pointer": pointer, "kind": kind}
    exec(_SOURCE.format(arguments=", ".join(sources[name] for name in names)), scope)
    apply: Callable[..., None] = scope["apply"]  # type: ignore[assignment]

    def kernel(job: Pointer, scale: float, limit: float) -> int:
        values, gradients, slots = (
            pointer(job[VALUES], kind),
            pointer(job[GRADIENTS], kind),
            words(job[SLOTS]),
        )
        block, numbers, width = words(job[BLOCK]), pointer(job[SETTINGS], np.float64), job[WIDTH]
        steps = words(block[0])
        for i in range(job[COUNT]):
            row = slots[i] if slots else i
            ahead = slots[i + AHEAD] if bool(slots) & (i + AHEAD < job[COUNT]) else -1
            if ahead >= 0:
                prefetch_row(values + ahead * width, width)
                prefetch_row(steps + ahead, 1)
                for k in range(columns):
                    prefetch_row(pointer(block[2 * k + 1], kind) + ahead * block[2 * k + 2], block[2 * k + 2])
            if row < 0:
                continue
            step = job[STEP]
            if steps:
                step = steps[row] = steps[row] + 1
            value, grad = values + row * width, gradients + i * width
            if scale != 1.0 or limit < np.inf:
                _rescale(grad, width, kind(scale), kind(limit))
            apply(value, grad, row, step, width, block, numbers)
            if numbers[CONSTRAINT] != 0.0:
                _constrain(value, width, job[SPAN], numbers, kind)
        return DONE

    kernel.__name__ = update.__qualname__.split(".")[-2:][0].strip("<>")
    # The indices of users' rules are checked. Literals stay float64, so that 1 - beta**step keeps its digits.
    checked = not update.__module__.startswith("nn.optim.")
    return c_function(kernel, (types.CPointer(types.int64), types.float64, types.float64), checked=checked)
