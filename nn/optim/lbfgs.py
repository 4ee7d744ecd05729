"""L-BFGS. It evaluates the loss several times in a step, on all Params as one vector, so it is no update rule."""

import copy
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ag.backend import critical, explain_in_class
from nn.core.param import Param
from nn.optim.line_search import Point, strong_wolfe
from nn.optim.optimizer import Params, entries_of, sources_of

Loss = TypeVar("Loss")

_LEAST_CURVATURE = 1e-10
_NARROWEST = 1e-9  # The line search ends when its two ends differ by less in every value.
_NOT_FINITE = "LBFGS: the loss or a gradient is not finite, so the step changed nothing"


class _Memory(NamedTuple):
    """What the iterations so far have shown of the curvature."""

    # Each has a move, the gradient's change, and their product.
    pairs: tuple[tuple[np.ndarray, np.ndarray, float], ...] = ()
    move: np.ndarray | None = None  # The last one, and the gradient where it began.
    gradient: np.ndarray | None = None

    def having_reached(self, gradient: np.ndarray, most: int) -> "_Memory":
        if self.move is None:
            return self
        change = gradient - self.gradient
        if not (curvature := float(change @ self.move)) > _LEAST_CURVATURE:
            return self
        return self._replace(pairs=(*self.pairs, (self.move, change, curvature))[-most:])

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """Minus the gradient times the estimated inverse Hessian: algorithm 7.4 of Nocedal and Wright, 2006."""
        direction, weights = -gradient, []
        for move, change, curvature in reversed(self.pairs):
            weights.append(float(move @ direction) / curvature)
            direction -= weights[-1] * change
        for _, change, curvature in self.pairs[-1:]:
            direction *= curvature / float(change @ change)
        for move, change, curvature in self.pairs:
            direction += (weights.pop() - float(change @ direction) / curvature) * move
        return direction


class _Objective:
    """A closure as a function of one vector."""

    def __init__(self, closure: Callable[[], Any], params: list[Param]) -> None:
        self._closure, self._params, self.evaluations = closure, params, 0
        self.origin = np.concatenate([param.value.ravel() for param in params])

    def move_to(self, position: np.ndarray) -> None:
        start = 0
        with critical:
            for param in self._params:
                value = position[start : start + param.numel()].reshape(param.shape)
                param.update(lambda _, value=value: value)  # type: ignore[misc]
                start += param.numel()

    def clear_gradients(self) -> None:
        for param in self._params:
            param.zero_grad()

    def evaluate(self) -> tuple[Any, float, np.ndarray]:
        """What the closure returns, that as a number, and the gradient. The number is +inf unless both are finite."""
        self.clear_gradients()
        returned = self._closure()
        self.evaluations += 1
        try:
            loss = float(returned.item() if hasattr(returned, "item") else returned)
        except (TypeError, ValueError):
            raise TypeError(
                f"LBFGS: the closure must return the loss, one number; got {returned!r}"
            ) from None
        if not any(param.has_grad for param in self._params):
            raise RuntimeError(
                "LBFGS: the closure gave no Param a gradient. It must call a compiled function, or g.backward(loss)"
            )
        parts = [np.zeros(p.shape, p.dtype) if (found := p.grad) is None else found for p in self._params]
        gradient = np.concatenate([part.ravel() for part in parts])
        return returned, loss if math.isfinite(loss) and np.isfinite(gradient).all() else math.inf, gradient

    def along(self, position: np.ndarray, direction: np.ndarray) -> Callable[[float], Point]:
        def evaluate(length: float) -> Point:
            self.move_to(position + length * direction)
            _, loss, gradient = self.evaluate()
            return Point(length, loss, float(gradient @ direction) if loss < math.inf else math.nan, gradient)

        return evaluate


