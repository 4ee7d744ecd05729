"""Multi-head attention."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import Int8Matrix, additive_mask, as_nodes, attend, check_probability
from nn import init
from nn.core.module import Module
from nn.core.param import Param
from nn.layers.linear import Linear


class MultiheadAttention(Module):
    """`concat(head_1, ...) W_o`, where `head_i = softmax(Q W_i^q (K W_i^k)' / sqrt(head_dim) + mask) V W_i^v`.

    The query is (L, batch, embed_dim), the key (S, batch, kdim) and the value (S, batch, vdim). With `batch_first`
    the first two axes change places, and there may be no batch axis. `dropout` drops attention weights.
    Vaswani et al., "Attention is all you need", 2017.
    """

    low_rank: Module | None = None  # A LoRA adapter, whose result is added to that of `in_proj_weight`.

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, add_bias_kv: bool = False,
        add_zero_attn: bool = False, kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout = check_probability(dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def weight(*shape: int) -> Param:
            return Param(init.xavier_uniform(shape, dtype=dtype), kind="weight")

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else weight(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Param(init.constant(3 * embed_dim, 0, dtype=dtype), kind="bias") if bias else None
        self.bias_k, self.bias_v = (
            Param(init.xavier_normal((1, 1, embed_dim), dtype=dtype), kind="bias") if add_bias_kv else None
            for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias.replace_value(np.zeros(embed_dim))

    def forward(
        self, query: Operand, key: Operand, value: Operand, key_padding_mask: Operand | None = None,
        need_weights: bool = True, attn_mask: Operand | None = None, average_attn_weights: bool = True,
        is_causal: bool = False, *, offsets: Operand | None = None, key_offsets: Operand | None = None,
    ) -> tuple[Node, Any]:  # fmt: skip
        """Returns the result, shaped as the query, and the weights ([batch,] L, S), or None.

        In a boolean mask True hides a key, and a float mask is added to the scores.

        Args:
            key_padding_mask: ([batch,] S).
            need_weights: False saves computing them.
            attn_mask: (L, S) or (batch * num_heads, L, S).
            average_attn_weights: False gives them for each head, as ([batch,] num_heads, L, S).
            is_causal: Hides the keys after each query's own position. It needs no `attn_mask`.
            offsets: There is no batch axis, and the rows are sequences without padding, which start at these offsets.
                `attn_mask` is then (L, S) or (num_heads, L, S) for the longest sequence, or larger.
            key_offsets: Those of the key and value, if they differ from the query's.
        """
        query, key, value = as_nodes("MultiheadAttention", query, key, value)
        axis = int(self.batch_first and query.ndim == 3)
        batch = self._check(query, key, value, axis)
        sizes = query.shape[axis], key.shape[axis]
        added = (self.bias_k is not None) + self.add_zero_attn
        if offsets is None:
            mask = self._mask(query, key_padding_mask, attn_mask, batch, sizes)
        elif added or key_padding_mask is not None:
            raise ValueError(
                "MultiheadAttention: offsets cannot be combined with key_padding_mask, add_bias_kv or add_zero_attn"
            )
        else:
            mask = (
                None if attn_mask is None else additive_mask("attn_mask", attn_mask, query, true_hides=True)
            )
        k = v = None
        if query is key is value and self.in_proj_weight is not None and not added:
            q = ag.linear(query, self.in_proj_weight, self.in_proj_bias)
            q = q if self.low_rank is None else q + self.low_rank(query)
        else:
            q, k, v = self._project(query, key, value)
            if added:
                k, v = self._extend(k, self.bias_k, axis), self._extend(v, self.bias_v, axis)
                if is_causal:  # The added keys come last, but every query sees them.
                    future = additive_mask(
                        "attn_mask", ag.ones(sizes, dtype=bool, device=q.graph).triu(1), q, true_hides=True
                    )
                    mask, is_causal = future if mask is None else mask + future, False
                mask = None if mask is None else ag.pad(mask, (0, added))
        y, weights = attend(
            q, k, v, mask, p=self.dropout, causal=is_causal, heads=self.num_heads, batch_first=bool(axis),
            weights=need_weights, offsets=offsets, key_offsets=key_offsets,
        )  # fmt: skip
        return self.out_proj(y), weights.mean(-3) if weights is not None and average_attn_weights else weights

    def _check(self, query: Node, key: Node, value: Node, axis: int) -> tuple[int, ...]:
        """Returns the batch axis, as a shape."""
        given, widths = (query, key, value), (self.embed_dim, self.kdim, self.vdim)
        batches = [x.shape[:axis] + x.shape[axis + 1 : -1] for x in given]
        if (
            query.ndim not in (2, 3)
            or any(x.ndim != query.ndim or x.shape[-1] != n for x, n in zip(given, widths, strict=True))
            or not batches[0] == batches[1] == batches[2]
            or key.shape[axis] != value.shape[axis]
        ):
            form = "([batch,] {}, {})" if self.batch_first else "({}, [batch,] {})"
            expected = ", ".join(form.format(*pair) for pair in zip("LSS", widths, strict=True))
            raise ValueError(
                f"MultiheadAttention: with batch_first={self.batch_first}, query, key and value must have shapes "
                f"{expected}; got {query.shape}, {key.shape}, {value.shape}"
            )
        return batches[0]

    def _mask(
        self, like: Node, padding: Operand | None, pairs: Operand | None, batch: tuple[int, ...],
        sizes: tuple[int, int],
    ) -> Node | None:  # fmt: skip
        """Both masks as one, which broadcasts to ([batch,] heads, L, S)."""

        def convert(name: str, mask: Operand, *forms: tuple[tuple[int, ...], tuple[int, ...]]) -> Node:
            """Each form is a shape that the mask may have, and the shape that it then gets."""
            node = additive_mask(name, mask, like, true_hides=True)
            fitting = [new for old, new in forms if len(old) == node.ndim and old == node.shape]
            if not fitting:
                expected = " or ".join(str(old) for old, _ in forms)
                raise ValueError(
                    f"MultiheadAttention: {name} must have shape {expected}, got {node.shape} "
                    f"(the layer has batch_first={self.batch_first})"
                )
            return node if len(fitting[0]) == node.ndim else ag.reshape(node, fitting[0])

        masks = []
        if padding is not None:
            masks.append(convert("key_padding_mask", padding, ((*batch, sizes[1]), (*batch, 1, 1, sizes[1]))))
        if pairs is not None:
            stacked = (self.num_heads * (batch[0] if batch else 1), *sizes)
            masks.append(
                convert("attn_mask", pairs, (sizes, sizes), (stacked, (*batch, self.num_heads, *sizes)))
            )
        return sum(masks[1:], masks[0]) if masks else None

    def _project(self, *inputs: Node) -> list[Node]:
        def thirds(param: Param | Int8Matrix | None, otherwise: tuple[Any, ...]) -> Any:
            if isinstance(param, Int8Matrix):
                return param.chunk(3)
            return otherwise if param is None else ag.chunk(inputs[0].graph.wrap(param), 3)

        weights = thirds(self.in_proj_weight, (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight))
        projected = list(map(ag.linear, inputs, weights, thirds(self.in_proj_bias, (None,) * 3)))
        if self.low_rank is None:
            return projected
        return [y + self.low_rank(inputs[k]).chunk(3, -1)[k] for k, y in enumerate(projected)]

    def _extend(self, x: Node, learned: Param | None, axis: int) -> Node:
        """Appends the learned position and the zero one."""
        zeros = x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [x] if learned is None else [x, zeros + ag.flatten(x.graph.wrap(learned))]
        return ag.cat(parts + [zeros] * self.add_zero_attn, axis)
