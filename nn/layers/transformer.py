"""The Transformer, and its position signal."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import Device, as_nodes, placed
from nn import init
from nn.core.module import Module
from nn.core.param import Param
from nn.layers.attention import MultiheadAttention
from nn.layers.dropout import Dropout
from nn.layers.linear import Linear
from nn.layers.normalization import LayerNorm

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {"relu": ag.relu, "gelu": ag.gelu}

Activation = str | Callable[[Node], Node]


class _Layer(Module):
    """Attention, in a decoder also over the encoder's result, and then a perceptron. Each is a residual branch."""

    _decodes: bool

    def __init__(
        self, d_model: int, nhead: int, dim_feedforward: int = 2048, dropout: float = 0.1,
        activation: Activation = "relu", layer_norm_eps: float = 1e-5, batch_first: bool = False,
        norm_first: bool = False, bias: bool = True, *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(
                f"{type(self).__name__}: activation must be 'relu', 'gelu' or a function, got {activation!r}"
            )
        attention = partial(
            MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
        )
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.self_attn = attention()
        if self._decodes:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = norm(), norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._decodes:
            self.norm3, self.dropout3 = norm(), Dropout(dropout)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        self.norm_first = norm_first

    def _feed(self, x: Node) -> Node:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: Node, branch: Callable[[Node], Node], dropout: Dropout, norm: LayerNorm) -> Node:
        return x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))


class TransformerEncoderLayer(_Layer):
    """`x = norm1(x + self_attn(x))`, then `x = norm2(x + linear2(activation(linear1(x))))`, with dropout.

    With `norm_first` each norm moves to the start of its branch. x is (length, [batch,] d_model), or
    ([batch,] length, d_model) with `batch_first`. `activation` is "relu", "gelu" or a function.
    Vaswani et al., "Attention is all you need", 2017.
    """

    _decodes = False

    def forward(
        self, src: Operand, src_mask: Operand | None = None, src_key_padding_mask: Operand | None = None,
        is_causal: bool = False, *, offsets: Operand | None = None,
    ) -> Node:  # fmt: skip
        """The masks and offsets are those of `MultiheadAttention`: True hides a key."""

        def attend(x: Node) -> Node:
            return self.self_attn(
                x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal, offsets=offsets
            )[0]

        (x,) = as_nodes("TransformerEncoderLayer", src)
        x = self._residual(x, attend, self.dropout1, self.norm1)
        return self._residual(x, self._feed, self.dropout2, self.norm2)


class TransformerDecoderLayer(_Layer):
    """`TransformerEncoderLayer` with a third branch between the two: `multihead_attn` from x to `memory`.

    `memory` is the encoder's result. It has the layout of x, and any length.
    """

    _decodes = True

    def forward(
        self, tgt: Operand, memory: Operand, tgt_mask: Operand | None = None, memory_mask: Operand | None = None,
        tgt_key_padding_mask: Operand | None = None, memory_key_padding_mask: Operand | None = None,
        tgt_is_causal: bool = False, memory_is_causal: bool = False, *,
        tgt_offsets: Operand | None = None, memory_offsets: Operand | None = None,
    ) -> Node:  # fmt: skip
        """The masks and offsets are those of `MultiheadAttention`: True hides a key."""
        x, keys = as_nodes("TransformerDecoderLayer", tgt, memory)
        if (tgt_offsets is None) != (memory_offsets is None):
            raise TypeError("TransformerDecoderLayer: give both tgt_offsets and memory_offsets, or neither")

        def attend(x: Node) -> Node:
            return self.self_attn(
                x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal, offsets=tgt_offsets
            )[0]

        def attend_to_memory(x: Node) -> Node:
            return self.multihead_attn(
                x, keys, keys, memory_key_padding_mask, False, memory_mask, is_causal=memory_is_causal,
                offsets=tgt_offsets, key_offsets=memory_offsets,
            )[0]  # fmt: skip

        x = self._residual(x, attend, self.dropout1, self.norm1)
        x = self._residual(x, attend_to_memory, self.dropout2, self.norm2)
        return self._residual(x, self._feed, self.dropout3, self.norm3)


def _given(**offsets: Operand | None) -> dict[str, Operand]:
    """A user's own layer, written as for PyTorch, takes no offsets."""
    return {name: x for name, x in offsets.items() if x is not None}


