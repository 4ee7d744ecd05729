"""RNN, LSTM and GRU: as cells that take one step, and as layers that take whole sequences."""

import math
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

import ag
from ag import Node, Operand
from ag.backend import GATES, as_nodes, check_probability, recurrence
from nn import init
from nn.core.module import Module
from nn.core.param import Param

Nonlinearity = Literal["tanh", "relu"]
_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _checked(nonlinearity: Nonlinearity) -> Nonlinearity:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return nonlinearity


class _Recurrent(Module):
    _cell: str
    proj_size = 0

    def _check_sizes(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if not isinstance(size, int | np.integer) or size < 1:
                raise ValueError(f"{type(self).__name__}: {name} must be a whole number from 1, got {size!r}")

    def _add_params(self, suffix: str, features: int, n: int, bias: bool, dtype: npt.DTypeLike) -> None:
        width, bound = GATES[self._cell] * n, 1 / math.sqrt(n)
        shapes = dict(
            zip(_NAMES, [(width, features), (width, self.proj_size or n), (width,), (width,)], strict=True)
        )
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, n)
        for name, shape in shapes.items():
            kind: Any = name.partition("_")[0]
            wanted = bias or kind == "weight"
            param = Param(init.uniform(shape, -bound, bound, dtype=dtype), kind=kind) if wanted else None
            setattr(self, name + suffix, param)

    def _params(self, suffix: str) -> list[Any]:
        return [getattr(self, name + suffix) for name in _NAMES]

    def _operands(self, x: Operand, hx: Any) -> list[Node]:
        """The input and each part of the initial state."""
        name = type(self).__name__
        if hx is not None and self._cell == "lstm":
            if not isinstance(hx, tuple | list) or len(hx) != 2 or any(part is None for part in hx):
                raise TypeError(f"{name}: the state must be a pair (h, c), got {type(hx).__name__}")
            return as_nodes(name, x, *hx)
        if isinstance(hx, tuple):
            raise TypeError(f"{name}: the state must be h alone, got a tuple; only an LSTM's is a pair")
        return as_nodes(name, x) if hx is None else as_nodes(name, x, hx)

    def _check_states(self, x: Node, states: list[Node], shape: tuple[int, ...]) -> None:
        narrow = (*shape[:-1], self.proj_size or shape[-1])
        for part, state, expected in zip("hc", states, (narrow, shape), strict=False):
            if state.shape != expected:
                raise ValueError(
                    f"{type(self).__name__}: an input of shape {x.shape} needs a state {part} "
                    f"of shape {expected}, got {state.shape}"
                )


class _Cell(_Recurrent):
    weight_ih: Param
    weight_hh: Param
    bias_ih: Param | None
    bias_hh: Param | None

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: npt.DTypeLike = np.float32
    ) -> None:
        self._check_sizes(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_params("", input_size, hidden_size, bias, dtype)

    def _step(self, x: Operand, hx: Any) -> list[Node]:
        x, *states = self._operands(x, hx)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: the input must have shape (batch, {self.input_size}) "
                f"or ({self.input_size},), got {x.shape}"
            )
        self._check_states(x, states, (*x.shape[:-1], self.hidden_size))
        batched = x.ndim == 2
        if not batched:
            x, *states = (node[None] for node in (x, *states))
        out = recurrence(x[None], *self._params(""), *states, cell=self._cell)
        return [out[part] if batched else out[part, 0] for part in range(1, len(out))]


