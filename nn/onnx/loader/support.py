"""Checks a file, and lists all in it that the loader does not support."""

import inspect
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto

from nn.onnx.files import File, all_nodes
from nn.onnx.loader import graph
from nn.onnx.loader.graph import NARROW, Types, type_name
from nn.onnx.loader.operators import OPERATORS
from storage.backend import FileError

# An operator is supported as these opsets define it. A later definition may mean something else.
FIRST_OPSET, LAST_OPSET = 11, 29
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE}
_TYPES = {*_FLOATS, *NARROW, TensorProto.INT64, TensorProto.BOOL}


def checked_types(file: File) -> Types:
    """Runs ONNX's checker, and gives the type and shape of each value, as far as ONNX infers them."""
    if not 0 <= file.opset <= onnx.defs.onnx_opset_version():
        raise FileError(
            f"it has opset {file.opset}, and onnx {onnx.__version__} knows 1 to {onnx.defs.onnx_opset_version()}"
        )
    # The checker asks for a shape of each input and output, which runtimes do not, and many files lack.
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    del model.graph.output[:]
    for each in model.graph.input:
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.shape.SetInParent()
    try:
        if all(_is_standard(node, file.opset) for node in all_nodes(model.graph.node)):
            onnx.checker.check_model(model)
        inferred = onnx.shape_inference.infer_shapes(file.model).graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise FileError(f"it is not valid ONNX: {' '.join(str(error).split())[:400]!r}") from None
    return {
        x.name: x.type for each in _graphs(inferred) for x in (*each.input, *each.value_info, *each.output)
    }


def _graphs(main: GraphProto) -> list[GraphProto]:
    return [main, *(x.g for node in all_nodes(main.node) for x in node.attribute if x.type == x.GRAPH)]


def _is_standard(node: NodeProto, opset: int) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type, opset)


def unsupported(file: File, types: Types) -> list[str]:
    """Each operator, attribute and type once."""
    found = []
    for each in _graphs(file.model.graph):
        used = graph.used_names(each)
        found += [problem for node in each.node for problem in _problems(node, file.opset, types, used)]
        found += [f"the type {type_name(x.data_type)}" for x in each.initializer if x.data_type not in _TYPES]
        found += ["sparse tensors"] * bool(each.sparse_initializer)
    for kind in types.values():
        if (form := kind.WhichOneof("value")) not in ("tensor_type", None):
            found.append(f"the type {form.removesuffix('_type')}")
        elif kind.tensor_type.elem_type not in (*_TYPES, TensorProto.UNDEFINED):
            found.append(f"the type {type_name(kind.tensor_type.elem_type)}")
    return sorted(set(found))


def _problems(node: NodeProto, opset: int, types: Types, used: set[str]) -> Iterator[str]:
    name = node.op_type
    if not _is_standard(node, opset) or name not in (*OPERATORS, "Constant", "Identity"):
        yield f"the operator {node.domain}.{name}" if node.domain else f"the operator {name}"
        return
    schema = onnx.defs.get_schema(name, opset)
    is_outdated = opset < FIRST_OPSET and onnx.defs.get_schema(name, FIRST_OPSET).since_version > opset
    if is_outdated or schema.since_version > LAST_OPSET:
        yield f"{name} as in opset {opset}"
    elif name in ("Constant", "Identity", "If"):
        yield from ("sparse tensors" for each in node.attribute if each.name == "sparse_value")
    else:
        yield from (f"{name} with {what}" for what in _unsupported_uses(node, schema, opset, types, used))


def _unsupported_uses(
    node: NodeProto, schema: onnx.defs.OpSchema, opset: int, types: Types, used: set[str]
) -> Iterator[str]:
    operator, defaults = OPERATORS[node.op_type], graph.defaults_of(node.op_type, opset)
    attributes = graph.attributes_of(node, opset)
    for key, value in attributes.items():
        if key not in operator.parameters:
            is_supported = key in defaults and value == defaults[key]
        else:
            annotation = operator.parameters[key].annotation
            is_supported = get_origin(annotation) is not Literal or value in get_args(annotation)
        if not is_supported:
            yield f"{key}={value!r:.60}"
    if all(x.kind is not inspect.Parameter.VAR_POSITIONAL for x in operator.parameters.values()):
        extra = list(zip(schema.inputs, node.input, strict=False))[len(operator.inputs) :]
        yield from (f"the input {formal.name}" for formal, name in extra if name)
    if operator.outputs is not None:
        extra = list(zip(schema.outputs, node.output, strict=False))[operator.outputs :]
        yield from (f"the output {formal.name}" for formal, name in extra if name in used)
    kinds = [types.get(name, TypeProto()) for name in node.input]
    first = kinds[0].tensor_type.elem_type if kinds else None
    if not operator.takes_integers and first in _TYPES - _FLOATS:
        yield "integers"
    ranks = [None if shape is None else len(shape) for shape in map(graph.declared_shape, kinds)]
    yield from (what for what, is_past in operator.limits.items() if is_past(attributes, ranks))
