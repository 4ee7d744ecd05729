"""The Transformer's encoder, and its position signal."""

import copy
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import as_nodes
from nn.core.module import Module
from nn.layers.attention import MultiheadAttention
from nn.layers.dropout import Dropout
from nn.layers.linear import Linear
from nn.layers.normalization import LayerNorm

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {"relu": ag.relu, "gelu": ag.gelu}


class TransformerEncoderLayer(Module):
    """`x = norm1(x + self_attn(x))`, then `x = norm2(x + linear2(activation(linear1(x))))`, with dropout.

    With `norm_first` each norm moves to the start of its branch. x is (length, [batch,] d_model), or
    ([batch,] length, d_model) with `batch_first`. `activation` is "relu", "gelu" or a function.
    Vaswani et al., "Attention is all you need", 2017.
    """

    def __init__(
        self, d_model: int, nhead: int, dim_feedforward: int = 2048, dropout: float = 0.1,
        activation: str | Callable[[Node], Node] = "relu", layer_norm_eps: float = 1e-5, batch_first: bool = False,
        norm_first: bool = False, bias: bool = True, *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(
                f"TransformerEncoderLayer: activation must be 'relu', 'gelu' or a function, got {activation!r}"
            )
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        self.norm_first = norm_first

    def forward(
        self, src: Operand, src_mask: Operand | None = None, src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Node:  # fmt: skip
        """The masks are those of `MultiheadAttention`: True hides a key."""

        def attend(x: Node) -> Node:
            y, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return self.dropout1(y)

        def feed(x: Node) -> Node:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        (x,) = as_nodes("TransformerEncoderLayer", src)
        for branch, norm in ((attend, self.norm1), (feed, self.norm2)):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer` in turn, then `norm` if there is one.

    (length, batch, d_model) keeps its shape. As in PyTorch, all copies start with the same values.
    """

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        if num_layers < 1:
            raise ValueError(f"TransformerEncoder: num_layers must be at least 1, got {num_layers}")
        self.layers = [copy.deepcopy(encoder_layer) for _ in range(num_layers)]
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self, src: Operand, mask: Operand | None = None, src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Node:  # fmt: skip
        (x,) = as_nodes("TransformerEncoder", src)
        for layer in self.layers:
            x = layer(x, mask, src_key_padding_mask, is_causal)
        return x if self.norm is None else self.norm(x)


class SinusoidalPositions(Module):
    """Adds `sin(t / base**(2i / dim))` to feature 2i at position t, and the cosine to feature 2i + 1.

    x is (length, [batch,] dim), or ([batch,] length, dim) with `batch_first`. There is no state and no longest
    length. Vaswani et al., "Attention is all you need", 2017.
    """

    def __init__(self, dim: int, base: float = 10000.0, batch_first: bool = False) -> None:
        if dim < 1 or not base > 0:
            raise ValueError(f"SinusoidalPositions: dim and base must be positive, got {dim} and {base}")
        self.dim, self.base, self.batch_first = dim, base, batch_first

    def table(self, length: int, start: int = 0) -> np.ndarray:
        """The signal as a float64 array (length, dim), from position `start` on."""
        features = np.arange(self.dim)
        angles = np.arange(start, start + length)[:, None] * self.base ** (-2 * (features // 2) / self.dim)
        return np.where(features % 2, np.cos(angles), np.sin(angles))

    def forward(self, x: Operand, start: int = 0) -> Node:
        (x,) = as_nodes("SinusoidalPositions", x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.dim or x.dtype.kind != "f":
            axes = "[batch,] length" if self.batch_first else "length, [batch,]"
            raise ValueError(
                f"SinusoidalPositions: the input must be floats of shape ({axes} {self.dim}), got {x.dtype} {x.shape}"
            )
        if self.batch_first or x.ndim == 2:
            return x + self.table(x.shape[-2], start).astype(x.dtype)
        return x + self.table(x.shape[0], start).astype(x.dtype)[:, None]
