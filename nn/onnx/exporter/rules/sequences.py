"""Recurrent layers, and a CRF's best path."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.backend import FLOAT32, PADDING
from nn.onnx.exporter.builder import Tensor, op, steps
from nn.onnx.exporter.registry import rule
from nn.onnx.exporter.rules.layers import int8_linear, linear
from nn.onnx.loader.operators.recurrent import GATE_ORDERS

Product = Callable[[Tensor, Tensor | None], Tensor]  # Of an input with one of the weights, plus a bias.


def _running(x: Tensor, lengths: Tensor | None) -> Tensor:
    """(steps, batch): whether the sequence has that step."""
    count, batch = x.shape[:2]
    lengths = op.Expand(count, [batch]) if lengths is None else lengths
    op.require((lengths >= 0) & (lengths <= count), "a length must be from 0 to the number of steps")
    return steps(count).unsqueeze(1) < lengths


def _states(x: Tensor, given: Sequence[Tensor | None], widths: Sequence[Any]) -> list[Tensor]:
    return [
        each or op.Expand(op.tensor(0, x.dtype), [x.shape[1], n])
        for each, n in zip(given, widths, strict=True)
    ]


@rule("recurrence")
def recurrence(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, h0: Tensor | None,
    c0: Tensor | None, w_hr: Tensor | None, lengths: Tensor | None, *, cell: str, reverse: bool,
) -> Tensor:  # fmt: skip
    n = w_hh.shape[1]
    if w_hr is not None or x.dtype != FLOAT32:  # ONNX has no projections, and its runtime no float64 cells.
        products = [
            w and functools.partial(lambda w, y, bias: linear(y, w, bias), w) for w in (w_ih, w_hh, w_hr)
        ]
        return _scanned(
            x, products, b_ih, b_hh, h0, c0, lengths, n, w_hr.shape[1] if w_hr else n, cell, reverse
        )
    kind = {"lstm": "LSTM", "gru": "GRU"}.get(cell, "RNN")
    rows = np.concatenate([np.arange(n) + gate * n for gate in np.argsort(GATE_ORDERS[kind])])
    w, r, *biases = (
        op.Gather(each or np.zeros(len(rows), FLOAT32), rows).unsqueeze(0)
        for each in (w_ih, w_hh, b_ih, b_hh)
    )
    first = _states(x, [h0, c0], [n, n])[: 1 + (cell == "lstm")]
    own = {"gru": {"linear_before_reset": 1}, "lstm": {}}.get(cell, {"activations": [cell.capitalize()]})
    y, *last = op.add(
        kind, x, w, r, op.Concat(*biases, axis=1), lengths and lengths.to(np.int32),
        *(each.unsqueeze(0) for each in first),
        outputs=1 + len(first), hidden_size=n, direction="reverse" if reverse else "forward", **own,
    )  # fmt: skip
    if lengths is not None:  # A sequence without steps keeps its first state.
        last = [op.Where((lengths > 0).unsqueeze(1), *pair) for pair in zip(last, first, strict=True)]
    return op.Concat(op.Squeeze(y, [1]), *last, axis=0)


@rule("int8 recurrence")
def int8_recurrence(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, h0: Tensor | None,
    c0: Tensor | None, w_hr: Tensor | None, lengths: Tensor | None,
    *, shapes: Sequence[tuple[int, int]], cell: str, reverse: bool,
) -> Tensor:  # fmt: skip
    def product(k: int, weight: Tensor) -> Product:
        return lambda y, bias: int8_linear(y, weight, bias, shape=shapes[k], start=0, n=shapes[k][0])

    products = [w and product(k, w) for k, w in enumerate((w_ih, w_hh, w_hr))]
    return _scanned(x, products, b_ih, b_hh, h0, c0, lengths, shapes[1][1], shapes[-1][1], cell, reverse)


def _cell(cell: str, sums: Tensor, echo: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The next h and c, from the input's and the state's shares of the gates."""
    if cell == "lstm":
        i, f, g, o = op.Split(sums + echo, axis=1, num_outputs=4, outputs=4)
        c = op.Sigmoid(f) * c + op.Sigmoid(i) * op.Tanh(g)
        return op.Sigmoid(o) * op.Tanh(c), c
    if cell == "gru":
        (r, z, new), (echo_r, echo_z, echo_new) = (
            op.Split(x, axis=1, num_outputs=3, outputs=3) for x in (sums, echo)
        )
        new = op.Tanh(new + op.Sigmoid(r + echo_r) * echo_new)
        return new + op.Sigmoid(z + echo_z) * (h - new), c
    return op.add(cell.capitalize(), sums + echo), c


def _scanned(
    x: Tensor, products: Sequence[Any], b_ih: Tensor | None, b_hh: Tensor | None, h0: Tensor | None, c0: Tensor | None,
    lengths: Tensor | None, p: int, n: int, cell: str, reverse: bool,
) -> Tensor:  # fmt: skip
    """h has p features, and c has n."""
    of_input, of_state, project = products

    def step(h: Tensor, c: Tensor, sums: Tensor, runs: Tensor) -> list[Tensor]:
        new_h, new_c = _cell(cell, sums, of_state(h, b_hh), h, c)
        new_h = project(new_h, None) if project else new_h
        return [op.Where(runs, new_h, h), op.Where(runs, new_c, c), op.Where(runs, new_h, 0)]

    sequences = [of_input(x, b_ih), _running(x, lengths).unsqueeze(2)]
    h, c, y = op.scan(step, _states(x, [h0, c0], [p, n]), sequences, reverse)
    result = op.Pad(op.Concat(y, h.unsqueeze(0), axis=0), [0, 0, 0, 0, 0, n - p])
    return op.Concat(result, c.unsqueeze(0), axis=0) if cell == "lstm" else result


@rule("viterbi")
def best_path(x: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lengths: Tensor | None) -> Tensor:
    """The way forward notes the best tag before each tag, and the way back follows those notes."""
    running = _running(x, lengths).unsqueeze(2)

    def advance(best: Tensor, scores: Tensor, runs: Tensor, t: Tensor) -> list[Tensor]:
        paths = best.unsqueeze(2) + transitions
        new = scores + op.Where(op.Equal(t, 0), start, op.ReduceMax(paths, [1], keepdims=0))
        return [op.Where(runs, new - op.ReduceMax(new, [1]), best), op.ArgMax(paths, axis=1, keepdims=0)]

    def retreat(tag: Tensor, before: Tensor, runs: Tensor) -> list[Tensor]:
        return [op.Where(runs, op.GatherElements(before, tag, axis=1), tag), op.Where(runs, tag, PADDING)]

    best, notes = op.scan(advance, _states(x, [None], x.shape[2:]), [x, running, steps(x.shape[0])], False)
    return op.Squeeze(op.scan(retreat, [op.ArgMax(best + end, axis=1)], [notes, running], True)[1], [2])
