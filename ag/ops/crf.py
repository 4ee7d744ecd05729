"""A linear-chain conditional random field: the log-likelihood of tags, and the best tags.

Emissions are (steps, batch, tags). `transitions[i, j]` scores tag j after tag i. Everything is in log space,
so that scores of -inf can forbid a tag or a transition.
"""

from math import inf
from typing import Any

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.kernels.linalg import add_to, fill
from ag.kernels.scalar import exp, log
from ag.kernels.summation import carry, finish
from ag.native.jit.intrinsics import Pointer, larger, plus
from ag.ops.lengths import check_lengths, explain_lengths, length_of, lengths_fit
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import INT64, Spec

PADDING = -100  # What `cross_entropy` ignores.


def _sizes(x: Spec, transitions: Spec, start: Spec, end: Spec, lengths: Spec | None) -> tuple[int, int, int]:
    if x.ndim != 3 or not x.shape[2]:
        raise ValueError(f"emissions must have shape (steps, batch, tags) with some tags, got {x.shape}")
    steps, batch, n = x.shape
    if (transitions.shape, start.shape, end.shape) != ((n, n), (n,), (n,)):
        raise ValueError(
            f"emissions for {n} tags need transitions, start and end scores of shapes {(n, n)}, {(n,)} and "
            f"{(n,)}, got {transitions.shape}, {start.shape} and {end.shape}"
        )
    check_lengths(lengths, batch)
    return steps, batch, n


def _plan_likelihood(
    x: Spec, transitions: Spec, start: Spec, end: Spec, tags: Spec, lengths: Spec | None
) -> Result:
    steps, batch, n = _sizes(x, transitions, start, end, lengths)
    if tags.shape != (steps, batch):
        raise ValueError(
            f"emissions of shape {x.shape} need tags of shape {(steps, batch)}, got {tags.shape}"
        )
    return Result(
        (batch,),
        x.dtype,
        steps=steps,
        batch=batch,
        n=n,
        # A column of `pairs[t]` is the distribution of the tag before step t, given the tag at it, and
        # `last` is that of each sequence's last tag. All gradients follow from these.
        pairs=Scratch(x.size * n, x.dtype),
        last=Scratch(batch * n, x.dtype),
        work=Scratch(3 * n, x.dtype),
    )


def _normalise(scores: Pointer, n: int) -> float:
    """Subtracts the largest score and returns it, so that long sequences lose no precision."""
    top = -inf
    for j in range(n):
        top = larger(top, scores[j])
    top = 0.0 if top == -inf else top
    for j in range(n):
        scores[j] -= top
    return top


def _advance(
    alpha: Pointer, pair: Pointer, top: Pointer, total: Pointer, transitions: Pointer, n: int
) -> None:
    """`alpha[j] = logsumexp(alpha[i] + transitions[i, j])` over i. `pair` gets each term's share."""
    fill(top, -inf, n)
    fill(total, 0.0, n)
    for i in range(n):
        for j in range(n):
            top[j] = larger(top[j], alpha[i] + transitions[i * n + j])
    for i in range(n):
        for j in range(n):
            pair[i * n + j] = alpha[i] + transitions[i * n + j] - (0.0 if top[j] == -inf else top[j])
    for k in range(n * n):  # One long loop is vectorised even where there are few tags.
        pair[k] = exp(pair[k])
    for i in range(n):
        add_to(total, pair + i * n, n)
    for j in range(n):
        alpha[j] = top[j] + log(total[j])
        total[j] = 0.0 if total[j] == 0.0 else 1.0 / total[j]
    for i in range(n):
        for j in range(n):
            pair[i * n + j] *= total[j]


def _likelihood(
    out: Pointer, x: Pointer, transitions: Pointer, start: Pointer, end: Pointer, tags: Pointer,
    lengths: Pointer, pairs: Pointer, last: Pointer, work: Pointer, steps: int, batch: int, n: int,
) -> int:  # fmt: skip
    if not lengths_fit(lengths, batch, steps):
        return 1
    for b in range(batch):
        length, alpha, result, previous = length_of(lengths, b, steps), last + b * n, np.float64(0), 0
        for t in range(length):
            row = t * batch + b
            tag = tags[row]
            if tag < 0 or tag >= n:
                return 2
            if t:
                _advance(alpha, pairs + row * n * n, work, work + n, transitions, n)
            for j in range(n):
                alpha[j] = (alpha[j] if t else start[j]) + x[row * n + j]
            result += np.float64(transitions[previous * n + tag] if t else start[tag]) + x[row * n + tag]
            result -= _normalise(alpha, n)
            previous = tag
        if length:
            add_to(alpha, end, n)
            result += np.float64(end[previous]) - _normalise(alpha, n)
            total = 0.0
            for j in range(n):
                alpha[j] = exp(alpha[j])
                total = plus(total, alpha[j])
            for j in range(n):
                alpha[j] /= total
            result -= log(total)
        out[b] = result
    return 0


