"""The forward and backward pass of a split layer, as questions to all ranks.

A rank that serves a forward pass keeps its input, and gets its own columns of the output's gradient later. So it can
compute the gradient of its weights without another message.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

import ag
from ag.backend import HostCall, Pending
from nn.core.param import Param
from nn.core.share import Share
from nn.core.tree import Entry
from nn.distributed import exchange
from nn.distributed.communicator import Communicator

_FORWARD, _BACKWARD, _BACKWARD_TO_INPUT = range(3)
_NOT_TRAINING = -1  # In place of a batch's number.


class Server:
    """This rank's share of one layer. One thread at a time serves."""

    def __init__(self, communicator: Communicator, share: Share, weight: Param, bias: Param | None) -> None:
        self.communicator, self.weight, self.bias = communicator, weight, bias
        self.number = communicator.add_server(self._serve)
        self.columns = [each.own for each in share.of_all_ranks()]
        # A call is identified by its batch's number and a number from this counter.
        self.calls = itertools.count()
        self._inputs: dict[tuple[int, int], np.ndarray] = {}
        # For each backward call of this round: its batch's number, its input, and its output's gradient.
        self._terms: list[tuple[int, np.ndarray, np.ndarray]] = []

    def _serve(self, question: tuple[int, int, int, np.ndarray]) -> np.ndarray | None:
        (action, batch, call, values), g = question, ag.Graph(grad=False)
        if action == _FORWARD:
            x = values.reshape(-1, self.weight.shape[1])
            if batch != _NOT_TRAINING:
                self._inputs[batch, call] = x
            return ag.linear(g.constant(x), self.weight, self.bias).value
        d_out = values.reshape(-1, self.weight.shape[0])
        if batch != _NOT_TRAINING:
            self._terms.append((batch, self._inputs[batch, call], d_out))
        return (g.constant(d_out) @ self.weight).value if action == _BACKWARD_TO_INPUT else None

    def deliver(self, batches: Collection[int], trained: Collection[Entry]) -> None:
        """After a round: adds the gradients from these batches, in their order, to those Params that are trained."""
        terms = sorted((term for term in self._terms if term[0] in batches), key=lambda term: term[0])
        self.forget()
        if not terms:
            return
        g = ag.Graph(grad=False)
        d_out = g.constant(np.concatenate([d_out for _, _, d_out in terms]))
        if self.weight.requires_grad and self.weight in trained:
            self.weight.accumulate_grad((d_out.T @ np.concatenate([x for _, x, _ in terms])).value)
        if self.bias is not None and self.bias in trained:
            self.bias.accumulate_grad(d_out.sum(0).value)

    def forget(self) -> None:
        self._inputs, self._terms = {}, []


def servers_of(communicator: Communicator) -> list[Server]:
    owners = (getattr(method(), "__self__", None) for method in communicator.servers)
    return [owner for owner in owners if isinstance(owner, Server)]


class _Question:
    """It is never joined with others, so that its answers do not depend on what other threads ask."""

    def __init__(self, server: Server, head: tuple[int, int, int], values: list[np.ndarray]) -> None:
        self.server, self._head, self._values = server.number, head, values
        self.answers: list[Any] = []

    def to(self, rank: int) -> tuple[Any, ...]:
        return *self._head, self._values[rank]


class Product(HostCall):
    """Its first operand is the input. The others only make a graph run its backward pass."""

    name, differentiable = "split_linear", (0, 1, 2)

    def __init__(self, server: Server) -> None:
        self._server, self.trainable = server, server.weight

    def _exchange(self) -> exchange.Exchange:
        return exchange.current(self._server.communicator, "a SplitLinear")

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> tuple[int, int]:
        server, ranks = self._server, self._exchange()
        call = _NOT_TRAINING if ranks.batch is None else ranks.batch, next(server.calls)
        ranks.ask(question := _Question(server, (_FORWARD, *call), [inputs[0]] * len(server.columns)))
        for columns, answer in zip(server.columns, question.answers, strict=True):
            part = out[..., columns]
            part[...] = answer.reshape(part.shape)
        return call

    def backward(self, saved: tuple[int, int], d_out: np.ndarray, d_inputs: list[Any]) -> None:
        server, d_x = self._server, d_inputs[0]
        params = [param for param in (server.weight, server.bias) if param is not None]
        if saved[0] == _NOT_TRAINING and any(param.requires_grad for param in params):
            raise RuntimeError(
                "only a Trainer with comm= can give a SplitLinear's weights their gradient. "
                "For the gradient of its input alone, freeze the layer"
            )
        head = _BACKWARD if d_x is None else _BACKWARD_TO_INPUT, *saved
        self._exchange().ask(question := _Question(server, head, [d_out[..., own] for own in server.columns]))
        with np.errstate(all="ignore"):  # The step reports what is not finite.
            if d_x is not None:
                for answer in question.answers:
                    d_x += answer.reshape(d_x.shape)
