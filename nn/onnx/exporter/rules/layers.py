"""Products, distances and norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.backend import FLOAT32, unpack_codes
from nn.onnx.exporter.builder import Tensor, op
from nn.onnx.exporter.registry import RULES, rule
from nn.onnx.exporter.rules.reductions import extreme

RULES["matmul"] = lambda x, y: x @ y
# Only the norm reads these, and its rule computes them for itself.
RULES["batch_norm statistics"] = RULES["group_norm statistics"] = lambda x, *, groups: None


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _affine(x @ weight.permute([1, 0]), None, bias)


@rule("int8 linear")
def int8_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, *, shape: tuple[int, int], start: int, n: int
) -> Tensor:
    """As our kernel does, it rounds each row of x to 256 codes that span its values and zero."""

    def constants() -> list[Tensor]:
        codes, scales = (each[start : start + n] for each in unpack_codes(op.arrays[packed.name], *shape))
        arrays = {"codes": codes.T, "sums": codes.sum(1, np.int32), "scales": scales}
        return [op.constant(f"{packed.name.removesuffix('.packed')}.{key}", x) for key, x in arrays.items()]

    weights, sums, scales = op.once((packed.name, start, n), constants)
    low, high = op.Min(op.ReduceMin(x, [-1]), 0), op.Max(op.ReduceMax(x, [-1]), 0)
    scale = op.Max(high / 255 - low / 255, 2.0**-126)
    inverse = op.Reciprocal(scale)
    zero = -op.Round(low * inverse)
    codes = op.Min(op.Round(x * inverse) + zero, 255).to(np.uint8)
    products = Tensor(op.MatMulInteger(codes, weights).name, sums.dtype) - zero.to(sums.dtype) * sums
    # Codes cannot hold NaN, so the scale passes it on.
    return _affine(products.to(FLOAT32) * (scale + (x - x).sum(-1, keep=True)), scales, bias)


@rule("bilinear")
def bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, k, n = weight.shape
    half = (x1 @ weight.permute([1, 0, 2]).reshape([k, outputs * n])).reshape([*x1.shape[:-1], outputs, n])
    return _affine((half * x2.unsqueeze(-2)).sum(-1), None, bias)


@rule("cdist")
def distances(x1: Tensor, x2: Tensor, *, p: float) -> Tensor:
    gaps = op.Abs(x1.unsqueeze(-2) - x2.unsqueeze(-3))
    if p == math.inf:
        return extreme(gaps, axis=-1, keepdim=False, sign=1)
    return (~op.Equal(gaps, 0)).to(x1.dtype).sum(-1) if p == 0 else op.Pow(op.Pow(gaps, p).sum(-1), 1 / p)


def _standardized(x: Tensor, axes: Sequence[int], eps: float, centre: bool = True) -> Tensor:
    x = x - op.ReduceMean(x, axes) if centre else x
    return x / op.Sqrt(op.ReduceMean(x * x, axes) + eps)


@rule("layer_norm", "rms_norm")
def row_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    shape: Sequence[Any],
    eps: float | None,
    centre: bool,
) -> Tensor:
    eps = float(np.finfo(x.dtype).eps if eps is None else eps)
    if centre and weight is not None and x.dtype == FLOAT32:
        return op.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=eps)
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps, centre), weight, bias)


@rule("batch_norm", "group_norm")
def channel_norm(
    x: Tensor, mean: Tensor, var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    *, groups: int | None, eps: float,
) -> Tensor:  # fmt: skip
    if var is not None:
        ones = op.Expand(op.tensor(1, x.dtype), var.shape)
        return op.BatchNormalization(x, weight or ones, bias or ones * 0, mean, var, epsilon=float(eps))
    if groups is None:
        y = _standardized(x, [0, *range(2, x.ndim)], eps)
    else:
        y = _standardized(
            x.reshape([x.shape[0], groups, math.prod(x.shape[1:]) // groups]), [2], eps
        ).reshape(x.shape)
    return _affine(y, *(each and each.unsqueeze(*range(1, x.ndim - 1)) for each in (weight, bias)))