class LBFGS:
    """A quasi-Newton method for a smooth loss on a fixed batch (Liu and Nocedal, 1989), with PyTorch's numerics.

    It takes Params in memory. One thread at a time may use it, and a Trainer cannot.

    Args:
        params: Modules, Params or a list of both. Freezing or replacing one starts the history anew.
        lr: The length of a move, or the first that the line search tries.
        max_iter: The most iterations in one step.
        max_eval: The calls of the closure after which a step ends. By default `1.25 * max_iter`.
        tolerance_grad: A step ends when no element of the gradient is larger.
        tolerance_change: A step ends when the loss, or every value, changes by less.
        history_size: How many moves it remembers. Each takes twice the memory of the Params.
        line_search_fn: None, or "strong_wolfe", which also backs away from where the loss is not finite.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
    ) -> None:
        self._sources = sources_of(params)
        self.lr, self.max_iter, self.max_eval = lr, max_iter, max_eval
        self.tolerance_grad, self.tolerance_change = tolerance_grad, tolerance_change
        self.history_size, self.line_search_fn = history_size, line_search_fn
        self._check_settings()
        if not self.parameters():
            raise ValueError("LBFGS was given no Params")
        self.steps, self._memory, self._remembered = 0, _Memory(), self._trained()

    def parameters(self) -> list[Param]:
        """The Params that it steps."""
        entries = entries_of(self._sources)
        params = [entry for entry in entries if isinstance(entry, Param)]
        if len(params) < len(entries):
            raise TypeError("LBFGS cannot train a stored table. Give it only the Params in memory")
        return params

    def zero_grad(self) -> None:
        """Discards the gradients. `step` does so before each call of the closure, and when it ends."""
        for param in self.parameters():
            param.zero_grad()

    def step(self, closure: Callable[[], Loss]) -> Loss:
        """Takes up to `max_iter` iterations, and returns what the closure gave before the first.

        `closure()` computes the gradients and returns the loss, as `lambda: compiled(x, y)` does. If it raises, the
        step is undone. So is one that ends where the loss or a gradient is not finite, with a FloatingPointError.
        """
        if not callable(closure):
            raise TypeError(
                f"LBFGS: step takes a function that returns the loss, got {type(closure).__name__}"
            )
        self._check_settings()
        if not (params := self._trained()):
            return closure()
        objective, done = _Objective(closure, params), False
        try:
            returned, memory = self._minimize(objective, self._memory_of(params))
            with critical:
                self.steps, self._memory, self._remembered, done = self.steps + 1, memory, params, True
            return returned
        finally:
            with critical:
                objective.clear_gradients()
                if not done:
                    objective.move_to(objective.origin)

    def state_dict(self) -> dict[str, Any]:
        """The count of steps, and a copy of the history. Settings are not in it."""
        return {"steps": self.steps, **copy.deepcopy(self._memory_of(self._trained()))._asdict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, for the same Params in the same order."""
        if set(state_dict) != {"steps", *_Memory._fields}:
            raise ValueError(f"expected what LBFGS.state_dict() gives, got the keys {list(state_dict)}")
        memory = _Memory(*(copy.deepcopy(state_dict[name]) for name in _Memory._fields))
        params = self._trained()
        size = sum(param.numel() for param in params)
        if memory.move is not None and np.shape(memory.move) != (size,):
            raise ValueError(
                f"the state is for {np.size(memory.move)} values, but the optimizer trains {size}"
            )
        self.steps, self._memory, self._remembered = operator.index(state_dict["steps"]), memory, params

    def __repr__(self) -> str:
        return f"LBFGS({len(self.parameters())} Params, lr={self.lr}, line_search_fn={self.line_search_fn!r})"

    def _check_settings(self) -> None:
        if self.line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(
                f"LBFGS: line_search_fn must be 'strong_wolfe' or None, got {self.line_search_fn!r}"
            )
        for name in ("lr", "tolerance_grad", "tolerance_change"):
            if not (isinstance(value := getattr(self, name), numbers.Real) and 0 <= float(value) < math.inf):
                raise ValueError(f"LBFGS: {name} must be a number that is not negative, got {value!r}")
        for name in ("max_iter", "history_size", *([] if self.max_eval is None else ["max_eval"])):
            if not (isinstance(value := getattr(self, name), numbers.Integral) and int(value) >= 1):
                raise ValueError(f"LBFGS: {name} must be an integer of at least 1, got {value!r}")

    def _trained(self) -> list[Param]:
        return [param for param in self.parameters() if param.requires_grad and param.numel()]

    def _memory_of(self, params: list[Param]) -> _Memory:
        return self._memory if list(map(id, params)) == list(map(id, self._remembered)) else _Memory()

    def _minimize(self, objective: _Objective, memory: _Memory) -> tuple[Any, _Memory]:
        position, (returned, loss, gradient) = objective.origin, objective.evaluate()
        budget = self.max_iter * 5 // 4 if self.max_eval is None else self.max_eval
        if loss == math.inf:
            raise FloatingPointError(_NOT_FINITE)
        for iteration in range(1, self.max_iter + 1):
            if np.abs(gradient).max() <= self.tolerance_grad:
                break
            length = float(self.lr)
            if memory.move is None:  # Nothing is known of the scale yet.
                length *= min(1.0, 1.0 / float(np.abs(gradient).sum()))
            memory = memory.having_reached(gradient, self.history_size)
            direction = memory.direction(gradient)
            start = Point(0.0, loss, float(gradient @ direction), gradient)
            evaluate = objective.along(position, direction)
            if start.slope > -self.tolerance_change:
                return returned, _Memory(memory.pairs, length * direction, gradient)
            if self.line_search_fn:
                resolution = _NARROWEST / float(np.abs(direction).max())
                end = strong_wolfe(evaluate, start, length, budget - objective.evaluations, resolution)
            else:  # The next step begins with an evaluation, so the last iteration needs none.
                end = evaluate(length) if iteration < self.max_iter else start._replace(length=length)
            move = end.length * direction
            position, memory = position + move, _Memory(memory.pairs, move, gradient)
            if end.loss == math.inf or (np.isfinite(position) != np.isfinite(objective.origin)).any():
                raise FloatingPointError(f"{_NOT_FINITE}. Lower lr, or pass line_search_fn='strong_wolfe'")
            objective.move_to(position)
            stalls = (
                np.abs(move).max() <= self.tolerance_change or abs(end.loss - loss) < self.tolerance_change
            )
            if stalls or objective.evaluations >= budget:
                break
            loss, gradient = end.loss, end.gradient
        return returned, memory


explain_in_class(LBFGS, {"param_groups": "settings are attributes, such as optimizer.lr"})
