"""Users' own operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.core.elementwise import Elementwise
from ag.core.host_calls import record_host_call
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.vjp import no_rule
from ag.guards.kernels import KernelGuard
from ag.guards.observer import unwatched
from ag.native import reads
from ag.native.jit.numba_internals import CompileError
from ag.native.jit.specialize import calls_users_code, frozen
from ag.runtime.arrays import as_array
from ag.runtime.host import HostCall, Pending
from ag.runtime.spec import STRING


def _guarded(function: Callable[..., float]) -> Callable[..., float]:
    """A kernel cannot raise, so an element on which `function` raises becomes NaN."""

    try:
        function = frozen(function)
    except RecursionError:
        raise TypeError(f"{function.__name__} is recursive, which a kernel cannot be; write a loop") from None

    @calls_users_code
    def guarded(*operands: float) -> float:
        try:
            return function(*operands)
        except Exception:
            return np.nan

    vars(guarded)["__wrapped__"] = function  # `ag.grad` traces this, so that it sees an error and not a NaN.
    return guarded


def _with_arity(function: Callable[..., float], arity: int) -> Callable[..., float]:
    forms = (lambda x: function(x), lambda x, y: function(x, y), lambda x, y, z: function(x, y, z))
    return forms[arity - 1]


def _chained(derivative: Callable[..., float]) -> Callable[..., float]:
    return lambda g, out, *operands: g * derivative(*operands)


def elementwise_operator(
    function: Callable[..., float], *derivatives: Callable[..., float] | None, name: str | None = None
) -> Callable[..., Node]:
    """Makes an operator of a scalar function and its derivative, which runs at native speed without the GIL.

        cube = ag.elementwise_operator(lambda x: x * x * x, lambda x: 3.0 * x * x)

    A function of two or three operands has one derivative for each, or None, and its operands broadcast. Numba
    compiles them all, with the plain functions that they call. They are compiled again when a global that they read has
    changed. Float literals take the operands' type. An element on which one of them raises becomes NaN.

    `ag.grad` finds higher derivatives by itself, if the given ones are made of arithmetic, branches and the usual
    functions of `math` or NumPy.
    """
    label = name or getattr(function, "__name__", "elementwise").strip("<>")
    if not 1 <= len(derivatives) <= 3 or not all(f is None or callable(f) for f in (function, *derivatives)):
        raise TypeError(
            f"{label}: expected a function, and a derivative for each of its one to three operands"
        )
    guard = KernelGuard(label, function, *filter(None, derivatives))

    @functools.lru_cache(1)
    def build(version: int) -> Elementwise:
        gradients = [derivative and _chained(_guarded(derivative)) for derivative in derivatives]
        return Elementwise(
            label, _with_arity(_guarded(function), len(derivatives)), *gradients, registered=False
        )

    build(guard.version())

    def apply(*operands: Operand) -> Node:
        if len(operands) != len(derivatives):
            raise TypeError(f"{label} takes {len(derivatives)} operands, got {len(operands)}")
        reads.report(guard.version)
        try:
            node = build(guard.version())(*operands)
            recorder = node._recorder
            plan = recorder.tape.plans[node.id]
            # Both are loaded now, so that a mistake in the user's code is reported with the operator.
            needs_backward = recorder.keeps and any(derivatives)
            if not plan.forward or (needs_backward and not plan.native.backward):
                with unwatched():
                    plan.load_forward()
                    if needs_backward:
                        plan.load_backward()
        except CompileError as error:
            raise TypeError(
                f"{label}: Numba cannot compile it; ag.numpy_operator takes any code. {error}"
            ) from None
        return node

    apply.__name__ = label
    return apply


class _NumPyCall(HostCall):
    def __init__(
        self,
        name: str,
        arity: int,
        forward: Any,
        backward: Callable[..., Any] | None,
        grad: Callable[..., Any] | None,
    ) -> None:
        self.name, self._forward, self._backward, self._grad = name, forward, backward, grad
        self.differentiable = range(arity) if backward else ()
        self.first: np.ndarray | None = None  # A result that was computed to learn its shape.

    def compute(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        # Copies, since a compiled function reuses its buffers and the user's code may keep what it is given.
        arrays = [x.copy() for x in inputs]
        floats = next((x.dtype for x in arrays if x.dtype.kind == "f"), None)
        returned = self._forward(*arrays)
        if isinstance(returned, tuple | Node) or returned is None:
            raise TypeError(f"{self.name}: forward must return one array, got {type(returned).__name__}")
        result = as_array(returned)
        if result.dtype == STRING:
            raise TypeError(f"{self.name}: forward must return numbers, got strings")
        return as_array(returned, floats).astype(floats) if floats and result.dtype.kind == "f" else result

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> Any:
        result, self.first = self.compute(inputs) if self.first is None else self.first, None
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise ValueError(
                f"{self.name}: forward returned {result.dtype}{list(result.shape)}, but was recorded as returning "
                f"{out.dtype}{list(out.shape)}. Outside eager graphs the result's shape must follow from the operands'"
            )
        out[...] = result
        return out, inputs

    def backward(self, saved: Any, d_out: np.ndarray, d_inputs: list[Any]) -> None:
        assert self._backward
        out, inputs = saved
        returned = self._backward(d_out.copy(), out.copy(), *(x.copy() for x in inputs))
        gradients = returned if isinstance(returned, tuple | list) else (returned,)
        if len(gradients) != len(inputs):
            raise ValueError(
                f"{self.name}: backward must return {len(inputs)} gradients, got {len(gradients)}"
            )
        for k, (total, gradient) in enumerate(zip(d_inputs, gradients, strict=True)):
            if total is not None and gradient is not None:
                if np.shape(gradient) != total.shape:
                    raise ValueError(
                        f"{self.name}: operand {k} has shape {total.shape}, its gradient {np.shape(gradient)}"
                    )
                total += gradient

    def vjp(self, wanted: Sequence[int], g: Node, out: Node, /, *operands: Node) -> list[Node | None]:
        if self._grad is None:
            raise no_rule(self.name, "ag.numpy_operator takes one as grad=")
        returned = self._grad(g, out, *operands)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) != len(operands):
            raise ValueError(f"{self.name}: grad must return {len(operands)} gradients, got {len(gradients)}")
        for k, (x, gradient) in enumerate(zip(operands, gradients, strict=True)):
            if gradient is not None:
                g._recorder.check(gradient, f"{self.name}: grad")
                if gradient.shape != x.shape:
                    raise ValueError(
                        f"{self.name}: operand {k} has shape {x.shape}, its gradient {gradient.shape}"
                    )
                gradients[k] = gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)
        return [gradients[k] for k in wanted]


def numpy_operator(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    grad: Callable[..., Any] | None = None,
) -> Callable[..., Node]:
    """Makes an operator of NumPy functions. It works in every kind of graph, and holds the GIL while it runs.

    `forward(*arrays, **settings)` returns one array; floats take the operands' float type.
    `backward(grad, result, *arrays, **settings)` returns a gradient for each operand, or None in its place.
    Keywords given to the operator are passed on as settings. For `ag.grad` it also needs `grad`, which does what
    `backward` does, with operators on nodes.

    A lazy or compiled graph calls `forward` once more while it records, to learn the shape of the result.
    """
    label = name or getattr(forward, "__name__", "numpy").strip("<>")
    if not callable(forward) or not (backward is None or callable(backward)):
        raise TypeError(f"{label}: forward and backward must be functions")
    if grad is not None and not (callable(grad) and backward):
        raise TypeError(f"{label}: grad must be a function, and comes with backward")

    def apply(*operands: Operand, **settings: Any) -> Node:
        nodes = as_nodes(label, *operands)
        recorder = nodes[0]._recorder
        bound = [f if f is None else functools.partial(f, **settings) for f in (forward, backward, grad)]
        call = _NumPyCall(label, len(nodes), *bound)
        with unwatched():
            result = recorder.result_of(call, nodes, call.compute)
        if not recorder.lazy:
            call.first = result
        return record_host_call(call, nodes, result.shape, result.dtype)

    apply.__name__ = label
    return apply
