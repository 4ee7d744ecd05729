"""An operator as a function of nodes."""

from typing import Any

from ag.core.definition import ANY, FLOAT, NUMBER, Definition
from ag.core.node import Node
from ag.core.operands import coerce
from ag.core.parameter import Parameter
from ag.runtime.spec import Spec

_NUMBERS = frozenset([float, int, bool])


def apply(definition: Definition, /, *inputs: Any, **settings: Any) -> Node:
    """Records an operator in the graph of its inputs. Settings must be hashable."""
    # The usual case, in which nodes, Params and Python's numbers meet as they have before, needs no checks.
    specs: list[Spec | type | None] = []
    recorder, has_others = None, False
    try:
        for x in inputs:
            if isinstance(x, Node):
                recorder = x._recorder if recorder is None else recorder
                specs.append(x._spec)
            elif x is None:
                specs.append(None)
            else:
                specs.append(type(x) if type(x) in _NUMBERS else x._plan.spec)
                has_others = True
        plan = definition.plans.get((*specs, *settings.values()) if settings else tuple(specs))
    except (AttributeError, TypeError):
        plan = None
    if plan is None or recorder is None:
        return _check_and_apply(definition, inputs, specs, settings)
    if not has_others:
        return recorder.record(plan, inputs)
    nodes = list(inputs)
    for k, x in enumerate(inputs):
        if type(x) in _NUMBERS:
            nodes[k] = recorder.number(x, plan.specs[k].dtype)  # type: ignore[attr-defined]
        elif isinstance(x, Parameter):
            nodes[k] = recorder.operand(x)
    return recorder.record(plan, nodes)


def _check_and_apply(
    definition: Definition, inputs: tuple[Any, ...], given: list[Any], settings: dict[str, Any]
) -> Node:
    """`given` has each input's spec, or a number's type, up to the first input that has neither."""
    label = settings.get("label", definition.name)
    for name, setting in settings.items():
        if isinstance(setting, Node | Parameter):
            raise TypeError(
                f"{label}: {name} is a plain setting, which cannot learn or be a node. Pass {name}.item()"
            )
    kinds = definition.kinds(len(inputs))
    recorder, nodes = coerce(label, inputs, kinds)
    specs = [None if x is None else x._spec for x in nodes]
    plan = definition.plan(*specs, **settings)
    # If only numbers were converted, the next such call can convert them by itself.
    if len(given) == len(specs) and all(
        before is after or (type(before) is type and kind in (FLOAT, NUMBER, ANY))
        for before, after, (_, kind) in zip(given, specs, kinds, strict=True)
    ):
        definition.plans[(*given, *settings.values())] = plan
    return recorder.record(plan, nodes)


class Operator(Definition):
    """A `Definition` that can be called on nodes."""

    __call__ = apply
