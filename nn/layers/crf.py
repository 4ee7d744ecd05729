"""The conditional random field."""

from typing import Literal

import numpy as np
import numpy.typing as npt

from ag import Node, Operand
from ag.backend import as_nodes, crf_log_likelihood, viterbi
from nn import init
from nn.core.module import Module
from nn.core.param import Param


class CRF(Module):
    """A linear-chain conditional random field over a sequence's tags y (Lafferty et al., 2001).

        score(y) = start_transitions[y[0]] + sum_t emissions[t, y[t]]
                   + sum_t transitions[y[t - 1], y[t]] + end_transitions[y[-1]]
        p(y) = softmax of the scores of all tag sequences

    Emissions are (steps, batch, num_tags) and tags (steps, batch); `batch_first` swaps the first two axes,
    and the batch axis is optional. `lengths` (batch,) gives each sequence's steps, and the rest is not read.
    A score of -inf forbids a tag or a transition.
    """

    def __init__(
        self, num_tags: int, batch_first: bool = False, *, dtype: npt.DTypeLike = np.float32
    ) -> None:
        if not isinstance(num_tags, int | np.integer) or num_tags < 1:
            raise ValueError(f"CRF: num_tags must be a whole number from 1, got {num_tags!r}")
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions, self.end_transitions, self.transitions = (
            Param(init.uniform(shape, -0.1, 0.1, dtype=dtype), kind="weight")
            for shape in (num_tags, num_tags, (num_tags, num_tags))
        )

    def forward(
        self,
        emissions: Operand,
        tags: Operand,
        *,
        lengths: Operand | None = None,
        reduction: Literal["sum", "mean", "none"] = "sum",
    ) -> Node:
        """The tags' log-likelihood, reduced over the sequences. The loss to train on is its negative."""
        if reduction not in ("sum", "mean", "none"):
            raise ValueError(f"CRF: reduction must be 'sum', 'mean' or 'none', got {reduction!r}")
        emissions, tags = as_nodes("CRF", emissions, tags)
        operands, lengths = self._operands(emissions, lengths)
        if tags.shape != emissions.shape[:-1]:
            raise ValueError(
                f"CRF: emissions of shape {emissions.shape} need tags of shape {emissions.shape[:-1]}, "
                f"got {tags.shape}"
            )
        each = crf_log_likelihood(*operands, self._time_first(tags, emissions.ndim == 3), lengths)
        if reduction == "none" and emissions.ndim == 3:
            return each
        return each.mean() if reduction == "mean" else each.sum()

    def decode(self, emissions: Operand, *, lengths: Operand | None = None) -> Node:
        """The likeliest tags, by Viterbi's algorithm, with -100 beyond each sequence's length."""
        (emissions,) = as_nodes("CRF", emissions)
        operands, lengths = self._operands(emissions, lengths)
        tags = viterbi(*operands, lengths)
        return self._time_first(tags, True) if emissions.ndim == 3 else tags[:, 0]

    def _operands(
        self, x: Node, lengths: Operand | None
    ) -> tuple[tuple[Node, Param, Param, Param], Operand | None]:
        if x.ndim not in (2, 3) or x.shape[-1] != self.num_tags:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"CRF: emissions must have shape ({axes}, {self.num_tags}) "
                f"or (steps, {self.num_tags}), got {x.shape}"
            )
        if x.ndim == 2 and lengths is not None:
            lengths = as_nodes("CRF", x, lengths)[1].flatten()
        scores = self.transitions, self.start_transitions, self.end_transitions
        return (self._time_first(x, x.ndim == 3), *scores), lengths

    def _time_first(self, x: Node, batched: bool) -> Node:
        if not batched:
            return x[:, None]
        return x.transpose(0, 1) if self.batch_first else x
