"""A fully connected layer that is spread over the ranks."""

import math
import operator
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from ag import Node, Operand
from ag.backend import record_host_call
from nn import init
from nn.core.module import Module
from nn.core.param import Kind, Param
from nn.core.share import Share
from nn.distributed.communicator import communicator_of
from nn.distributed.products import Product, Server


class SplitLinear(Module):
    """An `nn.Linear` whose output rows are divided among the ranks of `comm`. All ranks must make it together.

    (..., in_features) gives (..., out_features) on every rank, for that rank's own input. Inputs and outputs travel,
    and the weights never do. It runs in a Trainer that has `comm=`, or inside `Shard.serving()`.

    A store holds it as a `Linear`: after `merge`, a model with `nn.Linear` in its place attaches to it, and the
    other way round after `split`. With the same `nn.manual_seed` on all ranks it also starts as a `Linear` would.

    Attributes:
        rows: The slice of the outputs that this rank computes. `weight` and `bias` have only those rows.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        comm: Any,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        communicator = communicator_of(comm)
        self.in_features, self.out_features = operator.index(in_features), operator.index(out_features)
        with communicator.together(f"making SplitLinear({in_features}, {out_features}, {bool(bias)})"):
            if in_features < 1 or out_features < communicator.size:
                raise ValueError(
                    f"a SplitLinear needs an input, and an output for each of the {communicator.size} ranks; "
                    f"got in_features={in_features} and out_features={out_features}"
                )
            share, bound = (
                Share(communicator.rank, communicator.size, self.out_features),
                1 / math.sqrt(in_features),
            )
            self.rows = share.own
            self.weight = _drawn(share, (in_features,), bound, dtype, "weight")
            self.bias = _drawn(share, (), bound, dtype, "bias") if bias else None
        self._server = Server(communicator, share, self.weight, self.bias)

    def forward(self, x: Operand) -> Node:
        if not isinstance(x, Node):
            raise TypeError(f"SplitLinear: expected a node, got {type(x).__name__}; use g.constant(x)")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"SplitLinear: expected the shape (..., {self.in_features}), got {x.shape}")
        if x.dtype != self.weight.dtype:
            raise TypeError(f"SplitLinear: the input is {x.dtype}, but the weight is {self.weight.dtype}")
        if self.weight is not self._server.weight or self.bias is not self._server.bias:
            raise ValueError(
                "a SplitLinear's Params cannot be replaced by others; call replace_value on them"
            )
        # The weight is no operand, since a graph would then set aside room for its gradient in every thread.
        anchor = x.graph.variable(np.empty(0, x.dtype))
        operands = [x, anchor, anchor if self.bias is None else x.graph.wrap(self.bias)]
        return record_host_call(Product(self._server), operands, (*x.shape[:-1], self.out_features), x.dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SplitLinear cannot be pickled or copied, since it has only this rank's rows")


def _drawn(share: Share, row: tuple[int, ...], bound: float, dtype: npt.DTypeLike, kind: Kind) -> Param:
    """Draws every rank's rows in turn, or ranks with the same seed would all start with the same rows."""
    for each in share.of_all_ranks():
        values = init.uniform((each.own_rows, *row), -bound, bound, dtype=dtype)
        if each == share:
            param = Param(values, kind=kind)
    param._share = share
    return param
