"""Stored tables as layers of a PyTorch model. Nothing else in the library imports this module, or torch."""

import copy
import math
import traceback
import weakref
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import ag
import storage
from ag.backend import row_gradients
from nn.checkpoint import CheckpointError, load
from nn.core.table_param import VERSION_SUFFIX, TableParam
from nn.core.tree import Entry
from nn.layers import embedding
from nn.optim.optimizer import before_step

__all__ = ["StoredEmbedding", "StoredEmbeddingBag"]

_PATIENCE = 20  # After so many backward passes with no optimizer, a table is taken to have been forgotten.
_PROBE = 2.0**-60  # It is too small to count in a norm, and large enough to be scaled down in float32.
_VERSION = "weight" + VERSION_SUFFIX


class _StandIn(torch.nn.Parameter):
    """A table's entry in PyTorch's `parameters()`. Its value means nothing.

    Its gradient is two numbers: the norm of the rows' gradients, and `_PROBE`. So PyTorch counts the table in a joint
    norm, and sees an overflow. What has become of the probe tells whether PyTorch has cleared or scaled its gradients,
    and `follow` does the same to those of the rows.
    """

    weight: TableParam
    grad: Any
    _shown: list[float] | None = None  # The gradient as it was when it last agreed with the rows'.
    _is_applied = False  # The table's optimizer has stepped since the last backward pass.
    _is_due = False  # PyTorch's has.
    _passes = 0
    may_be_scaled = False  # GradScaler has stepped some optimizer since the last backward pass.

    @staticmethod
    @torch.inference_mode(False)
    def of(weight: TableParam) -> "_StandIn":
        """All layers over one table share it, as they would a tied weight."""
        if (self := _stand_ins.get(weight.id)) is None:
            self = _stand_ins[weight.id] = _StandIn(torch.from_numpy(np.zeros(2, weight.dtype)))
            own = weakref.proxy(self)
            self.register_hook(lambda grad: own.begin_backward())
            self.register_post_accumulate_grad_hook(_StandIn._end_backward)
            self.weight = weight  # From here on it may be frozen, and PyTorch would refuse the hooks.
        return self

    @property
    def requires_grad(self) -> bool:
        return not hasattr(self, "weight") or (
            self.weight.requires_grad and not self.weight.table.store.readonly
        )

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.weight.table.store.readonly:
            self.weight.requires_grad = wanted

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __deepcopy__(self, memo: Any) -> "_StandIn":
        return _StandIn.of(copy.deepcopy(self.weight, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _StandIn.of, (self.weight,)

    def follow(self) -> None:
        if self._shown is None:
            return
        if self.grad is None:
            self._shown = None
            self.weight.zero_grad()
            return
        (old_norm, old_probe), (norm, probe) = self._shown, self.grad.tolist()
        weight, factor = self.weight, probe / old_probe
        if probe == 0 or not math.isfinite(factor) or (factor != 1 and not math.isfinite(old_norm)):
            # Zeroed, or an overflow that GradScaler has seen. Skipping some steps in a row is usual for it.
            self._shown = None
            weight._cell.locked(weight._cell.discard_rows)
            return
        self._shown = [norm, probe]
        if math.isfinite(old_norm) and not math.isclose(norm, old_norm * factor, rel_tol=1e-4, abs_tol=1e-30):
            raise RuntimeError(
                f"PyTorch can only clear or scale the gradient of {weight._label}, and something else was done to it. "
                "For clip_grad_value_, leave out layer.stand_in, and give clip_grad_value= to the table's optimizer. "
                "DistributedDataParallel can have only a frozen table"
            )
        if factor != 1:
            if self._is_applied:
                raise RuntimeError(
                    f"{weight._label} took its step before PyTorch unscaled or clipped the gradients. "
                    "Call step() of its optimizer after that of PyTorch's"
                )
            weight._cell.locked(lambda: self._rows().mul_(factor))

    def begin_backward(self) -> None:
        if self._is_due and self.weight.has_grad:
            raise RuntimeError(
                f"PyTorch's optimizer has stepped, and that of {self.weight._label} has not. Step both, "
                "or leave layer.stand_in out of PyTorch's optimizer"
            )
        self.follow()
        self._is_applied = self._is_due = self.may_be_scaled = False
        if self._shown is None:
            self._show(0.0)

    def check_not_forgotten(self) -> None:
        """For loops that give the stand-in to no optimizer of PyTorch's, where `before_torch_step` cannot check."""
        if self._passes >= _PATIENCE:
            self._check_has_optimizer()

    def before_own_step(self) -> None:
        self.follow()
        if self.may_be_scaled and self._shown is not None and self._shown[1] == _PROBE:
            raise RuntimeError(
                f"GradScaler has not unscaled the gradient of {self.weight._label}. Give layer.stand_in to an "
                "optimizer that it steps, as model.parameters() does, and step the table's optimizer after that"
            )
        self._is_applied = True

    def before_torch_step(self, scale: Any) -> None:
        """The gradient is now final, and no later `zero_grad` discards it. PyTorch's optimizer gets none."""
        if scale is not None and self.grad is not None:
            self.grad /= scale.item()
        self.follow()
        self.grad, self._shown, self._is_due = None, None, True
        if self.weight.has_grad:
            self._check_has_optimizer()

    def _check_has_optimizer(self) -> None:
        if not (weight := self.weight)._has_optimizer:
            raise RuntimeError(
                f"{weight._label} gets gradients, but no optimizer has it, and PyTorch's cannot train it. Add one, "
                "such as nn.optim.Adagrad(layer.weight), or call layer.requires_grad_(False)"
            )

    def _rows(self) -> torch.Tensor:
        """Their summed gradients, not copied. Hold the cell's mutex."""
        found = row_gradients.read(self.weight._cell, self.weight._label)
        return torch.from_numpy(np.zeros(0) if found is None else found.rows)

    def _end_backward(self) -> None:
        self._passes += 1
        self._show(self.weight._cell.locked(lambda: self._rows().norm().item()))

    def _show(self, norm: float) -> None:
        self.grad = self.new_tensor([norm, _PROBE])
        self._shown = self.grad.tolist()


_stand_ins = weakref.WeakValueDictionary[int, _StandIn]()  # By the id of the table's Param.


def _before_own_step(entries: Collection[Entry]) -> None:
    for stand_in in list(_stand_ins.values()):
        if stand_in.weight in entries:
            stand_in.before_own_step()


@torch.compiler.disable
def _around_torch_step(optimizer: Any, *arguments: Any) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if type(param) is _StandIn:
                # GradScaler leaves the unscaling to a fused optimizer, and gives it this attribute.
                param.before_torch_step(getattr(optimizer, "grad_scale", None))
    if (
        left := [each for each in list(_stand_ins.values()) if each.grad is not None]
    ) and _is_inside_scaler():
        for stand_in in left:
            stand_in.may_be_scaled = True


def _is_inside_scaler() -> bool:
    """Nothing but the stack shows that a loss was scaled, if the scaler never sees the stand-in."""
    return any(
        frame.f_code is torch.amp.GradScaler.step.__code__ and frame.f_locals["self"].is_enabled()
        for frame, _ in traceback.walk_stack(None)
    )


before_step.append(_before_own_step)
register_optimizer_step_pre_hook(_around_torch_step)
register_optimizer_step_post_hook(_around_torch_step)  # A step with a closure runs backward itself.


class _Lookup(torch.autograd.Function):
    """Gives a node's value to PyTorch, and PyTorch's gradient to the table."""

    @staticmethod
    def forward(ctx: Any, stand_in: _StandIn | None, rows: ag.Node) -> Any:
        ctx.stand_in, ctx.rows = stand_in, rows
        return torch.from_numpy(rows.value.copy())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        try:
            # PyTorch has no public way to tell `autograd.grad` from `backward`. This raises in the former.
            torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        except RuntimeError:
            raise RuntimeError(
                "torch.autograd.grad cannot return the gradient of a stored table. Use backward(), or leave "
                "layer.stand_in out of the inputs"
            ) from None
        ctx.stand_in.begin_backward()
        ctx.rows.graph.backward(ctx.rows, grad.numpy(force=True))
        return ctx.stand_in.new_zeros(2), None


class _Weighted(torch.autograd.Function):
    """Gives a bag's weights their gradient. If only that is asked for, PyTorch leaves out the `_Lookup` before it."""

    @staticmethod
    def forward(ctx: Any, bags: torch.Tensor, weights: torch.Tensor, rows: ag.Node, operand: ag.Node) -> Any:
        ctx.rows, ctx.operand = rows, operand
        return bags.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        ctx.rows.graph.backward(ctx.rows, grad.numpy(force=True), params=())
        return grad, torch.tensor(ctx.operand.grad), None, None


class _Stored(torch.nn.Module):
    def __init__(self, layer: embedding.StoredEmbedding | embedding.StoredEmbeddingBag) -> None:
        super().__init__()
        self._layer = layer
        self._start()

    def _start(self) -> None:
        self.stand_in = _StandIn.of(self.weight)
        self._infer = ag.compile(self._layer, training=False, grad=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    @property
    def weight(self) -> TableParam:
        """The table, as an optimizer of `nn.optim` takes it. In `parameters()`, `stand_in` takes its place."""
        return self._layer.weight

    @property
    def table(self) -> storage.Table:
        return self._layer.table

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return self  # `to` and `half` change neither a table nor its stand-in.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The rows stay in the store, and their version stands for them."""
        destination[prefix + _VERSION] = torch.tensor(self.weight._version_number())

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
        version = state_dict.pop(prefix + _VERSION, None)
        if (matrix := state_dict.pop(f"{prefix}weight", None)) is not None:
            try:
                load(self._layer, {"weight": matrix})
            except CheckpointError as error:
                errors.append(
                    f"{prefix}weight: {error}\n"
                    "Those options are nn.load's. Here, take it out of the state dict, and use table.put(keys, rows)."
                )
        elif version is not None and version.item() != self.weight._version_number():
            errors.append(
                f"the rows of table {self.table.name!r} are not those that this state dict was made with. Use a "
                f"store.snapshot of that moment, or delete {prefix + _VERSION!r} from it to accept the present rows."
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, [], unexpected, errors)

    @torch.compiler.disable
    def _look_up(self, *indices: Any, weights: Any = None, count: bool = True) -> torch.Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting() or get_proxy_mode() is not None:
            raise RuntimeError(
                f"a trace would keep the rows of this one input, and never read table {self.table.name!r} again. "
                "Trace or export only the layers after the lookup, or use torch.compile"
            )
        if weights is None and not (self.training or torch.is_grad_enabled()):
            return torch.from_numpy(self._infer(*[_array(x) for x in indices if x is not None]))
        stand_in = _StandIn.of(self.weight)
        trains_rows = torch.is_grad_enabled() and stand_in.requires_grad
        if trains_rows and self.training:
            stand_in.check_not_forgotten()
        trains_weights = torch.is_grad_enabled() and getattr(weights, "requires_grad", False)
        g = ag.Graph(training=self.training, grad=trains_rows or trains_weights)
        operands: list[Any] = [None if x is None else g.constant(_array(x)) for x in indices]
        if weights is not None:
            values = np.asarray(_array(weights), self.weight.dtype)
            # A variable adds up the gradients of all backward passes. Its copy has that of the last one.
            operands.append(g.variable(values).clone() if trains_weights else g.constant(values))
        found = _Lookup.apply(stand_in if trains_rows else None, rows := self._layer(*operands, count=count))
        return _Weighted.apply(found, weights, rows, operands[-1]) if trains_weights else found


def _array(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


class StoredEmbedding(_Stored):
    """`torch.nn.Embedding` over a table: keys (...) give (..., table.dim). Keys are integers or strings.

    `backward` leaves the rows' gradients with `weight`, for an optimizer of `nn.optim`. In training mode unknown
    keys get rows. After `eval()`, and in a frozen table, they read as zeros, or as the row of its
    `unknown_key`. With `count=False`, as for sampled negatives, keys get no rows and do not count as seen.
    """

    def __init__(self, table: storage.Table) -> None:
        super().__init__(embedding.StoredEmbedding(table))

    def forward(self, input: Any, *, count: bool = True) -> torch.Tensor:
        return self._look_up(input, count=count)


class StoredEmbeddingBag(_Stored):
    """`torch.nn.EmbeddingBag` over a table, trained like `StoredEmbedding`. Keys without a row are left out."""

    def __init__(
        self, table: storage.Table, mode: embedding.Mode = "mean", *, include_last_offset: bool = False
    ) -> None:
        super().__init__(embedding.StoredEmbeddingBag(table, mode, include_last_offset=include_last_offset))

    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None, *, count: bool = True
    ) -> torch.Tensor:
        return self._look_up(input, offsets, weights=per_sample_weights, count=count)
