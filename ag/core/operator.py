"""An operator as a function of nodes."""

from typing import Any

from ag.core.definition import Definition
from ag.core.node import Node
from ag.core.operands import coerce
from ag.core.parameter import Parameter
from ag.runtime.spec import Spec


def apply(definition: Definition, /, *inputs: Any, **settings: Any) -> Node:
    """Records an operator in the graph of its inputs. Settings must be hashable."""
    # The usual case, in which nodes and Params meet as they have before, needs no checks.
    key: list[Spec | None] = []
    recorder, has_params = None, False
    try:
        for x in inputs:
            if isinstance(x, Node):
                recorder = x._recorder if recorder is None else recorder
                key.append(x._spec)
            elif x is None:
                key.append(None)
            else:
                key.append(x._plan.spec)
                has_params = True
        plan = definition.plans.get((*key, *settings.values()) if settings else tuple(key))
    except (AttributeError, TypeError):
        plan = None
    if plan is None or recorder is None:
        label = settings.get("label", definition.name)
        for name, setting in settings.items():
            if isinstance(setting, Node | Parameter):
                raise TypeError(
                    f"{label}: {name} is a plain setting, which cannot learn or be a node. Pass {name}.item()"
                )
        recorder, nodes = coerce(label, inputs, definition.kinds(len(inputs)))
        return recorder.record(
            definition.plan(*[None if x is None else x._spec for x in nodes], **settings), nodes
        )
    if has_params:
        return recorder.record(plan, [recorder.operand(x) if isinstance(x, Parameter) else x for x in inputs])
    return recorder.record(plan, inputs)


class Operator(Definition):
    """A `Definition` that can be called on nodes."""

    __call__ = apply
