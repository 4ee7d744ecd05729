"""An ONNX file's contents as text, for `python -m nn inspect`."""

import os
from collections import Counter
from collections.abc import Iterator

from onnx import TensorProto, ValueInfoProto

from nn.checkpoint.listing import tensor_table
from nn.onnx.files import File, all_nodes
from nn.onnx.loader.graph import declared_shape, type_name
from nn.onnx.loader.support import checked_types, unsupported
from storage.backend import prefixed, printable


def listing(path: str | os.PathLike[str], key: str | None) -> Iterator[str]:
    """With `key`, of the tensors only those below that dotted name."""
    with prefixed(path):
        file = File(path)
        problems = unsupported(file, checked_types(file))
        rows = [
            (name, tuple(x.dims), type_name(x.data_type), _stored_bytes(x))
            for name, x in file.tensors.items()
            if key is None or f"{name}.".startswith(f"{key}.")
        ]
    yield from tensor_table(rows, f"ONNX, opset {file.opset}")
    model = file.model
    counts = Counter(node.op_type for node in all_nodes(model.graph.node))
    notes = [f"input: {_described(each)}" for each in file.inputs]
    notes += [f"output: {_described(each)}" for each in model.graph.output]
    notes.append(f"operators: {', '.join(f'{name} {count}' for name, count in counts.most_common())}")
    notes += [f"metadata: {each.key} = {each.value[:200]}" for each in model.metadata_props]
    notes += [f"nn.onnx.load does not support {problem}" for problem in problems]
    yield from map(printable, notes)


def _stored_bytes(tensor: TensorProto) -> int:
    lengths = [entry.value for entry in tensor.external_data if entry.key == "length"]
    return (
        int(lengths[0]) if lengths and lengths[0].isdecimal() else len(tensor.raw_data) or tensor.ByteSize()
    )


def _described(value: ValueInfoProto) -> str:
    shape = declared_shape(value.type)
    sizes = "" if shape is None else f"[{', '.join(map(str, shape))}]"
    return f"{value.name} {type_name(value.type.tensor_type.elem_type)}{sizes}"