class RNNCell(_Cell):
    """`h' = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or with ReLU (Elman, 1990).

    `x` (batch, input_size) and `h` (batch, hidden_size), zeros by default, give h'.
    The batch axis is optional.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Nonlinearity = "tanh",
        *,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        self._cell = self.nonlinearity = _checked(nonlinearity)
        super().__init__(input_size, hidden_size, bias, dtype=dtype)

    def forward(self, x: Operand, hx: Operand | None = None) -> Node:
        return self._step(x, hx)[0]


class LSTMCell(_Cell):
    """One step of long short-term memory (Hochreiter and Schmidhuber, 1997; Gers et al., 2000).

        i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    `x` (batch, input_size) and `(h, c)`, each (batch, hidden_size) and zeros by default, give `(h', c')`.
    The batch axis is optional.
    """

    _cell = "lstm"

    def forward(self, x: Operand, hx: tuple[Operand, Operand] | None = None) -> tuple[Node, Node]:
        h, c = self._step(x, hx)
        return h, c


class GRUCell(_Cell):
    """One step of a gated recurrent unit (Cho et al., 2014). As in PyTorch, r comes after the product.

        x_r, x_z, x_n = split(W_ih x + b_ih)
        h_r, h_z, h_n = split(W_hh h + b_hh)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        h' = (1 - z) * tanh(x_n + r * h_n) + z * h

    `x` (batch, input_size) and `h` (batch, hidden_size), zeros by default, give h'.
    The batch axis is optional.
    """

    _cell = "gru"

    def forward(self, x: Operand, hx: Operand | None = None) -> Node:
        return self._step(x, hx)[0]


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        self._check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first = bias, batch_first
        self.dropout, self.bidirectional = check_probability(dropout), bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            features = (self.proj_size or hidden_size) * len(self._directions) if layer else input_size
            for direction in self._directions:
                self._add_params(f"_l{layer}{direction}", features, hidden_size, bias, dtype)

    def _run(self, x: Operand, hx: Any, lengths: Operand | None) -> list[Node]:
        """The output and each part of the last state."""
        x, *states = self._operands(x, hx)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"{type(self).__name__}: the input must have shape ({axes}, {self.input_size}) "
                f"or (steps, {self.input_size}), got {x.shape}"
            )
        batch = [x.shape[0 if self.batch_first else 1]] if x.ndim == 3 else []
        self._check_states(x, states, (self.num_layers * len(self._directions), *batch, self.hidden_size))
        if not batch:
            lengths = None if lengths is None else as_nodes(type(self).__name__, x, lengths)[1].flatten()
            results = self._run_time_first(x[:, None], [state[:, None] for state in states], lengths)
            return [result[:, 0] for result in results]
        if not self.batch_first:
            return self._run_time_first(x, states, lengths)
        output, *states = self._run_time_first(x.transpose(0, 1), states, lengths)
        return [output.transpose(0, 1), *states]

    def _run_time_first(self, x: Node, states: list[Node], lengths: Operand | None) -> list[Node]:
        steps, runs = x.shape[0], list[Node]()
        columns = slice(self.proj_size or None)  # Those that hold h.
        for layer in range(self.num_layers):
            if layer:
                x = ag.dropout(x, self.dropout)
            for direction in self._directions:
                suffix = f"_l{layer}{direction}"
                operands = *self._params(suffix), *(state[len(runs)] for state in states)
                options = {"w_hr": getattr(self, f"weight_hr{suffix}")} if self.proj_size else {}
                runs.append(
                    recurrence(
                        x, *operands, **options, lengths=lengths, cell=self._cell, reverse=bool(direction)
                    )
                )
            x = _cat([run[:steps, :, columns] for run in runs[-len(self._directions) :]], 2)
        h = _cat([run[steps : steps + 1, :, columns] for run in runs], 0)
        return [x, h, _cat([run[-1:] for run in runs], 0)] if self._cell == "lstm" else [x, h]


def _cat(nodes: list[Node], dim: int) -> Node:
    return ag.cat(nodes, dim) if len(nodes) > 1 else nodes[0]


class LSTM(_Layers):
    """`LSTMCell` over whole sequences: `output, (h_n, c_n) = lstm(x, (h_0, c_0), lengths=lengths)`.

    With D = 2 if `bidirectional`, else 1:

        x       (steps, batch, input_size), or (batch, steps, input_size) with `batch_first`
        output  the last layer's h at each step: as x, with D * hidden_size features
        h, c    (num_layers * D, batch, hidden_size), also with `batch_first`; zeros by default

    The batch axis is optional. `dropout` applies between layers.

    `lengths` (batch,) gives each sequence's steps, in any order, as PyTorch's packed sequences do. What lies
    beyond is never read and comes out as zeros, a reverse direction starts at the sequence's own end, and the
    last state is the one after its own last step.

    With `proj_size`, each h is multiplied by `weight_hr` and has that size, in the output too. c keeps
    `hidden_size`. (Sak, Senior and Beaufays, 2014)
    """

    _cell = "lstm"

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True, batch_first: bool = False,
        dropout: float = 0.0, bidirectional: bool = False, proj_size: int = 0, *, dtype: npt.DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        if proj_size:
            self._check_sizes(hidden_size=hidden_size, proj_size=proj_size)
            if proj_size >= hidden_size:
                raise ValueError(f"LSTM: proj_size must be below hidden_size, {hidden_size}; got {proj_size}")
            self.proj_size = proj_size
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype
        )

    def forward(
        self, x: Operand, hx: tuple[Operand, Operand] | None = None, *, lengths: Operand | None = None
    ) -> tuple[Node, tuple[Node, Node]]:
        output, h, c = self._run(x, hx, lengths)
        return output, (h, c)


class _OneState(_Layers):
    def forward(
        self, x: Operand, hx: Operand | None = None, *, lengths: Operand | None = None
    ) -> tuple[Node, Node]:
        output, h = self._run(x, hx, lengths)
        return output, h


class GRU(_OneState):
    """`GRUCell` over sequences: `output, h_n = gru(x, h_0, lengths=lengths)`. See `LSTM` for shapes."""

    _cell = "gru"


class RNN(_OneState):
    """`RNNCell` over sequences: `output, h_n = rnn(x, h_0, lengths=lengths)`. See `LSTM` for shapes."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Nonlinearity = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        self._cell = self.nonlinearity = _checked(nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype
        )
