"""A file's graph as a flat list of steps, in plain Python objects."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from ag.backend import as_array
from nn.onnx.files import File
from nn.onnx.loader.operators import OPERATORS
from nn.onnx.loader.registry import Known
from storage.backend import FileError

# Nodes have one type of integer, so these are computed in int64, and cut down where they could overflow.
NARROW = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32)}
_OVERFLOWING = {
    "Abs",
    "Add",
    "Cast",
    "CastLike",
    "CumSum",
    "Mul",
    "Neg",
    "Pow",
    "Sub",
    "ScatterElements",
    "ScatterND",
}
_OVERFLOWING |= {"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"}

Types = Mapping[str, TypeProto]
Conditions = tuple[tuple[str, bool], ...]


class Step(NamedTuple):
    """One operator on named values. An input or an output that is left out has the name ""."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""
    conditions: Conditions = ()  # In a branch of an `If`: the values that decide, and what they must be.


class Graph:
    """`arrays` has the constants, and the `initializers`, which may be weights. Steps are in an order that can run."""

    def __init__(self, file: File, types: Types) -> None:
        self._file, self._types = file, types
        self.steps: list[Step] = []
        self.arrays = {name: as_array(file.array(tensor)) for name, tensor in file.tensors.items()}
        self.initializers = set(self.arrays)
        self.ranks: dict[str, int] = {}
        names = {name: name for name in (*self.arrays, *(each.name for each in file.inputs))}
        self.outputs = self._add(file.model.graph, names, "", ())

    def _add(
        self, graph: GraphProto, names: dict[str, str], prefix: str, conditions: Conditions
    ) -> list[str]:
        """Gives its outputs. `names` says what each of its values is called here, since branches may share names."""
        used = used_names(graph)
        for node in graph.node:
            inputs = tuple(names[name] if name else "" for name in node.input)
            outputs = tuple(prefix + name if name in used else "" for name in node.output)
            names.update(zip(node.output, outputs, strict=True))
            if not any(outputs):
                continue
            if self._changes_nothing(node):
                names[node.output[0]] = inputs[0]
            elif node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                self.arrays[outputs[0]] = as_array(self._plain(value))
            elif node.op_type == "If":
                self._add_branches(node, names, inputs[0], outputs, conditions)
            else:
                self._add_step(node, inputs, outputs, conditions)
        if missing := [each.name for each in graph.output if each.name not in names]:
            raise FileError(f"nothing computes its output {missing[0]!r}")
        return [names[each.name] for each in graph.output]

    def _changes_nothing(self, node: NodeProto) -> bool:
        if node.op_type != "Cast":
            return node.op_type == "Identity"
        given = self._types.get(node.input[0], TypeProto()).tensor_type.elem_type
        return given == helper.get_node_attr_value(node, "to")

    def _add_step(
        self, node: NodeProto, inputs: tuple[str, ...], outputs: tuple[str, ...], conditions: Conditions
    ) -> None:
        parameters, first = OPERATORS[node.op_type].parameters, outputs[0]
        offered = attributes_of(node, self._file.opset) | {"opset": self._file.opset, "outputs": len(outputs)}
        attributes = {name: self._plain(x) for name, x in offered.items() if name in parameters}
        step = Step(node.op_type, without_last_blanks(inputs), outputs, attributes, node.name, conditions)
        result = self._types.get(node.output[0], TypeProto())
        if (shape := declared_shape(result)) is not None and not conditions:
            self.ranks[first] = len(shape)
        if result.tensor_type.elem_type in NARROW and node.op_type in _OVERFLOWING:
            bounds = np.iinfo(helper.tensor_dtype_to_np_dtype(result.tensor_type.elem_type))
            self.steps.append(step._replace(outputs=(wide := f"{first} in int64",)))
            step = Step(
                "wrap", (wide,), outputs, {"low": bounds.min, "high": bounds.max}, node.name, conditions
            )
        self.steps.append(step)

    def _add_branches(
        self,
        node: NodeProto,
        names: dict[str, str],
        test: str,
        outputs: tuple[str, ...],
        conditions: Conditions,
    ) -> None:
        branches, results = {each.name: each.g for each in node.attribute}, []
        for name, holds in (("then_branch", True), ("else_branch", False)):
            prefix, branch = f"{max(outputs)}/{name}/", branches[name]
            self.arrays |= {prefix + x.name: as_array(self._file.array(x)) for x in branch.initializer}
            inner = names | {x.name: prefix + x.name for x in branch.initializer}
            results.append(self._add(branch, inner, prefix, (*conditions, (test, holds))))
        for output, *pair in zip(outputs, *results, strict=True):
            self.steps.append(Step("If", (test, *pair), (output,), {}, node.name, conditions))

    def _plain(self, value: Any) -> Any:
        return self._file.array(value) if isinstance(value, TensorProto) else value

    def looks_trained(self, name: str) -> bool:
        """A file does not mark its weights. Exporters also make initializers of scales, masks and states of zeros."""
        array = self.arrays[name]
        if name not in self.initializers or array.dtype.kind != "f" or not array.ndim or not array.size:
            return False
        if re.search("weight|bias|kernel|gamma|beta", name, re.IGNORECASE) and array.ndim < 3:
            return True
        low, high = array.min(), array.max()
        parts = (array.flat[k : k + 2**16] for k in range(0, array.size, 2**16))
        return bool(np.isfinite([low, high]).all()) and any(((low < x) & (x < high)).any() for x in parts)

    def remove_dead_steps(self) -> None:
        live, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if live.intersection(filter(None, step.outputs)):
                live.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]
        self.arrays = {name: array for name, array in self.arrays.items() if name in live}

    def follow_from(self, arrays: Iterable[str]) -> set[str]:
        """The values that depend only on these arrays and on shapes."""
        found = {"", *arrays}
        for step in self.steps:
            if step.operator in ("Shape", "Size") or found.issuperset(step.inputs):
                found.update(step.outputs)
        return found - {""}

    def known(self) -> set[str]:
        """The values that are computed at recording: shapes, axes and the like, and what they are made of."""
        possible, wanted = self.follow_from(self.arrays), set[str]()
        for step in reversed(self.steps):
            is_early = step.operator not in ("Shape", "Size") and not wanted.isdisjoint(step.outputs)
            operator = OPERATORS[step.operator]
            inputs = (
                name for k, name in enumerate(step.inputs) if is_early or operator.annotation(k) is Known
            )
            wanted.update(possible.intersection(inputs))
        return wanted


def attributes_of(node: NodeProto, opset: int) -> dict[str, Any]:
    """With the schema's defaults for those that the node leaves out."""
    return defaults_of(node.op_type, opset) | {each.name: _value(each) for each in node.attribute}


def defaults_of(name: str, opset: int) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(name, opset).attributes
    return {key: _value(x.default_value) for key, x in attributes.items() if x.default_value.type}


def _value(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.STRINGS:
        return tuple(each.decode(errors="replace") for each in attribute.strings)
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def used_names(graph: GraphProto) -> set[str]:
    """The values that are read, also by a branch."""
    names = {each.name for each in graph.output}
    for node in graph.node:
        names.update(node.input, *(used_names(each.g) for each in node.attribute if each.type == each.GRAPH))
    return names - {""}


def without_last_blanks(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((k + 1 for k, name in enumerate(names) if name), default=0)])


def declared_shape(kind: TypeProto) -> tuple[int | str, ...] | None:
    """A size that varies is its name, or "?"."""
    if not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?" for x in sizes
    )


def type_name(element: int) -> str:
    name = (
        TensorProto.DataType.Name(element).lower() if element in TensorProto.DataType.values() else "unknown"
    )
    return {"float": "float32", "double": "float64"}.get(name, name)
