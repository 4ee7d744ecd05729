"""Reads an ONNX file within limits, and its tensors when they are asked for."""

import functools
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, external_data_helper, helper, inliner, numpy_helper

from storage.backend import FileError, limits, parsing

MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF  # Of the file itself, without its external data.
MOST_NODES = 100_000  # With functions written out.
_SMALL = 1024  # Shape inference reads the values of tensors up to this size.


class File:
    """`model` has its functions written out, and lacks the data of its large tensors.

    `tensors` are the main graph's initializers, whose values `array` gives.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._mapped = Path(path), Counter[Path]()
        if self.path.exists() and not self.path.is_file():
            raise FileError("it is not a regular file")
        if (size := self.path.stat().st_size) > MOST_BYTES:
            raise FileError(f"it has {size:,} bytes, and an ONNX file has at most {MOST_BYTES:,}")
        data = self.path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise FileError("it is a Git LFS pointer. `git lfs pull` fetches the model")
        with parsing("it is no ONNX file, or it"):
            model = onnx.load_model_from_string(data)
        if not model.graph.output or not model.opset_import:
            raise FileError("it is no ONNX file, or it is cut short: it names no outputs or no opset")
        if max(len(model.graph.node), len(model.graph.initializer)) > MOST_NODES:
            raise FileError(f"it has more than {MOST_NODES:,} nodes or tensors")
        if any(isinstance(name, bytes) for name in _names(model.graph)):
            raise FileError("it is damaged: a name in it is not UTF-8")
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = [each for each in model.graph.input if each.name not in self.tensors]
        self._detach_large(model.graph)
        with parsing("a function"):
            _check_node_count(model)
            self.model = inliner.inline_local_functions(model) if model.functions else model
        self.opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)

    def _detach_large(self, graph: GraphProto) -> None:
        """They become inputs, since onnx's checker and its inference copy all that they are given."""
        declared = {each.name for each in graph.input}
        del graph.initializer[:]
        for name, tensor in self.tensors.items():
            if name not in declared:
                graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            if math.prod(tensor.dims) <= _SMALL and not external_data_helper.uses_external_data(tensor):
                graph.initializer.append(tensor)

    def array(self, tensor: TensorProto) -> np.ndarray:
        """Its values. Those in external data are mapped, and read as they are used."""
        with parsing(f"the tensor {tensor.name!r}"):
            if len(tensor.dims) > limits.DIMENSIONS or min(tensor.dims, default=0) < 0:
                raise FileError(f"the tensor {tensor.name!r} has a negative size, or too many axes")
            if not external_data_helper.uses_external_data(tensor):
                return numpy_helper.to_array(tensor)
            place = {entry.key: entry.value for entry in tensor.external_data}
            dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
            path, offset = self._beside(place["location"]), int(place.get("offset", 0))
            nbytes = math.prod(shape) * dtype.itemsize
            if int(place.get("length", nbytes)) != nbytes or not 0 <= offset <= path.stat().st_size - nbytes:
                raise FileError(f"{path.name} is cut short, or lacks the {nbytes:,} bytes of {tensor.name!r}")
            self._mapped[path] += nbytes
            if self._mapped[path] > path.stat().st_size + limits.EXPANSION_BYTES:
                raise FileError(
                    f"its tensors repeat more than {limits.EXPANSION_BYTES:,} bytes of {path.name}"
                )
            return np.memmap(path, dtype, "r", offset, shape) if nbytes else np.empty(shape, dtype)

    def _beside(self, location: str) -> Path:
        """A link may lead to where the model's own link leads, as in the cache of the Hugging Face hub."""
        path, folders = (
            (self.path.parent / location).resolve(),
            (self.path.parent, self.path.resolve().parent),
        )
        if not any(path.is_relative_to(folder.resolve()) for folder in folders):
            raise FileError(f"its external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise FileError(f"its external data {location!r} is missing. Keep that file beside the model")
        return path


def all_nodes(nodes: Any) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from all_nodes(graph.node)


def _names(graph: GraphProto) -> Iterator[str | bytes]:
    yield from (each.name for each in (*graph.input, *graph.output, *graph.initializer))
    for node in all_nodes(graph.node):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (each.name for each in node.attribute)


def _check_node_count(model: onnx.ModelProto) -> None:
    """A few functions that call each other can spell out any number of nodes."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def count(nodes: Any) -> int:
        return sum(written_out((x.domain, x.op_type, x.overload)) for x in all_nodes(nodes))

    @functools.cache
    def written_out(key: tuple[str, str, str]) -> int:
        return max(count(functions[key].node), 1) if key in functions else 1

    if count(model.graph.node) > MOST_NODES:
        raise FileError(f"it has more than {MOST_NODES:,} nodes")
