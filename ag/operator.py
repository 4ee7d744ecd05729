"""How an operator is defined. One definition serves eager, lazy and compiled graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.native import executor, layout
from ag.native.binding import Source, bind
from ag.node import Node
from ag.operands import Kind, coerce
from ag.parameter import Parameter
from ag.plan import Kernel, Plan, Result
from ag.spec import FLOAT64, Spec

OPERATORS: dict[str, "Operator"] = {}  # The built-in ones. A test requires a case for each.

_MOST_PLANS = 2048  # Per operator.
_SMALL_BYTES = 16384


class Operator:
    """An operator made of a planning function and two kernels.

    `operands` names the operands in order, each with its `Kind`. One named `inputs` stands for any number.

    `plan(*specs, **settings)` checks everything that the kernels rely on, raises if it is wrong, and returns a
    `Result`. An operand that it annotates as optional may be left out. That is None there,
    and a null pointer in the kernels.

    A kernel asks for its arguments by name: `out` and `d_out`, an operand `x` and its gradient `d_x`, and
    the arguments of the `Result`. `forward` fills `out`. `backward` adds to each `d_x` that is not null. It
    changes nothing else that it will read again, since it may run twice. An operand without a `d_x` has no
    gradient. Kernels are plain functions, compiled as `ag.native.specialize` describes.

    A `backward` that also asks for `unset_x` saves the clearing of `d_x`. Where that is true, `d_x` holds
    garbage, and the kernel must overwrite all of it.

    What only the values can show, such as an index out of range, `forward` reports by returning a code from 1
    to 255. `explain(*arrays, **settings)` then returns the exception.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Result],
        forward: Kernel | None = None,
        backward: Kernel | None = None,
        /,
        *,
        explain: Callable[..., Exception] | None = None,
        **operands: Kind,
    ) -> None:
        self.name, self.operands = name, operands
        self.kernels, self.explain = (forward, backward), explain
        self._plan = plan
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._register()

    def _register(self) -> None:
        OPERATORS[self.name] = self

    def __call__(self, *inputs: Any, **settings: Any) -> Node:
        """Records the operator in the graph of its inputs. Settings must be hashable."""
        # The usual case, in which nodes and Params meet as they have before, needs no checks.
        key: list[Spec | None] = []
        graph, has_params = None, False
        try:
            for x in inputs:
                if isinstance(x, Node):
                    graph = x._graph if graph is None else graph
                    key.append(x._spec)
                elif x is None:
                    key.append(None)
                else:
                    key.append(x._plan.spec)
                    has_params = True
            plan = self._plans.get((*key, *settings.values()) if settings else tuple(key))
        except (AttributeError, TypeError):
            plan = None
        if plan is None or graph is None:
            return self._call_slowly(inputs, settings)
        if has_params:
            return graph._record(plan, [graph.wrap(x) if isinstance(x, Parameter) else x for x in inputs])
        return graph._record(plan, inputs)

    def kinds(self, count: int) -> list[tuple[str, Kind]]:
        return list(self.operands.items()) * (count if "inputs" in self.operands else 1)

    def _call_slowly(self, inputs: Sequence[Any], settings: dict[str, Any]) -> Node:
        graph, nodes = coerce(self.name, inputs, self.kinds(len(inputs)))
        for x, (name, _) in zip(nodes, self.kinds(len(nodes)), strict=True):
            if x is None and "None" not in str(self._plan.__annotations__.get(name)):
                raise TypeError(f"{self.name}: {name} must be given, and is None")
        specs = [None if x is None else x._spec for x in nodes]
        key = (*specs, *settings.values())
        try:
            plan = self._plans.get(key)
            if plan is None:
                plan = KernelPlan(self, self._plan(*specs, **settings), specs, settings)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            kind = next((k for k in (TypeError, IndexError) if isinstance(error, k)), ValueError)
            raise kind(f"{self.name}: {error}") from None
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return graph._record(plan, nodes)


class KernelPlan(Plan):
    def __init__(
        self, operator: Operator, result: Result, specs: list[Spec | None], settings: dict[str, Any]
    ) -> None:
        forward, self._backward = result.kernels or operator.kernels
        names = [name for name, _ in operator.kinds(len(specs))]
        wanted = _parameters(self._backward) if self._backward and result.spec.dtype.kind == "f" else ()
        differentiable = 0
        for k, (name, given) in enumerate(zip(names, specs, strict=True)):
            if given and given.dtype.kind == "f" and (name if name == "inputs" else f"d_{name}") in wanted:
                differentiable |= 1 << min(k, layout.LAST_BIT)
        super().__init__(operator.name, layout.KERNEL, result, len(specs), differentiable)
        self.operator, self.settings = operator, settings
        self.separates = differentiable.bit_count() > 1 and "inputs" not in names
        present = [given for given in specs if given]
        small = self.room + sum(given.nbytes for given in present) <= _SMALL_BYTES
        self.run = (executor.run_small_row if small else executor.run_large_row).call
        self._real = next(
            (given.dtype for given in (result.spec, *present) if given.dtype.kind == "f"), FLOAT64
        )

        for name, source in self.sources.items():
            if source.kind == "float":
                self.sources[name] = source._replace(dtype=self._real.name)
        for k, (name, given) in enumerate([("out", result.spec), *zip(names, specs, strict=True)], -1):
            dtype = given.dtype if given else operator.operands[name].absent(self._real)
            if dtype.kind == "b":  # Numba cannot write through a pointer to booleans: kernels see 0 or 1.
                dtype = np.dtype(np.uint8)
            self.sources[name] = (
                Source("inputs", 0, dtype.name) if name == "inputs" else Source("value", k, dtype.name)
            )
            self.sources[f"d_{name}"] = Source("grad", k, dtype.name)
            if f"unset_{name}" in wanted:
                self.sources[f"unset_{name}"] = Source("unset", k)
                self.words[layout.SETS] |= 1 << k
        self.forward = self._compile(forward)

    def backward(self) -> int:
        address = self.words[layout.BACKWARD] = self._compile(self._backward)
        return address

    def error(self, status: int, inputs: list[np.ndarray | None]) -> Exception:
        assert self.operator.explain, f"{self.name} returned {status} and cannot explain it"
        error = self.operator.explain(*inputs, **self.settings)
        return type(error)(f"{self.name}: {error}")

    def _compile(self, kernel: Any) -> int:
        return _bind(kernel, tuple(self.sources[name] for name in _parameters(kernel)), self._real)


_bind = functools.cache(bind)


def _parameters(kernel: Any) -> tuple[str, ...]:
    return kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
