"""The module that runs a file's steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import ag
import nn
from ag import Node, Operand
from ag.backend import as_nodes
from nn.onnx.loader import sizes
from nn.onnx.loader.graph import Step
from nn.onnx.loader.operators import OPERATORS
from nn.onnx.loader.registry import AsIs, Known


class Input(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None

    def checked(self, x: Node) -> Node:
        """A file that was exported for one size may give wrong results for another."""
        if self.shape is not None and (
            x.ndim != len(self.shape)
            or any(isinstance(n, int) and n != m for n, m in zip(self.shape, x.shape, strict=True))
        ):
            raise ValueError(f"the input {self.name!r} must have the shape {self.shape}, got {x.shape}")
        if not np.can_cast(x.dtype, self.dtype, "same_kind"):
            raise TypeError(f"the input {self.name!r} must hold {self.dtype}, got {x.dtype}")
        return x if x.dtype == self.dtype else x.to(self.dtype)


class Program:
    """The parts of a model that never change: its steps, constants and signature."""

    def __init__(
        self, inputs: Sequence[Input], outputs: Sequence[str], steps: Sequence[Step],
        constants: Mapping[str, np.ndarray], known: set[str], members: Mapping[str, str],
    ) -> None:  # fmt: skip
        """`known` are the values that are computed at recording. `members` names the attribute for each weight."""
        self.inputs, self.outputs, self.steps = inputs, outputs, steps
        self.constants, self.known, self.members = constants, known, members

    def run(self, graph: ag.Graph, given: Mapping[str, Any]) -> list[Node]:
        values = {**self.constants, **given}
        for step in self.steps:
            if all(_known(values[name]) in (holds, [holds]) for name, holds in step.conditions):
                try:
                    results = self._apply(graph, step, [values.get(name) for name in step.inputs])
                except Exception as error:
                    error.add_note(
                        f"This was in the ONNX node {step.name or step.outputs[0]!r} ({step.operator})."
                    )
                    raise
                values.update((name, x) for name, x in zip(step.outputs, results, strict=False) if name)
        return [sizes.as_node(graph, values[name]) for name in self.outputs]

    def _apply(self, graph: ag.Graph, step: Step, inputs: list[Any]) -> Sequence[Any]:
        if self.known.isdisjoint(step.outputs) or not all(isinstance(x, np.ndarray | None) for x in inputs):
            return _call(graph, step, inputs)
        if step.operator in sizes.ON_ARRAYS:
            results = [sizes.ON_ARRAYS[step.operator](*inputs, **step.attributes)]
        elif step.operator in sizes.SAME_ON_ARRAYS:
            results = _call(None, step, inputs)
        else:
            results = [x.value for x in _call(ag.Graph(training=False, grad=False), step, inputs)]
        return list(map(sizes.as_sizes, results))


def _call(graph: ag.Graph | None, step: Step, inputs: list[Any]) -> list[Any]:
    """Without a graph, arrays stay arrays."""
    operator, arguments = OPERATORS[step.operator], []
    for k, x in enumerate(inputs):
        annotation = operator.annotation(k)
        if x is not None and annotation is Known:
            x = _known(x)
        elif x is not None and annotation is not AsIs and graph is not None:
            x = sizes.as_node(graph, x)
        arguments.append(x)
    results = operator.function(
        *arguments, **step.attributes, **{"graph": graph} if "graph" in operator.parameters else {}
    )
    return list(results) if isinstance(results, tuple) else [results]


def _known(x: Any) -> Any:
    return (x if isinstance(x, np.ndarray) else x.value).tolist()


class Model(nn.Module):
    """What `load` gives. Its Params and layers have the names of the file's weights, dots included.

    Attributes:
        input_names: In the order in which `forward` takes them.
        output_names: In the order in which it gives them.
    """

    def __init__(
        self, program: Program, members: Mapping[str, nn.Param | nn.Module], output_names: Sequence[str]
    ) -> None:
        self._program, self.output_names = program, tuple(output_names)
        self.input_names = tuple(each.name for each in program.inputs)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, /, *inputs: Operand, **named: Operand) -> Any:
        """Takes the file's inputs in order or by name, and gives its one output, or a tuple of them."""
        names, program = self.input_names, self._program
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(
                f"the model takes the inputs {', '.join(names)}; got {len(inputs)} in order"
                + (f", and {', '.join(named)} by name" if named else "")
            )
        nodes = as_nodes("the ONNX model", *inputs, *(named[name] for name in names[len(inputs) :]))
        given: dict[str, Any] = {
            each.name: each.checked(x) for each, x in zip(program.inputs, nodes, strict=True)
        }
        given |= {name: getattr(self, attribute) for name, attribute in program.members.items()}
        outputs = program.run(nodes[0].graph, given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
