"""Stored tables as layers of a PyTorch model. Nothing else in the library imports this module, or torch."""

import warnings
from typing import Any, Self

import numpy as np
import torch

import ag
import storage
from ag.backend import impl_of
from nn.checkpoint import CheckpointError, load
from nn.core.table_param import TableParam
from nn.layers import embedding

__all__ = ["StoredEmbedding", "StoredEmbeddingBag"]

_PATIENCE = 20  # After so many lookups beside a gradient, a table is taken to have been forgotten.


class _Lookup(torch.autograd.Function):
    """Gives a node's value to PyTorch, and PyTorch's gradient to the table."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, rows: ag.Node) -> Any:
        ctx.rows = rows
        return torch.from_numpy(rows.value.copy())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        ctx.rows.graph.backward(ctx.rows, grad.numpy(force=True))
        return None, None


class _Weighted(torch.autograd.Function):
    """Gives a bag's weights their gradient. If only that is asked for, PyTorch leaves out the `_Lookup` before it."""

    @staticmethod
    def forward(ctx: Any, bags: torch.Tensor, weights: torch.Tensor, rows: ag.Node, variable: ag.Node) -> Any:
        ctx.rows, ctx.variable = rows, variable
        return bags.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        # A variable adds up the gradients of all backward passes, and PyTorch wants that of this one.
        earlier = 0 if ctx.variable.grad is None else torch.tensor(ctx.variable.grad)
        ctx.rows.graph.backward(ctx.rows, grad.numpy(force=True), params=())
        return grad, torch.tensor(ctx.variable.grad) - earlier, None, None


class _Stored(torch.nn.Module):
    def __init__(self, layer: embedding.StoredEmbedding | embedding.StoredEmbeddingBag) -> None:
        super().__init__()
        self._layer, self._unoptimized = layer, 0

    @property
    def weight(self) -> TableParam:
        """The table, as an optimizer of `nn.optim` takes it. It is in neither `parameters()` nor `state_dict()`."""
        return self._layer.weight

    @property
    def table(self) -> storage.Table:
        return self._layer.table

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes the table, or trains it again. PyTorch's own method would find no parameter, and do nothing."""
        self.weight.requires_grad = requires_grad
        return self

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: Any,
        unexpected: Any,
        errors: Any,
    ) -> None:
        """The matrix of the layer that this one has replaced becomes the rows of the keys 0, 1, 2 and so on."""
        if (matrix := state_dict.pop(f"{prefix}weight", None)) is not None:
            try:
                load(self._layer, {"weight": matrix})
            except CheckpointError as error:
                errors.append(
                    f"{prefix}weight: {error}\n"
                    "Those options are nn.load's. Here, take it out of the state dict, and use table.put(keys, rows)."
                )
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)

    def _warn_if_forgotten(self) -> None:
        """PyTorch's optimizer runs without complaint, while the rows stay random and their gradients pile up."""
        if not impl_of(self.weight).has_optimizer and self.weight.has_grad:
            self._unoptimized += 1
            if self._unoptimized == _PATIENCE:
                warnings.warn(
                    f"table {self.table.name!r} gets gradients, but no optimizer has it. Add one, such as "
                    "nn.optim.Adagrad(layer.weight), or set layer.weight.requires_grad = False",
                    stacklevel=1,
                )

    @torch.compiler.disable
    def _look_up(self, *indices: Any, weights: Any = None) -> torch.Tensor:
        self._warn_if_forgotten()
        trains_rows = torch.is_grad_enabled() and self.weight.requires_grad and not self.table.store.readonly
        trains_weights = torch.is_grad_enabled() and getattr(weights, "requires_grad", False)
        g = ag.Graph(training=self.training, grad=trains_rows or trains_weights)
        operands: list[Any] = [None if x is None else g.constant(_array(x)) for x in indices]
        if weights is not None:
            values = np.asarray(_array(weights), self.weight.dtype)
            operands.append(g.variable(values) if trains_weights else g.constant(values))
        # PyTorch calls backward only if an input requires a gradient, and keys never do.
        anchor = torch.empty(0, requires_grad=trains_rows)
        found = _Lookup.apply(anchor, rows := self._layer(*operands))
        return _Weighted.apply(found, weights, rows, operands[-1]) if trains_weights else found


def _array(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


class StoredEmbedding(_Stored):
    """`torch.nn.Embedding` over a table: keys (...) give (..., table.dim). Keys are integers or strings.

    `backward` leaves the rows' gradients with `weight`, for an optimizer of `nn.optim`. In training mode unknown
    keys get rows. After `eval()`, and in a frozen table, they read as zeros.
    """

    def __init__(self, table: storage.Table) -> None:
        super().__init__(embedding.StoredEmbedding(table))

    def forward(self, input: Any) -> torch.Tensor:
        return self._look_up(input)


class StoredEmbeddingBag(_Stored):
    """`torch.nn.EmbeddingBag` over a table, trained like `StoredEmbedding`. Keys without a row are left out."""

    def __init__(
        self, table: storage.Table, mode: embedding.Mode = "mean", *, include_last_offset: bool = False
    ) -> None:
        super().__init__(embedding.StoredEmbeddingBag(table, mode, include_last_offset=include_last_offset))

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> torch.Tensor:
        return self._look_up(input, offsets, weights=per_sample_weights)
