"""Connectionist temporal classification (Graves et al., 2006), with logarithms in float64.

A target of n labels has 2n + 1 states: the even ones are blanks, and state 2k + 1 is label k. At each step a path
stays, moves on by one state, or skips the blank between two different labels.
"""

import math
from math import inf, nan
from typing import Any

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer, larger
from ag.ops.lengths import check_lengths, explain_lengths, lengths_fit
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, Spec


def _plan(
    log_probs: Spec,
    targets: Spec,
    input_lengths: Spec,
    target_lengths: Spec,
    *,
    blank: int,
    zero_infinity: bool,
) -> Result:
    if log_probs.ndim != 3:
        raise ValueError(f"log_probs must have shape (steps, [batch,] classes), got {log_probs.shape}")
    steps, batch, classes = log_probs.shape
    if targets.ndim != 1 and targets.shape[:-1] != (batch,):
        raise ValueError(
            f"log_probs of shape {log_probs.shape} have a batch of {batch} in dim 1, and need targets of shape "
            f"({batch}, longest) or (total,); got {targets.shape}"
        )
    check_lengths(input_lengths, batch)
    check_lengths(target_lengths, batch)
    if not 0 <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
    width = targets.shape[-1]
    return Result(
        (batch,), log_probs.dtype, steps=steps, batch=batch, classes=classes, width=width, padded=targets.ndim == 2,
        blank=blank, zero_infinity=zero_infinity, alphas=Scratch(steps * (2 * targets.size + batch), FLOAT64),
        beta=Scratch(2 * width + 1, FLOAT64), totals=Scratch(batch, FLOAT64),
    )  # fmt: skip


def _log_sum(a: float, b: float, c: float) -> Any:
    top = larger(a, larger(b, c))
    return top if top == -inf else top + math.log(math.exp(a - top) + math.exp(b - top) + math.exp(c - top))


def _emitted(labels: Pointer, state: int, blank: int) -> int:
    return labels[state >> 1] if state & 1 else blank


def _may_skip_to(labels: Pointer, state: int) -> bool:
    return state >= 3 and state & 1 == 1 and labels[state >> 1] != labels[(state >> 1) - 1]


def _forward(
    out: Pointer, log_probs: Pointer, targets: Pointer, input_lengths: Pointer, target_lengths: Pointer,
    alphas: Pointer, totals: Pointer, steps: int, batch: int, classes: int, width: int, padded: int, blank: int,
    zero_infinity: int,
) -> int:  # fmt: skip
    if not (lengths_fit(input_lengths, batch, steps) and lengths_fit(target_lengths, batch, width)):
        return 1
    first, alpha, never = 0, alphas, np.float64(-inf)
    for b in range(batch):
        labels, n = targets + first, target_lengths[b]
        first += width if padded else n
        if not padded and first > width:
            return 1
        for k in range(n):
            if not 0 <= labels[k] < classes or labels[k] == blank:
                return 1
        states, total = 2 * n + 1, never if n else np.float64(0)
        for t in range(input_lengths[b]):
            scores, before = log_probs + (t * batch + b) * classes, alpha + -states
            for s in range(states):
                reached = np.float64(0) if s < 2 else never
                if t:
                    skipped = before[s - 2] if _may_skip_to(labels, s) else never
                    reached = _log_sum(before[s], before[s - 1] if s else never, skipped)
                alpha[s] = reached + scores[_emitted(labels, s, blank)]
            total = _log_sum(alpha[states - 1], alpha[states - 2] if n else never, never)
            alpha = alpha + states
        totals[b] = total
        out[b] = 0.0 if zero_infinity and total == -inf else -total
    return 0 if padded or first == width else 1


def _backward(
    d_out: Pointer, log_probs: Pointer, d_log_probs: Pointer, targets: Pointer, input_lengths: Pointer,
    target_lengths: Pointer, alphas: Pointer, beta: Pointer, totals: Pointer, batch: int, classes: int, width: int,
    padded: int, blank: int, zero_infinity: int,
) -> None:  # fmt: skip
    """`beta[s]` is the log-probability of finishing from state s, without the current step's own emission."""
    first, start, never = 0, 0, np.float64(-inf)
    for b in range(batch):
        labels, states, impossible = targets + first, 2 * target_lengths[b] + 1, totals[b] == -inf
        for s in range(states):
            beta[s] = 0.0 if s >= states - 2 else -inf
        steps_with_gradient = 0 if impossible and zero_infinity else input_lengths[b]
        for t in range(steps_with_gradient - 1, -1, -1):
            at, alpha = (t * batch + b) * classes, alphas + (start + t * states)
            for s in range(states):
                place = at + _emitted(labels, s, blank)
                d_log_probs[place] -= (
                    nan if impossible else d_out[b] * math.exp(alpha[s] + beta[s] - totals[b])
                )
                beta[s] += log_probs[place]
            for s in range(states):
                skipping = beta[s + 2] if s + 2 < states and _may_skip_to(labels, s + 2) else never
                beta[s] = _log_sum(beta[s], beta[s + 1] if s + 1 < states else never, skipping)
        first += width if padded else target_lengths[b]
        start += input_lengths[b] * states


def _explain(
    log_probs: np.ndarray, targets: np.ndarray, input_lengths: np.ndarray, target_lengths: np.ndarray,
    *, blank: int, zero_infinity: bool,
) -> Exception:  # fmt: skip
    (steps, _, classes), width = log_probs.shape, targets.shape[-1]
    for name, lengths, most in (
        ("input_lengths", input_lengths, steps),
        ("target_lengths", target_lengths, width),
    ):
        if ((lengths < 0) | (lengths > most)).any():
            return ValueError(f"in {name}, {explain_lengths(lengths, most)}")
    if targets.ndim == 1 and target_lengths.sum() != width:
        return ValueError(f"target_lengths add up to {target_lengths.sum()}, but there are {width} labels")
    labels = targets if targets.ndim == 1 else targets[np.arange(width) < target_lengths[:, None]]
    wrong = labels[(labels < 0) | (labels >= classes) | (labels == blank)][0]
    return IndexError(
        f"a label must be one of the {classes} classes, and not the blank, {blank}; got {wrong}"
    )


ctc = Operator(
    "ctc_loss", _plan, _forward, _backward, explain=_explain,
    log_probs=FLOAT, targets=INDEX, input_lengths=INDEX, target_lengths=INDEX,
)  # fmt: skip
