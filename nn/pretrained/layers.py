"""The parts of a Transformer, from which each family is put together. All take rows (tokens, width) without padding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ag
import nn
from ag import Node
from nn.pretrained.batches import Tokens, check_tokens

_tanh_gelu = functools.partial(ag.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "gelu": ag.gelu, "gelu_new": _tanh_gelu, "gelu_pytorch_tanh": _tanh_gelu, "gelu_fast": _tanh_gelu,
    "relu": ag.relu, "silu": ag.silu, "swish": ag.silu,
}  # fmt: skip


def last_rows(tokens: Tokens) -> Node:
    """The row of each sequence's last token."""
    offsets = tokens.offsets
    return ag.cat([offsets, offsets.new_full((1,), tokens.ids.shape[0])])[1:] - 1


class Attention(nn.Module):
    """`projections` give the queries, keys and values: one layer for each, or a single one for all three."""

    def __init__(
        self, projections: Sequence[nn.Linear], out: nn.Linear, heads: int, dropout: float, scale: float | None = None
    ) -> None:  # fmt: skip
        self.joined = projections[0] if len(projections) == 1 else None
        if self.joined is None:
            self.query, self.key, self.value = projections
        self.out, self.heads, self.dropout, self.scale = out, heads, dropout, scale

    def project(self, x: Node, rows: Node | None) -> tuple[Node, Node, Node]:
        """With `rows`, only those get a query."""
        if self.joined is None:
            return self.query(x if rows is None else x[rows]), self.key(x), self.value(x)
        q, k, v = self.joined(x).chunk(3, -1)
        return q if rows is None else q[rows], k, v

    def forward(self, q: Node, k: Node, v: Node, **where: Any) -> Node:
        """`where` says which keys a query sees, in the words of `ag.scaled_dot_product_attention`."""
        if "past" in where:  # Each row is then the next token of a sequence of its own.
            q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
        mixed = ag.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, scale=self.scale, num_heads=self.heads, **where
        )
        return self.out(mixed.squeeze(1) if "past" in where else mixed)


class FeedForward(nn.Module):
    """`down(activation(up(x)))`. With a `gate`, the activation's result is multiplied by `gate(x)`."""

    def __init__(
        self, up: nn.Linear, activation: str, down: nn.Linear, dropout: float = 0.0, gate: nn.Linear | None = None
    ) -> None:  # fmt: skip
        self.up, self.activation, self.down = up, ACTIVATIONS[activation], down
        self.dropout, self.gate = nn.Dropout(dropout), gate

    def forward(self, x: Node) -> Node:
        hidden = self.activation(self.up(x))
        return self.down(self.dropout(hidden if self.gate is None else hidden * self.gate(x)))


class Block(nn.Module):
    """Attention, in a decoder also `cross` attention to the encoder, and a perceptron. Each is a residual branch.

    Each branch has one of the `norms`: after its sum, or with `norm_first` at its start.
    """

    def __init__(
        self, attention: Attention, feed: FeedForward, norms: Sequence[nn.Module], dropout: float, *,
        cross: Attention | None = None, norm_first: bool = False,
    ) -> None:  # fmt: skip
        self.attention, self.cross, self.feed, self.norms = attention, cross, feed, list(norms)
        self.dropout, self.norm_first = nn.Dropout(dropout), norm_first

    def _enter(self, x: Node, branch: int) -> Node:
        return self.norms[branch](x) if self.norm_first else x

    def _leave(self, x: Node, y: Node, branch: int) -> Node:
        x = x + self.dropout(y)
        return x if self.norm_first else self.norms[branch](x)

    def forward(
        self, x: Node, where: dict[str, Any], memory: Any, across: dict[str, Any], rows: Node | None = None
    ) -> tuple[Node, Node, Node]:  # fmt: skip
        """The result, and the keys and values. `memory` has those for `cross`, and `across` is its `where`."""
        q, k, v = self.attention.project(self._enter(x, 0), rows)
        x = self._leave(x if rows is None else x[rows], self.attention(q, k, v, **where), 0)
        if self.cross is not None:
            x = self._leave(
                x, self.cross(self.cross.query(self._enter(x, 1)), memory[0], memory[1], **across), 1
            )
        return self._leave(x, self.feed(self._enter(x, -1)), -1), k, v


class Embeddings(nn.Module):
    """The sum of the vectors of a token's word, position and type.

    Positions count from `first_position`. A token with the id `padding` is not counted, as in RoBERTa.
    """

    def __init__(
        self, words: nn.Module, dropout: float, *, positions: nn.Embedding | None = None, first_position: int = 0,
        types: nn.Embedding | None = None, norm: nn.Module | None = None, scale: float = 1.0,
        padding: int | None = None,
    ) -> None:  # fmt: skip
        self.words, self.positions, self.types, self.norm = words, positions, types, norm
        self.first_position, self.scale, self.padding = first_position, scale, padding
        self.dropout = nn.Dropout(dropout)

    @property
    def max_length(self) -> int | None:
        return None if self.positions is None else self.positions.num_embeddings - self.first_position

    def places(self, tokens: Tokens) -> Node:
        count = tokens.ids.shape[0]
        places = ag.sequence_positions(tokens.offsets, count)
        if self.padding is None:
            return places
        is_padding = (tokens.ids == self.padding).to(np.int64)
        skipped = is_padding.cumsum(0) - is_padding
        starts = ag.arange(count, device=places.device) - places
        return ag.where(is_padding == 1, -1, places - (skipped - skipped[starts]))

    def forward(self, ids: Node, places: Node, types: Node | None = None) -> Node:
        x = self.words(ids) if self.scale == 1 else self.words(ids) * self.scale
        if self.types is not None and types is not None:
            x = x + self.types(types if self.types.num_embeddings > 1 else types * 0)
        if self.positions is not None:
            x = x + self.positions(places + self.first_position if self.first_position else places)
        return self.dropout(x if self.norm is None else self.norm(x))


