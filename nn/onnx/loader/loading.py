"""`load`, which takes a file through each stage."""

import os

import storage
from nn.onnx.files import File
from nn.onnx.loader.graph import Graph, declared_shape
from nn.onnx.loader.model import Input, Model, Program
from nn.onnx.loader.patterns import fuse
from nn.onnx.loader.sizes import wide_type
from nn.onnx.loader.support import checked_types, unsupported
from nn.onnx.loader.weights import Weights
from storage.backend import FileError, parsing, prefixed, printable


def load(path: str | os.PathLike[str], *, store: storage.Store | None = None) -> Model:
    """The model in an ONNX file, as a module that can be trained, quantized and compiled.

    With `store`, each embedding matrix of 1 MiB or more becomes a table there, which is imported once.
    A file that is damaged, or has something that is not supported, is a `ValueError` that lists it all.
    """
    if not isinstance(store, storage.Store | None):
        raise TypeError(f"store must be a storage.Store, got {store!r:.80}")
    with prefixed(path):
        file = File(path)
        types = checked_types(file)
        if problems := unsupported(file, types):
            raise FileError(printable(f"nn.onnx.load does not support {'; '.join(problems)}"))
        if not file.inputs:
            raise FileError("the model has no inputs")
        with parsing("its graph"):
            inputs = [
                Input(x.name, wide_type(x.type.tensor_type.elem_type), declared_shape(x.type))
                for x in file.inputs
            ]
            graph = Graph(file, types)
            fuse(graph)
        weights = Weights(graph, store)
    program = Program(
        inputs, graph.outputs, graph.steps, weights.constants, graph.known(), weights.attributes
    )
    return Model(program, weights.members, [each.name for each in file.model.graph.output])
