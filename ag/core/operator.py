"""An operator as a function of nodes."""

from typing import Any

import numpy as np

from ag.core.definition import ALIKE, ANY, FLOAT, NUMBER, Definition, Kind
from ag.core.node import Node
from ag.core.operands import coerce
from ag.core.parameter import Parameter
from ag.runtime.arrays import READY
from ag.runtime.spec import Spec, spec

_ARRAY: Any = np.ndarray
_NUMBERS = frozenset([float, int, bool])
# In `Definition.plans`, it marks the calls whose operands have to be converted first.
_CONVERTING = "converting"


def apply(definition: Definition, /, *inputs: Any, **settings: Any) -> Node:
    """Records an operator in the graph of its inputs. Settings must be hashable."""
    # The usual case, in which nodes, Params, arrays and numbers meet as they have before, needs no checks.
    specs: list[Any] = []
    recorder, has_leaves = None, False
    try:
        for x in inputs:
            if isinstance(x, Node):
                recorder = x._recorder if recorder is None else recorder
                specs.append(x._spec)
            elif x is None:
                specs.append(None)
            elif type(x) in _NUMBERS:
                specs.append(type(x))
            else:
                is_ready = type(x) is _ARRAY and x.dtype in READY
                specs.append(spec(x.shape, x.dtype) if is_ready else x._plan.spec)
                has_leaves = True
        key = (*specs, *settings.values()) if settings else tuple(specs)
        exact = definition.plans.get(key)
        plan: Any = exact or definition.plans.get((_CONVERTING, key))
    except (AttributeError, TypeError):
        plan = None
    if plan is None or recorder is None:
        return _check_and_apply(definition, inputs, specs, settings)
    if exact and not has_leaves:
        return recorder.record(plan, inputs)
    # The rows come in the order of `coerce`, since two recordings of one function must be equal.
    nodes = list(inputs)
    if has_leaves:
        for k, x in enumerate(inputs):
            if isinstance(x, Parameter):
                nodes[k] = recorder.operand(x)
            elif type(x) is _ARRAY:
                nodes[k] = recorder.constant(x)
    if not exact:
        for k, x in enumerate(nodes):
            if type(x) in _NUMBERS:
                nodes[k] = recorder.number(x, plan.specs[k].dtype)
            elif specs[k] is not plan.specs[k] and x.dtype != plan.specs[k].dtype:
                nodes[k] = recorder.cast(x, plan.specs[k].dtype, plan.name)
    return recorder.record(plan, nodes)


def _check_and_apply(
    definition: Definition, inputs: tuple[Any, ...], given: list[Any], settings: dict[str, Any]
) -> Node:
    """`given` has each input's spec, or a number's type, up to the first input that has neither."""
    label = settings.get("label", definition.name)
    for name, setting in settings.items():
        if isinstance(setting, (Node, Parameter)):
            raise TypeError(
                f"{label}: {name} is a plain setting, which cannot learn or be a node. Pass {name}.item()"
            )
    kinds = definition.kinds(len(inputs))
    recorder, nodes = coerce(label, inputs, kinds)
    specs = [None if x is None else x._spec for x in nodes]
    plan = definition.plan(*specs, **settings)
    if len(given) == len(specs) and given != specs and all(map(_converts_by_type, given, specs, kinds)):
        definition.plans[_CONVERTING, (*given, *settings.values())] = plan
    return recorder.record(plan, nodes)


def _converts_by_type(before: Any, after: Spec | None, operand: tuple[str, Kind]) -> bool:
    """Whether the next such call can convert this operand by itself. For a node of floats, see `Tape.numbers`."""
    if before is after:
        return True
    return operand[1] in (FLOAT, NUMBER, ANY, ALIKE) and (before in _NUMBERS or before.dtype.kind in "bi")


class Operator(Definition):
    """A `Definition` that can be called on nodes."""

    __call__ = apply