class RelativeBias(nn.Module):
    """A learned term of each head's scores, by how far the key is from the query (Raffel et al., 2020).

    Each short distance has a row of `table`. Longer ones share rows, in buckets that widen up to `max_distance`.
    """

    def __init__(self, table: nn.Embedding, max_distance: int, causal: bool) -> None:
        self.table, self.max_distance = table, max_distance
        ahead = np.arange(-max_distance, max_distance + 1)
        count = table.num_embeddings if causal else table.num_embeddings // 2  # Of the buckets on one side.
        exact, distance = count // 2, np.maximum(-ahead, 0) if causal else abs(ahead)
        # In float32, since a distance at the edge of a bucket must fall as it did in training.
        logs = np.log(np.maximum(distance, 1) / exact).astype(np.float32)
        far = exact + (logs / math.log(max_distance / exact) * (count - exact)).astype(np.int64)
        self._buckets = np.where(distance < exact, distance, np.minimum(far, count - 1))
        if not causal:
            self._buckets += count * (ahead > 0)

    def forward(self, queries: Node, keys: Node) -> Node:
        """Their positions give (heads, queries, keys)."""
        ahead = (keys - queries.unsqueeze(1)).clamp(-self.max_distance, self.max_distance)
        return self.table(keys.graph.constant(self._buckets)).T[:, ahead + self.max_distance]


class Stack(nn.Module):
    """An encoder, or if `causal` a decoder: embeddings, blocks, and `last` for what follows them."""

    def __init__(
        self, embeddings: Embeddings, blocks: Sequence[Block], *, last: nn.Module | None = None,
        bias: RelativeBias | None = None, causal: bool = False,
    ) -> None:  # fmt: skip
        self.embeddings, self.blocks, self.last = embeddings, list(blocks), last
        self.bias, self.causal = bias, causal

    def remember(self, encoded: Node) -> list[tuple[Node, Node]]:
        """The keys and values with which each block attends to an encoder's result."""
        return [
            (block.cross.key(encoded), block.cross.value(encoded)) for block in self.blocks if block.cross
        ]

    def read(
        self, tokens: Tokens, memory: Any = None, memory_offsets: Node | None = None, *, only_first: bool = False
    ) -> tuple[Node, list[Node]]:  # fmt: skip
        """The vectors of all tokens, and the keys and the values of each block in turn.

        With `only_first`, an encoder gives just each sequence's first vector, which saves most of its last block.
        """
        check_tokens(tokens)
        x, kept = self.embeddings(tokens.ids, self.embeddings.places(tokens), tokens.types), []
        mask = None if self.bias is None else self.bias(tokens.span, tokens.span)
        where = {"offsets": tokens.offsets, "attn_mask": mask, "is_causal": self.causal}
        across = {"offsets": tokens.offsets, "key_offsets": memory_offsets}
        for k, block in enumerate(self.blocks):
            rows = tokens.offsets if only_first and block is self.blocks[-1] else None
            if rows is not None:
                where |= {"offsets": ag.arange(rows.shape[0], device=rows.device), "key_offsets": rows}
            x, *pair = block(x, where, None if memory is None else memory[k], across, rows)
            kept += pair
        return x if self.last is None else self.last(x), kept

    def forward(self, tokens: Tokens, memory: Any = None, memory_offsets: Node | None = None) -> Node:
        return self.read(tokens, memory, memory_offsets)[0]

    def step(
        self, ids: Node, lengths: Node, cache: Node, memory: Node | None, across: dict[str, Any]
    ) -> tuple[Node, list[Node]]:  # fmt: skip
        """As `read`, for one more token of each sequence, whose `lengths` earlier ones are in the cache.

        The cache is (blocks, 2, sequences, capacity, width). With a relative bias, all lengths must be equal.
        """
        x, kept, mask = self.embeddings(ids, lengths), [], None
        if self.bias is not None:
            mask = self.bias(lengths[:1], ag.cat([ag.arange(cache.shape[3], device=ids.device), lengths[:1]]))
        for k, block in enumerate(self.blocks):
            where = {"past": (cache[k, 0], cache[k, 1], lengths), "attn_mask": mask}
            x, *pair = block(x, where, None if memory is None else (memory[k, 0], memory[k, 1]), across)
            kept += pair
        return x if self.last is None else self.last(x), kept


class Activation(nn.Module):
    """One of `ACTIVATIONS` as a layer."""

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(self, x: Node) -> Node:
        return ACTIVATIONS[self.name](x)
