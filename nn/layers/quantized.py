"""`quantize`, which gives dense layers frozen int8 weights."""

from typing import Any, NoReturn, TypeVar

import numpy as np
import numpy.typing as npt

from ag.backend import FLOAT32, Int8Matrix, Trainable, as_array, pack_weight, unpack_weight
from nn.core import tree
from nn.core.module import Excluded, Module, Pattern
from nn.core.param import Buffer, Param, numbers_of
from nn.layers.attention import MultiheadAttention
from nn.layers.bilinear import Bilinear
from nn.layers.linear import Linear
from nn.layers.recurrent import _Recurrent

M = TypeVar("M", bound=Module)


class QuantizedWeight(Int8Matrix, Module):
    """A frozen float32 matrix (out_features, in_features), rounded to int8. `ag.linear` takes it as its weight.

    Attributes:
        shape: That of the matrix.
        packed: A buffer with the codes and scales, in a layout that is the same on every processor.
        extent: A buffer without elements. Its shape lets `load` and `attach` refuse a matrix of another size.
    """

    def __init__(self, weight: npt.ArrayLike) -> None:
        matrix = as_array(numbers_of(weight))
        if matrix.dtype != FLOAT32 or matrix.ndim != 2:
            raise ValueError(f"expected a float32 matrix, got {matrix.dtype}{list(matrix.shape)}")
        super().__init__(Buffer(pack_weight(matrix)), matrix.shape)
        self.extent = Buffer(np.empty((*matrix.shape, 0), FLOAT32))

    def dequantize(self) -> np.ndarray:
        """The float32 matrix that the codes stand for."""
        return unpack_weight(self.packed.value, *self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "of the operators, only ag.linear takes a quantized weight. Use weight.dequantize(), "
            "or leave the layer out with nn.quantize(model, exclude=layer)"
        )


def _dense_weights(layer: Module) -> dict[str, Param]:
    """By the names of their attributes."""
    params = {name: x for name, x in vars(layer).items() if isinstance(x, Param)}
    if isinstance(layer, Linear | Bilinear):
        return {name: x for name, x in params.items() if name == "weight"}
    if isinstance(layer, MultiheadAttention):
        return {name: x for name, x in params.items() if name.endswith("_proj_weight")}
    if isinstance(layer, _Recurrent):
        return {
            name: x for name, x in params.items() if name.startswith(("weight_ih", "weight_hh", "weight_hr"))
        }
    return {}


def _quantized(param: Param, path: str) -> QuantizedWeight:
    if (store := param._store) is not None and not store.closed:
        raise ValueError(
            f"quantize: {path} is kept in the store {store.path}, whose float weights a commit would delete and a "
            "refresh could not update. Quantize a copy.deepcopy of the model, and attach that under another name"
        )
    value = param.value
    try:
        return QuantizedWeight(value.reshape(np.prod(value.shape[:-1]), value.shape[-1]))
    except ValueError as error:
        raise ValueError(f"quantize: cannot round {path}: {error}") from None


def quantize(module: M, *patterns: Pattern, exclude: Excluded = ()) -> M:
    """Replaces the weights of the module's dense layers by `QuantizedWeight`s, and returns it. All change, or none.

    Those layers are `Linear`, `Bilinear`, `MultiheadAttention`, and the recurrent layers and cells. They then round
    each row of their input to 8 bits too. Biases stay Params, and gradients still reach them and the inputs.
    A weight that is tied to another kind of layer, such as an embedding, stays a Param there.

    `patterns` and `exclude` choose among the weights, as in `Module.parameters`.
    """
    if not isinstance(module, Module):
        raise TypeError(f"quantize: expected an nn.Module, got {type(module).__name__}")
    pairs = list(tree.named_state(module))
    chosen = tree.matching(pairs, patterns or module) - tree.matching(pairs, exclude)
    rounded: dict[Param, QuantizedWeight] = {}
    places = []
    for path, layer in module.named_modules():
        weights = _dense_weights(layer)
        names = [name for name, param in weights.items() if param in chosen]
        if isinstance(layer, _Recurrent) and 0 < len(names) < len(weights):
            raise ValueError(f"quantize: choose all the weights of {path or type(layer).__name__}, or none")
        for name in names:
            if weights[name] not in rounded:
                rounded[weights[name]] = _quantized(weights[name], f"{path}.{name}".lstrip("."))
            places.append((layer, name, rounded[weights[name]]))
    for layer, name, weight in places:
        setattr(layer, name, weight)
    Trainable._start_generation()
    return module
