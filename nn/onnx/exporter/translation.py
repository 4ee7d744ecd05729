"""Turns each value of a trace into ONNX's nodes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ag.backend import IR, OPERATORS, Argument, Computed, Value
from nn.core.param import Param
from nn.onnx.exporter.builder import Tensor, UnsupportedError, op
from nn.onnx.exporter.rules import RULES
from nn.onnx.exporter.rules.constants import computed
from nn.onnx.exporter.tables import rows_of, weight_of

_ABSENT = -1


def _live(ir: IR) -> list[int]:
    """The values that the results and the checks need, in order."""
    live = {*ir.results, *(i for i, value in enumerate(ir.values) if _name_of(value) == "check")}
    for i in reversed(range(len(ir.values))):
        if i in live:
            live.update(ir.values[i].inputs)
    return sorted(live - {_ABSENT})


def _name_of(value: Value) -> str | None:
    """In the registry. A user's operator may have the name of one of ours, and is not there."""
    operator = getattr(value.plan, "operator", None)
    return operator.name if operator and OPERATORS.get(operator.name) == operator else None


def check_operators(ir: IR) -> None:
    """One error lists all that have no rule. What Python computes counts even if it only has an effect."""
    live = set(_live(ir))
    values = [
        x for i, x in enumerate(ir.values) if x.inputs and (i in live or not hasattr(x.plan, "operator"))
    ]
    if names := {_name_of(x) or x.plan.name for x in values if _name_of(x) not in RULES}:
        raise UnsupportedError(f"the operator{'s' * (len(names) > 1)} {', '.join(map(repr, sorted(names)))}")


def translate(
    ir: IR, inputs: Sequence[Tensor], paths: Mapping[Any, str], rows_as_inputs: bool
) -> list[Tensor]:
    """Gives the results. `paths` has the names of Params and tables."""
    tensors: dict[int, Any] = {_ABSENT: None}
    for i in _live(ir):
        plan, operands, source = value = ir.values[i]
        if operands:
            rows = rows_of(source, paths, rows_as_inputs) if source is not None else None
            result = _apply(value, [tensors[j] for j in operands], rows)
        elif isinstance(source, Argument):
            # A negative position is the random key, which goes unused, since random draws are refused.
            result = inputs[source.position] if source.position >= 0 else op.tensor(0)
        elif isinstance(source, Param):
            result = weight_of(source, paths)
        elif isinstance(source, Computed):
            result = computed(source)
        else:
            result = op.tensor(np.asarray(source))
        tensors[i] = result and Tensor(result.name, plan.spec.dtype, plan.spec.shape)
    return [tensors[i] for i in ir.results]


def _apply(value: Value, operands: list[Tensor | None], rows: Any) -> Tensor | None:
    function, plan = RULES[_name_of(value) or ""], value.plan
    signature = inspect.signature(function)
    offered = {"out": plan.spec, "rows": rows}
    keywords = {**plan.settings, **{name: x for name, x in offered.items() if _asks_for(signature, name)}}
    try:
        signature.bind(*operands, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"this use of {plan.name!r} ({error})") from None
    return function(*operands, **keywords)


def _asks_for(signature: inspect.Signature, name: str) -> bool:
    return name in signature.parameters and signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
