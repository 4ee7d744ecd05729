"""The intermediate representation (IR): a traced function as immutable values, without addresses."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ag.runtime import layout
from ag.runtime.layout import ABSENT
from ag.runtime.plan import Plan
from ag.runtime.trainable import Trainable
from ag.symbolic.numbers import substituted
from ag.symbolic.scope import Variables


class Argument(NamedTuple):
    """The source of a value that each call supplies: one of the function's arguments, or `RANDOM_KEY`."""

    position: int


RANDOM_KEY = Argument(-1)


class Computed(NamedTuple):
    """The source of a constant that depends on symbolic sizes, such as a mask: `function(*arguments)` gives it."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]

    def at(self, variables: Variables) -> np.ndarray:
        return self.function(*substituted(self.arguments, variables))


class Varying(NamedTuple):
    """The source of a constant that changes between traces, such as an annealed weight. A call brings them in order."""

    number: int


class Alias(NamedTuple):
    """The source of a value that lies within its input, so many bytes from the start. Only its backward kernel runs."""

    offset: int


class Value(NamedTuple):
    """`plan` has the operator, its settings and the result's spec. `inputs` number earlier values, or are ABSENT.

    The `source` of a leaf is an array, an `Argument`, a `Computed`, a `Varying` or a Param. A row that Python
    computes has its `HostCall` there, and a lookup its `Lookup`.
    """

    plan: Plan
    inputs: tuple[int, ...] = ()
    source: Any = None

    @property
    def trainable(self) -> Trainable | None:
        """The Param that it or its host call reads, or the table or matrix that it looks up in."""
        if self.plan.kind in (layout.LOOKUP, layout.HOST):
            return self.source.trainable
        return self.source if self.plan.kind == layout.PARAM else None


class IR(NamedTuple):
    """Values in the order in which they are computed. Gradients flow from the first result into `trained`."""

    values: tuple[Value, ...]
    results: tuple[int, ...]
    trained: frozenset[Trainable]

    def without(self, dropped: Collection[int], substitutes: Mapping[int, int]) -> "IR":
        """Removes some values, and numbers the others anew. `substitutes` says what serves for one that is used."""
        if not dropped:
            return self
        numbers, values = {ABSENT: ABSENT}, list[Value]()
        for i, value in enumerate(self.values):
            if i not in dropped:
                numbers[i] = len(values)
                values.append(Value(value.plan, tuple([numbers[j] for j in value.inputs]), value.source))
            elif i in substitutes:
                numbers[i] = numbers[substitutes[i]]
        return IR(tuple(values), tuple(numbers[i] for i in self.results), self.trained)

    def readers(self) -> Counter[int]:
        """How often each value is an input or a result."""
        return Counter([*self.results, *(j for value in self.values for j in value.inputs)])

    def with_gradient(self) -> set[int]:
        """The values that lie on a path of gradients from the first result to something that is trained."""
        if not self.trained:
            return set()
        sources: dict[int, list[int]] = {}  # For each value that leads to one: its inputs that do.
        for i, value in enumerate(self.values):
            inputs = [
                j for k, j in enumerate(value.inputs) if j in sources and value.plan.carries_gradient(k)
            ]
            if inputs or value.trainable in self.trained:
                sources[i] = inputs
        reached = {self.results[0]} & sources.keys()
        for i in reversed(sources):
            if i in reached:
                reached.update(sources[i])
        return reached

    def __str__(self) -> str:
        with_gradient = self.with_gradient()
        texts = [f"%{i} = {_describe(value)}" for i, value in enumerate(self.values)]
        width = max(map(len, texts))
        lines = [
            f"{text:<{width}}  {value.plan.spec}{', gradient' if i in with_gradient else ''}"
            for i, (text, value) in enumerate(zip(texts, self.values, strict=True))
        ]
        return "\n".join([*lines, f"return {', '.join(f'%{i}' for i in self.results)}"])


def _describe(value: Value) -> str:
    plan, source = value.plan, value.source
    if isinstance(source, Argument):
        return "random key" if source == RANDOM_KEY else f"argument {source.position}"
    if isinstance(source, Computed):
        return "constant computed from sizes"
    if isinstance(source, Varying):
        return f"varying constant {source.number}"
    if plan.kind == layout.PARAM:
        return f"param {source.name!r}" if source.name else "param"
    if plan.kind in (layout.CONSTANT, layout.VARIABLE):
        return f"constant {source.item()!r}" if source.size == 1 else "constant"
    inputs = ["None" if j == ABSENT else f"%{j}" for j in value.inputs]
    arguments = ", ".join([*inputs, *(f"{name}={x}" for name, x in plan.settings.items())])
    return f"{plan.name}({arguments}){' as an alias' if isinstance(source, Alias) else ''}"