def _likelihood_backward(
    d_out: Pointer, d_x: Pointer, d_transitions: Pointer, d_start: Pointer, d_end: Pointer, tags: Pointer,
    lengths: Pointer, pairs: Pointer, last: Pointer, work: Pointer, steps: int, batch: int, n: int,
) -> None:  # fmt: skip
    # Each score's gradient is how often the given tags use it, less how often the model expects to.
    totals = 0
    for b in range(batch):
        length, g, expected, earlier, d = length_of(lengths, b, steps), d_out[b], work, work + n, work + 2 * n
        for t in range(length - 1, -1, -1):
            row = t * batch + b
            for j in range(n):
                expected[j] = g * last[b * n + j] if t == length - 1 else earlier[j]
                d[j] = (g if j == tags[row] else 0.0) - expected[j]
            if d_x:
                add_to(d_x + row * n, d, n)
            if d_end and t == length - 1:
                add_to(d_end, d, n)
                totals = carry(totals, b, d_end, n)
            if t:
                for i in range(n):
                    pair, total = pairs + (row * n + i) * n, 0.0
                    for j in range(n):
                        total = plus(total, pair[j] * expected[j])
                        if d_transitions:
                            d_transitions[i * n + j] -= pair[j] * expected[j]
                    earlier[i] = total
                if d_transitions:
                    d_transitions[tags[row - batch] * n + tags[row]] += g
                    totals = carry(totals, b * steps + t, d_transitions, n * n)
            elif d_start:
                add_to(d_start, d, n)
                totals = carry(totals, b, d_start, n)
    finish(totals)


def _explain_likelihood(x: np.ndarray, *others: Any) -> Exception:
    (steps, _, n), (tags, lengths) = x.shape, others[-2:]
    wrong = (tags < 0) | (tags >= n)
    if lengths is not None:
        if ((lengths < 0) | (lengths > steps)).any():
            return explain_lengths(lengths, steps)
        wrong &= np.arange(steps)[:, None] < lengths
    t, b = np.argwhere(wrong)[0]
    return IndexError(
        f"tag {tags[t, b]} at step {t} of sequence {b} is out of range for {n} tags, 0 to {n - 1}"
    )


_LIKELIHOOD = Operator(
    "crf", _plan_likelihood, _likelihood, _likelihood_backward, explain=_explain_likelihood,
    x=FLOAT, transitions=FLOAT, start=FLOAT, end=FLOAT, tags=INDEX, lengths=INDEX,
)  # fmt: skip


def crf_log_likelihood(
    x: Operand,
    transitions: Operand,
    start: Operand,
    end: Operand,
    tags: Operand,
    lengths: Operand | None = None,
) -> Node:
    """`log p(tags | x)` of each sequence, (batch,), for tags (steps, batch). Padding is never read."""
    return _LIKELIHOOD(x, transitions, start, end, tags, lengths)


def _plan_viterbi(x: Spec, transitions: Spec, start: Spec, end: Spec, lengths: Spec | None) -> Result:
    steps, batch, n = _sizes(x, transitions, start, end, lengths)
    best = Scratch(steps * n if batch else 0, x.dtype)  # The best score of a path to each step and tag.
    return Result((steps, batch), INT64, steps=steps, batch=batch, n=n, best=best)


def _viterbi(
    out: Pointer, x: Pointer, transitions: Pointer, start: Pointer, end: Pointer, lengths: Pointer,
    best: Pointer, steps: int, batch: int, n: int,
) -> int:  # fmt: skip
    if not lengths_fit(lengths, batch, steps):
        return 1
    for b in range(batch):
        length = length_of(lengths, b, steps)
        for t in range(length):
            _extend(best + t * n, best + (t - 1) * n, transitions, start, t, n)
            add_to(best + t * n, x + (t * batch + b) * n, n)
            _normalise(best + t * n, n)
        # Finding each choice again on the way back is n times cheaper than noting them all.
        for t in range(length - 1, -1, -1):
            tag, top, is_last = 0, -inf, t == length - 1
            for i in range(n):
                score = best[t * n + i] + (
                    end[i] if is_last else transitions[i * n + out[(t + 1) * batch + b]]
                )
                if score > top:
                    tag, top = i, score
            out[t * batch + b] = tag
        for t in range(length, steps):
            out[t * batch + b] = PADDING
    return 0


def _extend(now: Pointer, before: Pointer, transitions: Pointer, start: Pointer, t: int, n: int) -> None:
    for j in range(n):
        now[j] = -inf if t else start[j]
    if t:
        for i in range(n):
            for j in range(n):
                now[j] = larger(now[j], before[i] + transitions[i * n + j])


def _explain_viterbi(x: np.ndarray, *others: Any) -> Exception:
    return explain_lengths(others[-1], len(x))


_VITERBI = Operator(
    "viterbi", _plan_viterbi, _viterbi, explain=_explain_viterbi,
    x=FLOAT, transitions=FLOAT, start=FLOAT, end=FLOAT, lengths=INDEX,
)  # fmt: skip


def viterbi(
    x: Operand, transitions: Operand, start: Operand, end: Operand, lengths: Operand | None = None
) -> Node:
    """The tags with the highest score, (steps, batch), and `PADDING` past each sequence's length."""
    return _VITERBI(x, transitions, start, end, lengths)
