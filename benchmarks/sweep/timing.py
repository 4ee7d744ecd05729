"""Times a case in each mode.

An eager call is all that a user does for one operator: it makes a graph, brings the operands into it, and reads the
result. With backward, both sides differentiate the sum of the results, and then drop the gradients.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import ag
import nn
from benchmarks.harness import seconds_per_call
from benchmarks.sweep.cases import Step, Work

Call = Callable[[], Any]

ROUNDS, SECONDS = 5, 0.0004


class Timing(NamedTuple):
    case: str
    mode: str
    ours: float
    theirs: float
    ratio: float


def _flat(result: Any) -> list[Any]:
    return [y for each in result for y in _flat(each)] if isinstance(result, tuple | list) else [result]


def _total(results: list[Any], positions: list[int]) -> Any:
    total = results[positions[0]].sum()
    for k in positions[1:]:
        total = total + results[k].sum().to(total.dtype)
    return total


def _check(ours: list[np.ndarray], theirs: list[torch.Tensor]) -> None:
    for our, their in zip(ours, (y.detach().numpy() for y in theirs), strict=True):
        if our.dtype.kind == "f":
            scale = np.abs(their[np.isfinite(their)]).max(initial=1.0)
            np.testing.assert_allclose(our, their, rtol=1e-3, atol=1e-3 * scale)
        else:  # PyTorch orders equal elements in another way.
            assert our.shape == their.shape and np.count_nonzero(our != their) <= our.size // 100


def _forward(work: Work) -> Iterator[tuple[str, Call, Call]]:
    ours, theirs, arrays, is_random = work
    tensors, params = (
        list(map(torch.tensor, arrays)),
        [nn.Param(x) if x.dtype.kind == "f" else x for x in arrays],
    )

    def eager() -> Any:
        g = ag.Graph(grad=False)
        result = ours(*[g.wrap(x) if type(x) is nn.Param else g.constant(x) for x in params])
        return result.value if isinstance(result, ag.Node) else [y.value for y in _flat(result)]

    # A view costs PyTorch nothing until something reads it, so it has to make the dense result that we make.
    def peer() -> Any:
        result = theirs(*tensors)
        return (
            result.contiguous() if type(result) is torch.Tensor else [y.contiguous() for y in _flat(result)]
        )

    compiled = ag.compile(lambda *nodes: ours(*nodes), grad=False, training=True)
    with torch.no_grad():
        if not is_random:
            _check(_flat(eager()), _flat(peer()))
        yield "eager", eager, peer
        if _can_compile(compiled, arrays):
            yield "compiled", lambda: compiled(*arrays), peer


def _can_compile(compiled: Callable, arrays: list[np.ndarray]) -> bool:
    try:
        compiled(*arrays)
    except RuntimeError as error:
        if "depends on" not in str(error):  # Such as the size of `nonzero`, which depends on values.
            raise
        return False
    return True


def _backward(work: Work) -> Iterator[tuple[str, Call, Call]]:
    ours, theirs, arrays, _ = work
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    inputs = [nn.Param(x) if x.dtype.kind == "f" else x for x in arrays]
    if not (positions := [k for k, y in enumerate(_flat(theirs(*tensors))) if y.requires_grad]):
        return
    params = [x for x in inputs if type(x) is nn.Param] + list(getattr(ours, "parameters", tuple)())
    leaves = [x for x in tensors if x.requires_grad] + list(getattr(theirs, "parameters", tuple)())
    others = [x for x in inputs if type(x) is not nn.Param] or [np.zeros((), np.float32)]

    def loss(*nodes: ag.Node) -> ag.Node:
        g, given = nodes[0].graph, iter(nodes)
        return _total(
            _flat(ours(*[g.wrap(x) if type(x) is nn.Param else next(given) for x in inputs])), positions
        )

    def eager() -> None:
        g = ag.Graph()
        nodes = [g.wrap(x) if type(x) is nn.Param else g.constant(x) for x in inputs]
        g.backward(_total(_flat(ours(*nodes)), positions))
        for param in params:
            param.zero_grad()

    def step() -> None:
        compiled(*others)
        for param in params:
            param.zero_grad()

    def peer() -> None:
        _total(_flat(theirs(*tensors)), positions).backward()
        for leaf in leaves:
            leaf.grad = None

    compiled = ag.compile(loss)
    yield "eager with backward", eager, peer
    if _can_compile(compiled, others):
        yield "compiled with backward", step, peer


def modes(work: Work | Step) -> Iterator[tuple[str, Call, Call]]:
    """Each mode's name, our call and PyTorch's."""
    if isinstance(work, Step):
        yield "eager", *work
    else:
        yield from _forward(work)
        yield from _backward(work)


def timed(case: str, mode: str, ours: Call, theirs: Call) -> Timing:
    for side in (ours, ours, theirs):
        side()
    times = [(seconds_per_call(ours, SECONDS), seconds_per_call(theirs, SECONDS)) for _ in range(ROUNDS)]
    our, their = (statistics.median(side) for side in zip(*times, strict=True))
    return Timing(case, mode, our, their, statistics.median(their / our for our, their in times))
