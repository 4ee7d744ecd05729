"""Makes Params and layers of a graph's initializers, and has its steps call those layers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

import nn
import storage
from nn.onnx.loader.graph import Graph, Step
from nn.onnx.loader.model import Model
from nn.onnx.loader.operators.recurrent import GATE_ORDERS, cell_of, directions_of

_STORED_BYTES = 1 << 20  # A smaller embedding matrix stays in memory.
_PART_BYTES = 1 << 24  # So much of a matrix goes into a store at a time.
_LAYERS = ("Conv", "ConvTranspose", "Normalization", "PRelu", "dense")  # Their later inputs are weights.
_RESERVED = {"", *dir(Model), "input_names", "output_names"}


class Weights:
    """`members` are the model's attributes, and `attributes` has the name of the member for each value of the steps.

    The other arrays are `constants`: those that do not look trained, and what shapes are made of.
    """

    def __init__(self, graph: Graph, store: storage.Store | None) -> None:
        self._graph, self._store, known = graph, store, graph.known()
        self._arrays = {
            name: x
            for name, x in graph.arrays.items()
            if name in graph.initializers and name not in known and x.dtype.kind == "f" and x.ndim and x.size
        }
        self._uses: dict[str, list[tuple[Step, int]]] = defaultdict(list)
        for step in [*graph.steps, Step("outputs", tuple(graph.outputs), (), {})]:
            for k, name in enumerate(step.inputs):
                self._uses[name].append((step, k))
        self._params: dict[str, nn.Param] = {}
        self.members: dict[str, nn.Param | nn.Module] = {}
        self.attributes: dict[str, str] = {}
        self.constants: dict[str, np.ndarray] = {}

        makers = {"dense": self._dense, "Gather": self._embedding} | dict.fromkeys(
            GATE_ORDERS, self._recurrent
        )
        for k, step in enumerate(graph.steps):
            step = graph.steps[k] = makers[step.operator](step) if step.operator in makers else step
            for name in step.inputs:
                self._keep(name)
        for name in graph.outputs:
            self._keep(name)

    def _keep(self, name: str) -> None:
        graph = self._graph
        if name not in graph.arrays or name in self.attributes or name in self.constants:
            return
        is_in_layer = any(step.operator.endswith(_LAYERS) and k for step, k in self._uses[name])
        if name in self._arrays and (is_in_layer or name in self._params or graph.looks_trained(name)):
            self._add(name, name, self._param(name))
        else:
            self.constants[name] = np.array(graph.arrays[name])

    def _add(self, value: str, attribute: str, member: nn.Param | nn.Module) -> None:
        attribute = attribute.lstrip("_")
        # A layer's Params must not get the path of another member.
        while attribute in _RESERVED or attribute in self.members or self._is_path_taken(attribute, member):
            attribute += "_"
        self.members[attribute], self.attributes[value] = member, attribute

    def _is_path_taken(self, attribute: str, member: nn.Param | nn.Module) -> bool:
        if isinstance(member, nn.Module):
            return any(f"{attribute}.{name}" in self.members for name, _ in member.named_parameters())
        stem, _, last = attribute.rpartition(".")
        return isinstance(self.members.get(stem), nn.Module) and hasattr(self.members[stem], last)

    def _param(self, name: str, transposed: bool = False) -> nn.Param:
        if name not in self._params:
            array, uses = self._arrays[name], self._uses[name]
            if all(step.operator == "BatchNormalization" and k > 2 for step, k in uses):
                self._params[name] = nn.Buffer(array)
            else:
                is_bias = array.ndim == 1 and (name.endswith("bias") or all(k == 2 for _, k in uses))
                self._params[name] = nn.Param(
                    array.T if transposed else array, kind="bias" if is_bias else "weight"
                )
        return self._params[name]

    def _dense(self, step: Step) -> Step:
        """It becomes an `nn.Linear`, unless other steps need its weight the other way round."""
        x, weight, *bias = step.inputs
        if not self._arrays.keys() >= {weight, *bias}:
            return step
        transposed, uses = step.attributes["is_transposed"], self._uses[weight]
        shape = self._arrays[weight].shape[:: -1 if transposed else 1]
        if transposed and not all(k == 1 and each.attributes.get("is_transposed") for each, k in uses):
            return step
        if any(self._arrays[name].shape != shape[:1] for name in bias):
            return step
        if (value := f"linear of {[weight, *bias]}") not in self.attributes:
            layer = nn.Linear(0, 0)
            layer.out_features, layer.in_features = shape
            layer.weight, layer.bias = self._param(weight, transposed), self._param(bias[0]) if bias else None
            self._add(value, _layer_name(step), layer)
        return step._replace(operator="layer", inputs=(value, x), attributes={})

    def _embedding(self, step: Step) -> Step:
        """A lookup's gradient has only the rows that were read."""
        weight, keys = step.inputs
        if weight not in self._arrays or self._arrays[weight].ndim != 2 or step.attributes["axis"] != 0:
            return step
        matrix, name = self._arrays[weight], weight.removesuffix(".weight")
        if (value := f"embedding of {weight}") not in self.attributes:
            if not self._graph.looks_trained(weight):
                return step
            only_looked_up = all(
                x.operator == "Gather" and x.attributes["axis"] == 0 for x, _ in self._uses[weight]
            )
            layer: Any
            if self._store is not None and only_looked_up and matrix.nbytes >= _STORED_BYTES:
                layer = nn.StoredEmbedding(_table_of(matrix, name, self._store))
            else:
                layer = nn.Embedding(0, 0)
                layer.weight = self._param(weight)
                layer.weight._by_rows = True
            self._add(value, name, layer)
        return step._replace(operator="embedding", inputs=(value, keys), attributes={"rows": len(matrix)})

    def _recurrent(self, step: Step) -> Step:
        """It becomes a layer with PyTorch's order of gates, so that no call has to reorder the weights."""
        x, w, r, b, *others = (*step.inputs, "")[: max(len(step.inputs), 4)]
        names = list(filter(None, (w, r, b)))
        if any(name not in self._arrays or len(self._uses[name]) > 1 for name in names):
            return step
        arrays: Any = [self._arrays.get(name) for name in (w, r, b)]
        if any(x is not None and x.ndim != ndim for x, ndim in zip(arrays, (3, 3, 2), strict=True)):
            return step
        directions = directions_of(step.operator, *arrays)
        kind = getattr(nn, step.operator)
        settings = (
            {"nonlinearity": cell_of("RNN", step.attributes.get("activations"))} if kind is nn.RNN else {}
        )
        sizes = arrays[0].shape[2], arrays[1].shape[2]
        layer = kind(
            *sizes, bias=bool(b), bidirectional=len(directions) == 2, dtype=arrays[0].dtype, **settings
        )
        paths = [path for path, _ in layer.named_parameters()]
        layer.load_state_dict(
            dict(zip(paths, (x for each in directions for x in each if x is not None), strict=True))
        )
        self._add(value := f"{step.operator} of {w}", _scope_of(step) or step.operator.lower(), layer)
        return step._replace(inputs=(x, value, "", "", *others))


def _layer_name(step: Step) -> str:
    """An exporter renames a weight that it transposes. The bias, or a node such as "/head/fc/MatMul", still tells."""
    named = (
        name.removesuffix(end)
        for name, end in zip(step.inputs[1:], (".weight", ".bias"), strict=False)
        if name.endswith(end)
    )
    return next(named, _scope_of(step) or step.inputs[1])


def _scope_of(step: Step) -> str:
    return ".".join(step.name.split("/")[1:-1]) if step.name.startswith("/") else ""


def _table_of(matrix: np.ndarray, name: str, store: storage.Store) -> storage.Table:
    """Its name ends in a checksum, so that the table of another model is never taken for it."""
    table = f"{name[-100:]}-{zlib_ng.crc32(np.ascontiguousarray(matrix)):08x}"
    if table not in store.tables():
        store.import_rows(table, _parts(matrix), dtype=matrix.dtype.name)
    return store.table(table)


def _parts(matrix: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(_PART_BYTES // matrix[0].nbytes, 1)
    for start in range(0, len(matrix), step):
        rows = matrix[start : start + step]
        yield np.arange(start, start + len(rows)), rows
