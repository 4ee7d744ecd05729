"""Finds the forms in which exporters spell out norms, GELU, attention and dense layers, and makes one step of each.

A pattern is a tuple of an operator and its inputs, a name that stands for any value, a number, or a list of
alternatives. Only the last step of a match is replaced. The others then die, unless something else reads them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nn.onnx.loader.graph import Graph, Step

Match = dict[str, Any]  # The values by the pattern's names, and the steps by their operators.
Replacement = tuple[str, Sequence[str], dict[str, Any]] | None  # An operator, its inputs and its attributes.


def _mean(x: Any) -> list[Any]:
    return [("ReduceMean", x), ("ReduceMean", x, "axes")]


def _root_mean_square(x: Any) -> Any:
    return ("Sqrt", ("Add", _mean([("Pow", x, 2.0), ("Mul", x, x)]), "epsilon"))


def _gated(gate: Any) -> list[Any]:
    """`0.5 * x * (1 + gate)` in each order."""
    factors = [0.5, "x", ("Add", gate, 1.0)]
    return [("Mul", factors[k], ("Mul", factors[k - 1], factors[k - 2])) for k in range(3)]


_CENTRED = ("Sub", "x", _mean("x"))
_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBE = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH = ("Tanh", ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))
_INVERSE_ROOT = [("Reciprocal", _root_mean_square("x")), ("Div", 1.0, _root_mean_square("x"))]
_PRODUCT = ("MatMul", [("Mul", "q", "q factor"), "q"], [("Mul", "k", "k factor"), "k"])
_SCORES = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_SOFTMAX = ("Softmax", [("Add", _SCORES, "mask"), *_SCORES])
_SCALES = ("q factor", "k factor", "factor", "divisor")


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {step.outputs[0]: step for step in graph.steps}
        self.settings = graph.follow_from(
            name
            for name, x in graph.arrays.items()
            if x.dtype.kind != "f" or (x.size == 1 and not graph.looks_trained(name))
        )

    def number(self, name: str) -> float | None:
        array = self.graph.arrays.get(name)
        return None if array is None or array.ndim else array.item()

    def is_weight(self, name: str, ndim: int) -> bool:
        return (
            name in self.graph.initializers
            and name in self.graph.arrays
            and self.graph.arrays[name].ndim == ndim
        )

    def matches(self, pattern: Any, name: str, found: Match) -> Iterator[Match]:
        if isinstance(pattern, list):
            for each in pattern:
                yield from self.matches(each, name, found)
        elif isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield found | {pattern: name}
        elif isinstance(pattern, float):
            if (number := self.number(name)) is not None and math.isclose(number, pattern, rel_tol=1e-7):
                yield found
        elif (step := self.producers.get(name)) and (step.operator, len(step.inputs)) == (
            pattern[0],
            len(pattern) - 1,
        ):
            found = found | {step.operator: [*found.get(step.operator, ()), step]}
            for inputs in (step.inputs, step.inputs[::-1])[: 1 + (step.operator in ("Add", "Mul"))]:
                yield from self._match_all(pattern[1:], inputs, found)

    def _match_all(self, patterns: Sequence[Any], names: Sequence[str], found: Match) -> Iterator[Match]:
        if not patterns:
            yield found
            return
        for first in self.matches(patterns[0], names[0], found):
            yield from self._match_all(patterns[1:], names[1:], first)

    def is_over_last_axis(self, mean: Step) -> bool:
        given = self.graph.arrays.get(mean.inputs[1]) if len(mean.inputs) > 1 else mean.attributes.get("axes")
        last = self.graph.ranks.get(mean.outputs[0], 0) - 1
        return mean.attributes["keepdims"] and given is not None and list(given) in ([-1], [last])


def _norm(name: str) -> Callable[[_Matcher, Match], Replacement]:
    def replace(matcher: _Matcher, found: Match) -> Replacement:
        epsilon = matcher.number(found["epsilon"])
        if epsilon is None or epsilon < 0 or not all(map(matcher.is_over_last_axis, found["ReduceMean"])):
            return None
        return name, [found["x"]], {"axis": -1, "epsilon": epsilon}

    return replace


def _absorb(name: str) -> Callable[[_Matcher, Match], Replacement]:
    """A vector of weights becomes the next input of the step before it."""

    def replace(matcher: _Matcher, found: Match) -> Replacement:
        (step,) = found[name]
        is_alone = not any(step.outputs[1:])
        is_fit = is_alone and matcher.is_weight(found["vector"], 1)
        return (name, [*step.inputs, found["vector"]], step.attributes) if is_fit else None

    return replace


def _attention(matcher: _Matcher, found: Match) -> Replacement:
    scales, softmax = [found.get(name, "") for name in _SCALES], found["Softmax"][0]
    if any(each is not softmax for each in found["Softmax"]) or not matcher.settings >= set(scales) - {""}:
        return None
    if "zero" in found:
        zero = matcher.graph.arrays.get(found["zero"])
        if zero is None or zero.shape not in ((), (1,)) or zero.any():
            return None
    source = matcher.producers.get(found["v"])
    was_split = source is not None and source.attributes.get("perm") == [0, 2, 1, 3]
    inputs = [found["q"], found["k"], found["v"], found.get("mask", ""), *scales]
    return "attention", inputs, softmax.attributes | {"was_split": was_split, "clears_nan": "IsNaN" in found}


def _product(matcher: _Matcher, found: Match) -> Replacement:
    if not matcher.is_weight(found["w"], 2) or any(
        x.attributes.get("perm") == [0, 1] for x in found.get("Transpose", ())
    ):
        return None
    return "dense", [found["x"], found["w"]], {"is_transposed": "Transpose" not in found}


def _gemm(matcher: _Matcher, found: Match) -> Replacement:
    (step,) = found["Gemm"]
    is_plain = (step.attributes["alpha"], step.attributes["beta"], step.attributes["transA"]) == (1, 1, 0)
    if (
        is_plain
        and matcher.is_weight(found["w"], 2)
        and ("b" not in found or matcher.is_weight(found["b"], 1))
    ):
        return "dense", step.inputs, {"is_transposed": not step.attributes["transB"]}
    return None


_RULES: list[tuple[Any, Callable[[_Matcher, Match], Replacement]]] = [
    (("Div", _CENTRED, _root_mean_square(_CENTRED)), _norm("LayerNormalization")),
    ([("Div", "x", _root_mean_square("x")), ("Mul", "x", _INVERSE_ROOT)], _norm("RMSNormalization")),
    (("Mul", ("LayerNormalization", "x"), "vector"), _absorb("LayerNormalization")),
    (("Add", ("LayerNormalization", "x", "w"), "vector"), _absorb("LayerNormalization")),
    (("Mul", ("RMSNormalization", "x"), "vector"), _absorb("RMSNormalization")),
    (_gated(_ERF), lambda matcher, found: ("Gelu", [found["x"]], {"approximate": "none"})),
    (_gated(_TANH), lambda matcher, found: ("Gelu", [found["x"]], {"approximate": "tanh"})),
    (("MatMul", [("Where", ("IsNaN", _SOFTMAX), "zero", _SOFTMAX), _SOFTMAX], "v"), _attention),
    (("MatMul", "x", [("Transpose", "w"), "w"]), _product),
    ([("Gemm", "x", "w", "b"), ("Gemm", "x", "w")], _gemm),
    (("Add", ("dense", "x", "w"), "vector"), _absorb("dense")),
]


def fuse(graph: Graph) -> None:
    matcher = _Matcher(graph)
    for k, step in enumerate(graph.steps):
        output = step.outputs[0]
        found = (
            replace(matcher, x) for pattern, replace in _RULES for x in matcher.matches(pattern, output, {})
        )
        if output and (replacement := next(filter(None, found), None)):
            operator, inputs, attributes = replacement
            fused = step._replace(operator=operator, inputs=tuple(inputs), attributes=attributes)
            graph.steps[k] = matcher.producers[output] = fused
    graph.remove_dead_steps()