def _copies(name: str, layer: Module, count: int) -> list[Module]:
    if count < 1:
        raise ValueError(f"{name}: num_layers must be at least 1, got {count}")
    return [copy.deepcopy(layer) for _ in range(count)]


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer` in turn, then `norm` if there is one.

    (length, batch, d_model) keeps its shape. As in PyTorch, all copies start with the same values.
    """

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = _copies("TransformerEncoder", encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self, src: Operand, mask: Operand | None = None, src_key_padding_mask: Operand | None = None,
        is_causal: bool = False, *, offsets: Operand | None = None,
    ) -> Node:  # fmt: skip
        (x,) = as_nodes("TransformerEncoder", src)
        for layer in self.layers:
            x = layer(x, mask, src_key_padding_mask, is_causal, **_given(offsets=offsets))
        return x if self.norm is None else self.norm(x)


class TransformerDecoder(Module):
    """`num_layers` copies of `decoder_layer` in turn, each on the same `memory`, then `norm` if there is one."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = _copies("TransformerDecoder", decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self, tgt: Operand, memory: Operand, tgt_mask: Operand | None = None, memory_mask: Operand | None = None,
        tgt_key_padding_mask: Operand | None = None, memory_key_padding_mask: Operand | None = None,
        tgt_is_causal: bool | None = None, memory_is_causal: bool = False, *,
        tgt_offsets: Operand | None = None, memory_offsets: Operand | None = None,
    ) -> Node:  # fmt: skip
        x, memory = as_nodes("TransformerDecoder", tgt, memory)
        for layer in self.layers:
            x = layer(
                x, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask, tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal, **_given(tgt_offsets=tgt_offsets, memory_offsets=memory_offsets),
            )  # fmt: skip
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """`decoder(tgt, encoder(src))`, each ending in a `LayerNorm`. The result has the shape of `tgt`.

    The settings are those of `TransformerEncoderLayer`. As in PyTorch, every matrix starts from `xavier_uniform`,
    also those of a custom encoder or decoder. Vaswani et al., "Attention is all you need", 2017.
    """

    def __init__(
        self, d_model: int = 512, nhead: int = 8, num_encoder_layers: int = 6, num_decoder_layers: int = 6,
        dim_feedforward: int = 2048, dropout: float = 0.1, activation: Activation = "relu",
        custom_encoder: Module | None = None, custom_decoder: Module | None = None, layer_norm_eps: float = 1e-5,
        batch_first: bool = False, norm_first: bool = False, bias: bool = True, *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        settings = (
            d_model,
            nhead,
            dim_feedforward,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
        )
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, dtype=dtype)
        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder = TransformerEncoder(
                TransformerEncoderLayer(*settings, dtype=dtype), num_encoder_layers, norm()
            )
        if decoder is None:
            decoder = TransformerDecoder(
                TransformerDecoderLayer(*settings, dtype=dtype), num_decoder_layers, norm()
            )
        self.encoder, self.decoder = encoder, decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for param in self.parameters():
            if isinstance(param, Param) and param.ndim > 1:
                param.replace_value(init.xavier_uniform(param.shape, dtype=param.dtype))

    def forward(
        self, src: Operand, tgt: Operand, src_mask: Operand | None = None, tgt_mask: Operand | None = None,
        memory_mask: Operand | None = None, src_key_padding_mask: Operand | None = None,
        tgt_key_padding_mask: Operand | None = None, memory_key_padding_mask: Operand | None = None,
        src_is_causal: bool | None = None, tgt_is_causal: bool | None = None, memory_is_causal: bool = False,
        *, src_offsets: Operand | None = None, tgt_offsets: Operand | None = None,
    ) -> Node:  # fmt: skip
        """The masks and offsets are those of `MultiheadAttention`: True hides a key."""
        src, tgt = as_nodes("Transformer", src, tgt)
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(src_is_causal),
            **_given(offsets=src_offsets),
        )  # fmt: skip
        return self.decoder(
            tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask, tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal, **_given(tgt_offsets=tgt_offsets, memory_offsets=src_offsets),
        )  # fmt: skip

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: Device = None, dtype: DTypeLike | None = None
    ) -> Any:
        """A float mask (sz, sz) that hides later positions: an array, or with a graph as `device` a node."""
        return placed("generate_square_subsequent_mask", device, (sz, sz), _future_mask, sz, dtype)


def _future_mask(size: int, dtype: DTypeLike | None) -> np.ndarray:
    return ag.tensor(np.triu(ag.full((size, size), -np.inf), 1), dtype=dtype)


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

    def forward(self, x: Operand, start: int = 0, *, offsets: Operand | None = None) -> Node:
        """With `offsets`, x is (tokens, dim), and the positions start again at each offset."""
        (x,) = as_nodes("SinusoidalPositions", x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.dim or x.dtype.kind != "f":
            axes = "[batch,] length" if self.batch_first else "length, [batch,]"
            raise ValueError(
                f"SinusoidalPositions: the input must be floats of shape ({axes} {self.dim}), got {x.dtype} {x.shape}"
            )
        length = x.shape[-2 if self.batch_first else 0]
        signal = x._recorder.computed((length, self.dim), self._typed_table, length, start, x.dtype)
        if offsets is not None:
            if x.ndim != 2:
                raise ValueError(
                    f"SinusoidalPositions: with offsets the input is (tokens, {self.dim}), got {x.shape}"
                )
            signal = signal[ag.sequence_positions(as_nodes("SinusoidalPositions", x, offsets)[1], length)]
        return x + (signal if self.batch_first or x.ndim == 2 else signal[:, None])

    def _typed_table(self, length: int, start: int, dtype: np.dtype) -> np.ndarray:
        return self.table(length, start).astype(dtype)
