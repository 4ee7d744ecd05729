"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import ag
import nn
from ag import Node
from ag.backend import recurrence
from nn.onnx.loader.registry import AsIs, operator
from nn.onnx.loader.sizes import as_node

Direction = Literal["forward", "reverse", "bidirectional"]

GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # Where ONNX has each of our gates.
_CELLS = {
    ("RNN", "tanh"): "tanh",
    ("RNN", "relu"): "relu",
    ("GRU", "sigmoid", "tanh"): "gru",
    ("LSTM", "sigmoid", "tanh", "tanh"): "lstm",
}


def cell_of(name: str, activations: Sequence[str] | None) -> str | None:
    """Our cell that has these activations, which a file lists once for each direction."""
    given = tuple(each.lower() for each in activations or ())
    fitting = (cell for key, cell in _CELLS.items() if key[0] == name and given in ((), key[1:], key[1:] * 2))
    return next(fitting, None)


def directions_of(name: str, w: Any, r: Any, b: Any) -> list[list[Any]]:
    """For each direction: the two weights and the two biases, with our order of gates. They are nodes or arrays."""
    n = r.shape[2]
    rows = np.concatenate([np.arange(n) + gate * n for gate in GATE_ORDERS[name]])
    return [
        [w[k][rows], r[k][rows], *([None] * 2 if b is None else [b[k][rows], b[k][rows + len(rows)]])]
        for k in range(r.shape[0])
    ]


def _run(
    name: str, x: Node, weights: Sequence[Any], lengths: Node | None, states: Sequence[Node | None],
    direction: str, layout: int, activations: Sequence[str] | None,
) -> tuple[Node, ...]:  # fmt: skip
    if isinstance(layer := weights[0], nn.RNN | nn.GRU | nn.LSTM):
        directions = [layer._params(suffix) for suffix in ("_l0", "_l0_reverse")[: 1 + layer.bidirectional]]
    else:
        directions = directions_of(
            name, *(each if each is None else as_node(x.graph, each) for each in weights)
        )
    if layout:
        x, states = x.transpose(0, 1), [each if each is None else each.transpose(0, 1) for each in states]
    runs, cell = [], cell_of(name, activations)
    assert cell is not None
    for k, params in enumerate(directions):
        first = [each if each is None else each[k] for each in states]
        runs.append(
            recurrence(
                x, *params, *first, lengths=lengths, cell=cell, reverse=direction == "reverse" or k == 1
            )
        )
    steps = x.shape[0]
    y = ag.stack([run[:steps] for run in runs], 1)
    last = [ag.stack([run[steps + k] for run in runs], layout) for k in range(len(states))]
    return y.permute(2, 0, 1, 3) if layout else y, *last


def _other_activations(name: str) -> dict[str, Any]:
    return {
        "other activations than the usual": lambda given, ranks: not cell_of(name, given.get("activations"))
    }


@operator("RNN", outputs=2, without=_other_activations("RNN"))
def rnn(
    x: Node, w: AsIs, r: AsIs, b: AsIs = None, lengths: Node | None = None, h: Node | None = None,
    *, direction: Direction, layout: Literal[0, 1] = 0, hidden_size: int = 0, activations: Any = None,
) -> tuple[Node, ...]:  # fmt: skip
    return _run("RNN", x, (w, r, b), lengths, [h], direction, layout, activations)


@operator("GRU", outputs=2, without=_other_activations("GRU"))
def gru(
    x: Node, w: AsIs, r: AsIs, b: AsIs = None, lengths: Node | None = None, h: Node | None = None,
    *, direction: Direction, linear_before_reset: Literal[1], layout: Literal[0, 1] = 0, hidden_size: int = 0,
    activations: Any = None,
) -> tuple[Node, ...]:  # fmt: skip
    return _run("GRU", x, (w, r, b), lengths, [h], direction, layout, activations)


@operator("LSTM", outputs=3, without=_other_activations("LSTM"))
def lstm(
    x: Node, w: AsIs, r: AsIs, b: AsIs = None, lengths: Node | None = None, h: Node | None = None,
    c: Node | None = None, *, direction: Direction, layout: Literal[0, 1] = 0, hidden_size: int = 0,
    activations: Any = None,
) -> tuple[Node, ...]:  # fmt: skip
    return _run("LSTM", x, (w, r, b), lengths, [h, c], direction, layout, activations)
